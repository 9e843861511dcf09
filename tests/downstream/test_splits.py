from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endosynth.data.dataset import IGNORE_INDEX, MODEL_LABELED
from endosynth.downstream.comparison.compare import make_dataset_splits
from endosynth.downstream.comparison.splits import make_folds, select_scored_frames, subsample_train_split
from endosynth.downstream.settings import CompareSettings


@pytest.mark.slow
@given(st.integers(2, 30), st.integers(0, 99))
def test_folds_test_each_frame_once_and_keep_groups_together(phantom, fold_count, seed):
    folds = make_folds(phantom, CompareSettings(folds=fold_count), seed)
    tested_names = [name for fold in folds for name in fold.split("test").table["file_name"]]
    assert sorted(tested_names) == sorted(phantom.table["file_name"])
    for fold in folds:
        assert fold.table.groupby("group")["split"].nunique().max() == 1
        assert set(fold.table["split"]) == {"train", "val", "test"}


def test_center_folds_exclude_two_center_patient_from_training(two_center_phantom):
    table = two_center_phantom.table.copy()
    table.loc[0, "centre"] = "North Clinic"
    for fold in make_folds(replace(two_center_phantom, table=table), CompareSettings(centres=True), 0):
        assert fold.split("test").table["centre"].nunique() == 1
        assert not set(fold.split("test").table["group"]) & set(fold.split("train", "val").table["group"])


def test_subsampled_train_splits_are_nested_and_stratified(phantom):
    small = subsample_train_split(phantom, 2, 0)
    large = subsample_train_split(phantom, 25, 0)
    assert set(small.split("train").table["label"]) == {"polyp", "healthy"}
    assert set(small.table["file_name"]) < set(large.table["file_name"])
    assert len(large.split("train")) == 25
    assert len(large.split("test")) == len(phantom.split("test"))


def test_real_sizes_count_only_annotated_frames(phantom, read_samples, write_dataset, tmp_path):
    samples = read_samples(phantom)
    for _, mask, row in samples[::2]:
        if row["split"] == "train":
            mask[:] = IGNORE_INDEX
    dataset = write_dataset(tmp_path, phantom, samples)
    (fold,) = make_dataset_splits(dataset, CompareSettings(real_sizes=(12,)), 0)[12]
    train = fold.split("train")
    assert len(train) == 12
    assert all(train.read_mask(index).max() < IGNORE_INDEX for index in range(len(train)))


def label_every_other_mask_by_model(dataset, method):
    is_predicted = dataset.table.index % 2 == 1
    origins = np.where(is_predicted, MODEL_LABELED, "given")
    return replace(
        dataset, table=dataset.table.assign(mask_origin=origins, mask_method=np.where(is_predicted, method, ""))
    )


def test_folds_score_only_given_masks(phantom):
    folds = make_folds(label_every_other_mask_by_model(phantom, "boxes"), CompareSettings(folds=3), 0)
    assert sum(len(fold.split("test")) for fold in folds) == len(phantom) / 2
    for fold in folds:
        assert fold.split("val", "test").count_model_labeled() == 0
        assert fold.split("train").count_model_labeled() > 0


def test_folds_do_not_train_on_masks_from_segmenter_that_saw_test_masks(phantom):
    folds = make_folds(label_every_other_mask_by_model(phantom, "segmenter"), CompareSettings(folds=3), 0)
    assert [fold.count_model_labeled() for fold in folds] == [0, 0, 0]


def test_select_scored_frames_keeps_model_labeled_masks_only_without_given_ones(phantom):
    test = label_every_other_mask_by_model(phantom, "boxes").split("test")
    predicted = test.select(test.table["mask_origin"] == MODEL_LABELED)
    assert set(select_scored_frames(test).table["mask_origin"]) == {"given"}
    assert len(select_scored_frames(predicted)) == len(predicted) > 0
