"""Lossless conversion of masks to polygons, for export formats that do not store masks."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from endosynth.data.dataset import IGNORE_INDEX


class Polygon(NamedTuple):
    class_id: int  # as in the mask
    vertices: np.ndarray  # int (n, 2): x and y, on pixel boundaries
    area: int


def trace_polygons(mask: np.ndarray) -> list[Polygon]:
    """Return a polygon for each connected region of each class. Holes are joined to the boundary by zero-width cuts."""
    polygons = []
    for class_id in sorted(set(np.unique(mask).tolist()) - {0, IGNORE_INDEX}):
        # OpenCV contours pass through pixel centers. At twice the size, these round to the original pixel corners.
        upsampled = (mask == class_id).view(np.uint8).repeat(2, 0).repeat(2, 1)
        contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        rings = [_remove_repeated_vertices((contour[:, 0] + 1) // 2) for contour in contours]
        parent_indices = hierarchy[0, :, 3]
        for outer_index in np.flatnonzero(parent_indices < 0):
            vertices = rings[outer_index]
            for hole_index in np.flatnonzero(parent_indices == outer_index):
                vertices = _join_hole(vertices, rings[hole_index])
            polygons.append(Polygon(class_id, vertices, round(cv2.contourArea(vertices))))
    return polygons


def _remove_repeated_vertices(ring: np.ndarray) -> np.ndarray:
    return ring[(ring != np.roll(ring, 1, axis=0)).any(1)]


def _join_hole(outer: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Splice `hole` into `outer` at their closest pair of vertices."""
    distances, nearest_indices = KDTree(outer).query(hole)
    hole_index = distances.argmin()
    outer_index = nearest_indices[hole_index]
    return np.concatenate([outer[: outer_index + 1], hole[hole_index:], hole[: hole_index + 1], outer[outer_index:]])
