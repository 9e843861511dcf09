import numpy as np

from endosynth.imaging.components import find_largest_components


def test_components_have_frame_coordinates_and_decreasing_area():
    mask = np.zeros((20, 30), bool)
    mask[2, 3] = True
    mask[5:7, 8:11] = True
    mask[12:18, 20:24] = True
    components = find_largest_components(mask, 2)
    assert [(left, top, part.shape) for left, top, part in components] == [(20, 12, (6, 4)), (8, 5, (2, 3))]


def test_empty_mask_has_no_components():
    assert find_largest_components(np.zeros((4, 4), np.uint8), 3) == []
