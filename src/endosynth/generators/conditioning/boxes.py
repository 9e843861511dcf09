"""Bounding boxes as label maps, and new arrangements of boxes made by perturbing real ones."""

from collections.abc import Sequence

import numpy as np
import torch

from endosynth.generators.conditioning.masks import OUTSIDE_FOV, get_edge_zone
from endosynth.io.annotations import LabeledBox
from endosynth.training.augmentation import sample_symmetric_uniform

_MAX_ATTEMPTS = 30
_MAX_SHARED_SHIFT = 0.08  # the shift applied to all boxes together, as a fraction of the image size
_MAX_PER_BOX_SHIFT = 0.08
# The maximum factors by which a box is scaled, and stretched along one axis, in either direction.
_MAX_SCALE = 1.2
_MAX_STRETCH = 1.12
_BORDER_TOLERANCE = 0.015  # a side this close to the image border is attached to it
_COVERAGE_TOLERANCE = 0.1  # the allowed increase of a box's fraction outside the view, or under another box


def draw_boxes(outside_fov: np.ndarray, boxes: Sequence[LabeledBox], classes: Sequence[str]) -> np.ndarray:
    """Return a label map of filled boxes, smaller ones on top, in the shape of the boolean `outside_fov`.

    `classes` lists the class names by ID, background first. Boxes of other classes are omitted.
    """
    label_map = np.zeros(outside_fov.shape, np.uint8)
    for box in sorted(boxes, key=_compute_area, reverse=True):
        if box.label in classes[1:]:
            label_map[_get_window(box, label_map.shape)] = classes.index(box.label, 1)
    label_map[outside_fov] = OUTSIDE_FOV
    return label_map


def perturb_boxes(boxes: Sequence[LabeledBox], outside_fov: np.ndarray, rng: torch.Generator) -> list[LabeledBox]:
    """Shift and resize each box, and keep the arrangement plausible.

    A box that touches the edge of the view still does, since an instrument enters from there. No box moves out of the
    view or onto another one. A box for which no such position is found is unchanged.
    """
    edge_zone = get_edge_zone(outside_fov)
    shared_shift = sample_symmetric_uniform(rng, 2).numpy() * _MAX_SHARED_SHIFT
    perturbed = list(boxes)
    for index, box in enumerate(boxes):
        window = _get_window(box, outside_fov.shape)
        touches_edge = edge_zone[window].any()
        max_hidden_fraction = outside_fov[window].mean() + _COVERAGE_TOLERANCE
        max_overlaps = {
            other_index: _compute_overlap(box, other) + _COVERAGE_TOLERANCE
            for other_index, other in enumerate(boxes)
            if other_index != index
        }
        for _ in range(_MAX_ATTEMPTS):
            candidate = _jitter_box(box, shared_shift, rng)
            window = _get_window(candidate, outside_fov.shape)
            if (touches_edge and not edge_zone[window].any()) or outside_fov[window].mean() > max_hidden_fraction:
                continue
            if all(_compute_overlap(candidate, perturbed[other]) <= limit for other, limit in max_overlaps.items()):
                perturbed[index] = candidate
                break
    return perturbed


def _jitter_box(box: LabeledBox, shared_shift: np.ndarray, rng: torch.Generator) -> LabeledBox:
    """Return a randomly shifted and resized box inside the image. A side on the image border stays there."""
    shift_x, shift_y, scale, stretch = sample_symmetric_uniform(rng, 4).tolist()
    start = np.array([box.left, box.top])
    end = np.array([box.right, box.bottom])
    size = ((end - start) * _MAX_SCALE**scale * _MAX_STRETCH ** np.array([stretch, -stretch])).clip(max=1)
    center = (start + end) / 2 + shared_shift + np.array([shift_x, shift_y]) * _MAX_PER_BOX_SHIFT
    is_start_attached = start <= _BORDER_TOLERANCE
    is_end_attached = end >= 1 - _BORDER_TOLERANCE
    size[is_start_attached & is_end_attached] = 1
    new_start = (center - size / 2).clip(0, 1 - size)
    new_start = np.where(is_start_attached, 0, np.where(is_end_attached, 1 - size, new_start))
    return LabeledBox(box.label, *new_start.tolist(), *(new_start + size).clip(max=1).tolist())


def _get_window(box: LabeledBox, shape: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the rows and columns of `box` in an image of `shape`: at least one pixel."""
    height, width = shape
    top = min(max(round(box.top * height), 0), height - 1)
    left = min(max(round(box.left * width), 0), width - 1)
    return slice(top, max(round(box.bottom * height), top + 1)), slice(left, max(round(box.right * width), left + 1))


def _compute_area(box: LabeledBox) -> float:
    return (box.right - box.left) * (box.bottom - box.top)


def _compute_overlap(first: LabeledBox, second: LabeledBox) -> float:
    """Return the fraction of the smaller box that the intersection covers."""
    width = min(first.right, second.right) - max(first.left, second.left)
    height = min(first.bottom, second.bottom) - max(first.top, second.top)
    if width <= 0 or height <= 0:
        return 0.0
    return width * height / min(_compute_area(first), _compute_area(second))
