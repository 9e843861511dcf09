"""The real frames of the input that are in no split. They are stored only so that the copy check can search them.

Another tool may have been trained on the whole input, so a frame that `prepare` excluded can still be copied.
"""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from endosynth.data.dataset import Dataset, DatasetInfo, is_dataset
from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.io.dicom import is_dicom
from endosynth.io.file_tree import IMAGE_SUFFIXES, VIDEO_SUFFIXES, FileTree
from endosynth.io.images import InvalidFileError, read_image
from endosynth.io.records import read_record
from endosynth.parallel import parallel_map
from endosynth.preparation.convert import ConvertedFrame, convert_sources
from endosynth.preparation.inputs import EXCLUDED_DIRECTORY
from endosynth.preparation.results import SUMMARY_FILE, PreparationSummary
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.records import SourceDataset, SourceRecord
from endosynth.preparation.state import PreparationState

logger = logging.getLogger(__name__)

_MIN_FLAT_FRACTION = 0.95  # in a mask or drawing, more than this fraction of pixels equal their left neighbor

type _Row = dict[str, str]


def store_excluded_frames(
    state: PreparationState, trees: Sequence[FileTree], output_directory: Path, settings: PrepareSettings
) -> int:
    """Write every frame of the extracted input `trees` that is in no split to `EXCLUDED_DIRECTORY`. Return the count.

    The files of converted frames that `state` excludes are moved there from `output_directory`.
    """
    directory = output_directory / EXCLUDED_DIRECTORY
    shutil.rmtree(directory, ignore_errors=True)  # remove the output of an interrupted run
    rows = [_create_row(frame) for frame in _convert_unread_files(state, trees, directory, settings)]
    for frame, reason in zip(state.frames, state.exclusion_reasons, strict=True):
        if reason:
            rows.append(_copy_files(_create_row(frame), output_directory, directory, len(rows)))
            for name in filter(None, (frame.file_name, frame.mask_file_name)):
                (output_directory / name).unlink()
    for source in state.sources:
        inherited = open_excluded_frames(source.dataset) if source.dataset else None
        if inherited:
            for _, inherited_row in inherited.table.iterrows():
                rows.append(_copy_files(dict(inherited_row), inherited.root, directory, len(rows)))
    if rows:
        Dataset.create(directory, DatasetInfo(mask_classes=state.mask_classes), rows)
    return len(rows)


def open_excluded_frames(real: Dataset) -> Dataset | None:
    """Return the frames that `prepare` excluded from `real`, or None if there are none."""
    directory = real.root / EXCLUDED_DIRECTORY
    if is_dataset(directory):
        return Dataset.open(directory)
    summary_path = real.root / SUMMARY_FILE
    if not summary_path.is_file():
        return None
    summary = read_record(summary_path, PreparationSummary)
    if summary.excluded_frame_count:
        raise InputError(
            f"{directory} is missing. It has the {summary.excluded_frame_count:,} frames that `prepare` excluded, "
            "which the copy check must search. Copy the dataset with its hidden directories, or prepare it again."
        )
    if summary.excluded_frame_count is None and summary.left_out:
        logger.warning(
            "%s is from an earlier release, which did not store the %d files that it excluded. "
            "Prepare the data again so that the copy check searches them.",
            real.root,
            sum(summary.left_out.values()),
        )
    return None


def _create_row(frame: ConvertedFrame) -> _Row:
    row = frame.to_metadata_row()
    return {column: row[column] for column in ("file_name", "mask_file_name", "origin", "source", "fingerprint")}


def _copy_files(row: _Row, source_directory: Path, directory: Path, index: int) -> _Row:
    """Copy the image and any mask of `row`, and return the row with the new file names."""
    row = dict(row)
    for column, subdirectory in (("file_name", "images"), ("mask_file_name", "masks")):
        if row[column]:
            name = f"{subdirectory}/converted-{index:06d}.png"
            write_file(directory / name, (source_directory / row[column]).read_bytes())
            row[column] = name
    return row


def _convert_unread_files(
    state: PreparationState, trees: Sequence[FileTree], directory: Path, settings: PrepareSettings
) -> list[ConvertedFrame]:
    """Convert the frames that no layout reader listed, or whose annotations are invalid. Skip unreadable files."""
    records = list(_iterate_unread_files(state, trees))
    is_drawing = parallel_map(_is_drawing, records)
    records = [record for record, is_skipped in zip(records, is_drawing, strict=True) if not is_skipped]
    if not records:
        return []
    source = SourceDataset(layout="excluded files", records=records)
    try:
        return convert_sources([source], directory, settings.model_copy(update={"skip_bad": True, "filter": False}))
    except InputError:
        if not source.problems:
            raise
        return []  # no file is a readable real frame


def _iterate_unread_files(state: PreparationState, trees: Sequence[FileTree]) -> Iterator[SourceRecord]:
    used_paths = {frame.record.path for frame in state.frames}
    used_paths.update(record.mask_path for source in state.sources for record in source.records if record.mask_path)
    dataset_roots = [source.dataset.root for source in state.sources if source.dataset]
    for tree in trees:
        for file in tree.files:
            path = tree.root / file
            if path in used_paths or any(path.is_relative_to(root) for root in dataset_roots):
                continue
            if path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES or is_dicom(path):
                used_paths.add(path)
                yield SourceRecord.from_file(tree, file)


def _is_drawing(record: SourceRecord) -> bool:
    """Return whether the file is a mask or another annotation image, which consists of uniform regions."""
    if record.path.suffix.lower() not in IMAGE_SUFFIXES:
        return False
    try:
        image = read_image(record.path, record.name)[::4]
    except InvalidFileError:
        return False  # `convert_sources` skips it, unless it is a readable multi-page file
    is_flat = np.all(image[:, 1:] == image[:, :-1], axis=2)
    return bool(is_flat.sum() > _MIN_FLAT_FRACTION * is_flat.size)
