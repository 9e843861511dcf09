import pytest
import torch

from endosynth.generators.nn.counter_noise import CounterNoise
from endosynth.training.rng import create_rng


def create_noise(indices):
    return CounterNoise.from_rngs([create_rng(index) for index in indices], torch.device("cpu"))


def test_counter_noise_is_independent_of_batch():
    batch = create_noise([0, 1, 2])
    single = create_noise([2])
    torch.testing.assert_close(batch.sample_normal((3, 5))[2:], single.sample_normal((3, 5)))
    torch.testing.assert_close(batch[2:].sample_normal((7,)), single.sample_normal((7,)))


def test_counter_noise_is_standard_normal():
    values = create_noise([0]).sample_normal((100_000,))[0].sort().values
    quantiles = torch.linspace(0, 1, len(values))
    assert (torch.special.ndtr(values) - quantiles).abs().max() < 1.63 / len(values) ** 0.5  # Kolmogorov-Smirnov, 1%


def test_counter_noise_is_uncorrelated_across_images_calls_and_positions():
    noise = create_noise(range(3))
    streams = torch.cat([noise.sample_normal((20_000,)), noise.sample_normal((20_000,))])
    streams = torch.cat([streams, streams.roll(1, 1), streams.roll(32, 1)])
    assert (streams.corrcoef() - torch.eye(len(streams))).abs().max() < 0.03


def test_counter_noise_keeps_values_that_saved_models_depend_on():
    assert create_noise([0]).sample_normal((3,))[0].tolist() == pytest.approx([-1.0813, -0.4377, -0.7998], abs=1e-4)
