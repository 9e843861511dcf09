import pytest

from endosynth.generators.stable_diffusion.loss import sample_timesteps
from endosynth.training.rng import create_rng


# For a logit-normal distribution, the middle half has probability P(|z| < ln 3).
@pytest.mark.parametrize(("distribution", "expected"), [("uniform", 0.5), ("logit-normal", 0.728)])
def test_sample_timesteps_has_expected_mass_in_middle_half(distribution, expected):
    timesteps = sample_timesteps(20_000, 1000, distribution, create_rng(0))
    assert ((timesteps >= 250) & (timesteps < 750)).float().mean().item() == pytest.approx(expected, abs=0.01)
