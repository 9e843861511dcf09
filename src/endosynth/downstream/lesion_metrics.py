"""The boundary distance and the per-lesion detection rate of a segmentation, as pure functions of arrays."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from endosynth.data.dataset import IGNORE_INDEX

_MIN_LESION_PIXELS = 10  # smaller connected components are annotation or resizing artifacts
_MIN_COVERED_FRACTION = 0.5
_FOUR_NEIGHBORS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


class LesionResults(NamedTuple):
    hd95: float  # in pixels
    detected_count: int
    lesion_count: int


def compute_lesion_results(predicted: np.ndarray, ground_truth: np.ndarray, class_count: int) -> LesionResults:
    """Compare two masks (height, width) of class IDs.

    HD95 is averaged over the foreground classes that occur in either mask, and is 0 for two empty masks. A lesion is a
    connected component of one class. It is detected if at least half of its pixels are predicted as that class.
    """
    distances = []
    detections: list[bool] = []
    for class_id in range(1, class_count):
        is_predicted = (predicted == class_id) & (ground_truth != IGNORE_INDEX)
        is_true = ground_truth == class_id
        if is_predicted.any() or is_true.any():
            distances.append(compute_hd95(is_predicted, is_true))
            detections += _list_detections(is_predicted, is_true)
    return LesionResults(float(np.mean(distances or [0])), sum(detections), len(detections))


def summarize_lesion_results(results: np.ndarray) -> dict[str, float]:
    """Reduce rows (n, 3) of `LesionResults` to the mean HD95 and the sensitivity pooled over all lesions."""
    distances, detected_counts, lesion_counts = results.T
    sensitivity = detected_counts.sum() / lesion_counts.sum() if lesion_counts.any() else 1.0
    return {"hd95": float(distances.mean()), "lesion_sensitivity": float(sensitivity)}


def compute_hd95(first: np.ndarray, second: np.ndarray) -> float:
    """Return the larger of the two directed 95th-percentile boundary distances between boolean masks.

    If one mask is empty, the result is the image diagonal, so that a missed lesion does not improve the mean.
    """
    if not first.any() or not second.any():
        return math.hypot(*first.shape)
    left, top, width, height = cv2.boundingRect((first | second).view(np.uint8))
    first_boundary = _find_boundary(first[top : top + height, left : left + width])
    second_boundary = _find_boundary(second[top : top + height, left : left + width])
    return max(
        _compute_directed_distance(first_boundary, second_boundary),
        _compute_directed_distance(second_boundary, first_boundary),
    )


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    interior = cv2.erode(mask.astype(np.uint8), _FOUR_NEIGHBORS, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    return mask & (interior == 0)


def _compute_directed_distance(source: np.ndarray, target: np.ndarray) -> float:
    distances = cv2.distanceTransform((~target).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return float(np.percentile(distances[source], 95))


def _list_detections(is_predicted: np.ndarray, is_true: np.ndarray) -> list[bool]:
    count, component_ids = cv2.connectedComponents(is_true.view(np.uint8))
    areas = np.bincount(component_ids[is_true], minlength=count)
    covered_areas = np.bincount(component_ids[is_true & is_predicted], minlength=count)
    is_detected = covered_areas >= _MIN_COVERED_FRACTION * areas
    is_lesion = areas >= _MIN_LESION_PIXELS
    return is_detected[is_lesion].tolist()
