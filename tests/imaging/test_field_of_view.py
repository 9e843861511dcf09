import cv2
import numpy as np
import pytest

from endosynth.imaging.field_of_view import detect_field_of_view


def make_tissue(width, height):
    rng = np.random.default_rng(0)
    shading = cv2.resize(rng.uniform(0.55, 1.15, (9, 12)), (width, height), interpolation=cv2.INTER_CUBIC)
    return (shading[..., None] * (195, 110, 80)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("inset_color", [(0, 0, 0), (20, 170, 140)])
@pytest.mark.parametrize("step", [1, -1], ids=["upright", "rotated"])
def test_detect_field_of_view_includes_lumen_and_excludes_inset(inset_color, step):
    expected_mask = cv2.circle(np.zeros((256, 256), np.uint8), (128, 128), 140, 1, cv2.FILLED)
    expected_mask[:20] = 0
    expected_mask[236:] = 0
    image = make_tissue(256, 256) * expected_mask[..., None]
    cv2.circle(image, (225, 110), 40, (0, 0, 0), cv2.FILLED)  # a lumen that reaches the edge
    image[165:236, :85] = inset_color
    expected_mask[165:236, :85] = 0
    fov_mask = detect_field_of_view(np.ascontiguousarray(image[::step, ::step]))[::step, ::step]
    assert fov_mask[110, 225]
    assert not fov_mask[168:, :82].any()
    assert (fov_mask == expected_mask).mean() > 0.97


def test_detect_field_of_view_distinguishes_blue_instrument_from_inset():
    instrument = np.s_[14:21, 30:38]
    inset = np.s_[33:, :18]
    image = make_tissue(64, 48)
    image[instrument] = (40, 90, 170)
    image[inset] = (40, 90, 170)
    fov_mask = detect_field_of_view(image)
    assert fov_mask[instrument].all()
    assert not fov_mask[inset].any()
