"""Stratified assignment of whole groups to splits or cross-validation folds.

`group_ids` is an integer array (frames,) of IDs from 0. `strata` is a bool array (frames, strata) that marks the
classes, centers or other categories of each frame; each of them is distributed proportionally.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from endosynth.errors import InputError

SPLIT_FRACTIONS = {"train": 0.7, "val": 0.1, "test": 0.2}
MIN_GROUP_COUNTS = {"train": 1, "val": 1, "test": 2}  # a confidence interval over groups needs two test groups
TEST_OVERLAP = "overlap"  # replaces the split of a frame that shares a group with a predefined test split
_MAX_ATTEMPTS = 20
_ASSIGNMENT_BUDGET = 200  # attempts × groups


class FoldAssignment(NamedTuple):
    indices: np.ndarray  # the fold of each frame, from 0
    is_predefined: bool


def assign_folds(
    group_ids: np.ndarray,
    strata: np.ndarray,
    fold_count: int,
    rng: np.random.Generator,
    *,
    predefined_folds: np.ndarray | None = None,
    min_groups_per_fold: int = 1,
) -> FoldAssignment:
    """Assign each frame to one of `fold_count` equal folds.

    `predefined_folds` has the dataset's fold name for each frame. It is used, and `rng` is not, if it has exactly
    `fold_count` distinct values.
    """
    if predefined_folds is not None:
        fold_names, indices = np.unique(predefined_folds, return_inverse=True)
        if len(fold_names) == fold_count:
            return FoldAssignment(indices, is_predefined=True)
    counts = count_strata_by_group(group_ids, strata)
    required_count = fold_count * min_groups_per_fold
    if len(counts) < required_count:
        raise InputError(
            f"There are too few groups to split: {fold_count} folds need {required_count} groups, but the data has "
            f"{len(counts)}. Request fewer --folds, or add data from other patients."
        )
    group_folds = assign_stratified_groups(counts, [1] * fold_count, [min_groups_per_fold] * fold_count, rng)
    return FoldAssignment(group_folds[group_ids], is_predefined=False)


def assign_splits(
    group_ids: np.ndarray,
    strata: np.ndarray,
    predefined_splits: np.ndarray,
    is_train_only: np.ndarray,
    seed: int,
    class_columns: Sequence[int] = (),
) -> np.ndarray:
    """Return "train", "val", "test" or `TEST_OVERLAP` for each frame.

    Args:
        group_ids: The group of each frame.
        strata: The strata of each frame.
        predefined_splits: The split that the input specifies for each frame, or "". A predefined test split is never
            changed. A split that no frame has is sampled from the training groups.
        is_train_only: Marks frames whose groups must not be sampled into the val or test split.
        seed: The seed of the sampling.
        class_columns: The columns of `strata` that a classifier will be evaluated on.
    """
    counts = count_strata_by_group(group_ids, strata)

    def mark_groups(frame_mask: np.ndarray) -> np.ndarray:
        return np.bincount(group_ids[frame_mask], minlength=len(counts)) > 0

    group_splits = np.full(len(counts), "train", object)
    for split in ("val", "test"):
        group_splits[mark_groups(predefined_splits == split)] = split
    missing_splits = [split for split in ("val", "test") if not (group_splits == split).any()]
    is_training_group = group_splits == "train"
    is_train_only_group = mark_groups(is_train_only)
    available_groups = np.flatnonzero(is_training_group & (counts[:, -1] > 0) & ~is_train_only_group)

    target_splits = ["train", *missing_splits]
    min_group_counts = [MIN_GROUP_COUNTS[split] for split in target_splits]
    if (is_training_group & is_train_only_group).any():
        min_group_counts[0] -= 1  # a train-only group already satisfies the train split's minimum
    if len(available_groups) < sum(min_group_counts):
        raise InputError(
            f"There are too few groups to split: {', '.join(target_splits)} need {sum(min_group_counts)}, but the data "
            f"has {len(available_groups)}. Frames of one patient or video, and frames with a similar appearance, form "
            "one group. Add data from other patients, or run `endosynth prepare` with --no-split if you need no test "
            "split. If the data has more patients than groups, add a table with the columns `file` and `patient`, "
            "or pass --group-pattern."
        )
    if missing_splits:
        fractions = [SPLIT_FRACTIONS[split] for split in target_splits]
        rng = np.random.default_rng(seed)
        assignments = assign_stratified_groups(counts[available_groups], fractions, min_group_counts, rng)
        group_splits[available_groups] = np.array(target_splits, object)[assignments]
    for split in missing_splits:
        _ensure_two_classes(group_splits, split, available_groups, counts[:, list(class_columns)])
    if (group_splits == "test").sum() < MIN_GROUP_COUNTS["test"]:
        raise InputError(
            "The test split is a single group (one patient, one video, or frames with a similar appearance), but a "
            "confidence interval needs at least 2. Add test data from another patient."
        )
    frame_splits = group_splits[group_ids]
    if "test" not in missing_splits:  # frames may join a predefined val split, but never a predefined test split
        frame_splits[(frame_splits == "test") & (predefined_splits != "test")] = TEST_OVERLAP
    return frame_splits


def count_strata_by_group(group_ids: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return the frame counts (groups, strata + 1) of each group in each stratum. The last column is the total."""
    counts = np.zeros((group_ids.max() + 1, strata.shape[1] + 1))
    np.add.at(counts, group_ids, np.column_stack([strata, np.ones(len(group_ids))]))
    return counts


