"""The parts of a training step that all GANs share: batches, losses and optimizers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, Optimizer

from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.gan.color_whitening import ColorWhitening
from endosynth.generators.gan.feature_critic import FeatureCritic
from endosynth.generators.gan.objectives import OBJECTIVES, Critic
from endosynth.generators.gan.settings import GanTrainingSettings
from endosynth.training.augmentation import crop_images
from endosynth.training.device import get_device
from endosynth.training.distributed import get_rank_slice
from endosynth.training.loop import TrainingTask
from endosynth.training.memory_map import prefetch_rows
from endosynth.training.muon import get_adam_options

_FEATURE_CRITIC_LOSS = "feature critic"
_FEATURE_CRITIC_LEARNING_RATE = 2e-3

type NamedLosses = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class GanBatch:
    """This rank's slice of one step's real images and random inputs, on the device."""

    images: torch.Tensor  # (n, 3, size, size) in -1..1
    fov_masks: torch.Tensor  # (n, 1, size, size); 1 inside the field of view
    condition_vectors: torch.Tensor
    latents: torch.Tensor  # (n, latent_dim)
    interpolation_weights: torch.Tensor  # (n) in 0..1, for the gradient penalty
    shifts: torch.Tensor  # (n, 2): each image's vertical and horizontal shift, in pixels at full size

    @classmethod
    def sample(
        cls,
        data: TrainingTensors,
        indices: Sequence[int],
        settings: GanTrainingSettings,
        rng: torch.Generator,
        *,
        latent_dim: int = 0,
        batch_size: int | None = None,
    ) -> Self:
        """Sample from the images at `indices`, with replacement. `batch_size` defaults to `settings.batch`.

        Every rank samples random numbers for the full batch, so the result does not depend on the number of ranks.
        """
        batch_size = batch_size or settings.batch
        device = get_device()
        rank_slice = get_rank_slice(batch_size)
        positions = torch.randint(len(indices), (batch_size,), generator=rng).tolist()
        batch_indices = torch.tensor([indices[position] for position in positions])
        local_indices = batch_indices[rank_slice]
        prefetch_rows(data.images, local_indices.tolist())
        prefetch_rows(data.label_maps, local_indices.tolist())
        images = to_signed_images(data.images[local_indices])
        fov_masks = (device.move_tensor(data.label_maps[local_indices]) != OUTSIDE_FOV)[:, None].float()

        def move_slice(values: torch.Tensor) -> torch.Tensor:
            return device.move_tensor(values[rank_slice])

        flip_probability = 0.5 if settings.horizontal_flip else 0.0
        is_flipped = move_slice(torch.rand(batch_size, 1, 1, 1, generator=rng) < flip_probability)
        max_shift = round(settings.max_shift * images.shape[-1])
        return cls(
            images=torch.where(is_flipped, images.flip(-1), images),
            fov_masks=torch.where(is_flipped, fov_masks.flip(-1), fov_masks),
            condition_vectors=move_slice(data.sample_condition_vectors(batch_indices, rng)),
            latents=move_slice(torch.randn(batch_size, latent_dim, generator=rng)),
            interpolation_weights=move_slice(torch.rand(batch_size, generator=rng)),
            shifts=move_slice(torch.randint(-max_shift, max_shift + 1, (batch_size, 2), generator=rng)),
        )

    def prepare_critic_input(self, images: torch.Tensor) -> torch.Tensor:
        """Apply this batch's field-of-view masks and shifts to real or fake images of any resolution.

        Masking keeps the networks from learning the border. Shifting real and fake images alike reduces the critic's
        overfitting without leaking into the generated images (differentiable augmentation; Zhao et al., 2020).
        """
        downscale = self.fov_masks.shape[-1] // images.shape[-1]
        # Min pooling keeps only the cells entirely inside the field of view; the others contain some black border.
        masked = images.float() * -F.max_pool2d(-self.fov_masks, downscale)
        size = masked.shape[-1]
        shifts = self.shifts.div(downscale, rounding_mode="trunc")
        return crop_images(masked, -shifts, size, wrap=True)


def to_signed_images(images: torch.Tensor) -> torch.Tensor:
    """Convert uint8 images to float32 in -1..1, on the device."""
    return get_device().to_float_images(images).mul_(2).sub_(1)


def compute_gan_losses(
    settings: GanTrainingSettings,
    critic: Critic,
    color_whitening: ColorWhitening,
    batch: GanBatch,
    *,
    real: torch.Tensor,
    fake: torch.Tensor,
    feature_critic: FeatureCritic | None,
    loss_names: tuple[str, str],
) -> NamedLosses:
    """Yield the critics' losses and then the generator's loss on the same fake images.

    `loss_names` are those of `critic` and of the generator. The training loop updates each critic before it resumes
    this iterator, so the generator's loss uses the updated critics.
    """
    critic_loss_name, generator_loss_name = loss_names
    objective = OBJECTIVES[settings.objective]
    feature_loss: torch.Tensor | float = 0.0
    if feature_critic is not None:
        fake, feature_input = feature_critic.fork_images(fake.float())
        real_features = feature_critic.extract_features(batch.prepare_critic_input(real / 2 + 0.5))
        fake_features = feature_critic.extract_features(batch.prepare_critic_input(feature_input / 2 + 0.5))
        yield (
            _FEATURE_CRITIC_LOSS,
            feature_critic.compute_critic_loss(real_features, fake_features, batch.condition_vectors),
        )
        feature_loss = feature_critic.compute_generator_loss(fake_features, batch.condition_vectors)
    real = batch.prepare_critic_input(color_whitening.whiten(real))
    fake = batch.prepare_critic_input(color_whitening.whiten(fake))
    yield critic_loss_name, objective.compute_critic_loss(critic, real, fake, batch.interpolation_weights)
    yield generator_loss_name, objective.compute_generator_loss(critic, fake) + feature_loss


def create_gan_task(
    settings: GanTrainingSettings,
    *,
    network: nn.Module,
    auxiliary_modules: nn.Module,
    modules_by_loss: Mapping[str, nn.Module],
    compute_losses: Callable[[torch.Generator], NamedLosses],
    feature_critic: FeatureCritic | None = None,
) -> TrainingTask:
    """Move the modules to the device and return a task with one Adam optimizer per loss.

    `modules_by_loss` maps each name that `compute_losses` yields to the module that the loss trains. Names that start
    with "critic" use `settings.critic_learning_rate`.
    """
    if feature_critic is not None:
        auxiliary_modules = nn.ModuleList([auxiliary_modules, feature_critic])
        modules_by_loss = {**modules_by_loss, _FEATURE_CRITIC_LOSS: feature_critic}
    get_device().move_module(network)
    get_device().move_module(auxiliary_modules)
    optimizers: dict[str, Sequence[Optimizer]] = {}
    for name, module in modules_by_loss.items():
        learning_rate = settings.critic_learning_rate if name.startswith("critic") else settings.learning_rate
        if module is feature_critic:
            learning_rate = _FEATURE_CRITIC_LEARNING_RATE
        optimizers[name] = [Adam(module.parameters(), learning_rate, settings.betas, **get_adam_options())]

    def linear_decay_schedule(progress: float) -> float:
        if not settings.decay_fraction:
            return 1.0
        # The offset of 0.01 keeps the learning rate above zero at the last step.
        return min(1.0, (1.01 - progress) / settings.decay_fraction)

    return TrainingTask(
        network=network,
        optimizers=optimizers,
        compute_losses=compute_losses,
        auxiliary_modules=auxiliary_modules,
        schedule=linear_decay_schedule,
        ema_span=settings.ema_span,
    )
