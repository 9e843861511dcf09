"""Conversion of the network's per-pixel text probabilities into a mask of whole words."""

from dataclasses import dataclass

import cv2
import numpy as np

from endosynth.imaging.field_of_view import compute_max_channel
from endosynth.imaging.text_detection.network import predict_text_probability

_HIGH_PROBABILITY = 0.85
_MEDIUM_PROBABILITY = 0.5
_LOW_PROBABILITY = 0.12
_MIN_LINE_PIXELS = 24  # about two of the smallest legible letters
_MIN_ANCHOR_PIXELS = 150  # a line with this many confident pixels lowers the threshold for lines nearby
_ANCHOR_RADIUS = 90  # pixels
_MIN_EDGE_CONTRAST = 10  # gray levels from the local mean
_MIN_EDGE_PIXELS = 4
_MIN_EDGE_FRACTION = 0.005  # of a line's bounding box


@dataclass(frozen=True)
class _Line:
    """A connected region of probable text."""

    window: tuple[slice, slice]  # the bounding box
    probability: np.ndarray  # covers `window`, and is 0 outside the region

    def count_pixels_above(self, probability: float) -> int:
        return int(np.count_nonzero(self.probability > probability))

    def count_pixels_in(self, mask: np.ndarray) -> int:
        return int(np.count_nonzero(mask[self.window] & (self.probability > _LOW_PROBABILITY)))

    def has_sharp_edges(self, image: np.ndarray) -> bool:
        """Return whether the line has the sharp edges of burned-in text, which smooth shading lacks."""
        pixels = image[self.window]
        contrast = compute_max_channel(cv2.absdiff(pixels, cv2.blur(pixels, (3, 3))))
        edge_count = np.count_nonzero((contrast > _MIN_EDGE_CONTRAST) & (self.probability > _LOW_PROBABILITY))
        return int(edge_count) >= max(_MIN_EDGE_PIXELS, _MIN_EDGE_FRACTION * contrast.size)


def detect_text(image: np.ndarray, *, expects_text: bool = True) -> np.ndarray:
    """Return a bool (height, width) mask of the overlay text in a uint8 (height, width, 3) image.

    The mask covers whole words, so its shape does not reveal the letters. Print on instruments is not overlay text.
    If `expects_text` is False, the recorder normally writes nothing into the view, so a line needs more evidence.
    """
    probability = predict_text_probability(image)
    threshold = _MEDIUM_PROBABILITY if expects_text else _HIGH_PROBABILITY
    if np.count_nonzero(probability > threshold) < _MIN_LINE_PIXELS:
        return np.zeros(probability.shape, bool)
    lines = [line for line in _find_lines(probability) if line.has_sharp_edges(image)]
    # Recorders write text in blocks, so a short word near a confident line needs less evidence.
    anchors = [line for line in lines if line.count_pixels_above(threshold) >= _MIN_ANCHOR_PIXELS]
    block_mask = _create_block_mask(anchors, probability.shape)
    text_lines = [
        line
        for line in lines
        if max(line.count_pixels_above(threshold), line.count_pixels_in(block_mask)) >= _MIN_LINE_PIXELS
    ]
    return _create_word_mask(text_lines, probability.shape)


def _find_lines(probability: np.ndarray) -> list[_Line]:
    # Low-probability pixels belong to their line, as when a name overlaps a specular highlight.
    candidate_mask = cv2.dilate((probability > _LOW_PROBABILITY).view(np.uint8), np.ones((3, 15), np.uint8))
    contours, _ = cv2.findContours(candidate_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    lines = []
    for contour in contours:
        left, top, width, height = cv2.boundingRect(contour)
        window = np.s_[top : top + height, left : left + width]
        region_mask = cv2.fillPoly(np.zeros((height, width), np.uint8), [contour - (left, top)], 1)
        lines.append(_Line(window, probability[window] * region_mask))
    return lines


def _create_block_mask(anchors: list[_Line], shape: tuple[int, ...]) -> np.ndarray:
    """Return a bool mask of the pixels within `_ANCHOR_RADIUS` of an anchor's bounding box."""
    mask = np.zeros(shape, bool)
    for anchor in anchors:
        rows, columns = (
            slice(max(0, axis.start - _ANCHOR_RADIUS), axis.stop + _ANCHOR_RADIUS) for axis in anchor.window
        )
        mask[rows, columns] = True
    return mask


def _create_word_mask(lines: list[_Line], shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, np.uint8)
    for line in lines:
        mask[line.window] |= line.probability > _LOW_PROBABILITY
    word_mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((1, 15), np.uint8))
    return cv2.dilate(word_mask, np.ones((3, 3), np.uint8)).view(bool)
