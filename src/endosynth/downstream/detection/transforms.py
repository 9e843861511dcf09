"""Geometric transforms of padded boxes (n, boxes, 5): left, top, right and bottom in 0..1, and the class ID."""

from collections.abc import Sequence

import torch

_MIN_VISIBLE_FRACTION = 0.25  # of a box's area; an object that is cropped further counts as absent


def warp_boxes(boxes: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """Return the boxes of images that `warp_images` has resampled with `matrices` (n, 2, 3).

    A rotated box is that of its inscribed ellipse (Kalra et al., 2021), because the box of its corners is too large.
    """
    with torch.autocast(boxes.device.type, enabled=False):
        # `matrices` map output to input coordinates in -1..1, so boxes need their inverses.
        inverses = matrices[:, None, :, :2].inverse()
        translations = matrices[:, None, :, 2]
        centers = boxes[..., :2] + boxes[..., 2:4] - 1
        radii = boxes[..., 2:4] - boxes[..., :2]
        centers = (inverses * (centers - translations)[..., None, :]).sum(-1)
        radii = (inverses * radii[..., None, :]).norm(dim=-1)
    edges = ((torch.cat([centers - radii, centers + radii], -1) + 1) / 2).clamp(0, 1)
    visible_areas = (edges[..., 2:] - edges[..., :2]).prod(-1)
    is_visible = visible_areas > _MIN_VISIBLE_FRACTION * radii.prod(-1)
    return torch.cat([edges, boxes[..., 4:]], -1) * is_visible[..., None]


def flip_boxes(boxes: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """Return the boxes of `images.flip(axes)`, where axis -1 is horizontal and axis -2 is vertical."""
    left, top, right, bottom, class_ids = boxes.unbind(-1)
    if -1 in axes:
        left, right = 1 - right, 1 - left
    if -2 in axes:
        top, bottom = 1 - bottom, 1 - top
    return torch.stack([left, top, right, bottom, class_ids], -1)
