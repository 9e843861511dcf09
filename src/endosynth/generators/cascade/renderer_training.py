"""The training task of the renderer: one crop per image, against a projected discriminator.

Each rendered crop is paired with the real crop of the same scene. The loss is relativistic (Jolicoeur-Martineau, 2019):
the discriminator decides which of the two is more realistic at each position, so their shared content cancels out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from torch.optim import Adam, Optimizer

from endosynth.generators.cascade.discriminator import (
    DINO_PATCH_SIZE,
    DISCRIMINATOR_SPECS,
    create_discriminator_heads,
    extract_cnn_features,
    extract_vit_features,
)
from endosynth.generators.cascade.lesion_weights import compute_lesion_emphasis
from endosynth.generators.cascade.renderer import NoiseFn, Renderer, SquareCrops
from endosynth.generators.cascade.scene_training import ContextFn
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH, FINETUNING_LEARNING_RATE_SCALE, SCENE_DOWNSCALE
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.conditioning.tensors import TrainingTensors, downscale_and_fill, encode_label_maps
from endosynth.generators.nn.samplers import sample_noise
from endosynth.training.augmentation import apply_symmetries, crop_images
from endosynth.training.batch_loader import BatchLoader
from endosynth.training.device import get_device
from endosynth.training.distributed import get_rank_slice
from endosynth.training.loop import TrainingTask
from endosynth.training.muon import create_muon_optimizers, get_adam_options
from endosynth.training.rng import create_rng

# Training from scratch starts with a reconstruction phase, which skips the ViT and upweights the reconstruction loss.
_MAX_RECONSTRUCTION_PHASE_STEPS = 300
_MAX_RECONSTRUCTION_PHASE_FRACTION = 0.4
_RECONSTRUCTION_PHASE_WEIGHT = 8
_ADVERSARIAL_WEIGHT = 2
_LOW_FREQUENCY_WEIGHT = 16  # relative to the perceptual loss
_MAX_JITTER = 16  # in image pixels
# The lesion weight of the adversarial losses, relative to that of the scene model.
_LESION_WEIGHT_SCALE = 0.6


@dataclass(frozen=True)
class _CropBatch:
    """Real and rendered crops (n, 3, size, size) in 0..1, black outside the field of view, with their conditions."""

    real: torch.Tensor
    fake: torch.Tensor
    label_channels: torch.Tensor
    context: torch.Tensor


class _FeaturePair(NamedTuple):
    head: Any  # a DiscriminatorHead
    real: torch.Tensor
    fake: torch.Tensor


def create_renderer_task(
    renderer: Renderer,
    train_data: TrainingTensors,
    sample_context: ContextFn,
    *,
    is_finetuning: bool,
    lesion_weight: float,
) -> TrainingTask:
    """Create a discriminator, move `renderer` to the device and return the task that trains both."""
    objective = _RendererObjective(
        renderer, train_data, sample_context, is_finetuning=is_finetuning, lesion_weight=lesion_weight
    )
    get_device().move_module(renderer)
    learning_rate = renderer.settings.learning_rate * (FINETUNING_LEARNING_RATE_SCALE if is_finetuning else 1)
    optimizers: dict[str, Sequence[Optimizer]] = {
        "discriminator": [Adam(objective.heads.parameters(), lr=2e-3, betas=(0.0, 0.99), **get_adam_options())],
        "renderer": create_muon_optimizers(renderer, learning_rate, learning_rate / 4, momentum=0.5, weight_decay=0.02),
    }
    return TrainingTask(
        network=renderer,
        optimizers=optimizers,
        compute_losses=objective.compute_losses,
        auxiliary_modules=objective.heads,
        schedule=_warmup_linear_decay,
        ema_span=0.06,
        before_step=objective.update_phase,
        uses_device_rng=True,
        prefetch=objective.loader.prefetch,
        get_graph_key=(lambda: objective.is_reconstruction_phase) if objective.loader.is_resident else None,
    )


class _RendererObjective:
    """Samples the training batches, and computes the losses of the discriminator and the renderer."""

    def __init__(
        self,
        renderer: Renderer,
        train_data: TrainingTensors,
        sample_context: ContextFn,
        *,
        is_finetuning: bool,
        lesion_weight: float,
    ) -> None:
        self.renderer = renderer
        self.train_data = train_data
        self.sample_context = sample_context
        self.is_finetuning = is_finetuning
        self.is_reconstruction_phase = False
        self.lesion_weight = lesion_weight
        device = get_device()

        def compute_scenes(images: torch.Tensor, label_maps: torch.Tensor) -> torch.Tensor:
            return downscale_and_fill(device.move_tensor(images), device.move_tensor(label_maps), SCENE_DOWNSCALE)

        scenes = train_data.map_chunks(compute_scenes, "scenes")
        self.loader = BatchLoader([train_data.images, train_data.label_maps[:, None], scenes], renderer.settings.batch)
        scene_size = scenes.shape[-1]
        self.discriminator_spec = DISCRIMINATOR_SPECS[renderer.settings.discriminator]
        self.crop_size = min(scene_size, max(self.discriminator_spec.min_crop_size, scene_size // 2))
        self.max_crop_offset = scene_size - self.crop_size

        # The heads standardize their inputs with statistics from the centers of about 16 images.
        images = train_data.images[:: max(1, len(train_data) // 16)]
        start = self.max_crop_offset // 2 * SCENE_DOWNSCALE
        center = slice(start, start + self.crop_size * SCENE_DOWNSCALE)
        heads = create_discriminator_heads(
            device.to_float_images(images[..., center, center]),
            self.discriminator_spec,
            label_channel_count=train_data.conditioning.channel_count,
            context_width=APPEARANCE_WIDTH + train_data.conditioning.vector_width,
        )
        self.heads = device.move_module(heads)

    def update_phase(self, progress: float) -> None:
        total_steps = self.renderer.settings.steps
        phase_end = min(_MAX_RECONSTRUCTION_PHASE_FRACTION, _MAX_RECONSTRUCTION_PHASE_STEPS / total_steps)
        self.is_reconstruction_phase = progress <= phase_end and not self.is_finetuning

    def compute_losses(self, rng: torch.Generator) -> Iterator[tuple[str, torch.Tensor]]:
        batch = self._render_batch(rng)
        cnn_features = zip(self.heads, extract_cnn_features(batch.real), extract_cnn_features(batch.fake), strict=False)
        pairs = [_FeaturePair(*features) for features in cnn_features]
        perceptual_loss = _compute_feature_distance(pairs)
        if not self.is_reconstruction_phase:
            vit_heads = self.heads[len(pairs) :]
            real_maps = extract_vit_features(batch.real, self.discriminator_spec)
            fake_maps = extract_vit_features(batch.fake, self.discriminator_spec)
            pairs += [_FeaturePair(*features) for features in zip(vit_heads, real_maps, fake_maps, strict=True)]
            if semantic_map_count := self.discriminator_spec.semantic_map_count:
                perceptual_loss = perceptual_loss + _compute_feature_distance(pairs[-semantic_map_count:])

        # One forward pass per head, on the real crops followed by the rendered ones.
        batch_size = len(batch.real)
        doubled_label_channels = batch.label_channels.repeat(2, 1, 1, 1)
        doubled_context = batch.context.repeat(2, 1)
        logits = [
            pair.head(torch.cat([pair.real, pair.fake.detach()]), doubled_label_channels, doubled_context)
            for pair in pairs
        ]
        weights = self._compute_position_weights(batch.label_channels)
        head_losses = [
            _compute_pair_loss(head_logits[batch_size:], head_logits[:batch_size], weights) for head_logits in logits
        ]
        yield "discriminator", _average_losses(head_losses)

        # The discriminator has now been updated.
        fake_logits = [pair.head(pair.fake, batch.label_channels, batch.context) for pair in pairs]
        real_logits = [head_logits[:batch_size].detach() for head_logits in logits]
        adversarial_loss = _average_losses(
            [_compute_pair_loss(real, fake, weights) for real, fake in zip(real_logits, fake_logits, strict=True)]
        )
        low_frequency_loss = F.avg_pool2d(batch.fake - batch.real, SCENE_DOWNSCALE // 2).abs().mean()
        reconstruction_loss = perceptual_loss + _LOW_FREQUENCY_WEIGHT * low_frequency_loss
        reconstruction_weight = self.renderer.settings.restoring_weight
        if self.is_reconstruction_phase:
            reconstruction_weight *= _RECONSTRUCTION_PHASE_WEIGHT
        yield "renderer", _ADVERSARIAL_WEIGHT * adversarial_loss + reconstruction_weight * reconstruction_loss

    def _compute_position_weights(self, label_channels: torch.Tensor) -> torch.Tensor:
        """Return weights (n, 1, height, width) with a mean of 1 in each crop."""
        weights = 1 + _LESION_WEIGHT_SCALE * self.lesion_weight * compute_lesion_emphasis(label_channels)
        return weights / weights.mean((1, 2, 3), keepdim=True)

    def _render_batch(self, rng: torch.Generator) -> _CropBatch:
        # Every process samples the random values of the whole batch, then keeps its own slice.
        batch_size = self.renderer.settings.batch
        rank_slice = get_rank_slice(batch_size)

        def sample_integers(low: int, high: int, *shape: int) -> torch.Tensor:
            return torch.randint(low, high, (batch_size, *shape), generator=rng, device=rng.device)[rank_slice]

        indices, rows = self.loader.sample_batch(rng, rank_slice)
        symmetries = sample_integers(0, 8)  # the 8 symmetries of a square; see `apply_symmetries`
        # The range extends past both ends, so that crops at the image border are more frequent.
        crop_offsets = sample_integers(-2, self.max_crop_offset + 3, 2).clamp(0, self.max_crop_offset)
        # Jitter keeps the grid of the feature maps from showing in the rendered images.
        jitter_offsets = sample_integers(0, _MAX_JITTER + 1, 2)
        context = self.sample_context(indices, rng)[rank_slice]
        noise_levels = torch.rand(batch_size, 1, generator=rng, device=rng.device)[rank_slice]
        noise_fn = _create_noise_fn(rng, batch_size, rank_slice)

        images, label_maps, scenes = (apply_symmetries(tensor, symmetries) for tensor in rows)
        channel_count = self.train_data.conditioning.channel_count
        label_channels = encode_label_maps(label_maps[:, 0], channel_count, SCENE_DOWNSCALE)
        crops = SquareCrops(crop_offsets, self.crop_size)
        rendered = self.renderer(scenes, label_channels, context, noise_levels, noise_fn, crops)

        image_offsets = crop_offsets * SCENE_DOWNSCALE + jitter_offsets
        jittered_size = self.crop_size * SCENE_DOWNSCALE - _MAX_JITTER
        cropped_label_maps = crop_images(label_maps, image_offsets, jittered_size)
        fov_masks = cropped_label_maps != OUTSIDE_FOV
        return _CropBatch(
            real=crop_images(images, image_offsets, jittered_size) / 255 * fov_masks,
            fake=crop_images(rendered.float() / 2 + 0.5, jitter_offsets, jittered_size) * fov_masks,
            label_channels=encode_label_maps(cropped_label_maps[:, 0], channel_count, DINO_PATCH_SIZE),
            context=context,
        )


def _create_noise_fn(rng: torch.Generator, batch_size: int, rank_slice: slice) -> NoiseFn:
    """Return a source of noise for `rank_slice` of a batch. An image's noise does not depend on the slice."""
    if get_device().is_accelerator:
        return lambda like: torch.randn(batch_size, *like.shape[1:], generator=rng, device=rng.device)[rank_slice]
    seeds = torch.randint(2**62, (batch_size,), generator=rng)  # a CPU process samples only the noise that it uses
    return partial(sample_noise, [create_rng(seed) for seed in seeds[rank_slice].tolist()])


def _compute_feature_distance(pairs: Sequence[_FeaturePair]) -> torch.Tensor:
    """Return the mean L1 distance between the standardized real and rendered features."""
    return _average_losses([((pair.real - pair.fake) / pair.head.std).abs().mean() for pair in pairs])


def _compute_pair_loss(lower: torch.Tensor, higher: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the weighted loss that pushes the logits `lower` below `higher`, both (n, height, width)."""
    return (F.softplus(lower - higher) * F.interpolate(weights, lower.shape[-2:])[:, 0]).mean()


def _warmup_linear_decay(progress: float) -> float:
    """Return the learning rate factor: a warmup over 2% of the steps, and a decay to 0.3 over the last 40%."""
    return min(1.0, progress / 0.02, 0.3 + 1.75 * (1 - progress))


def _average_losses(losses: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(losses).mean()
