"""Masking all images of a study with one outline, so that the shape of the border does not identify the class.

The outline is the region that the fields of view (FOV) of nearly all images of every class cover. A strict
intersection would shrink with every added image, and dropping the images with an unusual FOV would curate the sample.
The remaining gaps are filled by mirroring, and the same regions are filled in every class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from endosynth.errors import InputError
from endosynth.imaging.field_of_view import detect_field_of_view, get_bounding_window

_BLACK_THRESHOLD = 4  # of 255, in the brightest channel
_EDGE_MARGIN = 3  # pixels at the edge of a FOV that resampling and compression blend with the border
_MAX_SHIFT_FRACTION = 0.06  # of the longer side
_ALIGNMENT_PASSES = 2
_MAX_GAP_RATE = 0.1  # the fraction of a class's images that may lack any one pixel of the outline
_MAX_SHARED_GAP_FRACTION = 0.5  # of the outline
_MIN_VISIBLE_FRACTION = 0.1  # of the median FOV area
_CORNER_DIAMETER_FRACTION = 0.08  # of the longer side


@dataclass(frozen=True)
class OutlinedImages:
    images: list[np.ndarray]  # uint8 (height, width, 3), all of one shape and black outside the outline
    filled_fractions: list[float]  # for each image, the fraction of the outline that is mirrored
    visible_fraction: float  # the median fraction of an image's FOV that is inside the outline


def detect_tissue_mask(frame: np.ndarray) -> np.ndarray:
    """Return the FOV of a uint8 (height, width, 3) frame as a bool mask, without any black region at its edge."""
    is_black = np.pad(frame.max(axis=2) <= _BLACK_THRESHOLD, 1, constant_values=True)
    _, components = cv2.connectedComponents(is_black.astype(np.uint8))
    is_border = (components == components[0, 0])[1:-1, 1:-1]  # includes scope-position insets with rounded corners
    return detect_field_of_view(frame) & ~is_border


def apply_common_outline(
    frames: Sequence[np.ndarray], fov_masks: Sequence[np.ndarray], classes: Sequence[str]
) -> OutlinedImages:
    """Mask `frames` with one outline. They are moved by whole pixels and never resampled.

    `classes` has the class of each frame. All classes must have the same number of frames.
    """
    indices_by_class = [np.flatnonzero(np.array(classes) == name) for name in sorted(set(classes))]
    long_side = max(max(frame.shape[:2]) for frame in frames)
    canvas_size = long_side + 2 * round(_MAX_SHIFT_FRACTION * long_side)
    interiors = [_erode_edge(fov_mask) for fov_mask in fov_masks]
    offsets = _align_masks(interiors, canvas_size)
    masks = [_paste_on_canvas(mask, offset, canvas_size) for mask, offset in zip(interiors, offsets, strict=True)]
    outline = _compute_outline(masks, indices_by_class, long_side)
    median_area = np.median([fov_mask.sum() for fov_mask in fov_masks])
    visible_fraction = float(outline.sum() / max(median_area, 1))
    if visible_fraction < _MIN_VISIBLE_FRACTION:
        raise InputError(
            f"The fields of view of the real and generated images have only {visible_fraction:.0%} of their area in "
            "common, which is too little to show to readers. Check that the images are not mostly black."
        )

    window = get_bounding_window(outline)
    gaps = _equalize_gaps([outline & ~mask for mask in masks], indices_by_class, int(outline.sum()))
    images = []
    for frame, mask, gap, offset in zip(frames, masks, gaps, offsets, strict=True):
        canvas = _fill_by_mirroring(_paste_on_canvas(frame, offset, canvas_size), gap, mask & ~gap)
        images.append((canvas * outline[..., None])[window])
    filled_fractions = [float(gap.sum() / outline.sum()) for gap in gaps]
    return OutlinedImages(images, filled_fractions, min(1.0, visible_fraction))


def measure_gap(mask: np.ndarray, target_mask: np.ndarray) -> float:
    """Return the fraction of `target_mask` that `mask` does not cover when their centers coincide."""
    canvas_size = max(*mask.shape, *target_mask.shape)
    mask, target_mask = (
        _paste_on_canvas(each, _get_centered_offset(each, canvas_size), canvas_size) for each in (mask, target_mask)
    )
    return float((target_mask & ~mask).sum() / max(target_mask.sum(), 1))


def _get_centered_offset(mask: np.ndarray, canvas_size: int) -> np.ndarray:
    return (canvas_size - np.array(mask.shape)) // 2


def _erode_edge(fov_mask: np.ndarray) -> np.ndarray:
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _EDGE_MARGIN + 1,) * 2)
    return cv2.erode(fov_mask.astype(np.uint8), kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0) > 0


def _paste_on_canvas(pixels: np.ndarray, offset: np.ndarray, canvas_size: int) -> np.ndarray:
    """Return a square canvas of zeros with `pixels` at `offset`, which is (top, left)."""
    top, left = offset
    canvas = np.zeros((canvas_size, canvas_size, *pixels.shape[2:]), pixels.dtype)
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas


def _compute_coverage(masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return float32 (height, width): the fraction of `masks` that cover each pixel."""
    return sum(masks, np.zeros(masks[0].shape, np.float32)) / len(masks)


