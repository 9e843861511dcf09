"""Detection of the field of view (FOV): the region of a frame that shows tissue, without the recorder's border."""

from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

_MAX_BORDER_BRIGHTNESS = 45
_OPENING_KERNEL = np.ones((5, 5), np.uint8)  # wider than the stroke of a letter at 256 px
_HALO_KERNEL = np.ones((9, 9), np.uint8)
_MIN_INSET_AREA = 144  # pixels; opening makes any smaller region rectangular, such as the shaft of an instrument
_MIN_FOV_FRACTION = 0.02  # of the frame; if the largest region is smaller, the FOV is the whole frame
_MIN_REGION_FRACTION = 0.08  # of the largest region's area
_MIN_BORDER_CONTRAST = 7  # gray levels above the border's brightness
_MIN_INSET_COLOR_EXCESS = 40  # gray levels by which green or blue exceeds red
_MIN_INSET_FRACTION = 0.005  # of the frame's area
_MAX_INSET_FRACTION = 0.3
_MIN_INSET_RECTANGULARITY = 0.9  # convex hull area divided by bounding box area
_MAX_INSET_DEVIATION = 5  # median absolute deviation, in gray levels
_MAX_GRAYSCALE_CHROMA = 20
_MAX_BORDER_CHROMA = 4


