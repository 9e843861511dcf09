"""Metrics for segmentation, classification and triplet recognition, as pure functions of arrays."""

# SciPy's statistics and scikit-learn take a second to import, and `train` and `predict` do not use them.
__lazy_modules__ = ["scipy.stats", "sklearn.metrics"]

import cv2
import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import average_precision_score, roc_curve

from endosynth.data.dataset import IGNORE_INDEX

MASK_METRICS = ("dice", "iou", "precision", "recall", "psnr", "ssim")
ROC_FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)
_SSIM_WINDOW = 7
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2


def compute_mask_metrics(predicted: np.ndarray, ground_truth: np.ndarray, class_count: int) -> list[float]:
    """Return the MASK_METRICS of one image, from two masks (height, width) of class IDs.

    Metrics are averaged over the foreground classes that occur in either mask. Two empty masks get perfect scores.
    """
    is_annotated = ground_truth != IGNORE_INDEX
    pixel_count = max(1, int(np.count_nonzero(is_annotated)))
    max_psnr = 10 * np.log10(2 * pixel_count)  # the PSNR of half a wrong pixel, because zero errors give infinity
    class_scores = []
    for class_id in range(1, class_count):
        is_predicted = (predicted == class_id) & is_annotated
        is_true = ground_truth == class_id
        predicted_area = int(np.count_nonzero(is_predicted))
        true_area = int(np.count_nonzero(is_true))
        total_area = predicted_area + true_area
        if not total_area:
            continue
        intersection = int(np.count_nonzero(is_predicted & is_true))
        dice = 2 * intersection / total_area
        iou = intersection / (total_area - intersection)
        precision = intersection / max(1, predicted_area)
        recall = intersection / max(1, true_area)
        error_count = total_area - 2 * intersection
        psnr = min(max_psnr, 10 * np.log10(pixel_count / max(0.5, error_count)))
        class_scores.append([dice, iou, precision, recall, psnr, _compute_binary_ssim(is_predicted, is_true)])
    if not class_scores:
        return [1.0, 1.0, 1.0, 1.0, float(max_psnr), 1.0]
    return np.mean(class_scores, 0).tolist()


def _compute_binary_ssim(first: np.ndarray, second: np.ndarray) -> float:
    """Return the SSIM (Wang et al., 2004) of two boolean masks, with a uniform 7 × 7 window and sample covariances.

    These are scikit-image's defaults. SSIM is 1 in windows where both masks are empty, so only the bounding box of
    the masks is filtered.
    """
    if min(first.shape) < _SSIM_WINDOW:
        return float((first == second).mean())
    left, top, width, height = cv2.boundingRect((first | second).view(np.uint8))
    crop = (
        slice(max(0, top - _SSIM_WINDOW), top + height + _SSIM_WINDOW),
        slice(max(0, left - _SSIM_WINDOW), left + width + _SSIM_WINDOW),
    )
    radius = _SSIM_WINDOW // 2

    def compute_window_means(mask: np.ndarray) -> np.ndarray:
        means = cv2.boxFilter(mask.view(np.uint8), cv2.CV_32F, (_SSIM_WINDOW, _SSIM_WINDOW))
        return means[radius:-radius, radius:-radius]

    mean_x = compute_window_means(first[crop])
    mean_y = compute_window_means(second[crop])
    covariance = compute_window_means(first[crop] & second[crop]) - mean_x * mean_y
    variance_sum = mean_x - mean_x * mean_x + mean_y - mean_y * mean_y  # E[x²] = E[x] for binary x
    bessel_factor = _SSIM_WINDOW**2 / (_SSIM_WINDOW**2 - 1)
    luminance = (2 * mean_x * mean_y + _SSIM_C1) / (mean_x * mean_x + mean_y * mean_y + _SSIM_C1)
    structure = (2 * bessel_factor * covariance + _SSIM_C2) / (bessel_factor * variance_sum + _SSIM_C2)
    window_count = (first.shape[0] - 2 * radius) * (first.shape[1] - 2 * radius)
    return float(1 - (1 - luminance * structure).sum(dtype=np.float64) / window_count)


def probabilities_to_labels(probabilities: np.ndarray, single_label: bool) -> np.ndarray:
    """Convert probabilities (n, classes) to boolean labels of the same shape, by argmax or by a threshold of 0.5."""
    if single_label:
        return probabilities.argmax(1)[:, None] == np.arange(probabilities.shape[1])
    return probabilities > 0.5


