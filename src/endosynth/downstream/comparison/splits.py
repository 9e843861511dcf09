"""Alternative splits of the real dataset: cross-validation folds, held-out centers and smaller training sets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from endosynth.data.dataset import MODEL_LABELED, Dataset
from endosynth.downstream.settings import CompareSettings
from endosynth.errors import InputError
from endosynth.preparation.splitting import assign_folds, assign_stratified_groups, count_strata_by_group

_VALIDATION_FRACTION = 1 / 8


def make_folds(real: Dataset, settings: CompareSettings, seed: int) -> list[Dataset]:
    """Return `[real]`, or under cross-validation one re-split dataset per fold, so that each frame is tested once."""
    if not settings.is_cross_validation:
        return [real]
    group_ids = pd.factorize(real.table["group"])[0]
    class_counts = count_strata_by_group(group_ids, real.get_label_matrix())
    rng = np.random.default_rng(seed)
    fold_ids = _get_centers(real) if settings.centres else _assign_fold_ids(real, group_ids, settings.folds, rng)
    is_scorable = (real.table["origin"].to_numpy() == "real") & ~_find_superseded_masks(real)
    is_trainable = ~_find_segmenter_masks(real)
    folds = []
    for fold_id in np.unique(fold_ids):
        is_test = fold_ids == fold_id
        # A group with frames at two centers is excluded from training while either center is tested.
        other_groups = np.setdiff1d(group_ids, group_ids[is_test])
        validation_groups = _select_validation_groups(other_groups, class_counts, rng)
        split = np.select([is_test, np.isin(group_ids, validation_groups)], ["test", "val"], "train")
        is_kept = is_test | np.isin(group_ids, other_groups)
        is_kept &= is_scorable | (is_trainable & (split == "train"))
        folds.append(replace(real, table=real.table.assign(split=split)).select(is_kept))
    return folds


def select_scored_frames(split: Dataset) -> Dataset:
    """Drop the model-labeled masks of a validation or test split, unless it has no given mask to score on."""
    return split.select(~_find_superseded_masks(split))


def subsample_train_split(real: Dataset, frame_count: int, seed: int) -> Dataset:
    """Keep a stratified random subset of the train split. For one seed, smaller subsets are nested in larger ones."""
    table = real.table
    train = table[(table["split"] == "train") & (table["origin"] == "real")]
    if frame_count >= len(train):
        raise InputError(
            f"--real-sizes requests {frame_count:,} frames, but the train split has only {len(train):,}. "
            "Give a smaller value."
        )
    shuffled = train.sample(frac=1, random_state=np.random.default_rng(seed))
    return real.select((table["split"] != "train") | table.index.isin(_take_stratified(shuffled, frame_count)))


def select_half(train: Dataset, seed: int) -> np.ndarray:
    """Return the indices of a stratified random half of `train`, made of whole groups as far as possible."""
    group_ids = pd.factorize(train.get_groups())[0]
    group_ranks = np.random.default_rng(seed).permutation(group_ids.max() + 1)
    shuffled = train.table.iloc[np.argsort(group_ranks[group_ids], kind="stable")]
    return np.sort(_take_stratified(shuffled, len(train) // 2))


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate the rows of subsets that have the same root directory."""
    return replace(datasets[0], table=pd.concat([dataset.table for dataset in datasets], ignore_index=True))


def _take_stratified(table: pd.DataFrame, count: int) -> pd.Index:
    """Return the index of `count` rows: the same fraction of each label's rows, from the first one on."""
    frames_by_label = table.groupby("label")["label"]
    rank_in_class = frames_by_label.cumcount() / frames_by_label.transform("size")  # starts at 0 in every class
    return rank_in_class.sort_values(kind="stable").index[:count]


def _find_superseded_masks(dataset: Dataset) -> np.ndarray:
    """Return boolean (n,): whether each mask is model-labeled although `dataset` also has given masks."""
    origins = dataset.table.get("mask_origin", pd.Series("", dataset.table.index)).to_numpy()
    is_model_labeled = origins == MODEL_LABELED
    if not is_model_labeled.any():
        return is_model_labeled
    has_given_mask = dataset.select(np.isin(origins, ("given", ""))).has_mask().any()
    return is_model_labeled & has_given_mask


def _find_segmenter_masks(real: Dataset) -> np.ndarray:
    """Return boolean (n,): whether each mask comes from a segmenter, which may have seen a fold's test masks."""
    methods = real.table.get("mask_method", pd.Series("", real.table.index)).to_numpy()
    return _find_superseded_masks(real) & (methods == "segmenter")


def _get_centers(real: Dataset) -> np.ndarray:
    if "centre" not in real.table or real.table["centre"].nunique() < 2:
        raise InputError(
            f"--centres needs at least two centers, but {real.root} has one. Prepare several sources together, "
            "or add a `centre` column to the table."
        )
    return real.table["centre"].to_numpy()


def _assign_fold_ids(real: Dataset, group_ids: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each frame's fold. The dataset's `fold` column is used if it has exactly `fold_count` values."""
    predefined_folds = real.table["fold"].to_numpy() if "fold" in real.table else None
    return assign_folds(group_ids, real.get_label_matrix(), fold_count, rng, predefined_folds=predefined_folds).indices


def _select_validation_groups(groups: np.ndarray, class_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if len(groups) < 2:
        raise InputError(
            "A fold leaves fewer than two groups for training and validation. Add data from other patients."
        )
    min_validation_count = 2 if len(groups) > 5 else 1  # if each group has one class, validation needs two groups
    fractions = [1 - _VALIDATION_FRACTION, _VALIDATION_FRACTION]
    split_ids = assign_stratified_groups(class_counts[groups], fractions, [1, min_validation_count], rng)
    return groups[split_ids == 1]
