"""A first pass over a sample of the input, which estimates the overlay for each source and frame size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

import numpy as np
from PIL import Image

from endosynth.imaging.overlay.recorder import MIN_SAMPLE_COUNT, RecorderOverlay
from endosynth.imaging.overlay.view import DETECTION_SIZE
from endosynth.imaging.resize import limit_image_size
from endosynth.io.file_tree import IMAGE_SUFFIXES
from endosynth.io.images import InvalidFileError
from endosynth.parallel import parallel_map
from endosynth.preparation.frame_loading import get_crop_region, iterate_record_frames, load_frame_image
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.records import SourceDataset, SourceRecord
from endosynth.progress import track

# The minimum and maximum sample count per frame size. More samples reveal the overlay of a rarer recorder.
_SAMPLE_COUNT_RANGE = (40, 120)
_RECORDS_PER_SAMPLE = 12
_CLIP_SIZE_PLACEHOLDER = (0, 0)  # the size of a video or DICOM file is unknown until it is decoded

type _Shape = tuple[int, ...]
type OverlaysByShape = dict[_Shape, RecorderOverlay]


def estimate_overlays(source: SourceDataset, settings: PrepareSettings) -> OverlaysByShape:
    """Return the overlay for each image shape of which `source` has enough frames.

    Only pixels are read, never annotations. Unreadable files are skipped here, and reported by the conversion.
    """
    if source.is_prepared or not settings.clean:
        return {}

    def load_samples(request: tuple[SourceRecord, int]) -> list[tuple[_Shape, np.ndarray]]:
        record, frame_count = request
        samples = []
        with suppress(InvalidFileError), closing(iterate_record_frames(source, record, settings.fps)) as frames:
            for frame in islice(frames, frame_count):
                image = load_frame_image(frame.record)
                region = get_crop_region(image, settings.crop, record.name)
                samples.append((image.shape, limit_image_size(image[region], DETECTION_SIZE)))
        return samples

    overlays = {}
    for records in track(_group_by_size(source.records), "Detecting the overlay"):
        samples_by_shape = defaultdict(list)
        for samples in parallel_map(load_samples, _select_records(records)):
            for shape, sample in samples:
                samples_by_shape[shape].append(sample)
        for shape, images in samples_by_shape.items():
            if len(images) >= MIN_SAMPLE_COUNT:
                overlays[shape] = RecorderOverlay.estimate(images)
    return overlays


def _group_by_size(records: Sequence[SourceRecord]) -> list[list[SourceRecord]]:
    records_by_size = defaultdict(list)
    for record in records:
        records_by_size[_read_size(record)].append(record)
    return [
        group
        for size, group in records_by_size.items()
        if size == _CLIP_SIZE_PLACEHOLDER or len(group) >= MIN_SAMPLE_COUNT
    ]


def _read_size(record: SourceRecord) -> tuple[int, int]:
    if record.path.suffix.lower() in IMAGE_SUFFIXES:
        with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError), Image.open(record.path) as image:
            return _CLIP_SIZE_PLACEHOLDER if getattr(image, "is_animated", False) else image.size
    return _CLIP_SIZE_PLACEHOLDER


def _select_records(records: Sequence[SourceRecord]) -> Iterator[tuple[SourceRecord, int]]:
    """Yield evenly spaced records, each with the number of frames to read from its start."""
    sample_count = int(np.clip(len(records) // _RECORDS_PER_SAMPLE, *_SAMPLE_COUNT_RANGE))
    record_count = min(len(records), sample_count)
    for index in np.linspace(0, len(records) - 1, record_count).astype(int):
        yield records[index], sample_count // record_count
