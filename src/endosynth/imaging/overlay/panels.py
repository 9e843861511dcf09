"""Detection of panels: status bars, thumbnails and inset pictures. Unlike anatomy, they have axis-aligned edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, compress
from typing import NamedTuple, Self

import cv2
import numpy as np

from endosynth.imaging.field_of_view import compute_max_channel

_MIN_IMAGE_SIZE = 96  # in a smaller image, short edges are straight by chance
_MIN_EDGE_CONTRAST = 8  # gray levels across two pixels
_MAX_BLACK_BRIGHTNESS = 24
_MIN_SIDE_LENGTH = 20  # pixels, at 256 px
_MIN_RUN_LENGTH = 7  # longer than the top of a letter
_MAX_LINE_COUNT = 8  # for each orientation
_MIN_EDGE_COVERAGE = 0.8
_MIN_CONFIRMING_COVERAGE = 0.4
_MAX_PICTURE_FRACTION = 0.3  # of the non-black area
_MIN_CONTENT_FRACTION = 0.05  # of a picture's area
_MAX_BAR_FRACTION = 0.15  # of the frame's height or width
_MIN_BAR_THICKNESS = 3
_MIN_BAR_COVERAGE = 0.7
_MIN_BAR_CONTENT_FRACTION = 0.25  # the non-black fraction that at least one row of a bar must exceed


class Panel(NamedTuple):
    """A rectangle in pixels. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    def get_window(self, margin: int = 0) -> tuple[slice, slice]:
        rows = slice(max(self.top - margin, 0), self.bottom + margin)
        return rows, slice(max(self.left - margin, 0), self.right + margin)


