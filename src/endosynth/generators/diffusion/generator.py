"""`PixelDiffusion`: Polyp-DDPM, and the base class of `Imagen`, `Dalle2` and `ClipGuided`."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

from endosynth.errors import InputError
from endosynth.generators.base import Generator, StageCost, ValidationCallbacks
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.conditioning.prompts import prepend_missing_labels
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors, downscale_and_fill
from endosynth.generators.diffusion.embedding import encode_training_pairs
from endosynth.generators.diffusion.model import BatchSampler, DiffusionModel, Rngs, create_score_fn
from endosynth.generators.diffusion.networks import Conditioning
from endosynth.generators.diffusion.settings import (
    CascadedDiffusionSettings,
    ClipGuidedSettings,
    Dalle2Settings,
    DiffusionSettings,
)
from endosynth.generators.diffusion.stages import ConditioningFn, DenoiserWrapper, FilledImages, PixelStage, Upsampler
from endosynth.generators.nn.samplers import Denoiser
from endosynth.pretrained.image_text import FittedImageTextModel, ImageTextModel, PairedFeatures
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device, to_uint8
from endosynth.training.loop import fit, measure_step_seconds

_TIME_FRACTIONS = {"prior": 0.06, "upsampler": 0.25, "base": 0.75}  # relative weights of the stages that exist
_VALIDATION_COUNT = 6
_PREVIEW_COUNT = 2  # must divide _VALIDATION_COUNT


@dataclass(frozen=True)
class PrecomputedData:
    """A data split together with everything that is computed from it once, before training."""

    tensors: TrainingTensors
    filled_images: FilledImages
    paired_features: PairedFeatures | None  # only if the generator has an image-text embedding


class TrainingStage(NamedTuple):
    model: DiffusionModel
    sample_batch: BatchSampler


class PixelDiffusion(Generator):
    """A base model and an optional upsampler, conditioned on the label map and the class labels.

    `fit` precomputes the data, fits the image-text embedding if it is trainable, calls `calibrate`, and then trains
    each of `create_training_stages` in order. A text-to-image subclass overrides:

    - `create_conditioning_fn` and `create_sampling_conditioning`, to extend the conditioning in training and sampling;
    - `calibrate`, if that conditioning needs statistics of the training set;
    - `create_training_stages`, to train an additional model;
    - `create_guidance_wrapper`, to modify the base model's predictions while sampling.
    """

    settings: DiffusionSettings

    def __init__(
        self,
        settings: DiffusionSettings,
        conditioning: ConditioningSpec,
        *,
        extra_vector_width: int = 0,
        token_width: int = 0,
        embedding: ImageTextModel | None = None,
        embedded_image_size: int = 0,
    ) -> None:
        """The keyword parameters are for subclasses.

        Args:
            extra_vector_width: Entries that the subclass appends to the class vector in `Conditioning.vector`.
            token_width: Width of `Conditioning.tokens`, or 0 for no cross-attention.
            embedding: An image-text embedding, whose features are then precomputed for every image and prompt.
            embedded_image_size: Size in pixels to which images are downsampled before `embedding` encodes them.
        """
        super().__init__(settings, conditioning)
        self.class_vector_width = 1 + len(conditioning.classes) if settings.classes else 1
        widths = {
            "label_channel_count": conditioning.channel_count,
            "vector_width": self.class_vector_width + extra_vector_width,
            "token_width": token_width,
        }
        self.base = PixelStage(settings.base, size=settings.base_resolution, **widths)
        self.upsampler = None
        if isinstance(settings, CascadedDiffusionSettings):
            self.upsampler = Upsampler(
                settings.upsampler, input_size=settings.base_resolution, size=settings.size, **widths
            )
        self.embedding = embedding
        self.embedded_image_size = embedded_image_size

    # The `Generator` interface

    def load_pretrained(self, parent: Generator) -> None:
        encoder_keys = {"text_encoder": True, "embedding": {"model"}}
        parent_encoder = parent.settings.model_dump(include=encoder_keys)
        if self.settings.model_dump(include=encoder_keys) != parent_encoder:  # type: ignore[arg-type]
            raise InputError(f"The parent model encodes prompts with {parent_encoder}. Keep this setting.")
        super().load_pretrained(parent)

    def measure_stage_costs(self, train_data: TrainingTensors) -> dict[str, StageCost]:
        # Images share their prompts and each prompt is encoded only once, so text encoding is excluded from the timing.
        data = self.precompute_data(replace(train_data, prompts=[prompts[:1] for prompts in train_data.prompts]))
        start = time.perf_counter()
        self.precompute_data(replace(train_data, prompts=[[] for _ in train_data.prompts]))
        setup_seconds = (time.perf_counter() - start) / len(train_data)

        self.calibrate(data)
        get_device().move_module(self)
        costs = {}
        for name, stage in self.create_training_stages(data).items():
            task = stage.model.create_training_task(name, stage.sample_batch)
            costs[name] = StageCost(measure_step_seconds(task, seconds=1.0), time_fraction=_TIME_FRACTIONS[name])
        costs["base"] = replace(costs["base"], preview_count=_PREVIEW_COUNT, setup_seconds_per_image=setup_seconds)
        return costs

    def fit(
        self,
        train_data: TrainingTensors,
        val_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> dict[str, History]:
        train = self.precompute_data(train_data)
        val = self.precompute_data(val_data)
        histories = {}
        if not self.is_finetuning:  # pretrained weights depend on the parent's embedding and color axes
            if isinstance(self.embedding, FittedImageTextModel):
                histories["embedding"] = self._fit_embedding(self.embedding, train, val, checkpoint_directory, seed)
            self.calibrate(train)
        get_device().move_module(self)
        val_stages = self.create_training_stages(val)
        base_steps = self.settings.base.steps
        preview_steps = {math.ceil(base_steps * (index + 1) / _PREVIEW_COUNT) for index in range(_PREVIEW_COUNT)}

        def write_preview(model: nn.Module, step: int) -> None:
            assert isinstance(model, DiffusionModel)
            if step in preview_steps:
                validation.preview(partial(self.sample, base_model=model), f"base-{step:06d}")

        for name, stage in self.create_training_stages(train).items():
            # The validation loss starts to rise long before the samples stop improving. Averaging it with the training
            # loss selects the step after which it rises faster than the training loss falls.
            score = create_score_fn([stage.sample_batch, val_stages[name].sample_batch], stage.model.settings.batch)
            histories[name] = fit(
                stage.model.create_training_task(name, stage.sample_batch),
                stage.model.settings.steps,
                seed,
                description=f"Training the {name} model",
                checkpoint=checkpoint_directory / f"{name}.safetensors",
                score=score,
                preview=write_preview if name == "base" else None,
                validation_count=_VALIDATION_COUNT,
                tolerance=stage.model.settings.checkpoint_tolerance,
            )
        return histories

    @torch.no_grad()
    def sample(
        self,
        conditions: Conditions,
        rngs: Rngs,
        *,
        base_model: DiffusionModel | None = None,
        wrap_denoiser: DenoiserWrapper | None = None,
    ) -> torch.Tensor:
        """Run the stages. `base_model` replaces the base weights; `wrap_denoiser` replaces the guidance wrapper."""
        if not self.settings.classes:
            prompts = list(map(prepend_missing_labels, conditions.labels, conditions.prompts))
            conditions = replace(conditions, prompts=prompts)
        rngs = self.prepare_rngs(rngs)
        label_maps = conditions.label_maps
        conditioning = self.create_sampling_conditioning(conditions, rngs)
        guidance = self.get_guidance_scale(conditions)
        images = self.base.sample(
            label_maps,
            conditioning,
            rngs,
            guidance=guidance,
            steps=conditions.steps,
            wrap_denoiser=wrap_denoiser or self.create_guidance_wrapper(conditions, rngs),
            model=base_model,
        )
        if self.upsampler is not None:
            images = self.upsampler.sample(
                label_maps, conditioning, rngs, low_resolution=images, guidance=guidance, steps=conditions.steps
            )
        return to_uint8(images).cpu() * (label_maps != OUTSIDE_FOV)[:, None]

    def inpaint(self, images: torch.Tensor, regions: torch.Tensor, conditions: Conditions, rngs: Rngs) -> torch.Tensor:
        """Replace each denoiser prediction with the real image, except in `regions` and a margin for their shadows."""
        device = get_device().torch_device
        # The blur kernel has an odd size that grows with the image: 7 px at 128 px, and 13 px at 256 px.
        blur_size = 2 * (self.settings.size // 48) + 3
        dilated = F.max_pool2d(regions[:, None].float(), 2 * blur_size - 1, stride=1, padding=blur_size - 1)
        alpha = gaussian_blur(dilated, [blur_size, blur_size]).clamp_max(1)
        device_alpha = alpha.to(device)
        real = downscale_and_fill(images, conditions.label_maps, 1).to(device)

        def blend_with_real(denoise: Denoiser) -> Denoiser:
            return lambda noisy, sigma: real.lerp(denoise(noisy, sigma), device_alpha)

        generated = self.sample(conditions, rngs, wrap_denoiser=blend_with_real)
        is_generated = (alpha > 0) & (conditions.label_maps != OUTSIDE_FOV)[:, None]
        return torch.where(is_generated, generated, images)

    # Methods that subclasses override

    def create_conditioning_fn(self, data: PrecomputedData) -> ConditioningFn:
        """Return a function that gives the pixel stages' conditioning for the training images at some indices."""

        def get_conditioning(indices: list[int], rngs: Rngs) -> Conditioning:
            return Conditioning(self.encode_classes([data.tensors.labels[index] for index in indices]))

        return get_conditioning

    def create_sampling_conditioning(self, conditions: Conditions, rngs: Rngs) -> Conditioning:
        """Return the pixel stages' conditioning for the images to be sampled."""
        return Conditioning(self.encode_classes(conditions.labels))

    @torch.no_grad()
    def calibrate(self, train: PrecomputedData) -> None:
        """Fit the pixel stages' statistics. This uses `create_conditioning_fn`, so overrides must call it last."""
        get_conditioning = self.create_conditioning_fn(train)
        for stage in self._get_pixel_stages().values():
            stage.calibrate(train.filled_images, get_conditioning)

    def create_training_stages(self, data: PrecomputedData) -> dict[str, TrainingStage]:
        """Return each diffusion model with its batch sampler for `data`, in training order."""
        get_conditioning = self.create_conditioning_fn(data)
        return {
            name: TrainingStage(stage.diffusion, stage.create_batch_sampler(data.filled_images, get_conditioning))
            for name, stage in self._get_pixel_stages().items()
        }

    def create_guidance_wrapper(self, conditions: Conditions, rngs: Rngs) -> DenoiserWrapper | None:
        """Return a wrapper for the base model's denoiser, or None to use it unchanged."""
        return None

    # Shared helpers

    def precompute_data(self, data: TrainingTensors) -> PrecomputedData:
        if not self.settings.classes:
            data = replace(data, prompts=list(map(_add_labels_to_prompts, data.labels, data.prompts)))
        filled_images = FilledImages.from_training_tensors(data)
        features = None
        if self.embedding is not None:
            features = encode_training_pairs(self.embedding, filled_images, data.prompts, self.embedded_image_size)
        return PrecomputedData(data, filled_images, features)

    def encode_classes(self, labels: list[list[str]]) -> torch.Tensor:
        """Return vectors (n, class_vector_width) on the device: a constant 1, then the multi-hot classes if enabled."""
        vectors = self.conditioning.encode_conditions(labels, torch.zeros(len(labels), SENTENCE_WIDTH))
        return get_device().move_tensor(vectors[:, : self.class_vector_width])

    def get_guidance_scale(self, conditions: Conditions) -> float:
        return self.settings.guidance if conditions.guidance is None else conditions.guidance

    def _get_pixel_stages(self) -> dict[str, PixelStage]:
        """The base model is trained last, so that its previews use the trained upsampler."""
        if self.upsampler is None:
            return {"base": self.base}
        return {"upsampler": self.upsampler, "base": self.base}

    def _fit_embedding(
        self,
        embedding: FittedImageTextModel,
        train: PrecomputedData,
        val: PrecomputedData,
        checkpoint_directory: Path,
        seed: int,
    ) -> History:
        assert isinstance(self.settings, ClipGuidedSettings | Dalle2Settings)
        assert train.paired_features is not None and val.paired_features is not None
        steps = self.settings.embedding.steps
        checkpoint = checkpoint_directory / "embedding.safetensors"
        return embedding.projections.fit(train.paired_features, val.paired_features, steps, seed, checkpoint)


def _add_labels_to_prompts(labels: list[str], prompts: list[str]) -> list[str]:
    """Prepend an image's labels to each of its prompts. A labeled image without prompts gets one of labels alone."""
    if labels and not prompts:
        prompts = [""]
    return [prepend_missing_labels(labels, prompt) for prompt in prompts]
