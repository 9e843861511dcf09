import numpy as np

from endosynth.downstream.inference.overlays import (
    FALSE_NEGATIVE_COLOR,
    FALSE_POSITIVE_COLOR,
    TRUE_POSITIVE_COLOR,
    render_error_overlay,
)


def test_error_overlay_tints_each_error_type():
    predicted = np.array([[1, 0, 1, 0, 1]])
    ground_truth = np.array([[1, 1, 0, 0, 255]])
    overlay = render_error_overlay(np.zeros((1, 5, 3), np.uint8), predicted, ground_truth)
    expected_colors = [TRUE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR, FALSE_POSITIVE_COLOR, (0, 0, 0), (0, 0, 0)]
    assert np.allclose(overlay[0], 0.55 * np.array(expected_colors), atol=1)
