"""Joint embeddings of images and prompts, in which a prompt is close to the images that it describes.

The model is either a pretrained CLIP (Radford et al., 2021), or two linear projections of frozen encoders, fitted with
CLIP's loss on the user's images and prompts. Frozen networks are loaded by name and are not in any state dict.
"""

__lazy_modules__ = ["transformers"]

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.optim import AdamW

from endosynth.device_selection import cache_per_device
from endosynth.errors import InputError
from endosynth.pretrained.hub import RESNET18, load_frozen_model_and_processor, load_frozen_timm_model
from endosynth.pretrained.normalization import normalize_imagenet, normalize_images
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH, TEXT_BATCH_SIZE, embed_texts
from endosynth.progress import track
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device, move_tensor
from endosynth.training.loop import TrainingTask, fit
from endosynth.training.rng import create_rng

_TRAINING_BATCH_SIZE = 128
_VALIDATION_BATCH_SIZE = 512
_IMAGE_BATCH_SIZE = 32
_LOGIT_SCALE = 10.0
_TEXT_FEATURE_SCALE = 16  # brings the components of unit-length sentence embeddings to roughly unit variance


@dataclass(frozen=True)
class PairedFeatures:
    """Frozen-encoder features of images and their prompts, on the CPU."""

    images: torch.Tensor  # (n, image_width)
    texts: torch.Tensor  # (distinct_prompt_count, text_width)
    prompt_indices: list[list[int]]  # for each image, the rows of `texts` that describe it

    @classmethod
    def from_prompts(
        cls,
        image_features: torch.Tensor,
        prompts: Sequence[Sequence[str]],
        encode_texts: Callable[[Sequence[str]], torch.Tensor] = embed_texts,
    ) -> Self:
        """Encode each distinct prompt once. `prompts` has the list of prompts of each image."""
        distinct_prompts = sorted({prompt for image_prompts in prompts for prompt in image_prompts})
        index_by_prompt = {prompt: index for index, prompt in enumerate(distinct_prompts)}
        text_features = encode_texts(distinct_prompts) if distinct_prompts else torch.empty(0, 0)
        prompt_indices = [[index_by_prompt[prompt] for prompt in image_prompts] for image_prompts in prompts]
        return cls(image_features, text_features, prompt_indices)

    def get_captioned_indices(self) -> list[int]:
        """Return the indices of the images that have at least one prompt."""
        return [index for index, prompt_indices in enumerate(self.prompt_indices) if prompt_indices]


class ProjectionHeads(nn.Module):
    """Linear maps from frozen image and text features, on the device, to unit vectors (n, width)."""

    image_mean: torch.Tensor
    image_spread: torch.Tensor  # the regularized standard deviation
    text_mean: torch.Tensor

    def __init__(self, image_width: int, text_width: int = SENTENCE_WIDTH, width: int = 64) -> None:
        super().__init__()
        self.image = nn.Linear(image_width, width)
        self.text = nn.Linear(text_width, width)
        self.register_buffer("image_mean", torch.zeros(image_width))
        self.register_buffer("image_spread", torch.ones(image_width))
        self.register_buffer("text_mean", torch.zeros(text_width))

    def project_images(self, features: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.image((features - self.image_mean) / self.image_spread).float(), dim=1)

    def project_texts(self, features: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.text((features - self.text_mean) * _TEXT_FEATURE_SCALE).float(), dim=1)

    def fit(
        self, train: PairedFeatures, val: PairedFeatures, steps: int, seed: int, checkpoint: Path | None = None
    ) -> History:
        """Train both projections, keeping the weights with the lowest loss on `val`. Uncaptioned images are ignored."""
        train_indices = train.get_captioned_indices()
        val_indices = val.get_captioned_indices()
        if not train_indices:
            raise InputError("No training frame has a prompt, so the image-text embedding cannot be fitted.")
        std = train.images.std(0, correction=0)
        self.image_mean = train.images.mean(0)
        self.image_spread = std + 0.1 * std.mean() + 1e-6
        self.text_mean = train.texts.mean(0)
        get_device().move_module(self)

        def compute_losses(rng: torch.Generator) -> Iterator[tuple[str, torch.Tensor]]:
            # The contrastive loss compares all pairs in the batch, so the batch is not split across ranks.
            yield "embedding", self._compute_loss(train, train_indices, _TRAINING_BATCH_SIZE, rng, noise_scale=1.0)

        def compute_validation_loss(_: nn.Module) -> float:
            rng = create_rng("embedding score")
            return self._compute_loss(val, val_indices, _VALIDATION_BATCH_SIZE, rng, noise_scale=0.0).item()

        optimizer = AdamW(self.parameters(), 2e-3, weight_decay=0.1)
        return fit(
            TrainingTask(self, {"embedding": [optimizer]}, compute_losses),
            steps,
            seed,
            description="Fitting the image-text embedding",
            checkpoint=checkpoint,
            score=compute_validation_loss if len(val_indices) > 1 else None,
            validation_count=10,
        )

    def _compute_loss(
        self, pairs: PairedFeatures, candidates: list[int], batch_size: int, rng: torch.Generator, noise_scale: float
    ) -> torch.Tensor:
        """Return CLIP's loss on a batch sampled from the image indices `candidates`.

        Images often share prompts, so a prompt is a positive for every image in the batch that has it.
        """
        device = get_device().torch_device
        image_indices = [candidates[i] for i in torch.randint(len(candidates), (batch_size,), generator=rng).tolist()]
        prompts_per_image = [pairs.prompt_indices[index] for index in image_indices]
        uniform_samples = torch.rand(batch_size, generator=rng).tolist()
        text_indices = [
            prompts[int(sample * len(prompts))]
            for prompts, sample in zip(prompts_per_image, uniform_samples, strict=True)
        ]
        is_positive = [[index in prompts for index in text_indices] for prompts in prompts_per_image]
        targets = move_tensor(torch.tensor(is_positive), device).float()
        image_features = pairs.images[image_indices]
        # Feature noise prevents the projection from memorizing a few hundred images.
        noise = move_tensor(torch.randn(image_features.shape, generator=rng), device) * self.image_spread * noise_scale
        image_embeddings = self.project_images(move_tensor(image_features, device) + noise)
        text_embeddings = self.project_texts(move_tensor(pairs.texts[text_indices], device))
        logits = _LOGIT_SCALE * image_embeddings @ text_embeddings.T
        image_loss = F.cross_entropy(logits, F.normalize(targets, p=1))
        text_loss = F.cross_entropy(logits.T, F.normalize(targets.T, p=1))
        return (image_loss + text_loss) / 2


