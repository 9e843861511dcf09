"""The results of the copy searches."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

# An image is a copy if its similarity reaches a threshold, which each audit calibrates within these limits.
MIN_COPY_THRESHOLD = 0.65
MAX_COPY_THRESHOLD = 0.8


class MatchedRegions(NamedTuple):
    """Where two images match. Each polygon is (n, 2): x and y as fractions of its image's width and height."""

    query: np.ndarray
    reference: np.ndarray


_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
WHOLE_FRAMES = MatchedRegions(_UNIT_SQUARE, _UNIT_SQUARE)


class ScoredPair(NamedTuple):
    query_index: int
    reference_index: int
    similarity: float
    regions: MatchedRegions = WHOLE_FRAMES  # may not be computed if `similarity` < `MIN_COPY_THRESHOLD`
    whole_frame_similarity: float = 0


@dataclass(frozen=True)
class Matches:
    """The best match of each query image. Every array has one entry per image, and similarities are in -1..1."""

    nearest: np.ndarray  # the index of the most similar reference frame
    similarity: np.ndarray
    whole_frame_similarity: np.ndarray  # ignoring patch and lesion matches, which occur by chance more often
    nearest_undeclared: np.ndarray  # like `nearest`, among the frames that the image does not declare as its source
    undeclared_similarity: np.ndarray
    undeclared_regions: list[MatchedRegions]


def trace_convex_outline(mask: np.ndarray) -> np.ndarray:
    """Return the convex hull (n, 2) of the nonzero pixels of a uint8 `mask`, as x and y. It may be empty."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return np.zeros((0, 2), np.float32)
    return cv2.convexHull(np.concatenate(contours)).reshape(-1, 2).astype(np.float32)


def transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Apply the affine `transform` (2, 3) to `points` (n, 2)."""
    return points @ transform[:, :2].T + transform[:, 2]