class _Rectangle(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def detect_field_of_view(image: np.ndarray, non_black_mask: np.ndarray | None = None) -> np.ndarray:
    """Return the FOV mask, bool (height, width), of a uint8 (height, width, 3) frame of about 256 px.

    The FOV of a lens is convex, so the mask is the convex hull of the non-black pixels, which includes a dark lumen.
    Rectangular insets, such as the display of the scope's position, are excluded. The frame may be letterboxed.
    `non_black_mask`, uint8 (height, width), replaces the result of `compute_non_black_mask`.

    Stored perceptual hashes depend on this function, so its results must not change.
    """
    non_black_mask = compute_non_black_mask(image) if non_black_mask is None else non_black_mask.copy()
    colored_insets = _detect_colored_insets(image)
    for inset in colored_insets:
        _clear_rectangle(non_black_mask, inset)
    fov_mask = _compute_convex_hull(non_black_mask)
    black_insets = _detect_black_insets(non_black_mask, cv2.boundingRect(fov_mask))
    for inset in colored_insets + black_insets:
        _clear_rectangle(fov_mask, inset)
    if not fov_mask.any():
        return np.ones(fov_mask.shape, bool)
    return fov_mask.view(bool)


def compute_non_black_hull(image: np.ndarray) -> np.ndarray:
    """Return the convex hull of the non-black pixels, bool (height, width): the FOV without inset detection."""
    return _compute_convex_hull(compute_non_black_mask(image)).view(bool)


def get_bounding_window(mask: np.ndarray) -> tuple[slice, slice]:
    """Return the row and column slices of the bounding box of a bool or uint8 mask; one pixel if the mask is empty."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return slice(top, top + max(height, 1)), slice(left, left + max(width, 1))


def compute_max_channel(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return cv2.max(cv2.max(red, green), blue)


def _compute_convex_hull(mask: np.ndarray) -> np.ndarray:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    max_area = max(areas, default=0)
    if max_area < _MIN_FOV_FRACTION * mask.size:
        return np.ones_like(mask)
    # A dark instrument or fold can split the FOV into regions. A logo in the border is much smaller than those.
    large_contours = [
        contour for contour, area in zip(contours, areas, strict=True) if area > _MIN_REGION_FRACTION * max_area
    ]
    return cv2.fillConvexPoly(np.zeros_like(mask), cv2.convexHull(np.concatenate(large_contours)), 1)


def _clear_rectangle(mask: np.ndarray, rectangle: _Rectangle) -> None:
    mask[max(rectangle.top, 0) : rectangle.bottom, max(rectangle.left, 0) : rectangle.right] = 0


def compute_non_black_mask(image: np.ndarray, is_excluded: np.ndarray | None = None) -> np.ndarray:
    """Return uint8 (height, width): 1 in regions that are brighter than the border and not in `is_excluded`."""
    red, green, blue = cv2.split(image)
    brightness = cv2.max(cv2.max(red, green), blue)
    chroma = cv2.subtract(brightness, cv2.min(cv2.min(red, green), blue))
    window = np.s_[:, :]
    if is_excluded is not None:
        brightness[is_excluded] = 0
        window = get_bounding_window(~is_excluded)  # a bar may cover two corners
    mask = brightness > _estimate_border_brightness(brightness[window]) + _MIN_BORDER_CONTRAST
    # JPEG spreads bright tissue a few pixels into the border, which would make the crop depend on the compression.
    mask &= brightness > cv2.dilate(brightness, _HALO_KERNEL) // 5
    if chroma.max() > _MAX_GRAYSCALE_CHROMA:  # in a color frame, the border is dark gray and dark tissue is tinted
        mask &= (chroma > _MAX_BORDER_CHROMA) | (brightness > _MAX_BORDER_BRIGHTNESS)
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, _OPENING_KERNEL)


def _estimate_border_brightness(brightness: np.ndarray) -> int:
    """Return the brightness of the second darkest corner if at least three corners are dark, and otherwise 0."""
    margin = min(2, min(brightness.shape) - 1)
    offsets = (margin, -1 - margin)
    corners = sorted(int(brightness[y, x]) for y in offsets for x in offsets)
    return corners[1] if corners[2] < _MAX_BORDER_BRIGHTNESS else 0


def _detect_colored_insets(image: np.ndarray) -> list[_Rectangle]:
    """Find uniform green or blue rectangles. Dye and narrow-band light are neither rectangular nor uniform."""
    red, green, blue = cv2.split(image)
    green_or_blue = cv2.max(green, blue)
    color_mask = (cv2.subtract(green_or_blue, red) > _MIN_INSET_COLOR_EXCESS).view(np.uint8)
    if cv2.countNonZero(color_mask) < _MIN_INSET_FRACTION * color_mask.size:
        return []
    min_area = max(_MIN_INSET_AREA, _MIN_INSET_FRACTION * color_mask.size)
    max_area = _MAX_INSET_FRACTION * color_mask.size
    opened_mask = cv2.morphologyEx(color_mask, cv2.MORPH_OPEN, _OPENING_KERNEL)
    contours, _ = cv2.findContours(opened_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    insets = []
    for contour in contours:
        left, top, width, height = cv2.boundingRect(contour)
        rectangularity = cv2.contourArea(cv2.convexHull(contour)) / max(1, (width - 1) * (height - 1))
        if min_area < width * height < max_area and rectangularity > _MIN_INSET_RECTANGULARITY:
            interior = green_or_blue[top : top + height, left : left + width].astype(np.int16)
            median_absolute_deviation = np.median(np.abs(interior - np.median(interior)))
            if median_absolute_deviation <= _MAX_INSET_DEVIATION:
                insets.append(_Rectangle(left - 2, top - 2, left + width + 2, top + height + 2))
    return insets


def _detect_black_insets(non_black_mask: np.ndarray, fov_bounds: tuple[int, int, int, int]) -> list[_Rectangle]:
    """Find black rectangles in the corners of `fov_bounds`. Unlike a lumen, they end in a sharp right angle."""
    left, top, width, height = fov_bounds
    region = non_black_mask[top : top + height, left : left + width]
    min_edge_length = max(6, min(width, height) // 16)
    insets = []
    for y_step, x_step in product((1, -1), repeat=2):
        corner = region[::y_step, ::x_step][: height * 3 // 5, : width * 3 // 5]  # flipped to the top left
        if min(corner.shape) < 16 or corner[2, width // 12]:
            continue
        for inset_width, inset_height in _measure_top_left_insets(corner, min_edge_length):
            x = left if x_step > 0 else left + width - inset_width
            y = top if y_step > 0 else top + height - inset_height
            insets.append(_Rectangle(x, y, x + inset_width, y + inset_height))
    return insets


def _measure_top_left_insets(non_black_mask: np.ndarray, min_edge_length: int) -> list[tuple[int, int]]:
    """Return the (width, height) of each black rectangle that starts at the top left corner of the mask."""
    mask_width = non_black_mask.shape[1]
    # The length of the leading black run of each row is a step function, with one step for each rectangle.
    run_lengths = np.where(non_black_mask.any(axis=1), non_black_mask.argmax(axis=1), mask_width)
    run_lengths = np.minimum.accumulate(run_lengths)
    step_rows = np.flatnonzero(run_lengths[:-3] - run_lengths[3:] >= min_edge_length) + 1
    sizes = []
    for height in step_rows.tolist():
        width = int(run_lengths[height - 1])
        if height < 6 or width + 2 >= mask_width:
            continue
        has_bottom_edge = non_black_mask[height + 2, width - min_edge_length : width].all()
        has_right_edge = non_black_mask[max(0, height - min_edge_length) : height, width + 2].all()
        if has_bottom_edge and has_right_edge:
            sizes.append((width, height))
    return sizes
