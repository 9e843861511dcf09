"""Resizing between the field of view and a full square, since a checkpoint cannot be conditioned on a field of view."""

import torch
from torch.nn import functional as F

from endosynth.generators.conditioning.masks import OUTSIDE_FOV


def stretch_fov_to_square(images: torch.Tensor, label_maps: torch.Tensor) -> torch.Tensor:
    """Stretch the bounding box of each field of view to the full size: uint8 (n, 3, size, size) -> float in 0..1."""
    squares = []
    for image, label_map in zip(images, label_maps, strict=True):
        crop = image[:, *_get_fov_box(label_map)] / 255
        squares.append(_resize_bicubic(crop, label_map.shape))
    return torch.stack(squares)


def fit_square_to_fov(squares: torch.Tensor, label_maps: torch.Tensor) -> torch.Tensor:
    """Invert `stretch_fov_to_square`. The result is black outside the field of view."""
    images = torch.zeros_like(squares)
    for image, square, label_map in zip(images, squares, label_maps, strict=True):
        crop = image[:, *_get_fov_box(label_map)]
        crop.copy_(_resize_bicubic(square, crop.shape[1:]))
    return (images * 255).round().byte() * (label_maps != OUTSIDE_FOV)[:, None]


def _get_fov_box(label_map: torch.Tensor) -> list[slice]:
    """Return the row and column slices of the field of view's bounding box."""
    coordinates = (label_map != OUTSIDE_FOV).nonzero()
    return [slice(int(axis.min()), int(axis.max()) + 1) for axis in coordinates.T]


def _resize_bicubic(image: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return F.interpolate(image[None], tuple(shape), mode="bicubic", antialias=True)[0].clamp(0, 1)
