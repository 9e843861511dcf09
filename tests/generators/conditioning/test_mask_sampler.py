import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endosynth.generators.conditioning.bank import compress_label_map
from endosynth.generators.conditioning.mask_sampler import MaskSampler
from endosynth.generators.conditioning.masks import (
    OUTSIDE_FOV,
    compute_centroid,
    compute_foreground_fraction,
    get_class_ids,
    get_foreground,
)
from endosynth.training.rng import create_rng

FOV_MASK = cv2.circle(np.zeros((80, 96), np.uint8), (48, 40), 46, 1, -1) > 0


def make_label_map(*ellipses):
    """Each ellipse is (center, axes, angle, class ID)."""
    class_ids = np.zeros(FOV_MASK.shape, np.uint8)
    for center, axes, angle, class_id in ellipses:
        cv2.ellipse(class_ids, center, axes, angle, 0, 360, class_id, -1)
    return np.where(FOV_MASK, class_ids, OUTSIDE_FOV).astype(np.uint8)


def make_random_label_maps(count, seed):
    rng = np.random.default_rng(seed)
    return [
        make_label_map((rng.integers(20, [77, 61]).tolist(), rng.integers(8, 30, 2).tolist(), rng.uniform(0, 180), 1))
        for _ in range(count)
    ]


def make_sampler(label_maps):
    return MaskSampler([compress_label_map(label_map) for label_map in label_maps])


def compute_nearest_iou(label_map, references):
    foreground = get_foreground(label_map)
    others = get_foreground(np.array(references))
    return ((foreground & others).sum((1, 2)) / (foreground | others).sum((1, 2))).max()


TRAINING_MAPS = make_random_label_maps(40, seed=0)
SAMPLER = make_sampler(TRAINING_MAPS)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "is_independent"), [("sample_blended", True), ("sample_moved", False)])
def test_only_blended_masks_are_as_close_to_held_out_masks_as_to_training_masks(method, is_independent):
    halves = (TRAINING_MAPS, make_random_label_maps(40, seed=1))
    differences = []
    for train, held_out in (halves, halves[::-1]):
        sample = getattr(make_sampler(train), method)
        for index in range(120):
            label_map = sample(index % 40, create_rng(index))
            differences.append(compute_nearest_iou(label_map, train) - compute_nearest_iou(label_map, held_out))
    assert (np.mean(differences) < 0.025) == is_independent


@given(st.floats(0.002, 0.6), st.floats(0.005, 0.2), st.integers(0, 10**6))
def test_blended_mask_area_is_in_range(min_area, width, seed):
    area_range = (min_area, min_area + width)
    indices = SAMPLER.filter_by_area(range(40), area_range)
    label_map = SAMPLER.sample_blended(indices[seed % len(indices)], create_rng(seed), area_range)
    assert area_range[0] <= compute_foreground_fraction(label_map) <= area_range[1]


def test_blended_lesion_is_inside_free_area_and_in_range():
    free_area = FOV_MASK & (np.arange(96) > 30)
    lesion = SAMPLER.sample_blended_lesion(FOV_MASK, free_area, range(40), create_rng(0), (0.01, 0.02))
    assert not lesion.class_ids[~free_area].any()
    assert 0.01 <= np.count_nonzero(lesion.class_ids) / FOV_MASK.sum() <= 0.02


@given(st.integers(0, 10**6))
def test_blended_mask_keeps_every_class(seed):
    source = make_label_map(((30, 40), (12, 9), 0, 1), ((66, 30), (4, 3), 0, 2))
    assert get_class_ids(make_sampler([source]).sample_blended(0, create_rng(seed))) == {1, 2}


@pytest.mark.parametrize("foreground", [np.s_[:, :], np.s_[40, 48], np.s_[::6, ::6]], ids=["all", "pixel", "specks"])
def test_blended_mask_handles_extreme_foreground(foreground):
    source = np.zeros((80, 96), np.uint8)
    source[foreground] = 1
    area = make_sampler([source, *TRAINING_MAPS[:5]]).sample_blended(0, create_rng(0)).sum()
    assert area == pytest.approx(source.sum(), rel=0.5)


def test_blended_mask_stays_on_the_side_that_its_class_prefers():
    sampler = make_sampler([make_label_map(((center_x, 10), (25, 14), 0, 1)) for center_x in range(38, 60, 3)])
    assert all(compute_centroid(sampler.sample_blended(0, create_rng(seed)))[1] < 0.4 for seed in range(20))


def test_blended_mask_keeps_position_on_request():
    sampler = make_sampler([make_label_map(((20, 40), (8, 8), 0, 1))])
    for keep_position in (True, False):
        label_maps = [sampler.sample_blended(0, create_rng(seed), keep_position=keep_position) for seed in range(20)]
        assert all(compute_centroid(label_map)[0] < 0.4 for label_map in label_maps) == keep_position
