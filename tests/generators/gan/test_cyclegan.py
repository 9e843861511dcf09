from dataclasses import replace

import numpy as np
import pytest
import torch

from endosynth.errors import InputError
from endosynth.generators.gan import cyclegan
from endosynth.generators.gan.cyclegan import ImagePool
from endosynth.training.rng import create_rng

COLORS = {"pale": (230, 190, 150), "red": (200, 70, 70)}


class BlendingTranslator(torch.nn.Module):
    """A stub translator that interpolates its input toward a fixed real image."""

    def __init__(self, target_image, weight):
        super().__init__()
        self.target_image = torch.from_numpy(target_image).permute(2, 0, 1) / 127.5 - 1
        self.weight = weight

    def forward(self, images):
        return images.lerp(self.target_image, self.weight)


def stub_translators(generator, dataset, weight):
    """Make each translator move an image by `weight` toward a real image of the other domain."""
    generator.network = torch.nn.ModuleList(BlendingTranslator(dataset.read_image(index), weight) for index in (1, 0))


@pytest.fixture(scope="module")
def dataset(write_toy_dataset):
    return write_toy_dataset(COLORS | {"dark": (90, 50, 50)}, {"pale": (150, 150, 100), "red": (150, 60, 60)})


@pytest.fixture(scope="module")
def class_translator(dataset, fit_generator):
    generator, _, _ = fit_generator("cyclegan", dataset, {"between": ("red", "pale"), "carry_masks": True}, "tiny")
    return generator


@pytest.mark.slow
def test_cyclegan_translates_between_centers_in_both_directions_with_masks(write_toy_dataset, fit_generator):
    dataset = write_toy_dataset(COLORS, {"spot": (120, 40, 120)})
    dataset = replace(dataset, table=dataset.table.assign(label="red"))
    overrides = {
        "size": 32,
        "column": "centre",
        "width": 8,
        "residual_blocks": 1,
        "critic_width": 8,
        "training": {"steps": 100, "learning_rate": 2e-3},
    }
    generator, _, _ = fit_generator("cyclegan", dataset, overrides)
    green_by_center = [
        np.mean([dataset.read_image(index)[..., 1] for index in range(center, 24, 2)]) for center in (0, 1)
    ]
    results = [generator.transform(dataset, None, create_rng(seed)) for seed in range(12)]
    assert {result.operations for result in results} == {"translate a to b", "translate b to a"}
    for result in results:
        (index,) = result.source_indices
        source_center = index % 2
        green = result.image[1:-1, 1:-1, 1].mean()
        assert abs(green - green_by_center[1 - source_center]) < abs(green - green_by_center[source_center])
        assert np.array_equal(result.mask, dataset.read_mask(index))
        assert result.labels == dataset.get_values("label")[index]
        red = result.image[..., 0]
        assert red[result.mask > 0].mean() < red[result.mask == 0].mean()  # the spot is still under its mask


@pytest.mark.slow
def test_transform_keeps_label_and_mask_of_unchanged_image(dataset, class_translator):
    stub_translators(class_translator, dataset, weight=0)
    for seed, label in enumerate(["red", "pale", "red", "pale", None, None]):
        result = class_translator.transform(dataset, label, create_rng(seed))
        (index,) = result.source_indices
        assert result.labels == dataset.get_values("label")[index]
        assert label is None or label in result.labels
        assert np.array_equal(result.mask, dataset.read_mask(index))
        assert f"still {result.labels[0]}" in result.operations


@pytest.mark.slow
def test_transform_rejects_label_outside_both_domains(dataset, class_translator):
    assert set(class_translator.get_available_labels()) == {"pale", "red"}
    with pytest.raises(InputError, match="cannot generate 'dark'"):
        class_translator.transform(dataset, "dark", create_rng(0))


@pytest.mark.slow
def test_transform_relabels_image_and_mask_after_class_change(dataset, class_translator):
    stub_translators(class_translator, dataset, weight=1)
    for seed in range(4):
        result = class_translator.transform(dataset, "red", create_rng(seed))
        (index,) = result.source_indices
        assert result.labels == ["red"]
        assert dataset.get_values("label")[index] == ["pale"]
        assert np.array_equal(result.mask, 2 * (dataset.read_mask(index) > 0))


@pytest.mark.slow
def test_transform_fails_if_all_translations_are_ambiguous(dataset, class_translator, monkeypatch):
    monkeypatch.setattr(cyclegan, "_MAX_ATTEMPTS", 6)
    stub_translators(class_translator, dataset, weight=0.55)
    with pytest.raises(InputError, match=r"ambiguous.*Train for longer"):
        class_translator.transform(dataset, "red", create_rng(0))


@pytest.mark.slow
def test_transform_between_centers_rejects_class_change(write_toy_dataset, fit_generator, monkeypatch):
    dataset = write_toy_dataset(COLORS)
    generator, _, _ = fit_generator("cyclegan", dataset, {"column": "centre"}, "tiny")
    monkeypatch.setattr(cyclegan, "_MAX_ATTEMPTS", 6)
    stub_translators(generator, dataset, weight=0)
    assert generator.transform(dataset, "red", create_rng(0)).labels == ["red"]
    stub_translators(generator, dataset, weight=1)
    with pytest.raises(InputError, match=r"ambiguous.*two centers"):
        generator.transform(dataset, "red", create_rng(0))


def test_image_pool_replays_about_half_of_images_once_full():
    pool = ImagePool(capacity=10, image_size=1)
    rng = create_rng(0)
    steps = torch.arange(210.0)
    outputs = torch.stack([pool(step.expand(1, 3, 1, 1), rng)[0, 0, 0, 0] for step in steps])
    assert torch.equal(outputs[:10], steps[:10])
    assert (outputs <= steps).all()
    assert 80 < (outputs < steps).sum() < 120
