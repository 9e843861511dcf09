"""Decoding source records into frames."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from endosynth.io.file_tree import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from endosynth.io.images import InvalidFileError, read_image
from endosynth.preparation.sources.frames import is_image_stack, read_dicom_frames, read_stack_frames, read_video_frames
from endosynth.preparation.sources.records import Grouping, SourceDataset, SourceRecord

_MIN_IMAGE_SIZE = 16


class SourceFrame(NamedTuple):
    """A still image, or one frame of a video or DICOM file."""

    source: SourceDataset
    grouping: Grouping  # what `record.group` identifies
    record: SourceRecord


def iterate_frames(sources: Sequence[SourceDataset], fps: float) -> Iterator[SourceFrame]:
    """Yield each still image, and `fps` frames per second of each video. Unreadable files go to `source.problems`."""
    for source in sources:
        for record in source.records:
            try:
                yield from iterate_record_frames(source, record, fps)
            except InvalidFileError as error:
                source.problems.append(str(error))


def iterate_record_frames(source: SourceDataset, record: SourceRecord, fps: float) -> Generator[SourceFrame]:
    suffix = record.path.suffix.lower()
    known_grouping = source.grouping if record.group else None
    is_video = suffix in VIDEO_SUFFIXES
    if is_video or is_image_stack(record):
        clip = replace(record, group=record.group or f"{source.name}/{record.name}")
        frame_records = read_video_frames(clip, fps) if is_video else read_stack_frames(clip)
        for frame_record in frame_records:
            yield SourceFrame(source, known_grouping or "video", frame_record)
    elif suffix in IMAGE_SUFFIXES:
        yield SourceFrame(source, known_grouping or "none", record)
    else:
        for grouping, frame_record in read_dicom_frames(record, known_grouping, fps):
            yield SourceFrame(source, grouping, frame_record)


def load_frame_image(record: SourceRecord) -> np.ndarray:
    image = read_image(record.path, record.name) if record.pixels is None else record.pixels
    height, width = image.shape[:2]
    if min(height, width) < _MIN_IMAGE_SIZE:
        raise InvalidFileError(
            f"{record.name} is only {width}x{height}, but each side must be at least {_MIN_IMAGE_SIZE} pixels. "
            "Use the original image."
        )
    return image


def get_crop_region(image: np.ndarray, crop: tuple[int, int, int, int] | None, name: str) -> tuple[slice, slice]:
    """Return the rows and columns of `image` that `crop` (left, top, right, bottom) selects; all of them for None."""
    height, width = image.shape[:2]
    left, top, right, bottom = crop or (0, 0, width, height)
    if right > width or bottom > height or min(right - left, bottom - top) < _MIN_IMAGE_SIZE:
        raise InvalidFileError(
            f"--crop {left},{top},{right},{bottom} does not fit {name}, which is {width}x{height}. "
            f"Give a rectangle inside the frame whose sides are at least {_MIN_IMAGE_SIZE} pixels."
        )
    return slice(top, bottom), slice(left, right)
