"""Conversion of source records into cleaned image and mask files, in one pass that also measures each frame."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from endosynth.data.dataset import IGNORE_INDEX, SEPARATOR, read_dataset_image, write_png
from endosynth.errors import InputError
from endosynth.imaging.resize import limit_image_size
from endosynth.imaging.watermark.metadata import read_source_metadata
from endosynth.imaging.watermark.spread_spectrum import has_watermark, remove_watermark
from endosynth.io.atomic import hash_bytes
from endosynth.io.file_tree import IMAGE_SUFFIXES
from endosynth.io.images import InvalidFileError
from endosynth.matching.duplicates import compute_dct_descriptor
from endosynth.matching.keypoints import MATCHING_SIZE
from endosynth.parallel import parallel_map
from endosynth.preparation.cleaning import clean_frame
from endosynth.preparation.frame_loading import SourceFrame, get_crop_region, iterate_frames, load_frame_image
from endosynth.preparation.overlay_sampling import OverlaysByShape, estimate_overlays
from endosynth.preparation.quality.rules import detect_quality_issue
from endosynth.preparation.settings import DEFAULT_SIZE, PrepareSettings
from endosynth.preparation.shortcut_check import extract_border_features
from endosynth.preparation.sources.records import Grouping, SourceDataset, SourceRecord
from endosynth.progress import track

CROP_WINDOW_COLUMN = "crop_window"
_MAX_LISTED_PROBLEMS = 200
_MAX_IMAGES_IN_MEMORY = 2048  # at most 400 MB of cached images, so that grouping need not decode them again


@dataclass(slots=True, kw_only=True)
class ConvertedFrame:
    """A frame whose image and mask files have been written."""

    record: SourceRecord
    source: SourceDataset
    grouping: Grouping
    file_name: str
    mask_file_name: str  # empty if the dataset has no masks
    size: int  # the longer side of the stored image
    fingerprint: str  # hash of the input pixels, so it does not depend on resizing or cleaning
    dct_descriptor: np.ndarray
    input_border_features: np.ndarray
    stored_border_features: np.ndarray
    lesion_fraction: float  # of the field of view
    mask_class_ids: tuple[int, ...]
    had_text: bool
    matching_image: np.ndarray | None  # the stored image at `MATCHING_SIZE`, unless too many are in memory already
    crop_window: tuple[float, float, float, float]  # left, top, right and bottom, as fractions of the input frame
    quality_issue: str  # empty if there is none

    @property
    def center(self) -> str:
        return self.record.center or self.source.name

    @property
    def has_prepared_group(self) -> bool:
        """Whether the frame has a group from an earlier run of `prepare`."""
        return self.source.is_prepared and bool(self.record.group)

    def load_matching_image(self, dataset_directory: Path) -> np.ndarray:
        if self.matching_image is not None:
            return self.matching_image
        return limit_image_size(read_dataset_image(dataset_directory / self.file_name), MATCHING_SIZE)

    def to_metadata_row(self) -> dict[str, str]:
        """Return the columns of `metadata.csv` that do not depend on grouping and splitting."""
        record = self.record
        row = {
            "file_name": self.file_name,
            "mask_file_name": self.mask_file_name,
            "label": SEPARATOR.join(record.labels),
            "text": SEPARATOR.join(record.texts),
            "origin": "real",
            "source": record.name,
            "fingerprint": self.fingerprint,
        }
        if record.boxes:
            boxes = [[label, *(round(edge, 4) for edge in edges)] for label, *edges in record.boxes]
            row["boxes"] = json.dumps(boxes, ensure_ascii=False)
        return row | record.columns | {CROP_WINDOW_COLUMN: json.dumps([round(edge, 5) for edge in self.crop_window])}


def convert_sources(
    sources: Sequence[SourceDataset],
    output_directory: Path,
    settings: PrepareSettings,
    mask_classes: Sequence[str] = (),
    *,
    generated: bool = False,
) -> list[ConvertedFrame]:
    """Write `images/` and `masks/` in `output_directory`.

    All invalid files are listed in one `InputError`, unless `settings.skip_bad` is set. An image that is marked as
    generated is invalid, unless `generated` is set; its watermark is then removed.
    """
    overlays_by_source = {id(source): estimate_overlays(source, settings) for source in sources}

    def try_convert(indexed_frame: tuple[int, SourceFrame]) -> tuple[SourceDataset, ConvertedFrame | str]:
        """Return the frame's source, and the converted frame or an error message."""
        index, frame = indexed_frame
        file_name = f"{index:06d}.png"
        overlays = overlays_by_source[id(frame.source)]
        try:
            converted = _convert_frame(frame, output_directory, file_name, settings, mask_classes, overlays, generated)
        except InvalidFileError as error:
            return frame.source, str(error)
        if index >= _MAX_IMAGES_IN_MEMORY:
            converted.matching_image = None
        return frame.source, converted

    suffixes = [record.path.suffix.lower() for source in sources for record in source.records]
    frame_count = len(suffixes) if all(suffix in IMAGE_SUFFIXES for suffix in suffixes) else None
    results = parallel_map(try_convert, enumerate(iterate_frames(sources, settings.fps)))
    frames = []
    # All results are collected first, so that the order of the problems does not depend on the thread count.
    for source, result in list(track(results, "Cleaning frames", frame_count)):
        if isinstance(result, str):
            source.problems.append(result)
        else:
            frames.append(result)
    if not settings.skip_bad or not frames:
        _check_no_problems(sources)
    return frames


