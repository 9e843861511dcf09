import torch

from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.stable_diffusion.resizing import fit_square_to_fov, stretch_fov_to_square


def test_stretch_fov_to_square_removes_letterbox_and_is_invertible():
    label_maps = torch.full((1, 32, 32), OUTSIDE_FOV, dtype=torch.uint8)
    label_maps[:, 8:24] = 0
    images = (torch.arange(100, 164, 2).byte()[:, None] * (label_maps == 0))[:, None].repeat(1, 3, 1, 1)
    squares = stretch_fov_to_square(images, label_maps)
    assert squares.min() > 0.4
    assert (fit_square_to_fov(squares, label_maps).int() - images).abs().max() <= 1
