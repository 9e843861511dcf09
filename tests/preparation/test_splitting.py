import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endosynth.errors import InputError
from endosynth.preparation.splitting import TEST_OVERLAP, assign_folds, assign_splits

SPLITS = ("train", "val", "test")


def split_groups(group_ids, labels=None, predefined_splits=None, seed=0, class_columns=()):
    frame_count = len(group_ids)
    if labels is None:
        labels = np.zeros(frame_count, int)
    return assign_splits(
        np.array(group_ids),
        strata=np.eye(labels.max() + 1, dtype=bool)[labels],
        predefined_splits=np.array(predefined_splits or [""] * frame_count, object),
        is_train_only=np.zeros(frame_count, bool),
        seed=seed,
        class_columns=class_columns,
    )


def fold_groups(group_ids, fold_count, **options):
    strata = np.ones((len(group_ids), 1), bool)
    return assign_folds(np.array(group_ids), strata, fold_count, np.random.default_rng(0), **options)


@given(st.lists(st.integers(1, 60), min_size=4, max_size=40), st.integers(0, 99))
def test_assign_splits_partitions_groups_into_nonempty_splits(group_sizes, seed):
    group_ids = np.repeat(np.arange(len(group_sizes)), group_sizes)
    labels = np.random.default_rng(seed).integers(3, size=len(group_ids))
    splits = split_groups(group_ids, labels, seed=seed)
    group_counts = {split: len(set(group_ids[splits == split])) for split in SPLITS}
    assert sum(group_counts.values()) == len(group_sizes)
    assert group_counts["train"] >= 1
    assert group_counts["val"] >= 1
    assert group_counts["test"] >= 2


@given(st.integers(0, 99))
def test_assign_splits_divides_each_class_70_10_20(seed):
    group_ids = np.repeat(np.arange(200), 2)
    labels = (group_ids < 20).astype(int)
    splits = split_groups(group_ids, labels, seed=seed)
    for label in (0, 1):
        fractions = [(splits[labels == label] == split).mean() for split in SPLITS]
        assert fractions == pytest.approx([0.7, 0.1, 0.2], abs=0.051)


@given(st.integers(0, 99))
def test_assign_splits_trains_on_most_frames_of_few_unequal_groups(seed):
    splits = split_groups(np.repeat(range(5), [440, 260, 190, 170, 140]), seed=seed)
    assert (splits == "train").mean() > 0.5


@given(st.integers(3, 9), st.integers(3, 9), st.integers(0, 99))
def test_assign_splits_puts_both_classes_in_every_split(negative_count, positive_count, seed):
    group_ids = np.repeat(np.arange(negative_count + positive_count), 3)
    labels = (group_ids >= negative_count).astype(int)
    splits = split_groups(group_ids, labels, seed=seed, class_columns=[0, 1])
    assert all(set(labels[splits == split]) == {0, 1} for split in SPLITS)


def test_assign_splits_depends_only_on_seed():
    assert (split_groups(range(50), seed=1) == split_groups(range(50), seed=1)).all()
    assert (split_groups(range(50), seed=1) != split_groups(range(50), seed=2)).any()


def test_assign_splits_keeps_predefined_test_split_and_marks_overlap():
    splits = split_groups([0, 1, 1, 2, 3, 4], predefined_splits=["test", "test", "train", "train", "train", "train"])
    assert list(splits[:3]) == ["test", "test", TEST_OVERLAP]
    assert sorted(splits[3:]) == ["train", "train", "val"]


def test_assign_splits_rejects_too_few_groups():
    with pytest.raises(InputError, match="too few groups"):
        split_groups([0, 1, 2])


def test_assign_splits_rejects_single_test_group():
    with pytest.raises(InputError, match="single group"):
        split_groups([0, 1, 2, 2], predefined_splits=["train", "val", "test", "test"])


def test_assign_folds_creates_equal_folds_of_whole_groups():
    folds = fold_groups(np.repeat(np.arange(30), 3), 5).indices
    assert list(np.bincount(folds)) == [18] * 5
    assert (folds.reshape(30, 3).std(axis=1) == 0).all()


def test_assign_folds_uses_predefined_folds_of_matching_count():
    assignment = fold_groups(range(4), 2, predefined_folds=np.array(["2", "2", "2", "1"]))
    assert assignment.is_predefined
    assert list(assignment.indices) == [1, 1, 1, 0]


def test_assign_folds_ignores_predefined_folds_of_other_count():
    assignment = fold_groups(range(4), 2, predefined_folds=np.array([1, 2, 3, 3]))
    assert not assignment.is_predefined
    assert list(np.bincount(assignment.indices)) == [2, 2]


def test_assign_folds_rejects_too_few_groups():
    with pytest.raises(InputError, match="3 folds need 6 groups, but the data has 5"):
        fold_groups(range(5), 3, min_groups_per_fold=2)
