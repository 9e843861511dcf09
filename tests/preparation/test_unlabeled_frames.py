import pandas as pd
import pytest

import endosynth
from endosynth.data.dataset import Dataset, write_png
from endosynth.data.unlabeled import open_unlabeled_frames, select_trainable_unlabeled_frames
from endosynth.downstream.comparison.splits import make_folds
from endosynth.downstream.settings import CompareSettings

pytestmark = pytest.mark.slow

SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
# By file name: the index of the image, and the patient. Labeled frame i is image i, of patient `p{i}`.
UNLABELED_FRAMES = {
    "train_patient.png": (20, "p0"),
    "val_patient.png": (21, "p4"),
    "test_patient.png": (22, "p6"),
    "test_copy.png": (7, "q1"),
    "same_patient_as_test_copy.png": (23, "q1"),
    "new_patient.png": (24, "q2"),
}


@pytest.fixture(scope="module")
def inputs(unseen_phantom, tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    rows = []
    for index, split in enumerate(SPLITS):
        write_png(root / "labeled" / "images" / f"{index}.png", unseen_phantom.read_image(index))
        write_png(root / "labeled" / "masks" / f"{index}.png", unseen_phantom.read_mask(index) * 255)
        rows.append({"file": f"images/{index}.png", "patient": f"p{index}", "split": split})
    pd.DataFrame(rows).to_csv(root / "labeled" / "table.csv", index=False)
    for name, (index, _) in UNLABELED_FRAMES.items():
        write_png(root / "unlabeled" / name, unseen_phantom.read_image(index))
    rows = [{"file": name, "patient": patient} for name, (_, patient) in UNLABELED_FRAMES.items()]
    pd.DataFrame(rows).to_csv(root / "unlabeled" / "table.csv", index=False)
    return root


@pytest.fixture(scope="module")
def prepared(inputs):
    result = endosynth.prepare(inputs / "labeled", inputs / "out", unlabelled=inputs / "unlabeled", filter=False)
    return Dataset.open(result.path)


def get_trainable_names(real, **options):
    return set(select_trainable_unlabeled_frames(real, **options).table["source"])


def test_unlabeled_frames_are_in_no_split(prepared):
    assert list(prepared.table["split"]) == SPLITS
    assert len(open_unlabeled_frames(prepared)) == len(UNLABELED_FRAMES)


def test_unlabeled_frames_linked_to_held_out_groups_are_not_trainable(prepared):
    assert get_trainable_names(prepared) == {"train_patient.png", "new_patient.png"}


def test_unlabeled_frames_follow_their_group_in_each_fold(prepared):
    for fold in make_folds(prepared, CompareSettings(folds=2), 0):
        is_in_training = "images/0.png" in set(fold.split("train").table["source"])
        assert ("train_patient.png" in get_trainable_names(fold)) == is_in_training


def test_unlabeled_frames_of_unknown_center_are_not_trainable_if_a_center_is_held_out(prepared):
    real = Dataset(prepared.root, prepared.info, prepared.table.assign(centre="north"))
    assert get_trainable_names(real, holds_out_center=True) == set()


def test_prepare_keeps_links_of_a_prepared_input(prepared, tmp_path):
    endosynth.prepare(prepared.root, tmp_path / "again")
    assert get_trainable_names(Dataset.open(tmp_path / "again")) == get_trainable_names(prepared)


def test_prepare_rejects_patient_ids_that_a_prepared_input_cannot_match(prepared, inputs, tmp_path):
    with pytest.raises(endosynth.InputError, match="original labeled data"):
        endosynth.prepare(prepared.root, tmp_path / "out", unlabelled=inputs / "unlabeled")


def test_prepare_rejects_unlabeled_directory_inside_data(inputs, tmp_path):
    with pytest.raises(endosynth.InputError, match="Move it out"):
        endosynth.prepare(inputs, tmp_path / "out", unlabelled=inputs / "unlabeled")