def compute_classification_metrics(
    probabilities: np.ndarray, labels: np.ndarray, single_label: bool, positive_class: int | None = None
) -> dict[str, float]:
    """Return metrics by name, from probabilities and boolean labels that are both (n, classes).

    Per-class metrics are those of `positive_class` if it is given, and otherwise means over the classes in `labels`.
    """
    predicted = probabilities_to_labels(probabilities, single_label)
    is_present = labels.any(0) if labels.any() else np.ones(labels.shape[1], bool)
    true_positives = (predicted & labels).sum(0)
    true_negatives = (~predicted & ~labels).sum(0)
    predicted_positives = predicted.sum(0)
    positives = labels.sum(0)
    negatives = (~labels).sum(0)
    recall = _compute_rate(true_positives, positives)
    specificity = _compute_rate(true_negatives, negatives)
    mann_whitney_u = (rankdata(probabilities, axis=0) * labels).sum(0) - positives * (positives + 1) / 2
    class_metrics = {
        "precision": true_positives / np.maximum(1, predicted_positives),
        "recall": recall,
        "specificity": specificity,
        "f1": _compute_rate(2 * true_positives, positives + predicted_positives),
        "auc": _compute_rate(mann_whitney_u, positives * negatives),
    }
    class_accuracies = recall if single_label else (recall + specificity) / 2
    reported_classes = is_present if positive_class is None else positive_class
    return {
        "balanced_accuracy": float(class_accuracies[is_present].mean()),
        "accuracy": float((predicted == labels).all(1).mean()),
        **{name: float(values[reported_classes].mean()) for name, values in class_metrics.items()},
    }


def _compute_rate(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise. Where the denominator is 0, the result is the chance level of 0.5."""
    return np.divide(numerator, denominator, out=np.full(len(numerator), 0.5), where=denominator > 0)


def compute_confusion_matrix(probabilities: np.ndarray, labels: np.ndarray, single_label: bool) -> np.ndarray:
    """Return counts with one row per true class.

    For single-label data, the columns are the predicted classes. For multi-label data, they are true positives,
    false negatives, false positives and true negatives.
    """
    predicted = probabilities_to_labels(probabilities, single_label)
    if single_label:
        return labels.T.astype(int) @ predicted
    return np.stack([predicted & labels, ~predicted & labels, predicted & ~labels, ~predicted & ~labels], 2).sum(0)


def compute_mean_roc_curve(probabilities: np.ndarray, labels: np.ndarray, positive_class: int | None) -> np.ndarray:
    """Return the true positive rates at ROC_FALSE_POSITIVE_RATES, of `positive_class` or averaged over classes."""
    has_both_labels = labels.any(0) & ~labels.all(0)
    class_ids = np.flatnonzero(has_both_labels) if positive_class is None else [positive_class]
    curves = []
    for class_id in class_ids:
        false_positive_rates, true_positive_rates, _ = roc_curve(labels[:, class_id], probabilities[:, class_id])
        curves.append(np.interp(ROC_FALSE_POSITIVE_RATES, false_positive_rates, true_positive_rates))
    return np.mean(curves, 0)


def compute_component_average_precisions(
    probabilities: np.ndarray, labels: np.ndarray, membership: np.ndarray
) -> np.ndarray:
    """Return one video's average precision for each value of a triplet component, or NaN if the value never occurs.

    `probabilities` and `labels` are (frames, triplets), and `membership` is boolean (triplets, values). The score of
    a value is the highest probability among the triplets that contain it.
    """
    average_precisions = np.full(membership.shape[1], np.nan)
    for value_index in np.flatnonzero(labels.any(0) @ membership):
        has_value = membership[:, value_index]
        value_labels = labels[:, has_value].any(1)
        value_scores = probabilities[:, has_value].max(1)
        average_precisions[value_index] = average_precision_score(value_labels, value_scores)
    return average_precisions


def compute_videowise_mean(average_precisions: np.ndarray) -> float:
    """Average an array (videos, values) over videos and then over values, ignoring NaN."""
    is_present = ~np.isnan(average_precisions).all(0)
    if not is_present.any():
        return 0.0
    return float(np.nanmean(average_precisions[:, is_present], 0).mean())
