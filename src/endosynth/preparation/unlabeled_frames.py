"""The frames of `--unlabelled`: cleaned, linked to the groups of the dataset, and stored outside its splits."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from endosynth.data.dataset import SEPARATOR, Dataset, DatasetInfo, is_dataset
from endosynth.data.unlabeled import CLUSTER_COLUMN, LINKED_GROUPS_COLUMN, UNLABELED_DIRECTORY
from endosynth.errors import InputError
from endosynth.io.file_tree import FileTree
from endosynth.preparation.convert import ConvertedFrame, convert_sources
from endosynth.preparation.grouping.groups import find_groups
from endosynth.preparation.inputs import extract_archives, read_inputs
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.options import PATIENT_DIRECTORIES
from endosynth.preparation.sources.records import UNKNOWN_CENTER, SourceDataset
from endosynth.preparation.state import PreparationState
from endosynth.progress import format_count

logger = logging.getLogger(__name__)


def list_unlabeled_inputs(unlabeled_paths: Sequence[Path], data_paths: Sequence[Path]) -> list[Path]:
    """Return the unlabeled frames that prepared datasets among `data_paths` already have, then `unlabeled_paths`."""
    for path in unlabeled_paths:
        for data_path in data_paths:
            if path.resolve().is_relative_to(data_path.resolve()):
                raise InputError(
                    f"--unlabelled {path} is inside {data_path}, so its frames would also be read as labeled data. "
                    "Move it out of that directory."
                )
    inherited_paths = [path / UNLABELED_DIRECTORY for path in data_paths]
    return [*filter(is_dataset, inherited_paths), *unlabeled_paths]


def read_unlabeled_sources(
    paths: Sequence[Path], trees: Sequence[FileTree], temporary_directory: Path, settings: PrepareSettings
) -> list[SourceDataset]:
    """Read the files and their patient or video IDs. Any annotations are dropped."""
    # The options that describe annotations apply only to the labeled data.
    layout = settings.layout if settings.layout == PATIENT_DIRECTORIES else None
    settings = settings.model_copy(update={"layout": layout, "class_map": None})
    trees = extract_archives(trees, temporary_directory / "unlabelled", settings)
    sources = [source for input_sources in read_inputs(paths, trees, settings) for source in input_sources]
    for source in sources:
        source.name = f"unlabelled/{source.name}"
        source.mask_classes = ()
        source.prompts_from_masks = False
        source.records = [
            replace(record, mask_reader=None, annotate_frame=None, labels=(), texts=(), boxes=())
            for record in source.records
        ]
    return sources


def store_unlabeled_frames(
    sources: Sequence[SourceDataset], state: PreparationState, output_directory: Path, settings: PrepareSettings
) -> None:
    """Write the frames of `sources` to `UNLABELED_DIRECTORY`, each with the groups of `state` that it is linked to."""
    directory = output_directory / UNLABELED_DIRECTORY
    shutil.rmtree(directory, ignore_errors=True)  # remove the output of an interrupted run
    if not sources:
        return
    frames = convert_sources(sources, directory, settings)
    _check_ids_are_comparable(frames, state)
    labeled_rows = state.create_metadata_rows()
    joint_ids = _find_joint_groups(frames, state, output_directory)
    links = _link_to_groups(frames, state, [row["group"] for row in labeled_rows], joint_ids)
    rows = []
    for frame, linked_groups, joint_id in zip(frames, links, joint_ids[len(state.frames) :], strict=True):
        rows.append(
            {
                "file_name": frame.file_name,
                "origin": "real",
                "source": frame.record.name,
                "fingerprint": frame.to_metadata_row()["fingerprint"],
                "centre": "" if frame.record.center == UNKNOWN_CENTER else frame.record.center,
                "quality": frame.quality_issue or frame.record.columns.get("quality", ""),
                LINKED_GROUPS_COLUMN: SEPARATOR.join(sorted(linked_groups)),
                CLUSTER_COLUMN: f"cluster-{joint_id}",
            }
        )
    Dataset.create(directory, DatasetInfo(), rows)
    held_out_groups = {row["group"] for row in labeled_rows if row["split"] != "train"}
    held_out_count = sum(not held_out_groups.isdisjoint(linked_groups) for linked_groups in links)
    logger.info(
        f"{format_count(len(frames), 'unlabeled frame')}. {held_out_count:,} share a patient, a video or a view with "
        "the validation or test split, and will not be trained on."
    )


def _check_ids_are_comparable(frames: Sequence[ConvertedFrame], state: PreparationState) -> None:
    """Reject unlabeled frames with patient IDs if the labeled data is already prepared.

    A prepared dataset has group numbers instead of IDs, so a test patient's other frames would go unnoticed.
    """
    has_lost_ids = any(frame.source.is_prepared and frame.grouping in ("patient", "case") for frame in state.frames)
    if has_lost_ids and any(frame.grouping in ("patient", "case") and not frame.source.is_prepared for frame in frames):
        raise InputError(
            "The unlabeled frames have patient IDs, but the labeled data is already prepared and no longer has any to "
            "match them with. Pass the original labeled data together with --unlabelled."
        )


def _find_joint_groups(frames: Sequence[ConvertedFrame], state: PreparationState, output_directory: Path) -> np.ndarray:
    """Group the frames of `state` and the unlabeled `frames` together, and return their group IDs in that order."""
    relocated = [replace(frame, file_name=f"{UNLABELED_DIRECTORY}/{frame.file_name}") for frame in frames]
    return find_groups([*state.frames, *relocated], output_directory).group_ids


def _link_to_groups(
    frames: Sequence[ConvertedFrame], state: PreparationState, group_names: Sequence[str], joint_ids: np.ndarray
) -> list[set[str]]:
    """Return the names of the groups that each of `frames` is connected to, by ID, overlap or appearance.

    `group_names` has the group of each included frame of `state`. The splits are already fixed, so a connection can
    only exclude an unlabeled frame.
    """
    name_by_group_id = dict(zip(state.groups.group_ids[state.included_indices], group_names, strict=True))
    labeled_ids, unlabeled_ids = np.split(joint_ids, [len(state.frames)])

    names_by_joint_id = defaultdict(set)
    names_by_prepared_group = defaultdict(set)
    for frame, group_id, joint_id in zip(state.frames, state.groups.group_ids, labeled_ids, strict=True):
        if group_id in name_by_group_id:
            names_by_joint_id[joint_id].add(name_by_group_id[group_id])
            if frame.has_prepared_group:
                names_by_prepared_group[frame.record.group].add(name_by_group_id[group_id])
    for frame, joint_id in zip(frames, unlabeled_ids, strict=True):
        if frame.source.is_prepared:  # keep the links that were found while the IDs were known
            for prepared_group in [
                frame.record.group,
                *frame.record.columns.get(LINKED_GROUPS_COLUMN, "").split(SEPARATOR),
            ]:
                names_by_joint_id[joint_id] |= names_by_prepared_group[prepared_group]
    return [names_by_joint_id[joint_id] for joint_id in unlabeled_ids]
