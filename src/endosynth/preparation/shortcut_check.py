"""A check for shortcut learning: how well the border and the size of a frame predict its label without the tissue."""

__lazy_modules__ = ["sklearn.ensemble", "sklearn.model_selection"]

from collections.abc import Sequence

import cv2
import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from endosynth.preparation.results import ShortcutCheck
from endosynth.preparation.splitting import assign_folds
from endosynth.stats.estimate import Estimate

_MAX_FRAMES = 4000
_FOLD_COUNT = 4
_BOOTSTRAP_SAMPLES = 500
_TREE_COUNT = 30


def extract_border_features(image: np.ndarray, fov_mask: np.ndarray) -> np.ndarray:
    """Return float32 (22,): the frame's size, the border's color and the shape of the field of view."""
    height, width = image.shape[:2]
    small_mask = cv2.resize(fov_mask.view(np.uint8) * np.uint8(255), (32, 32), interpolation=cv2.INTER_AREA)
    border_mask = (cv2.dilate(small_mask, None) == 0).view(np.uint8)
    border_color = cv2.mean(cv2.resize(image, (32, 32), interpolation=cv2.INTER_NEAREST), border_mask)[:3]
    fov_shape = cv2.resize(small_mask, (4, 4), interpolation=cv2.INTER_AREA).ravel()
    return np.array([width, height, width / height, *border_color, *fov_shape], np.float32)


def run_shortcut_check(
    input_features: np.ndarray, stored_features: np.ndarray, labels: Sequence[str], group_ids: np.ndarray, seed: int
) -> ShortcutCheck | None:
    """Cross-validate a classifier on the border features from before and after cleaning.

    `labels` has one class name for each frame, or "". Return None unless two classes have a group for every fold.
    """
    label_array = np.array(labels, object)
    labeled_indices = np.flatnonzero([bool(label) for label in labels])
    indices = np.sort(np.random.default_rng(seed).permutation(labeled_indices)[:_MAX_FRAMES])
    sampled_labels = label_array[indices]
    sampled_groups = group_ids[indices]
    classes = [
        label
        for label in sorted(set(sampled_labels))
        if len(set(sampled_groups[sampled_labels == label])) >= _FOLD_COUNT
    ]
    if len(classes) < 2:
        return None
    indices = indices[np.isin(sampled_labels, classes)]
    _, class_ids = np.unique(label_array[indices], return_inverse=True)
    _, consecutive_group_ids = np.unique(group_ids[indices], return_inverse=True)
    return ShortcutCheck(
        before=_estimate_balanced_accuracy(input_features[indices], class_ids, consecutive_group_ids, seed),
        after=_estimate_balanced_accuracy(stored_features[indices], class_ids, consecutive_group_ids, seed),
        chance=1 / len(classes),
        images=len(indices),
    )


def _estimate_balanced_accuracy(
    features: np.ndarray, class_ids: np.ndarray, group_ids: np.ndarray, seed: int
) -> Estimate:
    """Return the cross-validated balanced accuracy of extra trees, with a 95% CI from a bootstrap over groups."""
    class_count = class_ids.max() + 1
    group_count = group_ids.max() + 1
    strata = class_ids[:, None] == np.arange(class_count)
    folds = assign_folds(group_ids, strata, _FOLD_COUNT, np.random.default_rng(seed)).indices
    classifier = ExtraTreesClassifier(
        _TREE_COUNT, min_samples_leaf=3, class_weight="balanced", random_state=seed % 2**32
    )
    is_correct = cross_val_predict(classifier, features, class_ids, cv=PredefinedSplit(folds)) == class_ids

    correct_counts = np.zeros((group_count, class_count))
    frame_counts = np.zeros((group_count, class_count))
    np.add.at(correct_counts, (group_ids, class_ids), is_correct)
    np.add.at(frame_counts, (group_ids, class_ids), 1)
    probabilities = np.full(group_count, 1 / group_count)
    bootstrap_weights = np.random.default_rng(seed).multinomial(group_count, probabilities, _BOOTSTRAP_SAMPLES)
    group_weights = np.vstack([np.ones(group_count), bootstrap_weights])  # row 0 is the observed sample
    class_sizes = group_weights @ frame_counts
    recalls = group_weights @ correct_counts / np.maximum(class_sizes, 1)
    accuracies = recalls.sum(axis=1) / (class_sizes > 0).sum(axis=1)
    low, high = np.quantile(accuracies[1:], [0.025, 0.975])
    return Estimate(value=accuracies[0], low=low, high=high)
