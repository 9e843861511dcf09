"""Training behavior that the GAN generators share."""

import pytest
import torch

from endosynth.generators.registry import build_generator
from endosynth.training.rng import create_rng

pytestmark = pytest.mark.slow

COLORS = {"pale": (230, 190, 150), "red": (200, 70, 70)}


@pytest.fixture(scope="module")
def two_color_dataset(write_toy_dataset):
    return write_toy_dataset(COLORS)


def sample_images(generator, data):
    conditions = data.sample_conditions(torch.arange(len(data)), create_rng(0))
    return generator.sample(conditions, [create_rng(index) for index in range(len(data))])


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("pggan", {"size": 16, "latent_dim": 16, "max_width": 16, "training": {"steps": 200, "learning_rate": 0.01}}),
        ("dcgan", {"size": 16, "whiten_colors": False, "training": {"steps": 120, "learning_rate": 1e-3}}),
    ],
)
def test_gan_learns_class_colors_and_lighting(name, overrides, two_color_dataset, fit_generator, compute_color_error):
    generator, data, _ = fit_generator(name, two_color_dataset, overrides)
    images = sample_images(generator, data)
    untrained_images = sample_images(build_generator(generator.settings, generator.conditioning, 0), data)
    errors = compute_color_error(images, data.images)
    other_class_errors = compute_color_error(images, data.images.roll(1, 0))
    assert errors.mean() < compute_color_error(untrained_images, data.images).mean() / 2
    assert (errors < other_class_errors).float().mean() > 0.9
    assert images[:, :, 2:6].float().mean() > 1.1 * images[:, :, -6:-2].float().mean()  # the top is brighter


def test_dcgan_trains_each_network_on_one_class_only(write_toy_dataset, two_color_dataset, fit_generator):
    recolored_dataset = write_toy_dataset(COLORS | {"red": (90, 90, 200)})
    original, _, _ = fit_generator("dcgan", two_color_dataset, {}, "tiny")
    recolored, _, _ = fit_generator("dcgan", recolored_dataset, {}, "tiny")
    has_equal_weights = [
        all(map(torch.equal, first.parameters(), second.parameters()))
        for first, second in zip(original.network, recolored.network, strict=True)
    ]
    assert has_equal_weights == [True, False]


@pytest.mark.parametrize(("name", "size"), [("pggan", 512), ("dcgan", 224), ("cyclegan", 64)])
def test_paper_preset_trains_one_step(name, size, two_color_dataset, fit_generator):
    overrides = {"training": {"steps": 1, "batch": 1}}
    dataset = two_color_dataset.select([0])
    if name == "pggan":  # test_pggan.py checks the paper's widths, with which this step takes half a minute
        overrides["width"] = 4
    if name == "cyclegan":  # its networks do not depend on the size, so a small one suffices
        overrides["size"] = size
        dataset = two_color_dataset.select([0, 1])
    generator, data, histories = fit_generator(name, dataset, overrides, "paper")
    untrained = build_generator(generator.settings, generator.conditioning, 0)
    assert data.images.shape[-1] == size
    assert len(histories["training"].losses) == 2
    assert not torch.equal(next(generator.parameters()), next(untrained.parameters()))
    if name == "pggan":
        assert generator.network.depth == 7
