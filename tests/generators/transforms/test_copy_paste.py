from dataclasses import replace

import cv2
import numpy as np
import pytest

from endosynth.errors import InputError
from endosynth.generators.transforms.blending import LesionPatch
from endosynth.training.rng import create_rng


@pytest.fixture(scope="module")
def train_split(phantom):
    return phantom.split("train")


@pytest.fixture(scope="module")
def generator(train_split, fit_generator):
    return fit_generator("copy-paste", train_split, {"size": 96, "hosts": 3})[0]


def test_blend_matches_background_lighting_and_keeps_lesion_contrast():
    class_ids = cv2.circle(np.zeros((96, 96), np.uint8), (48, 48), 20, 1, -1)
    # With the logarithm's offset of 12, the lesion is 1.5 times as red as its surroundings.
    source = np.where(class_ids[..., None], (168, 68, 48), (108, 68, 48)).astype(np.uint8)
    patch = LesionPatch.extract(source, class_ids, class_ids == 0, np.eye(2), 0.3)
    height, width = patch.class_ids.shape
    background = (np.linspace(0.7, 1.1, width)[:, None] * np.ones((height, 1, 1)) * (130, 120, 40)).round()
    blended = patch.blend_into(background.astype(np.uint8))
    assert np.abs(blended - background)[patch.class_ids == 0].max() <= 3  # no seam
    ratios = ((blended + 12.0) / (background + 12))[patch.class_ids > 0]
    assert np.abs(ratios / (1.5, 1, 1) - 1).max() < 0.08


@pytest.mark.slow
def test_copy_paste_adds_one_masked_lesion_from_another_patient(generator, train_split):
    groups = train_split.table["group"]
    for seed in range(8):
        sample = generator.transform(train_split, "polyp", create_rng(seed))
        target_index, source_index = sample.source_indices
        assert groups.iat[target_index] != groups.iat[source_index]
        assert sample.labels == ["polyp"]
        old_lesion = train_split.read_mask(target_index) > 0
        new_lesion = (sample.mask > 0) & ~old_lesion
        is_changed = (sample.image != train_split.read_image(target_index)).any(2)
        assert sample.mask.max() == 1
        assert sample.mask[old_lesion].all()
        assert not is_changed[old_lesion].any()
        assert is_changed[new_lesion].mean() > 0.9
        assert 0.5 < new_lesion.sum() / train_split.read_mask(source_index).sum() < 1.8
        assert not is_changed[cv2.dilate(new_lesion.astype(np.uint8), np.ones((21, 21))) == 0].any()


@pytest.mark.slow
def test_copy_paste_offers_only_labels_with_lesions(generator, train_split):
    assert generator.get_available_labels() == ("polyp",)
    with pytest.raises(InputError, match="No lesion labeled 'healthy'"):
        generator.transform(train_split, "healthy", create_rng(0))


@pytest.mark.slow
def test_copy_paste_prefers_tissue_similar_to_source(write_toy_dataset, fit_generator):
    dataset = write_toy_dataset({"pale": (230, 190, 150), "red": (200, 70, 70)}, {"spot": (220, 40, 250)})
    dataset = replace(dataset, table=dataset.table.assign(label="pale"))
    generator, _, _ = fit_generator("copy-paste", dataset, {"size": 96, "hosts": 12, "zoom": 1})
    pairs = [generator.transform(dataset, None, create_rng(seed)).source_indices for seed in range(10)]
    assert sum(target % 2 == source % 2 for target, source in pairs) >= 9  # the colors alternate


def test_copy_paste_rejects_data_with_only_clipped_lesions(write_corner_lesion, fit_generator):
    with pytest.raises(InputError, match="do not touch the edge of the field of view"):
        fit_generator("copy-paste", write_corner_lesion(lesion_size=12), {"size": 64})