def _align_masks(masks: Sequence[np.ndarray], canvas_size: int) -> list[np.ndarray]:
    """Return the (top, left) offset at which each mask best covers the pixels that most other masks cover."""
    centered_offsets = [_get_centered_offset(mask, canvas_size) for mask in masks]
    offsets = centered_offsets
    for _ in range(_ALIGNMENT_PASSES):
        pasted = [_paste_on_canvas(mask, offset, canvas_size) for mask, offset in zip(masks, offsets, strict=True)]
        weights = _compute_coverage(pasted) ** 8  # emphasizes the pixels that can become part of the outline
        offsets = []
        for mask, centered_offset in zip(masks, centered_offsets, strict=True):
            overlaps = cv2.matchTemplate(weights, mask.astype(np.float32), cv2.TM_CCORR)
            # Among the offsets that tie for the best overlap, choose the one nearest to the centered offset.
            candidates = np.argwhere(overlaps >= overlaps.max() - 0.5)
            offsets.append(candidates[np.abs(candidates - centered_offset).sum(axis=1).argmin()])
    return offsets


def _compute_outline(masks: Sequence[np.ndarray], indices_by_class: Sequence[np.ndarray], long_side: int) -> np.ndarray:
    outline = np.ones_like(masks[0])
    for indices in indices_by_class:
        max_gap_count = max(1, round(_MAX_GAP_RATE * len(indices))) if len(indices) > 2 else 0
        gap_counts = sum((~masks[index] for index in indices), np.zeros(outline.shape, int))
        outline &= gap_counts <= max_gap_count
    # A morphological opening with a disk of odd diameter rounds the corners and removes thin parts.
    diameter = 2 * round(_CORNER_DIAMETER_FRACTION * long_side / 2) + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    return cv2.morphologyEx(outline.astype(np.uint8), cv2.MORPH_OPEN, kernel) > 0


def _equalize_gaps(
    gaps: Sequence[np.ndarray], indices_by_class: Sequence[np.ndarray], outline_area: int
) -> list[np.ndarray]:
    """Give the images with the k-th largest gap of each class the union of their gaps, so that filling is no cue."""
    areas = np.array([gap.sum() for gap in gaps])
    rankings = [indices[np.argsort(areas[indices], kind="stable")] for indices in indices_by_class]
    equalized = list(gaps)
    for matched_indices in zip(*rankings, strict=True):
        union = np.any([gaps[index] for index in matched_indices], axis=0)
        # A mostly black image must not erase the images that it is matched with.
        if areas[list(matched_indices)].max() < _MAX_SHARED_GAP_FRACTION * outline_area:
            for index in matched_indices:
                equalized[index] = union
    return equalized


def _fill_by_mirroring(image: np.ndarray, gap: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Fill `gap` by reflection about the nearest valid pixel. Unlike inpainting, this leaves no smooth patch."""
    if not gap.any() or not is_valid.any():
        return image
    nearest = ndimage.distance_transform_edt(~is_valid, return_distances=False, return_indices=True)
    # The reflection of a gap pixel p about its nearest valid pixel q is 2q - p.
    rows, columns = np.clip(2 * nearest[:, gap] - np.array(np.nonzero(gap)), 0, len(image) - 1)
    filled = image.copy()
    filled[gap] = image[nearest[0, rows, columns], nearest[1, rows, columns]]  # a reflection can be invalid too
    return filled
