"""Diffusion samplers, as plain functions of a denoiser and a noise schedule.

Each sampler takes a noisy batch `x` at level `sigmas[0]` and decreasing noise levels `sigmas`, and returns the clean
batch. `rngs` has one random generator for each image.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from endosynth.generators.nn.counter_noise import CounterNoise
from endosynth.training.device import move_tensor

type Denoiser = Callable[[torch.Tensor, float], torch.Tensor]  # (noisy batch, sigma) -> predicted clean batch


def sample_noise(rngs: Sequence[torch.Generator], like: torch.Tensor) -> torch.Tensor:
    """Return standard normal noise (len(rngs), *like.shape[1:]) on the device of `like`.

    Each image uses its own random generator, so its noise does not depend on the rest of the batch.
    """
    if isinstance(rngs, CounterNoise):
        return rngs.sample_normal(like.shape[1:]).to(like.device)
    return move_tensor(torch.stack([torch.randn(like.shape[1:], generator=rng) for rng in rngs]), like.device)


def get_karras_sigmas(steps: int, sigma_max: float, sigma_min: float, rho: float = 7) -> list[float]:
    """Return the decreasing noise levels of Karras et al. (2022), equation 5."""
    return (torch.linspace(sigma_max ** (1 / rho), sigma_min ** (1 / rho), steps) ** rho).tolist()


def get_cosine_sigmas(timestep_count: int) -> torch.Tensor:
    """Return the cosine schedule (Nichol and Dhariwal, 2021, equation 17) as increasing noise-to-signal ratios."""
    timesteps = torch.linspace(0, 1, timestep_count + 1, dtype=torch.float64)
    # 0.008 is the offset s of equation 17. The clamp on the next line limits each beta to 0.999.
    signal_power = ((timesteps + 0.008) / 1.008 * math.pi / 2).cos() ** 2
    alphas_cumprod = (signal_power[1:] / signal_power[:-1]).clamp_min(0.001).cumprod(0)
    return (1 / alphas_cumprod - 1).sqrt().float()


def apply_dynamic_threshold(predicted_x0: torch.Tensor, quantile: float) -> torch.Tensor:
    """Clip each image at `quantile` of its absolute values, if that exceeds 1, and rescale it to -1..1.

    This is the dynamic thresholding of Saharia et al. (2022). A `quantile` of 0 only clips to -1..1.
    """
    if not quantile:
        return predicted_x0.clamp(-1, 1)
    magnitudes = predicted_x0.abs().flatten(1)
    threshold = magnitudes.kthvalue(math.ceil(quantile * magnitudes.shape[1])).values.clamp_min(1)
    return (predicted_x0 / threshold.view(-1, 1, 1, 1)).clamp(-1, 1)


def sample_ancestral(
    denoise: Denoiser, x: torch.Tensor, sigmas: Sequence[float], rngs: Sequence[torch.Generator]
) -> torch.Tensor:
    """DDPM (Ho et al., 2020, equations 6 and 7): sample each level from its posterior, given the predicted x0."""
    for sigma, next_sigma in pairwise(sigmas):
        variance_ratio = (next_sigma / sigma) ** 2
        posterior_mean = denoise(x, sigma).lerp(x, variance_ratio)
        x = posterior_mean + sample_noise(rngs, x) * next_sigma * math.sqrt(1 - variance_ratio)
    return denoise(x, sigmas[-1])


def sample_stochastic_heun(
    denoise: Denoiser,
    x: torch.Tensor,
    sigmas: Sequence[float],
    rngs: Sequence[torch.Generator],
    churn: float,
    churn_range: tuple[float, float],
    churn_noise: float,
) -> torch.Tensor:
    """Karras et al. (2022), algorithm 2: raise the noise level slightly, then take a second-order step."""
    gamma = min(churn / len(sigmas), math.sqrt(2) - 1)
    for sigma, next_sigma in pairwise([*sigmas, 0.0]):
        sigma_hat = sigma * (1 + gamma) if churn_range[0] <= sigma <= churn_range[1] else sigma
        if sigma_hat > sigma:
            x = x + sample_noise(rngs, x) * churn_noise * math.sqrt(sigma_hat**2 - sigma**2)
        derivative = (x - denoise(x, sigma_hat)) / sigma_hat
        if next_sigma:
            x_euler = x + (next_sigma - sigma_hat) * derivative
            next_derivative = (x_euler - denoise(x_euler, next_sigma)) / next_sigma
            derivative = (derivative + next_derivative) / 2
        x = x + (next_sigma - sigma_hat) * derivative
    return x


def sample_dpm_solver_2m(
    denoise: Denoiser, x: torch.Tensor, sigmas: Sequence[float], rngs: Sequence[torch.Generator], churn: float
) -> torch.Tensor:
    """DPM-Solver++(2M) of Lu et al. (2022): second order, with one denoiser call per step.

    A `churn` of 0 solves the ODE, and 1 the SDE.
    """
    previous_x0: torch.Tensor | None = None
    previous_step_size = 0.0
    for sigma, next_sigma in pairwise(sigmas):
        predicted_x0 = denoise(x, sigma)
        step_size = math.log(sigma / next_sigma)
        extrapolated_x0 = predicted_x0
        if previous_x0 is not None:
            extrapolated_x0 = predicted_x0 + (predicted_x0 - previous_x0) * step_size / (2 * previous_step_size)
        x = extrapolated_x0.lerp(x, math.exp(-step_size * (1 + churn)))
        if churn:
            x = x + sample_noise(rngs, x) * next_sigma * math.sqrt(-math.expm1(-2 * churn * step_size))
        previous_x0 = predicted_x0
        previous_step_size = step_size
    return denoise(x, sigmas[-1])
