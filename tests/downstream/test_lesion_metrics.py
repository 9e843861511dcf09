import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from scipy.spatial.distance import cdist

from endosynth.downstream.lesion_metrics import compute_hd95, compute_lesion_results, summarize_lesion_results


@given(arrays(bool, (9, 12)), arrays(bool, (9, 12)))
def test_hd95_matches_all_pairs_distances(first, second):
    assume(first.any() and second.any())
    distances = cdist(*(np.argwhere(mask & ~ndimage.binary_erosion(mask)) for mask in (first, second)))
    expected = max(np.percentile(distances.min(axis), 95) for axis in (0, 1))
    assert compute_hd95(first, second) == pytest.approx(expected, abs=1e-4)


def test_missed_lesion_has_image_diagonal_as_hd95():
    ground_truth = np.pad(np.ones((10, 20), np.uint8), 10)
    assert compute_lesion_results(np.zeros_like(ground_truth), ground_truth, 2) == (50, 0, 1)


def test_empty_masks_have_zero_hd95():
    empty = np.zeros((8, 8), np.uint8)
    assert compute_lesion_results(empty, empty, 2) == (0, 0, 0)


def test_lesion_is_detected_if_half_is_covered_by_its_class():
    ground_truth = np.zeros((20, 60), np.uint8)
    predicted = ground_truth.copy()
    for left, covered_width, predicted_class in [(0, 5, 1), (15, 4, 1), (30, 10, 2)]:
        ground_truth[:10, left : left + 10] = 1
        predicted[:10, left : left + covered_width] = predicted_class
    ground_truth[18, 58] = 1  # too small to be a lesion
    assert compute_lesion_results(predicted, ground_truth, 3)[1:] == (1, 3)


def test_sensitivity_pools_lesions_over_frames():
    assert summarize_lesion_results(np.array([[2, 1, 1], [4, 0, 3]])) == {"hd95": 3, "lesion_sensitivity": 0.25}
