"""Expansion of a video, DICOM or multi-page image record into one record per frame."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from endosynth.io.dicom import DicomFile
from endosynth.io.images import InvalidFileError, convert_to_rgb, has_multiple_pages, iterate_pages
from endosynth.io.names import normalize_id
from endosynth.io.video import iterate_video_frames
from endosynth.preparation.sources.records import Grouping, SourceRecord

_STACK_SUFFIXES = {".tif", ".tiff", ".gif", ".webp"}


def read_video_frames(record: SourceRecord, fps: float) -> Iterator[SourceRecord]:
    for index, pixels in iterate_video_frames(record.path, record.name, fps):
        yield _create_frame_record(record, index, pixels)


def is_image_stack(record: SourceRecord) -> bool:
    """Return whether the file is a multi-page TIFF or an animation, whose pages are treated as one video."""
    return record.path.suffix.lower() in _STACK_SUFFIXES and has_multiple_pages(record.path)


def read_stack_frames(record: SourceRecord) -> Iterator[SourceRecord]:
    if record.mask_reader or record.boxes:
        raise InvalidFileError(
            f"{record.name} contains several images, but has one annotation. Save each image as a separate file."
        )
    for index, values in enumerate(iterate_pages(record.path, record.name, is_frame=True)):
        yield _create_frame_record(record, index, convert_to_rgb(values))


def read_dicom_frames(
    record: SourceRecord, known_grouping: Grouping | None, fps: float
) -> Iterator[tuple[Grouping, SourceRecord]]:
    """Yield (grouping, frame record). The patient ID in the header is used only for grouping and is never stored.

    `known_grouping` is the type of the group that a directory name or a table gave the record, if any.
    """
    file = DicomFile(record.path, record.name)
    grouping, record = _assign_dicom_group(record, known_grouping, file)
    for index, pixels in file.iterate_frames(fps):
        if index is None:
            yield grouping, replace(record, pixels=pixels)
        else:
            yield grouping, _create_frame_record(record, index, pixels)


def _assign_dicom_group(
    record: SourceRecord, known_grouping: Grouping | None, file: DicomFile
) -> tuple[Grouping, SourceRecord]:
    """Return the grouping, and `record` with a group from the header if it had none.

    Archives have one directory per study, so only the header shows that two studies are of the same patient.
    """
    patient_id = normalize_id(file.get_patient_id())
    if patient_id and known_grouping != "patient":
        linked_ids = (*record.linked_ids, f"dicom {patient_id}")
        return "patient", replace(record, group=record.group or patient_id, linked_ids=linked_ids)
    return known_grouping or "case", replace(record, group=record.group or file.get_study_uid())


def _create_frame_record(record: SourceRecord, index: int, pixels: np.ndarray) -> SourceRecord:
    frame = replace(record, name=f"{record.name}#{index}", pixels=pixels, columns=dict(record.columns))
    return record.annotate_frame(frame, index) if record.annotate_frame else frame
