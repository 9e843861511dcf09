import pytest
import torch

from endosynth.generators.nn.samplers import get_karras_sigmas, sample_dpm_solver_2m
from endosynth.training.rng import create_rng


@pytest.mark.parametrize("churn", [0, 1])
def test_dpm_solver_samples_the_distribution_of_its_denoiser(churn):
    mean = 3
    std = 0.5

    def denoise_gaussian(x, sigma):
        return mean + (x - mean) * std**2 / (std**2 + sigma**2)

    rngs = [create_rng(0)]
    noisy = torch.randn(1, 50_000, generator=rngs[0]) * 40 + mean
    samples = sample_dpm_solver_2m(denoise_gaussian, noisy, get_karras_sigmas(30, 40, 0.01), rngs, churn)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((mean, std), abs=0.02)