class ImageTextModel(nn.Module):
    """Base class. `encode_*` computes frozen features, which can be cached; `project_*` maps them to unit vectors."""

    width: int  # of the joint embedding
    logit_scale: float  # converts a cosine similarity to a logit

    def encode_images(self, images: torch.Tensor) -> torch.Tensor:
        """Return features of square `images` (n, 3, s, s) in [0, 1], on the device. This is differentiable."""
        raise NotImplementedError

    def encode_texts(self, prompts: Sequence[str]) -> torch.Tensor:
        """Return features of `prompts`, on the CPU."""
        raise NotImplementedError

    def project_images(self, features: torch.Tensor) -> torch.Tensor:
        """Return unit vectors (n, width), on the device."""
        return F.normalize(features.to(get_device().torch_device), dim=1)

    def project_texts(self, features: torch.Tensor) -> torch.Tensor:
        """Return unit vectors (n, width), on the device."""
        return F.normalize(features.to(get_device().torch_device), dim=1)

    @torch.no_grad()
    def encode_pairs(self, images: torch.Tensor, prompts: Sequence[Sequence[str]]) -> PairedFeatures:
        """Return features of square uint8 `images` (n, 3, s, s) and of each image's list of prompts."""
        batch_size = get_device().get_batch_size(_IMAGE_BATCH_SIZE, images.shape[-1])
        batches = track(images.split(batch_size), "Embedding frames")
        features = torch.cat([self.encode_images(get_device().to_float_images(batch)).cpu() for batch in batches])
        return PairedFeatures.from_prompts(features, prompts, self.encode_texts)


class FittedImageTextModel(ImageTextModel):
    """Projections of average-pooled ResNet-18 stages, at `size` pixels, and of MiniLM sentence embeddings.

    It does not use DINOv2, which evaluates the images that this model helps to generate.
    """

    logit_scale = _LOGIT_SCALE

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.size = size
        self.width = width
        self.projections = ProjectionHeads(sum(_load_resnet().feature_info.channels()), SENTENCE_WIDTH, width)

    def encode_images(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([feature_map.mean((2, 3)) for feature_map in extract_resnet_stages(images, self.size)], 1)

    def encode_texts(self, prompts: Sequence[str]) -> torch.Tensor:
        return embed_texts(prompts)

    def project_images(self, features: torch.Tensor) -> torch.Tensor:
        return self.projections.project_images(features.to(get_device().torch_device))

    def project_texts(self, features: torch.Tensor) -> torch.Tensor:
        return self.projections.project_texts(features.to(get_device().torch_device))


class ClipModel(ImageTextModel):
    """A pretrained CLIP in the transformers format. `name` is a Hub repository or a directory."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        model, _ = load_clip(name)
        self.width = model.config.projection_dim
        self.logit_scale = float(model.logit_scale.exp())

    def encode_images(self, images: torch.Tensor) -> torch.Tensor:
        model, processor = load_clip(self.name)
        statistics = {"mean": processor.image_processor.image_mean, "std": processor.image_processor.image_std}
        inputs = normalize_images(_resize_images(images, model.config.vision_config.image_size), statistics)
        with get_device().autocast():
            return model.visual_projection(model.vision_model(pixel_values=inputs).pooler_output).float()

    @torch.no_grad()
    def encode_texts(self, prompts: Sequence[str]) -> torch.Tensor:
        model, processor = load_clip(self.name)
        max_length = model.config.text_config.max_position_embeddings
        features = []
        for batch in batched(prompts, TEXT_BATCH_SIZE):
            inputs = processor.tokenizer(
                list(batch), padding=True, truncation=True, max_length=max_length, return_tensors="pt"
            )
            outputs = model.text_model(inputs.input_ids.to(model.device), inputs.attention_mask.to(model.device))
            features.append(model.text_projection(outputs.pooler_output).cpu())
        return torch.cat(features)


@cache_per_device
def load_clip(name: str) -> tuple[Any, Any]:
    """Return the frozen CLIP model `name`, on the device, and its processor."""
    return load_frozen_model_and_processor(name, "clip", transformers.CLIPModel, transformers.CLIPProcessor)


def extract_resnet_stages(images: torch.Tensor, size: int) -> list[torch.Tensor]:
    """Return the five feature maps of a frozen ResNet-18 for `images` (n, 3, s, s) in [0, 1], resized to `size`."""
    with get_device().autocast():
        feature_maps = _load_resnet()(normalize_imagenet(_resize_images(images, size)))
        return [feature_map.float() for feature_map in feature_maps]


@cache_per_device
def _load_resnet() -> Any:
    return load_frozen_timm_model(RESNET18, features_only=True)


def _resize_images(images: torch.Tensor, size: int) -> torch.Tensor:
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=images.shape[-1] > size)
