"""One diffusion model, of pixels or of embeddings: its noise schedule, loss, sampler and optimizers."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from endosynth.generators.diffusion.networks import Conditioning
from endosynth.generators.diffusion.preconditioning import ScalarPreconditioning, SpectralPreconditioning
from endosynth.generators.diffusion.settings import StageSettings
from endosynth.generators.nn.counter_noise import CounterNoise
from endosynth.generators.nn.preconditioning import compute_lognormal_sigmas
from endosynth.generators.nn.samplers import (
    Denoiser,
    get_cosine_sigmas,
    get_karras_sigmas,
    sample_ancestral,
    sample_dpm_solver_2m,
    sample_noise,
    sample_stochastic_heun,
)
from endosynth.training.device import get_device, move_tensor
from endosynth.training.distributed import get_rank_slice
from endosynth.training.loop import TrainingTask
from endosynth.training.muon import create_muon_optimizers, get_adam_options
from endosynth.training.rng import create_rng

_MAX_SCORED_EXAMPLES = 128  # the maximum number of examples that each batch sampler contributes to a score
_SCORED_BATCH_COUNT = 4
_MUON_REFERENCE_STEPS = 2000  # the run length that Muon's learning rate is tuned for


class TrainingBatch(NamedTuple):
    clean: torch.Tensor  # images (n, 3, size, size) or embeddings (n, width)
    conditioning: Conditioning
    loss_weights: torch.Tensor  # broadcasts against `clean`


type Rngs = Sequence[torch.Generator]  # one per example
type BatchSampler = Callable[[Rngs], TrainingBatch]


class DiffusionModel(nn.Module):
    """A network with its preconditioning and noise schedule.

    The schedule gives a `noise_level`. The noise's standard deviation is `sigma = noise_level * settings.noise_scale`.
    """

    def __init__(
        self,
        network: nn.Module,
        preconditioning: ScalarPreconditioning | SpectralPreconditioning,
        settings: StageSettings,
    ) -> None:
        super().__init__()
        self.network = network
        self.preconditioning = preconditioning
        self.settings = settings
        self.cosine_levels = get_cosine_sigmas(settings.train_timesteps)

    def forward(
        self, noisy: torch.Tensor, sigma: torch.Tensor, conditioning: Conditioning, autoguidance: float = 1
    ) -> torch.Tensor:
        """Predict the clean data, given each example's `sigma` (n). `autoguidance` scales the network's output."""

        def run_network(inputs: torch.Tensor) -> torch.Tensor:
            with get_device().autocast():
                return self.network(inputs, sigma / self.settings.noise_scale, conditioning).float() * autoguidance

        mean = 0 if conditioning.conditional_mean is None else conditioning.conditional_mean
        return self.preconditioning(run_network, noisy - mean, _unsqueeze_like(sigma, noisy)) + mean

    def get_training_noise_levels(self, quantiles: torch.Tensor) -> torch.Tensor:
        """Return the noise levels at `quantiles` in 0..1 of the training distribution."""
        if self.settings.schedule == "cosine":
            timestep_count = self.settings.train_timesteps
            return self.cosine_levels[(quantiles * timestep_count).long().clamp_max(timestep_count - 1)]
        edm = self.settings.edm
        return compute_lognormal_sigmas(quantiles.clamp(1e-4, 1 - 1e-4), edm.p_mean, edm.p_std)

    def compute_loss(
        self, sample_batch: BatchSampler, seed: int, batch_size: int, batch_slice: slice = slice(None)
    ) -> torch.Tensor:
        """Return the mean loss over `batch_slice` of a batch of `batch_size`.

        Each example has a separate RNG, so its loss does not depend on how the batch is sliced.
        """
        settings = self.settings
        device = get_device().torch_device
        positions = torch.arange(batch_size)[batch_slice]
        rngs: Rngs = [create_rng(seed, position) for position in positions.tolist()]
        if get_device().is_accelerator:
            rngs = CounterNoise.from_rngs(rngs, device)
        with torch.autocast(device.type, enabled=False):
            clean, conditioning, loss_weights = sample_batch(rngs)
            quantile_offsets, dropout_values = sample_uniform(rngs, 2).T
            quantiles = (positions + quantile_offsets) / batch_size  # stratified over the batch
            noise_levels = _unsqueeze_like(move_tensor(self.get_training_noise_levels(quantiles), device), clean)
            sigma = noise_levels * settings.noise_scale
            noisy = clean + sample_noise(rngs, clean) * sigma
            conditioning = conditioning.drop_conditions(keep=dropout_values >= settings.condition_dropout)
            errors = (self(noisy, sigma.flatten(), conditioning) - clean) / self.preconditioning.get_output_scale(sigma)
            losses = errors.abs() if settings.loss == "l1" else errors.square()
            return (losses * loss_weights * compute_p2_weight(noise_levels, settings.p2_gamma, settings.p2_k)).mean()

    def create_denoiser(self, conditioning: Conditioning, guidance: float = 1) -> Denoiser:
        """Return a denoiser. With `condition_dropout` > 0 it uses classifier-free guidance (Ho and Salimans, 2022)."""
        unconditional = conditioning.drop_conditions(keep=torch.tensor([False]))
        use_guidance = self.settings.condition_dropout > 0 and guidance != 1
        autoguidance = self.settings.autoguidance if self.settings.prediction == "spectral" else 1

        def denoise(noisy: torch.Tensor, sigma: float) -> torch.Tensor:
            sigmas = noisy.new_full((len(noisy),), sigma)
            denoised = self(noisy, sigmas, conditioning, autoguidance)
            if not use_guidance:
                return denoised
            return self(noisy, sigmas, unconditional, autoguidance).lerp(denoised, guidance)

        return denoise

    def sample(self, denoise: Denoiser, offset: torch.Tensor, rngs: Rngs, steps: int | None = None) -> torch.Tensor:
        """Run the sampler, starting from noise added to `offset`, which has the shape of the result."""
        sigmas = self._get_sampling_sigmas(steps or self.settings.sampling_steps)
        initial = offset + self.preconditioning.scale_initial_noise(sample_noise(rngs, offset), sigmas[0])
        if self.settings.sampler == "dpm-solver":
            return sample_dpm_solver_2m(denoise, initial, sigmas, rngs, churn=1)
        if self.settings.schedule == "cosine":
            return sample_ancestral(denoise, initial, sigmas, rngs)
        edm = self.settings.edm
        min_churn_sigma, max_churn_sigma = (level * self.settings.noise_scale for level in edm.churn_range)
        return sample_stochastic_heun(
            denoise, initial, sigmas, rngs, edm.churn, (min_churn_sigma, max_churn_sigma), edm.churn_noise
        )

    def create_training_task(self, loss_name: str, sample_batch: BatchSampler) -> TrainingTask:
        batch_size = self.settings.batch
        get_device().move_module(self)

        def compute_losses(rng: torch.Generator) -> Iterator[tuple[str, torch.Tensor]]:
            seed = int(torch.randint(2**62, (), generator=rng))
            yield loss_name, self.compute_loss(sample_batch, seed, batch_size, get_rank_slice(batch_size))

        return TrainingTask(
            network=self,
            optimizers={loss_name: self._create_optimizers()},
            compute_losses=compute_losses,
            ema_span=0.05,
            max_gradient_norm=1.0,
        )

    def _get_sampling_sigmas(self, steps: int) -> list[float]:
        settings = self.settings
        scale = settings.noise_scale
        if settings.schedule == "cosine" and settings.sampler == "schedule":
            steps = min(steps, settings.train_timesteps)
            timesteps = torch.linspace(settings.train_timesteps - 1, 0, steps).round().long()
            return (self.cosine_levels[timesteps] * scale).tolist()
        edm = settings.edm
        return get_karras_sigmas(steps, edm.sigma_max * scale, edm.sigma_min * scale, edm.rho)

    def _create_optimizers(self) -> Sequence[Optimizer]:
        settings = self.settings
        if settings.optimiser == "adam":
            return [
                AdamW(
                    self.parameters(), settings.learning_rate, betas=(0.9, 0.99), weight_decay=0, **get_adam_options()
                )
            ]
        # Muon's updates have a fixed norm and accumulate like a random walk, so longer runs need a lower rate.
        learning_rate = settings.learning_rate * min(1.0, _MUON_REFERENCE_STEPS / settings.steps) ** 0.5
        return create_muon_optimizers(self, muon_learning_rate=learning_rate, adam_learning_rate=learning_rate / 10)


def create_score_fn(batch_samplers: Sequence[BatchSampler], batch_size: int) -> Callable[[nn.Module], float]:
    """Return a function that computes a model's mean loss over `batch_samplers`, with fixed examples and noise."""
    batch_size = min(batch_size, _MAX_SCORED_EXAMPLES // _SCORED_BATCH_COUNT)
    example_count = batch_size * _SCORED_BATCH_COUNT
    batch_slices = [slice(start, start + batch_size) for start in range(0, example_count, batch_size)]

    def compute_score(model: nn.Module) -> float:
        assert isinstance(model, DiffusionModel)
        return fmean(
            model.compute_loss(sample_batch, 0, example_count, batch_slice).item()
            for sample_batch in batch_samplers
            for batch_slice in batch_slices
        )

    return compute_score


def compute_p2_weight(noise_level: torch.Tensor, gamma: float, k: float) -> torch.Tensor:
    """Choi et al. (2022), equation 8: downweights low noise levels, which only affect imperceptible detail."""
    return (k + noise_level**-2) ** -gamma


def sample_uniform(rngs: Rngs, count: int = 1) -> torch.Tensor:
    """Return uniform samples (len(rngs), count) in 0..1, one row per RNG."""
    return torch.stack([torch.rand(count, generator=rng) for rng in rngs])


def _unsqueeze_like(values: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Reshape one value per example (n) so that it broadcasts against `data` (n, ...)."""
    return values.view(-1, *[1] * (data.ndim - 1))
