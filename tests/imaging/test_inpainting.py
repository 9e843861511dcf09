import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from endosynth.imaging.inpainting import inpaint_holes


@given(st.integers(0, 10_000))
def test_inpaint_holes_ignores_hole_content(seed):
    rng = np.random.default_rng(seed)
    image, noise = rng.integers(256, size=(2, 40, 50, 3), dtype=np.uint8)
    holes = rng.random((40, 50)) < 0.4
    fov_mask = np.ones((40, 50), bool)
    modified_image = np.where(holes[..., None], noise, image)
    assert (inpaint_holes(image, holes, fov_mask) == inpaint_holes(modified_image, holes, fov_mask)).all()


def test_inpaint_holes_treats_grayscale_like_a_channel():
    image = np.random.default_rng(0).integers(256, size=(60, 70, 3), dtype=np.uint8)
    holes = np.zeros((60, 70), bool)
    holes[25:35, 30:50] = True
    inpainted = inpaint_holes(image, holes, np.ones_like(holes))
    assert (inpainted[~holes] == image[~holes]).all()
    assert inpainted[holes].std() < image[holes].std() / 2
    assert (inpaint_holes(image[..., 1], holes, np.ones_like(holes)) == inpainted[..., 1]).all()