def assign_stratified_groups(
    counts: np.ndarray, fractions: Sequence[float], min_group_counts: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Return a subset index for each row of `counts`, which comes from `count_strata_by_group`.

    Subset i gets about `fractions[i] / sum(fractions)` of each stratum, and at least `min_group_counts[i]` groups.
    There must be at least `sum(min_group_counts)` groups.
    """
    weights = counts / np.maximum(counts.sum(axis=0), 1)
    stratum_count = counts.shape[1] - 1
    weights[:, -1] *= max(1.0, np.sqrt(stratum_count))  # so that many rare classes do not outweigh the total size
    targets = np.array(fractions)[:, None] / sum(fractions)

    def compute_squared_error(assignments: np.ndarray) -> float:
        subset_weights = np.eye(len(fractions))[assignments].T @ weights
        return float(((subset_weights - targets * weights.sum(axis=0)) ** 2).sum())

    # With few groups, one greedy pass can put a large group into a small subset, so the best of several is used.
    attempt_count = int(np.clip(_ASSIGNMENT_BUDGET // len(counts), 1, _MAX_ATTEMPTS))
    attempts = [_assign_greedily(weights, targets, min_group_counts, rng) for _ in range(attempt_count)]
    return min(attempts, key=compute_squared_error)


def _assign_greedily(
    weights: np.ndarray, targets: np.ndarray, min_group_counts: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    subset_weights = np.zeros((len(targets), weights.shape[1]))
    missing_counts = np.array(min_group_counts)
    assignments = np.empty(len(weights), int)
    # Groups that hold much of a stratum go first, while every subset has capacity. The jitter depends on the seed.
    jitter = rng.uniform(0.2, 1, len(weights))
    order = np.argsort(-weights.max(axis=1) * jitter, kind="stable")
    for assigned_count, group in enumerate(order):
        # The relative load of each subset in this group's strata, after adding half of the group.
        loads = ((subset_weights + weights[group] / 2) / targets) @ weights[group]
        remaining_count = len(order) - assigned_count
        if missing_counts.clip(0).sum() >= remaining_count:
            loads[missing_counts <= 0] = np.inf
        subset = int(np.argmin(loads))
        assignments[group] = subset
        subset_weights[subset] += weights[group]
        missing_counts[subset] -= 1
    return assignments


def _ensure_two_classes(
    group_splits: np.ndarray, split: str, available_groups: np.ndarray, class_counts: np.ndarray
) -> None:
    """If `split` has a single class, move into it the smallest training group with another class.

    Classification metrics are undefined on one class. A group is never moved if training would lose a class.
    """
    is_present = class_counts[group_splits == split].any(axis=0)
    if is_present.sum() != 1:
        return
    is_training = group_splits == "train"
    training_totals = class_counts[is_training].sum(axis=0)
    is_removable = ((class_counts == 0) | (class_counts < training_totals)).all(axis=1)
    has_other_class = class_counts[:, ~is_present].any(axis=1)
    candidates = available_groups[(is_training & is_removable & has_other_class)[available_groups]]
    if len(candidates):
        smallest_group = candidates[class_counts[candidates].sum(axis=1).argmin()]
        group_splits[smallest_group] = split
