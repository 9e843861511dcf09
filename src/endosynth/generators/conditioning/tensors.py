"""Conditions and training images as tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn import functional as F

from endosynth.data.boxes import read_boxes
from endosynth.data.dataset import Dataset
from endosynth.data.loading import get_frames_key, load_frames
from endosynth.generators.conditioning.boxes import draw_boxes
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, create_label_map
from endosynth.generators.conditioning.prompts import get_training_prompts
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.imaging.resize import get_letterbox_window
from endosynth.parallel import parallel_map
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH, embed_texts
from endosynth.training.memory_map import TensorSpec, concatenate_chunks, create_tensors

# Images are converted to float this many at a time, to limit memory use.
_CHUNK_SIZE = 16
_IMAGE_CHUNK_SIZE = 64


@dataclass(frozen=True)
class Conditions:
    """The conditions for a batch of n images, on the CPU."""

    label_maps: torch.Tensor  # uint8 (n, size, size) of mask class IDs and OUTSIDE_FOV
    condition_vectors: torch.Tensor  # float (n, conditioning.vector_width)
    labels: list[list[str]]
    prompts: list[str]  # "" for no prompt
    guidance: float | None = None  # None selects the generator's setting
    steps: int | None = None  # sampler steps; None selects the generator's setting


@dataclass(frozen=True)
class TrainingTensors:
    """Real images and their conditions, letterboxed to squares. Large sets are memory-mapped: read them by rows."""

    images: torch.Tensor  # uint8 (n, 3, size, size)
    label_maps: torch.Tensor  # uint8 (n, size, size)
    labels: list[list[str]]
    prompts: list[list[str]]
    prompt_embeddings: dict[str, torch.Tensor]
    conditioning: ConditioningSpec
    original_shapes: list[tuple[int, int]]  # each image's height and width before letterboxing
    dataset: Dataset  # the same images, for their metadata and full-size files
    key: str = ""  # identifies `images` and `label_maps`, so that processes can share what they derive from them

    @classmethod
    def from_dataset(cls, dataset: Dataset, size: int, conditioning: ConditioningSpec) -> Self:
        frames = load_frames(dataset, size, masks=bool(conditioning.mask_classes))
        boxes = read_boxes(dataset) if conditioning.box_classes else None

        def compute_label_map(index: int) -> np.ndarray:
            mask = np.zeros((size, size), np.uint8) if frames.masks is None else frames.masks[index].numpy()
            label_map = create_label_map(frames.images[index].permute(1, 2, 0).numpy(), mask)
            if boxes is not None:
                window = get_letterbox_window(*frames.shapes[index], size)
                is_outside = label_map[window] == OUTSIDE_FOV
                label_map[window] = draw_boxes(is_outside, boxes[index], conditioning.label_map_classes)
            return label_map

        def fill_label_maps(label_maps: torch.Tensor) -> None:
            for index, label_map in enumerate(parallel_map(compute_label_map, range(len(dataset)))):
                label_maps.numpy()[index] = label_map

        key = f"{get_frames_key(dataset, size)} {conditioning.label_map_classes}"
        (label_maps,) = create_tensors([TensorSpec((len(dataset), size, size), torch.uint8)], fill_label_maps, key)
        labels = [[name for name in names if name in conditioning.classes] for names in dataset.get_values("label")]
        prompts = get_training_prompts(dataset) if conditioning.text_conditioned else [[] for _ in labels]
        return cls(
            images=frames.images,
            label_maps=label_maps,
            labels=labels,
            prompts=prompts,
            prompt_embeddings=compute_prompt_embeddings(list_unique_prompts(prompts)),
            conditioning=conditioning,
            original_shapes=frames.shapes,
            dataset=dataset,
            key=key,
        )

    def __len__(self) -> int:
        return len(self.images)

    def sample_conditions(self, indices: torch.Tensor, rng: torch.Generator) -> Conditions:
        """Return the conditions of the images at `indices`, each with a random one of its prompts."""
        labels = [self.labels[index] for index in indices.tolist()]
        prompts = [choose_prompt(self.prompts[index], rng) for index in indices.tolist()]
        text_embeddings = stack_prompt_embeddings(prompts, self.prompt_embeddings)
        condition_vectors = self.conditioning.encode_conditions(labels, text_embeddings)
        return Conditions(self.label_maps[indices], condition_vectors, labels, prompts)

    def sample_condition_vectors(self, indices: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        return self.sample_conditions(indices, rng).condition_vectors

    def map_chunks(self, function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], name: str) -> torch.Tensor:
        """Concatenate `function(images, label_maps)` over chunks, on the CPU. A large result is memory-mapped.

        `name` must identify `function`, because processes share the results of equal names.
        """
        chunks = zip(self.images.split(_CHUNK_SIZE), self.label_maps.split(_CHUNK_SIZE), strict=True)
        key = f"{self.key} {name}" if self.key else ""
        return concatenate_chunks((function(*chunk) for chunk in chunks), len(self), key)

    def encode_label_maps(self, downscale: int) -> torch.Tensor:
        """Apply the function `encode_label_maps` to all images."""
        channel_count = self.conditioning.channel_count
        return self.map_chunks(
            lambda _, label_maps: encode_label_maps(label_maps, channel_count, downscale), f"labels / {downscale}"
        )


def choose_random[T](options: Sequence[T], rng: torch.Generator) -> T:
    return options[int(torch.randint(len(options), (), generator=rng))]


def choose_prompt(prompts: Sequence[str], rng: torch.Generator) -> str:
    """Return a random one of `prompts`, or "" if there are none. `rng` advances in both cases."""
    return choose_random(prompts or [""], rng)


def list_unique_prompts(prompts_by_image: Sequence[Sequence[str]]) -> list[str]:
    return sorted({prompt for prompts in prompts_by_image for prompt in prompts})


def compute_prompt_embeddings(prompts: Sequence[str]) -> dict[str, torch.Tensor]:
    """Return each prompt's sentence embedding. The text encoder is not loaded if `prompts` is empty."""
    return dict(zip(prompts, embed_texts(prompts), strict=True)) if prompts else {}


