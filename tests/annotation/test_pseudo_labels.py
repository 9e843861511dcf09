import numpy as np
import pytest

from endosynth.annotation.pseudo_labels import create_confident_mask


@pytest.mark.parametrize(
    ("lesion_probability", "background_probability", "expected_area"),
    [(0.99, 0.0, 16), (0.6, 0.0, None), (0.99, 0.1, None), (0.3, 0.0, None), (0.01, 0.01, 0)],
)
def test_create_confident_mask(lesion_probability, background_probability, expected_area):
    foreground = np.full((16, 16), background_probability)
    foreground[4:8, 4:8] = lesion_probability
    mask = create_confident_mask(np.stack([1 - foreground, foreground]))
    assert (None if mask is None else mask.sum()) == expected_area
