import pytest
import torch
from diffusers import EDMEulerScheduler
from torch.nn import functional as F

from endosynth.generators.diffusion.preconditioning import (
    CONDITIONAL_MEAN_SIZE,
    ConditionalMeanRegressor,
    ScalarPreconditioning,
    SpectralPreconditioning,
)
from endosynth.generators.diffusion.settings import StageSettings
from endosynth.training.rng import create_rng


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=create_rng(seed))


def test_edm_preconditioning_matches_diffusers():
    scheduler = EDMEulerScheduler(sigma_min=0.002, sigma_max=80, sigma_data=0.5, rho=7)
    x = sample_normal(4, 5)
    sigma = torch.tensor([[0.01], [0.5], [3], [80]])
    expected = scheduler.precondition_outputs(x, scheduler.precondition_inputs(x, sigma).sin(), sigma)
    actual = ScalarPreconditioning(StageSettings(prediction="edm"))(torch.sin, x, sigma)
    assert torch.allclose(actual, expected, atol=1e-6)


def test_spectral_preconditioning_of_zero_network_is_wiener_filter():
    images = F.interpolate(sample_normal(256, 3, 4, 4), (16, 16), mode="bicubic").cumsum(1) / 4 + 0.3
    sigma = torch.full((1, 1, 1, 1), 0.5)
    preconditioning = SpectralPreconditioning(16)
    preconditioning.calibrate(images)
    denoised = preconditioning(torch.zeros_like, images + sample_normal(*images.shape, seed=1) * sigma, sigma)
    error = (denoised - images).square().mean().sqrt().item()
    assert error == pytest.approx(preconditioning.get_output_scale(sigma).item(), rel=0.03)
    single_variance_error = (1 / images.var() + 1 / 0.25).rsqrt()
    assert error < 0.5 * single_variance_error


def test_conditional_mean_contains_under_ten_percent_of_image_with_unique_prompt():
    images = sample_normal(20, 3, CONDITIONAL_MEAN_SIZE, CONDITIONAL_MEAN_SIZE)
    vectors = torch.eye(20) * 4
    regressor = ConditionalMeanRegressor(20)
    regressor.calibrate(vectors, images)
    assert torch.allclose(regressor(vectors, CONDITIONAL_MEAN_SIZE), (images - images.mean(0)) / 11, atol=1e-5)