def stack_prompt_embeddings(prompts: Sequence[str], embeddings: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return (n, SENTENCE_WIDTH), with zeros for the prompts that have no embedding, such as ""."""
    zeros = torch.zeros(SENTENCE_WIDTH)
    return torch.stack([embeddings.get(prompt, zeros) for prompt in prompts])


def encode_label_maps(label_maps: torch.Tensor, channel_count: int, downscale: int) -> torch.Tensor:
    """Convert label maps (n, size, size) to float (n, channel_count, size / downscale, size / downscale).

    Channel 0 is the fraction of each output pixel inside the field of view, and channel i the fraction in class i.
    """
    class_masks = [label_maps == class_id for class_id in range(1, channel_count)]
    channels = torch.stack([label_maps != OUTSIDE_FOV, *class_masks], 1)
    return F.avg_pool2d(channels.float(), downscale)


def downscale_and_fill(images: torch.Tensor, label_maps: torch.Tensor, downscale: int) -> torch.Tensor:
    """Convert uint8 images (n, 3, size, size) to float (n, 3, size / downscale, size / downscale) in -1..1.

    The area outside the field of view is filled smoothly with the colors inside it.
    """
    filled_chunks = []
    chunks = zip(images.split(_IMAGE_CHUNK_SIZE), label_maps.split(_IMAGE_CHUNK_SIZE), strict=True)
    for image_chunk, label_map_chunk in chunks:
        fov_masks = (label_map_chunk != OUTSIDE_FOV)[:, None].float()
        weighted_colors = F.avg_pool2d((image_chunk / 127.5 - 1) * fov_masks, downscale)
        filled_chunks.append(_fill_push_pull(weighted_colors, F.avg_pool2d(fov_masks, downscale)))
    return torch.cat(filled_chunks)


def _fill_push_pull(weighted_colors: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Push-pull interpolation: where the weight is low, take the color from the next coarser pyramid level."""
    colors = weighted_colors / weights.clamp_min(1e-6)
    if weights.shape[-1] == 1:
        return colors
    coarse_colors = _fill_push_pull(
        F.avg_pool2d(weighted_colors, 2, ceil_mode=True), F.avg_pool2d(weights, 2, ceil_mode=True)
    )
    # A pixel with a weight of at least 1/4 keeps its own color.
    return F.interpolate(coarse_colors, weights.shape[-2:], mode="bilinear").lerp(colors, (4 * weights).clamp_max(1))
