"""Conversion of boxes, polygons and run-length masks, from any annotation format, into source records."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.io.annotations import BACKGROUND, LabeledBox, decode_run_lengths, fill_polygon
from endosynth.io.file_tree import FileTree
from endosynth.io.images import InvalidFileError
from endosynth.io.names import deduplicate_names, find_split_in_path
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

type ImageSize = tuple[float, float]  # (width, height)
type MaskFiller = Callable[[np.ndarray, int], None]  # sets the pixels of one object in a mask to a class ID

_ELLIPSE_VERTEX_COUNT = 64


class Shape(NamedTuple):
    """One annotated object. Without `box` and `fill_mask`, it is a label of the whole image."""

    label: str
    box: LabeledBox | None = None
    fill_mask: MaskFiller | None = None

    @classmethod
    def from_corners(cls, label: str, points: ArrayLike, size: ImageSize) -> Self:
        """Create the bounding box of (x, y) `points`, which are in the unit of `size`."""
        fractions = np.array(points, float).reshape(-1, 2) / _validate_size(size)
        if len(fractions) < 2 or not np.isfinite(fractions).all():
            raise ValueError(f"an object of the class {label!r} needs at least two finite points")
        return cls(label, LabeledBox(label, *fractions.min(0).tolist(), *fractions.max(0).tolist()))

    @classmethod
    def from_polygon(cls, label: str, points: ArrayLike, size: ImageSize) -> Self:
        """Create a polygon from (x, y) `points`, which are in the unit of `size`."""
        box = cls.from_corners(label, points, size).box
        fractions = np.array(points, float).reshape(-1, 2) / size
        return cls(label, box, partial(_fill_normalized_polygon, fractions))

    @classmethod
    def from_ellipse(cls, label: str, center: ArrayLike, radii: ArrayLike, size: ImageSize) -> Self:
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
        offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * np.array(radii, float)
        return cls.from_polygon(label, offsets + np.array(center, float), size)


class AnnotatedImage(NamedTuple):
    file: PurePosixPath
    shapes: Sequence[Shape]
    size: ImageSize | None = None  # at annotation time; if set, the image must have this size to get a mask
    split: str = ""  # the default is the split in the directory names


def create_annotated_source(
    layout: str, tree: FileTree, images: Sequence[AnnotatedImage], declared_classes: Sequence[str] = ()
) -> SourceDataset:
    """Create the records of `images`, and exclude the other images in their directories as not annotated.

    `declared_classes` is the format's class list. Unused classes are kept, so that no class ID changes.
    """
    shapes = [shape for image in images for shape in image.shapes]
    object_labels = {shape.label for shape in shapes if shape.box or shape.fill_mask}
    classes = (*declared_classes, *sorted(object_labels.difference(declared_classes))) if object_labels else ()
    source = SourceDataset(layout, box_classes=classes)
    if any(shape.fill_mask for shape in shapes):
        if len(classes) >= IGNORE_INDEX:
            source.problems.append(f"The masks have {len(classes)} classes. Keep at most {IGNORE_INDEX - 1}.")
            return source
        source.mask_classes = (BACKGROUND, *classes)
    for image in images:
        record = SourceRecord.from_file(
            tree,
            image.file,
            split=image.split or find_split_in_path(image.file.parts[:-1]),
            labels=deduplicate_names(shape.label for shape in image.shapes),
            boxes=tuple(shape.box for shape in image.shapes if shape.box),
        )
        # An object without an outline would be labeled as background, so its image gets no mask.
        objects = [shape for shape in image.shapes if shape.label in classes]
        if source.mask_classes and all(shape.fill_mask for shape in objects):
            record.mask_reader = partial(_rasterize_mask, objects, image.size, classes, record.name)
        source.records.append(record)
    annotated_files = {image.file for image in images}
    annotated_directories = {file.parent for file in annotated_files}
    for file in tree.images:
        if file not in annotated_files and file.parent in annotated_directories:
            source.excluded.append((tree.get_display_name(file), "not annotated"))
    return source


def decode_rle_mask(counts: list[int] | str, shape: tuple[int, int], order: Literal["C", "F"]) -> np.ndarray:
    """Return a boolean mask. The runs alternate between background and foreground, by row (C) or by column (F)."""
    runs = decode_run_lengths(counts)
    if sum(runs) != shape[0] * shape[1]:
        raise ValueError("its run lengths do not sum to the number of pixels")
    is_foreground_run = np.arange(len(runs)) % 2 == 1
    return np.repeat(is_foreground_run, runs).reshape(shape, order=order)


def fill_patch(patch: np.ndarray, left: int, top: int, mask: np.ndarray, class_id: int) -> None:
    """Set `mask` to `class_id` where the boolean `patch`, whose first pixel is at (`left`, `top`), is true."""
    patch = patch[max(0, -top) :, max(0, -left) :]
    window = mask[max(0, top) :, max(0, left) :][: patch.shape[0], : patch.shape[1]]
    window[patch[: window.shape[0], : window.shape[1]]] = class_id


def _validate_size(size: ImageSize) -> ImageSize:
    if not min(size) > 0:
        raise ValueError(f"the image size is {size[0]}x{size[1]}")
    return size


def _fill_normalized_polygon(fractions: np.ndarray, mask: np.ndarray, class_id: int) -> None:
    fill_polygon(mask, (fractions * mask.shape[::-1]).round(6), class_id)


def _rasterize_mask(
    objects: Sequence[Shape], size: ImageSize | None, classes: Sequence[str], name: str, image_shape: tuple[int, int]
) -> np.ndarray:
    height, width = image_shape
    if size and size != (width, height):
        raise InvalidFileError(
            f"{name} is {width}x{height} but was annotated at {size[0]}x{size[1]}. Use the image that was annotated."
        )
    mask = np.zeros(image_shape, np.uint8)
    try:
        for shape in objects:
            if shape.fill_mask:
                shape.fill_mask(mask, classes.index(shape.label) + 1)
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise InvalidFileError(
            f"A segmentation of {name} cannot be read ({error}). Export the annotations again."
        ) from None
    return mask
