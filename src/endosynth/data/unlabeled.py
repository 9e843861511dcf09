"""Frames without annotations, from `prepare --unlabelled`. They are in no split and are never used for evaluation.

They form a separate dataset inside the prepared one. Its `linked_groups` column lists the groups of the prepared
dataset that share a patient, a video or a view with each frame, so any later split can exclude the frame.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from endosynth.data.dataset import MODEL_LABELED, Dataset, DatasetInfo, is_dataset
from endosynth.data.provenance import PrepareProvenance
from endosynth.io.atomic import get_relative_path

UNLABELED_DIRECTORY = ".unlabelled"  # hidden, so that dataset loaders do not read its frames as training data
LINKED_GROUPS_COLUMN = "linked_groups"
CLUSTER_COLUMN = "cluster"  # equal for the unlabeled frames that share a patient, a video or a view
MODEL_LABELS_DIRECTORY = ".unlabelled-masks"  # in a model directory: the masks of the unlabeled training frames


def open_unlabeled_frames(real: Dataset) -> Dataset | None:
    """Return all unlabeled frames of `real`, including those that must not be trained on, or None if it has none."""
    directory = real.root / UNLABELED_DIRECTORY
    return Dataset.open(directory) if is_dataset(directory) else None


def select_trainable_unlabeled_frames(real: Dataset, *, holds_out_center: bool = False) -> Dataset:
    """Return the unlabeled frames of good quality that are linked to no validation or test group of `real`.

    If `holds_out_center` is set, or `real` was prepared with `--hold-out`, a frame also needs a known center that is
    not in the test split. The result has the same root as `real`.
    """
    frames = open_unlabeled_frames(real)
    if frames is None:
        return replace(real.select(np.zeros(len(real), bool)), info=DatasetInfo())
    held_out_groups = set(real.split("val", "test").table["group"])
    is_trainable = np.array([held_out_groups.isdisjoint(groups) for groups in frames.get_values(LINKED_GROUPS_COLUMN)])
    is_trainable &= (frames.table["quality"] == "").to_numpy()
    provenance = real.info.made_by
    if holds_out_center or (isinstance(provenance, PrepareProvenance) and provenance.hold_out):
        test_centers = {center.casefold() for center in real.split("test").table["centre"]}
        is_trainable &= ~frames.table["centre"].str.casefold().isin({"", *test_centers}).to_numpy()
    table = frames.table.assign(file_name=f"{UNLABELED_DIRECTORY}/" + frames.table["file_name"])
    return Dataset(real.root, frames.info, table).select(is_trainable)


def open_model_labeled_frames(model_directory: Path, frames: Dataset) -> Dataset:
    """Return those of the unlabeled `frames` for which `model_directory` has a mask, with its path and label."""
    directory = model_directory / MODEL_LABELS_DIRECTORY
    if not len(frames) or not is_dataset(directory):
        return frames.select(np.zeros(len(frames), bool))
    labels = Dataset.open(directory)
    annotations = labels.table[["file_name", "fingerprint", "mask_file_name", "label"]]
    table = frames.table.drop(columns=["mask_file_name", "label"]).merge(annotations, on=["file_name", "fingerprint"])
    mask_paths = [get_relative_path(directory / name, frames.root) for name in table["mask_file_name"]]
    # The paths in `source` are relative to another input than those of the labeled frames, and may equal them.
    table = table.assign(mask_file_name=mask_paths, mask_origin=MODEL_LABELED, source=table["file_name"])
    return Dataset(frames.root, labels.info, table)
