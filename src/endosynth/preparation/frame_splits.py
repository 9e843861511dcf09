"""Selection of the test split from the data and the settings, and assignment of each converted frame to a split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from endosynth.errors import InputError
from endosynth.preparation.convert import ConvertedFrame
from endosynth.preparation.grouping.groups import FrameGroups
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.splitting import MIN_GROUP_COUNTS, FoldAssignment, assign_folds, assign_splits


@dataclass(frozen=True)
class SplitAssignment:
    splits: np.ndarray  # for each frame: "train", "val", "test" or `TEST_OVERLAP`
    folds: np.ndarray | None  # for each frame, from 1
    description: str  # how the test split was chosen; contains no identifiers


def split_frames(frames: Sequence[ConvertedFrame], groups: FrameGroups, settings: PrepareSettings) -> SplitAssignment:
    """Assign each frame to a split, keeping each group within one split."""
    if not settings.split:
        return SplitAssignment(np.full(len(frames), "train", object), folds=None, description="There is no test split")
    strata, label_columns = _create_strata(frames)
    predefined_splits = np.array([frame.record.split for frame in frames], object)
    is_test_input = np.array([frame.source.is_test for frame in frames])
    folds = None
    if is_test_input.any():
        predefined_splits = _replace_test_split(predefined_splits, is_test_input)
        description = "The test split is the separate test data"
    elif settings.hold_out:
        predefined_splits = _replace_test_split(predefined_splits, _select_center(frames, settings.hold_out))
        description = "The test split is one whole center"
    elif settings.folds:
        assignment = _assign_frame_folds(frames, groups, strata, settings.folds, settings.seed)
        folds = assignment.indices + 1
        test_fold = settings.fold or 1
        predefined_splits = np.where(folds == test_fold, "test", "train").astype(object)
        fold_kind = "predefined folds" if assignment.is_predefined else "folds"
        description = f"The test split is fold {test_fold} of {settings.folds} {fold_kind}"
    elif (predefined_splits == "test").any():
        description = "The test split is predefined by the data"
    else:
        description = "The test split was sampled by group"
    splits = _complete_splits(frames, groups, strata, label_columns, predefined_splits, settings.seed)
    return SplitAssignment(splits, folds, description)


def _complete_splits(
    frames: Sequence[ConvertedFrame],
    groups: FrameGroups,
    strata: np.ndarray,
    label_columns: Sequence[int],
    predefined_splits: np.ndarray,
    seed: int,
) -> np.ndarray:
    """Sample the splits that are not predefined, without unannotated groups or images that several sources share."""
    has_mask = np.array([frame.record.mask_reader is not None for frame in frames])
    if has_mask.any():
        is_annotated = has_mask
        class_columns: Sequence[int] = []
    else:
        is_annotated = np.array([bool(frame.record.labels) for frame in frames])
        class_columns = label_columns
    is_train_only = groups.is_in_multiple_sources.copy()
    if is_annotated.any():
        is_train_only |= ~np.isin(groups.group_ids, groups.group_ids[is_annotated])
    try:
        return assign_splits(groups.group_ids, strata, predefined_splits, is_train_only, seed, class_columns)
    except InputError:
        if not groups.is_in_multiple_sources.any():
            raise
    # Two copies of one dataset leave no other groups to test on. Grouping still keeps all copies in one split.
    is_train_only &= ~groups.is_in_multiple_sources
    return assign_splits(groups.group_ids, strata, predefined_splits, is_train_only, seed, class_columns)


def _replace_test_split(predefined_splits: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Make the frames of `is_test` the test split. The others keep a predefined val split, or go to training."""
    return np.select([is_test, predefined_splits == "val"], ["test", "val"], "train").astype(object)


def _create_strata(frames: Sequence[ConvertedFrame]) -> tuple[np.ndarray, list[int]]:
    """Return a bool array (frames, strata) of labels, mask classes and centers, and the columns that are labels."""
    columns: dict[tuple[str, str | int], int] = {}
    columns_by_frame = []
    for frame in frames:
        keys: list[tuple[str, str | int]] = [("label", label) for label in frame.record.labels]
        keys += [("mask class", class_id) for class_id in frame.mask_class_ids]
        keys.append(("center", frame.center))
        columns_by_frame.append([columns.setdefault(key, len(columns)) for key in keys])
    strata = np.zeros((len(frames), len(columns)), bool)
    for index, frame_columns in enumerate(columns_by_frame):
        strata[index, frame_columns] = True
    label_columns = [column for (category, _), column in columns.items() if category == "label"]
    return strata, label_columns


def _select_center(frames: Sequence[ConvertedFrame], center: str) -> np.ndarray:
    is_selected = np.array([frame.center.casefold() == center.casefold() for frame in frames])
    if is_selected.all() or not is_selected.any():
        centers = ", ".join(sorted({frame.center for frame in frames}))
        raise InputError(
            f"--hold-out {center} must name one of several centers, but the data has: {centers}. "
            "Pass several inputs, or add a `centre` column to the table."
        )
    return is_selected


def _assign_frame_folds(
    frames: Sequence[ConvertedFrame], groups: FrameGroups, strata: np.ndarray, fold_count: int, seed: int
) -> FoldAssignment:
    record_folds = [frame.record.fold for frame in frames]
    return assign_folds(
        groups.group_ids,
        strata,
        fold_count,
        np.random.default_rng(seed),
        predefined_folds=None if None in record_folds else np.array(record_folds),
        min_groups_per_fold=MIN_GROUP_COUNTS["test"],
    )
