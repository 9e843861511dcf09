import numpy as np
import pytest
import torch

from endosynth.generators.gan.pggan import GrowthSchedule
from endosynth.generators.gan.progressive_networks import (
    EqualizedConv2d,
    MinibatchStdDev,
    ProgressiveNetwork,
    downsample_to_depth,
)
from endosynth.generators.registry import GENERATOR_SPECS, parse_generator_settings
from endosynth.training.rng import create_rng, seed_global_rng


def test_paper_schedule_grows_to_512_px_over_six_million_images():
    settings = parse_generator_settings({"name": "pggan", **GENERATOR_SPECS["pggan"].paper_settings})
    schedule = GrowthSchedule(settings)
    steps = settings.training.steps
    depths = np.array([schedule.get_depth(step / steps) for step in range(1, steps, 10)])
    assert (depths[0], depths[-1]) == (0, 7)
    assert 0 <= np.diff(depths).min() <= np.diff(depths).max() < 0.01
    assert schedule.widths == [512, 512, 512, 512, 256, 128, 64, 32]
    assert (schedule.batch_sizes[0], schedule.batch_sizes[-1]) == (512, 16)
    image_count = 10 * sum(schedule.batch_sizes[level] for level in np.ceil(depths).astype(int))
    assert image_count == pytest.approx(6e6, rel=0.01)


def test_new_level_fades_in_from_upsampled_previous_level():
    with seed_global_rng(0):
        network = ProgressiveNetwork(latent_dim=8, condition_dim=1, widths=[8, 8, 8])
        latents = torch.randn(2, 8)
        real = torch.rand(2, 3, 16, 16)

    def get_fake_images(depth):
        network.depth.fill_(depth)
        return network(latents, torch.ones(2, 1))

    def get_real_images(depth):
        return downsample_to_depth(real, depth)

    for get_images in (get_fake_images, get_real_images):
        upsampled = get_images(1).repeat_interleave(2, 2).repeat_interleave(2, 3)
        assert torch.allclose(get_images(1.25), upsampled.lerp(get_images(2), 0.25), atol=1e-5)
        assert not torch.allclose(upsampled, get_images(2), atol=0.01)


def test_equalized_conv_has_unit_weights_and_preserves_variance():
    with seed_global_rng(0):
        layer = EqualizedConv2d(64, 64, 3, gain=1)
        x = torch.randn(2, 64, 32, 32)
    assert layer.weight.std().item() == pytest.approx(1, rel=0.05)
    assert layer(x).std().item() == pytest.approx(1, rel=0.05)


def test_minibatch_std_dev_detects_collapsed_batch():
    varied = torch.randn(64, 4, 4, 4, generator=create_rng(0)) * 3
    collapsed = varied[:1].repeat(8, 1, 1, 1)
    assert MinibatchStdDev()(varied)[:, -1].mean().item() == pytest.approx(3, rel=0.05)
    assert MinibatchStdDev()(collapsed)[:, -1].max() < 1e-3
