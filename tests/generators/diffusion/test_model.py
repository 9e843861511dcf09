import math

import pytest
import torch
from diffusers import DDPMScheduler
from torch import nn

from endosynth.generators.diffusion.model import DiffusionModel, TrainingBatch, compute_p2_weight
from endosynth.generators.diffusion.networks import Conditioning
from endosynth.generators.diffusion.preconditioning import ScalarPreconditioning
from endosynth.generators.diffusion.settings import StageSettings
from endosynth.generators.nn.samplers import get_cosine_sigmas, sample_noise
from endosynth.training.rng import create_rng


class StubNetwork(nn.Module):
    """Returns `scale` times the sum of its input and its condition, and records the conditioning."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.recorded_conditioning = []

    def forward(self, x, noise_level, conditioning):
        self.recorded_conditioning.append(conditioning)
        return (x + conditioning.vector[:, :1]) * self.scale


def create_model(network_scale=0.0, **overrides):
    settings = StageSettings(**overrides)
    return DiffusionModel(StubNetwork(network_scale), ScalarPreconditioning(settings), settings)


def sample_gaussian_batch(rngs):
    clean = sample_noise(rngs, torch.empty(1, 64)) / 2
    return TrainingBatch(clean, Conditioning(torch.ones(len(rngs), 1)), loss_weights=torch.ones(()))


def test_p2_weight_follows_signal_to_noise_ratio():
    signal = DDPMScheduler(1000, beta_schedule="squaredcos_cap_v2").alphas_cumprod
    expected = (1 + signal / (1 - signal)) ** -0.5
    assert torch.allclose(compute_p2_weight(get_cosine_sigmas(1000), gamma=0.5, k=1), expected, rtol=1e-3)
    # A network that outputs zero has the noise itself as its error, whose mean square is 1.
    loss = create_model(prediction="noise", p2_gamma=0.5).compute_loss(sample_gaussian_batch, 0, 500)
    assert loss.item() == pytest.approx(expected.mean().item(), rel=0.03)


def test_l1_loss_of_zero_network_is_mean_absolute_noise():
    loss = create_model(prediction="noise", loss="l1").compute_loss(sample_gaussian_batch, 0, 500)
    assert loss.item() == pytest.approx(math.sqrt(2 / math.pi), rel=0.03)


def test_edm_training_noise_levels_are_log_normal():
    model = create_model(prediction="edm", schedule="edm")
    log_levels = model.get_training_noise_levels((torch.arange(2000) + 0.5) / 2000).log()
    assert (log_levels.mean().item(), log_levels.std().item()) == pytest.approx((-1.2, 1.2), abs=0.01)


def test_edm_loss_of_zero_network_is_one():
    model = create_model(prediction="edm", schedule="edm")
    assert model.compute_loss(sample_gaussian_batch, 0, 500).item() == pytest.approx(1, rel=0.03)


def test_loss_is_mean_of_batch_slices():
    model = create_model(0.3, prediction="edm", condition_dropout=0.1)
    expected = model.compute_loss(sample_gaussian_batch, 0, 600).item()
    halves = [model.compute_loss(sample_gaussian_batch, 0, 600, half).item() for half in (slice(300), slice(300, None))]
    assert sum(halves) / 2 == pytest.approx(expected, rel=1e-5)


def test_condition_dropout_drops_given_fraction():
    model = create_model(0.3, prediction="edm", condition_dropout=0.1)
    model.compute_loss(sample_gaussian_batch, 0, 600)
    assert model.network.recorded_conditioning[0].vector.mean().item() == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(("condition_dropout", "expected"), [(0.1, [5, 10]), (0, [1, 2])])
def test_guidance_extrapolates_only_with_condition_dropout(condition_dropout, expected):
    model = create_model(1, prediction="clean", condition_dropout=condition_dropout)
    denoise = model.create_denoiser(Conditioning(torch.tensor([[1.0], [2.0]])), guidance=5)
    assert denoise(torch.zeros(2, 3), 1.0)[:, 0].tolist() == expected


def test_dpm_solver_keeps_variance_that_ddpm_sampler_loses():
    """The zero network is the exact denoiser of Gaussian data, here with the low contrast of fine texture."""

    def sample_relative_variance(sampler):
        edm = {"sigma_data": 0.05, "sigma_min": 0.002, "sigma_max": 40}
        model = create_model(prediction="edm", edm=edm, sampler=sampler, sampling_steps=48)
        denoise = model.create_denoiser(Conditioning(torch.ones(1, 1)))
        return model.sample(denoise, torch.zeros(1, 10_000), [create_rng(0)]).var().item() / 0.05**2

    assert sample_relative_variance("schedule") < 0.6
    assert sample_relative_variance("dpm-solver") == pytest.approx(1, abs=0.1)
