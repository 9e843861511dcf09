"""Proportions with Wilson score intervals, and confusion matrices."""

import numpy as np
from scipy import stats

from endosynth.stats.estimate import Estimate

_NORMAL_QUANTILE_95 = float(stats.norm.ppf(0.975))


def compute_wilson_interval(proportion: float, sample_size: float, quantile: float = _NORMAL_QUANTILE_95) -> Estimate:
    """Return the Wilson score interval of `proportion`. `sample_size` may be a fractional effective sample size."""
    shrinkage = quantile**2 / sample_size
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    half_width = float(np.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)) / (1 + shrinkage)
    return Estimate(
        value=proportion,
        low=max(0.0, min(proportion, center - half_width)),
        high=min(1.0, max(proportion, center + half_width)),
    )


def estimate_proportion(success_count: int, total_count: int) -> Estimate | None:
    """Return the success rate of independent trials with its Wilson interval, or None if `total_count` is 0."""
    if not total_count:
        return None
    return compute_wilson_interval(success_count / total_count, total_count)


def compute_confusion_matrix(true_ids: np.ndarray, predicted_ids: np.ndarray, class_count: int) -> np.ndarray:
    """Return counts of shape (class_count, class_count), with true classes as rows and predictions as columns."""
    counts = np.bincount(true_ids * class_count + predicted_ids, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def binarize_confusion_matrix(counts: np.ndarray) -> np.ndarray:
    """Return [[TP, FN], [FP, TN]], with the first class as positive and all other classes as negative."""
    return np.array([[counts[0, 0], counts[0, 1:].sum()], [counts[1:, 0].sum(), counts[1:, 1:].sum()]])
