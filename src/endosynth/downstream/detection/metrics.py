"""COCO's average precision, sensitivity and false alarms, as pure functions of arrays.

Detections are matched to the ground truth once. Scoring a subset of the images, as the jackknife does many times, then
needs only cumulative sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_LEVELS = np.linspace(0, 1, 101)


class _ClassRanking(NamedTuple):
    """The detections of one class, in descending order of score."""

    image_indices: np.ndarray
    true_positive_ranks: list[np.ndarray]  # indices into `image_indices`, for each of IOU_THRESHOLDS


@dataclass(frozen=True)
class DetectionMatches:
    """Which detections of a set of images are true positives."""

    scores: np.ndarray  # (images, detections); 0 is padding
    is_true_positive: np.ndarray  # boolean (images, detections), at an IoU of 0.5
    object_counts: np.ndarray  # (images, classes)
    rankings: list[_ClassRanking]

    @classmethod
    def from_detections(cls, detections: np.ndarray, ground_truth: Sequence[np.ndarray], class_count: int) -> Self:
        """Match `detections` (images, detections, 6), sorted by descending score, to each image's boxes (boxes, 5).

        The columns are left, top, right, bottom, the class ID and, for detections, the score.
        """
        is_matched = np.stack([_match_image(*pair) for pair in zip(detections, ground_truth, strict=True)])
        object_counts = np.stack(
            [np.bincount(boxes[:, 4].astype(int), minlength=class_count) for boxes in ground_truth]
        )
        scores = detections[..., 5]
        rankings = []
        for class_id in range(class_count):
            is_member = (detections[..., 4] == class_id) & (scores > 0)
            order = np.argsort(-scores[is_member], kind="stable")
            ranks = [np.flatnonzero(column) for column in is_matched[is_member][order].T]
            rankings.append(_ClassRanking(is_member.nonzero()[0][order], ranks))
        return cls(scores, is_matched[..., 0], object_counts, rankings)

    def compute_average_precisions(self, is_selected: np.ndarray) -> np.ndarray:
        """Return the AP (classes, IOU_THRESHOLDS) on the selected images. It is NaN for a class without objects."""
        object_counts = self.object_counts[is_selected].sum(0)
        average_precisions = np.full((len(object_counts), len(IOU_THRESHOLDS)), np.nan)
        for class_id in np.flatnonzero(object_counts):
            ranking = self.rankings[class_id]
            is_included = is_selected[ranking.image_indices]
            subset_ranks = is_included.cumsum()
            for threshold_index, ranks in enumerate(ranking.true_positive_ranks):
                included_ranks = ranks[is_included[ranks]]
                precision = _compute_average_precision(subset_ranks[included_ranks], object_counts[class_id])
                average_precisions[class_id, threshold_index] = precision
        return average_precisions

    def count_reported(self, score_thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's numbers of true positives and of false alarms that reach its score threshold."""
        is_reported = (self.scores > 0) & (self.scores >= score_thresholds[:, None])
        return (is_reported & self.is_true_positive).sum(1), (is_reported & ~self.is_true_positive).sum(1)

    def compute_metrics(self, is_selected: np.ndarray, score_thresholds: np.ndarray) -> dict[str, float]:
        """Return metrics by name for the selected images. `score_thresholds` has one value for each of all images."""
        object_counts = self.object_counts[is_selected].sum(0)
        average_precisions = self.compute_average_precisions(is_selected)[object_counts > 0]
        true_positives, false_alarms = self.count_reported(score_thresholds)
        class_count = max(1, len(average_precisions))
        return {
            "map50": float(average_precisions[:, 0].sum() / class_count),
            "map50_95": float(average_precisions.mean(1).sum() / class_count),
            "sensitivity": float(true_positives[is_selected].sum() / max(1, object_counts.sum())),
            "false_alarms_per_frame": float(false_alarms[is_selected].mean()),
        }

    def select_score_threshold(self) -> float:
        """Return the score threshold with the best F1 score at an IoU of 0.5, over all classes."""
        is_detection = self.scores > 0
        if not self.is_true_positive.any():
            return 1.0
        scores, score_indices = np.unique(-self.scores[is_detection], return_inverse=True)
        reported_counts = np.bincount(score_indices).cumsum()
        true_positive_counts = np.bincount(score_indices, self.is_true_positive[is_detection]).cumsum()
        best_index = (true_positive_counts / (reported_counts + self.object_counts.sum())).argmax()
        return float(-scores[best_index : best_index + 2].mean())  # halfway to the next lower score


def compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU matrix of two arrays of boxes whose first columns are left, top, right and bottom."""
    first = first[:, None, :4].astype(np.float64)
    second = second[None, :, :4].astype(np.float64)
    overlaps = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersections = overlaps.clip(0).prod(-1)
    area_sums = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1)
    return intersections / np.maximum(area_sums - intersections, 1e-12)


def _match_image(detections: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Match greedily by score, as pycocotools does. Return boolean (detections, IOU_THRESHOLDS)."""
    is_matched = np.zeros((len(detections), len(IOU_THRESHOLDS)), bool)
    boxes = boxes[::-1]  # among equal IoUs, pycocotools selects the last box
    is_candidate = (detections[:, 4:5] == boxes[:, 4]) & (detections[:, 5:6] > 0)
    ious = compute_ious(detections, boxes) * is_candidate
    is_available = np.ones((len(IOU_THRESHOLDS), len(boxes)), bool)
    for index in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(1)):
        available_ious = ious[index] * is_available
        is_match = available_ious.max(1) >= IOU_THRESHOLDS
        is_available[is_match, available_ious.argmax(1)[is_match]] = False
        is_matched[index] = is_match
    return is_matched


def _compute_average_precision(true_positive_ranks: np.ndarray, object_count: int) -> float:
    """Return the 101-point interpolated AP, from the ascending ranks of the true positives, counted from 1."""
    true_positive_counts = np.arange(1, len(true_positive_ranks) + 1)
    precisions = np.append(true_positive_counts / true_positive_ranks, 0)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(envelope[np.searchsorted(true_positive_counts / object_count, _RECALL_LEVELS)].mean())