@dataclass(frozen=True)
class EdgeMap:
    """Horizontal edges. Row y of each array describes the boundary above row y of the image."""

    is_edge: np.ndarray  # uint8 (height + 1, width)
    edge_integral: np.ndarray  # the integral image of visible pixels within one row of an uninterrupted edge
    visible_integral: np.ndarray  # the same for pixels that are not black on both sides, nor on the frame's border

    @classmethod
    def from_image(cls, image: np.ndarray) -> Self:
        padded = cv2.copyMakeBorder(image, 4, 4, 0, 0, cv2.BORDER_REPLICATE)
        contrast = compute_max_channel(cv2.absdiff(padded[2:], padded[:-2]))
        contrast = cv2.max(contrast[1:], contrast[:-1])
        # A step is stronger than the gradient on one of its sides, which shading and texture are not.
        background = cv2.min(contrast[:-4], contrast[4:])
        is_edge = cv2.subtract(contrast[2:-2], cv2.add(background, background)) >= _MIN_EDGE_CONTRAST
        brightness = compute_max_channel(padded)
        is_visible = cv2.max(brightness[2:-5], brightness[5:-2]) > _MAX_BLACK_BRIGHTNESS
        is_visible[[0, -1]] = False
        runs = cv2.morphologyEx(is_edge.view(np.uint8), cv2.MORPH_OPEN, np.ones((1, _MIN_RUN_LENGTH), np.uint8))
        is_near_edge = cv2.dilate(runs, np.ones((3, 1), np.uint8))
        return cls(
            is_edge.view(np.uint8), cv2.integral(is_near_edge & is_visible), cv2.integral(is_visible.view(np.uint8))
        )

    def find_lines(self) -> list[int]:
        """Return the rows with the longest straight edges, and the frame's borders, in ascending order."""
        bridged = cv2.morphologyEx(self.is_edge, cv2.MORPH_CLOSE, np.ones((1, 3), np.uint8))
        runs = cv2.morphologyEx(bridged, cv2.MORPH_OPEN, np.ones((1, _MIN_SIDE_LENGTH - 1), np.uint8))
        lengths = np.convolve(cv2.reduce(runs, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel(), [1, 2, 1], "same")
        rows = [0, len(lengths) - 1]
        for _ in range(_MAX_LINE_COUNT):
            row = int(lengths.argmax())
            if not lengths[row]:
                break
            rows.append(row)
            lengths[max(row - 3, 0) : row + 4] = 0
        return sorted(set(rows))

    def measure_sides(self, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the edge and visible pixel counts, (2, *rows.shape), of the segments `starts:stops` of `rows`."""
        counts = []
        for integral in (self.edge_integral, self.visible_integral):
            counts_before_stop = integral[rows + 1, stops] - integral[rows, stops]
            counts.append(counts_before_stop - integral[rows + 1, starts] + integral[rows, starts])
        return np.stack(counts)


@dataclass(frozen=True)
class PanelDetector:
    """The edges of one uint8 (height, width, 3) frame of about 256 px."""

    horizontal: EdgeMap
    vertical: EdgeMap  # of the transposed image
    brightness: np.ndarray

    @classmethod
    def from_image(cls, image: np.ndarray) -> Self:
        return cls(EdgeMap.from_image(image), EdgeMap.from_image(cv2.transpose(image)), compute_max_channel(image))

    def detect_panels(self) -> list[Panel]:
        """Return the panels for which this frame alone is sufficient evidence."""
        if min(self.brightness.shape) < _MIN_IMAGE_SIZE:
            return []
        return self._detect_bars() + self._detect_pictures()

    def confirm_panels(self, panels: Sequence[Panel]) -> list[Panel]:
        """Return the `panels` visible in this frame, with a lower threshold as other frames also had them."""
        edge_counts, visible_counts = self._measure_sides(np.array(panels, int).reshape(-1, 4))
        has_outline = edge_counts.sum(axis=0) >= _MIN_CONFIRMING_COVERAGE * visible_counts.sum(axis=0)
        # One long edge is not enough: it may be the outline of another recorder's view.
        has_all_sides = (edge_counts >= _MIN_CONFIRMING_COVERAGE / 2 * visible_counts).all(axis=0)
        return list(compress(panels, has_outline & has_all_sides))

    def _detect_bars(self) -> list[Panel]:
        height, width = self.brightness.shape
        top, bottom = _find_bar_boundaries(self.horizontal.is_edge, self.brightness)
        left, right = _find_bar_boundaries(self.vertical.is_edge, self.brightness.T)
        bars = [
            Panel(0, 0, width, top),
            Panel(0, bottom, width, height),
            Panel(0, 0, left, height),
            Panel(right, 0, width, height),
        ]
        return [bar for bar in bars if bar.right > bar.left and bar.bottom > bar.top]

    def _detect_pictures(self) -> list[Panel]:
        height, width = self.brightness.shape
        max_area = _MAX_PICTURE_FRACTION * np.count_nonzero(self.brightness > _MAX_BLACK_BRIGHTNESS)
        row_pairs = _list_line_pairs(self.horizontal.find_lines())
        column_pairs = _list_line_pairs(self.vertical.find_lines())
        top, bottom = np.repeat(row_pairs, len(column_pairs), axis=0).T
        left, right = np.tile(column_pairs, (len(row_pairs), 1)).T
        rectangles = np.column_stack([left, top, right, bottom])
        edge_counts, visible_counts = self._measure_sides(rectangles)
        is_picture = (edge_counts >= _MIN_EDGE_COVERAGE * visible_counts).all(axis=0)
        is_picture &= edge_counts[:2].max(axis=0) >= _MIN_EDGE_COVERAGE * (right - left)
        is_picture &= edge_counts[2:].max(axis=0) >= _MIN_EDGE_COVERAGE * (bottom - top)
        is_picture &= (right - left) * (bottom - top) <= max_area
        covers_center = (top < height / 2) & (height / 2 < bottom) & (left < width / 2) & (width / 2 < right)
        return self._remove_padded_copies([Panel(*edges) for edges in rectangles[is_picture & ~covers_center].tolist()])

    def _remove_padded_copies(self, pictures: list[Panel]) -> list[Panel]:
        """Drop rectangles that extend a smaller picture into the black margin, where they may touch the view."""
        is_non_black = self.brightness > _MAX_BLACK_BRIGHTNESS
        is_uncovered = is_non_black.copy()
        selected = []
        for picture in sorted(pictures, key=lambda panel: is_non_black[panel.get_window()].size):
            window = picture.get_window()
            is_black_box = is_non_black[window].mean() < _MIN_CONTENT_FRACTION
            if is_black_box or is_uncovered[window].mean() >= _MIN_CONTENT_FRACTION:
                selected.append(picture)
                is_uncovered[picture.get_window(margin=1)] = False
        return selected

    def _measure_sides(self, rectangles: np.ndarray) -> np.ndarray:
        """Map rectangles (n, 4) to the edge and visible pixel counts (2, 4, n) of their top, bottom, left and right."""
        left, top, right, bottom = rectangles.T
        horizontal_counts = self.horizontal.measure_sides(np.stack([top, bottom]), left, right)
        vertical_counts = self.vertical.measure_sides(np.stack([left, right]), top, bottom)
        return np.concatenate([horizontal_counts, vertical_counts], axis=1)


def _list_line_pairs(lines: list[int]) -> list[tuple[int, int]]:
    return [(start, stop) for start, stop in combinations(lines, 2) if stop - start >= _MIN_SIDE_LENGTH]


def _find_bar_boundaries(is_edge: np.ndarray, brightness: np.ndarray) -> tuple[int, int]:
    """Return the first row below a bar at the top, and the first row of a bar at the bottom."""
    top_thickness = _measure_top_bar(is_edge, brightness)
    bottom_thickness = _measure_top_bar(is_edge[::-1], brightness[::-1])
    return top_thickness, len(brightness) - bottom_thickness


def _measure_top_bar(is_edge: np.ndarray, brightness: np.ndarray) -> int:
    """Return the row of the innermost edge that crosses the frame near its top, or 0 if there is only black above."""
    coverage = is_edge[: int(_MAX_BAR_FRACTION * len(brightness))].mean(axis=1)
    rows = np.flatnonzero(coverage >= _MIN_BAR_COVERAGE)
    if not len(rows) or rows[-1] < _MIN_BAR_THICKNESS:
        return 0
    row = int(rows[-1])
    has_content = (brightness[: row - 2] > _MAX_BLACK_BRIGHTNESS).mean(axis=1).max() > _MIN_BAR_CONTENT_FRACTION
    return row if has_content else 0