def _check_no_problems(sources: Sequence[SourceDataset]) -> None:
    problems = []
    for source in sources:
        prefix = f"{source.name}: " if len(sources) > 1 else ""
        problems += [prefix + problem for problem in source.problems]
    if not problems:
        return
    lines = [f"Problems in the data ({len(problems):,}):", *problems[:_MAX_LISTED_PROBLEMS]]
    if len(problems) > _MAX_LISTED_PROBLEMS:
        lines.append(f"... and {len(problems) - _MAX_LISTED_PROBLEMS:,} more")
    remedy = "Fix these problems, or run `endosynth prepare` with --skip-bad to exclude the files."
    raise InputError("\n  ".join(lines) + "\n" + remedy)


def _convert_frame(
    frame: SourceFrame,
    output_directory: Path,
    file_name: str,
    settings: PrepareSettings,
    mask_classes: Sequence[str],
    overlays: OverlaysByShape,
    generated: bool,
) -> ConvertedFrame:
    source, grouping, record = frame
    image = load_frame_image(record)
    if generated:
        image = remove_watermark(image)
    else:
        _check_not_generated(image, record)
    height, width = image.shape[:2]
    mask = _load_mask(record, height, width)
    default_size = max(height, width) if source.is_prepared else DEFAULT_SIZE
    cleaned = clean_frame(
        image,
        mask,
        record.boxes,
        settings.size or default_size,
        resize_only=source.is_prepared or not settings.clean,
        region=get_crop_region(image, settings.crop, record.name),
        overlay=overlays.get(image.shape),
    )

    # In a dataset with masks, a frame without one is unannotated everywhere, which differs from being healthy.
    stored_mask = np.full(cleaned.fov_mask.shape, IGNORE_INDEX, np.uint8) if cleaned.mask is None else cleaned.mask
    write_png(output_directory / "images" / file_name, cleaned.image)
    if mask_classes:
        write_png(output_directory / "masks" / file_name, stored_mask)

    foreground_areas = cv2.calcHist([stored_mask], [0], None, [256], [0, 256]).ravel()[1:IGNORE_INDEX]
    mask_class_ids = tuple(int(index) + 1 for index in np.flatnonzero(foreground_areas))
    record = replace(record, pixels=None, boxes=cleaned.boxes)
    if (stored_mask == IGNORE_INDEX).all():
        record.mask_reader = None
    if source.prompts_from_masks:
        record.texts = (" and ".join(mask_classes[class_id] for class_id in mask_class_ids),)
    checks_quality = settings.filter and not source.is_prepared
    return ConvertedFrame(
        record=record,
        source=source,
        grouping=grouping,
        file_name=f"images/{file_name}",
        mask_file_name=f"masks/{file_name}" if mask_classes else "",
        size=max(cleaned.fov_mask.shape),
        fingerprint=hash_bytes(image.tobytes()),
        dct_descriptor=compute_dct_descriptor(cleaned.image, cleaned.fov_mask),
        input_border_features=extract_border_features(image, cleaned.input_fov_mask),
        stored_border_features=extract_border_features(cleaned.image, cleaned.fov_mask),
        lesion_fraction=min(1.0, float(foreground_areas.sum() / max(1, np.count_nonzero(cleaned.fov_mask)))),
        mask_class_ids=mask_class_ids,
        had_text=cleaned.had_text,
        crop_window=cleaned.crop_window,
        matching_image=limit_image_size(cleaned.image, MATCHING_SIZE),
        quality_issue=detect_quality_issue(cleaned.image, cleaned.fov_mask) if checks_quality else "",
    )


def _load_mask(record: SourceRecord, height: int, width: int) -> np.ndarray | None:
    if not record.mask_reader:
        return None
    mask = record.mask_reader((height, width))
    if mask.shape != (height, width):
        message = (
            f"The mask of {record.name} is {mask.shape[1]}x{mask.shape[0]} but the image is {width}x{height}. "
            "Resize the mask."
        )
        if mask.shape == (width, height):
            message += " If the image has an EXIF rotation, save the mask in the displayed orientation."
        raise InvalidFileError(message)
    return mask


def _check_not_generated(image: np.ndarray, record: SourceRecord) -> None:
    """Keep generated images out of real data, where they would train a generator on the output of another."""
    metadata = read_source_metadata(record.path)
    if metadata.is_generated:
        evidence = f"its IPTC source type is {metadata.source_type}"
    elif has_watermark(image):
        evidence = "it has endosynth's watermark"
    else:
        return
    raise InvalidFileError(
        f"{record.name} is a generated image ({evidence}) and cannot be used as real data. Remove it from the input."
    )
