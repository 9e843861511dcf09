"""Inference of how a set of mask files encodes classes: as IDs, gray levels, palette indices or colors.

One file does not show whether the value 128 is a class or a blurred edge, so statistics of all masks are collected
before any is decoded.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.errors import InputError
from endosynth.io.annotations import VOC_VOID_COLOR, Color
from endosynth.io.images import InvalidFileError, decode_image, read_exif_orientation
from endosynth.parallel import parallel_map
from endosynth.preparation.sources.generic.class_lists import ClassList
from endosynth.preparation.sources.generic.mask_names import (
    JPEG_TOLERANCE,
    compute_max_difference,
    format_color,
    name_mask_colors,
)
from endosynth.preparation.sources.records import SourceDataset
from endosynth.progress import track

_BLACK: Color = (0, 0, 0)
_WHITE: Color = (255, 255, 255)
_MAX_CLASS_ID = 64  # if all values are grays up to this, they are class IDs and not intensities
_JPEG_FLATNESS_TOLERANCE = 4
_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif"}
_MAX_EXACT_COLORS = 16  # a file with more colors was compressed or interpolated
_MAX_COUNTED_COLORS = 512
_MIN_INEXACT_CLASS_PIXELS = 12
_MIN_BACKGROUND_CORNER_FRACTION = 0.9
_ABSENT_CLASS_PENALTY = 1e5  # larger than any color distance
_KERNEL_3X3 = np.ones((3, 3), np.uint8)
_GRAY_LEVELS = np.arange(256, dtype=np.uint8)[None]


@dataclass(frozen=True)
class _MaskStatistics:
    colors: frozenset[Color]
    interior_counts: Counter[Color]  # of pixels that match all their neighbors, which excludes blended edges
    corner_colors: frozenset[Color]
    palette_indices: dict[Color, int]  # empty unless the file has a palette
    is_lossy: bool
    is_16_bit: bool


@dataclass(frozen=True)
class _MaskEncoding:
    class_ids: dict[Color, int]
    stores_ids: bool  # the pixel values are integer IDs, which are never blended

    def read_mask(self, path: Path, name: str) -> np.ndarray:
        """Assign each pixel the class with the nearest color. At a blended edge, only adjacent classes count."""
        values = _load_mask_values(path, name)
        may_be_blended = len(self.class_ids) > 2 and not self.stores_ids
        if may_be_blended:
            return self._classify_pixels(values, _find_flat_pixels(values, JPEG_TOLERANCE))
        if _is_8_bit_gray(values):
            return cv2.LUT(values, self._classify_pixels(_GRAY_LEVELS))
        return self._classify_pixels(values)

    def _classify_pixels(self, values: np.ndarray, is_flat: np.ndarray | None = None) -> np.ndarray:
        pixels = values.astype(np.float32)
        mask = np.zeros(values.shape[:2], np.uint8)
        min_distance = np.full(values.shape[:2], np.inf, np.float32)
        for color, class_id in self.class_ids.items():
            distance = _compute_color_distance(pixels, color)
            if is_flat is not None:
                is_class_interior = is_flat & (distance < JPEG_TOLERANCE)
                is_penalized = cv2.dilate(is_class_interior.view(np.uint8), _KERNEL_3X3, iterations=4) == 0
                if not _is_gray(color):  # unlike a gray, an exact color is not a blend, even in a thin line
                    is_penalized &= distance > 0
                distance += _ABSENT_CLASS_PENALTY * is_penalized
            mask[distance < min_distance] = class_id
            min_distance = np.minimum(min_distance, distance)
        return mask


def attach_mask_readers(source: SourceDataset, class_list: ClassList, class_map: Collection[str] = ()) -> None:
    """Set `source.mask_classes`, and the `mask_reader` of each record that has a `mask_path`.

    A class list that cannot be matched to the mask colors is an error, unless the user gave a `class_map`.
    """
    paths = [record.mask_path for record in source.records if record.mask_path]
    if not paths:
        return
    results = track(parallel_map(_collect_statistics, paths), "Inspecting masks", len(paths))
    statistics = [result for result in results if result]
    colors, stores_ids = _find_class_colors(statistics) if statistics else ([_WHITE], False)
    colors, class_ids = _separate_special_colors(colors, stores_ids, statistics)
    if not 0 < len(colors) < IGNORE_INDEX:
        raise InputError(
            f"The masks in {paths[0].parent} have {len(colors)} classes besides black, but 1 to {IGNORE_INDEX - 1} "
            "are required. Save them as PNG files with one value per class and 0 for the background."
        )
    # The ID of each class in the files, which indexes the class list. It is 0 if the files do not have one.
    palette_indices = _merge_palettes(statistics)
    stored_ids = [color[0] if stores_ids else palette_indices.get(color, 0) for color in colors]
    named_colors = name_mask_colors(colors, stored_ids, class_list, must_match=not class_map)
    source.mask_classes = named_colors.mask_classes
    class_ids |= named_colors.class_ids

    name_by_id = dict(enumerate(source.mask_classes)) | {IGNORE_INDEX: "ignore"}
    legend = [f"{format_color(color)} = {name_by_id[class_id]}" for color, class_id in class_ids.items()]
    source.notes.append("Mask values: " + ", ".join(legend))
    encoding = _MaskEncoding(class_ids, stores_ids)
    for record in source.records:
        if record.mask_path:
            display_name = f"{record.mask_path.parent.name}/{record.mask_path.name}"
            record.mask_reader = partial(_read_aligned_mask, encoding, record.path, record.mask_path, display_name)


def _read_aligned_mask(
    encoding: _MaskEncoding, image_path: Path, mask_path: Path, name: str, shape: tuple[int, int]
) -> np.ndarray:
    """Reject a mask whose size does not show whether it was drawn before or after its image's EXIF rotation."""
    orientation = read_exif_orientation(image_path)
    is_size_unchanged = orientation <= 4 or shape[0] == shape[1]
    if orientation > 1 and is_size_unchanged and read_exif_orientation(mask_path) != orientation:
        raise InvalidFileError(
            f"{name} may be misaligned, because its image has the EXIF orientation {orientation}. If the mask was "
            "drawn on the stored pixels, remove that tag (`exiftool -Orientation= FILE`). If it was drawn on the "
            "displayed image, apply the rotation (`mogrify -auto-orient FILE`)."
        )
    return encoding.read_mask(mask_path, name)


def merge_binary_masks(mask_files: Sequence[tuple[int, Path]], shape: tuple[int, int]) -> np.ndarray:
    """Combine (class ID, path) pairs of binary masks into one mask of class IDs."""
    mask = np.zeros(shape, np.uint8)
    for class_id, path in mask_files:
        intensity = decode_image(path, str(path))
        intensity = np.atleast_3d(intensity).max(axis=2)
        if intensity.shape != shape:
            raise InvalidFileError(f"{path} is not the size of its frame, {shape[1]}x{shape[0]}. Resize the mask.")
        mask[intensity > intensity.max() // 2] = class_id
    return mask


def _find_class_colors(statistics: list[_MaskStatistics]) -> tuple[list[Color], bool]:
    """Return the sorted class colors other than black, and whether they are integer IDs."""
    all_colors = frozenset().union(*(mask.colors for mask in statistics))
    is_lossy = any(mask.is_lossy for mask in statistics)
    has_only_small_values = all(_is_gray(color) and color[0] <= _MAX_CLASS_ID for color in all_colors - {_WHITE})
    if any(mask.is_16_bit for mask in statistics) or (has_only_small_values and not is_lossy):
        return sorted(all_colors - {_BLACK}), True

    interior_counts: Counter[Color] = Counter()
    for mask in statistics:
        interior_counts.update(mask.interior_counts)
    # Masks that were compressed or interpolated also have flat patches of near-black and near-white.
    is_exact = not is_lossy and max(len(mask.colors) for mask in statistics) <= _MAX_EXACT_COLORS
    tolerance = 0 if is_exact else JPEG_TOLERANCE
    min_pixel_count = 1 if is_exact else _MIN_INEXACT_CLASS_PIXELS
    colors = [_BLACK]
    for color, pixel_count in interior_counts.most_common():
        is_distinct = all(compute_max_difference(color, known_color) > tolerance for known_color in colors)
        if is_distinct and pixel_count >= min_pixel_count:
            colors.append(color)
    if is_exact:  # a colored region that is too thin to have an interior is still a class
        colors += [color for color in all_colors - interior_counts.keys() if not _is_gray(color)]
    if is_lossy:
        colors = list(dict.fromkeys(map(_snap_color, colors)))
    return sorted(colors[1:]), False


def _snap_color(color: Color) -> Color:
    """Undo the rounding of JPEG, so that pure red is the same class in every input."""
    red, green, blue = (
        next((level for level in (0, 128, 255) if abs(value - level) <= _JPEG_FLATNESS_TOLERANCE), value)
        for value in color
    )
    return red, green, blue


def _separate_special_colors(
    colors: list[Color], stores_ids: bool, statistics: list[_MaskStatistics]
) -> tuple[list[Color], dict[Color, int]]:
    """Return the foreground colors, and the class IDs of the other colors (background, ignore and aliases)."""
    background = _find_background_color(colors, statistics)
    class_ids = {background: 0}
    colors = [color for color in colors if color != background]
    if background != _BLACK and not colors:
        colors = [_BLACK]
    if stores_ids and len(colors) > 1 and _WHITE in colors and not any(mask.is_16_bit for mask in statistics):
        colors.remove(_WHITE)
        # If some files use 0/1 and the others 0/255, both values are one class. Otherwise 255 means "ignore".
        is_alias = len(colors) == 1 and not any({_WHITE, colors[0]} <= mask.colors for mask in statistics)
        class_ids[_WHITE] = 1 if is_alias else IGNORE_INDEX
    if len(colors) > 1 and VOC_VOID_COLOR in colors:
        colors.remove(VOC_VOID_COLOR)
        class_ids[VOC_VOID_COLOR] = IGNORE_INDEX
    return colors, class_ids


def _find_background_color(colors: list[Color], statistics: list[_MaskStatistics]) -> Color:
    """Return black, unless the masks have two colors and the other one fills all four corners of most masks.

    That detects black on white, and colormaps such as yellow on purple. A lesion rarely reaches all four corners.
    """
    has_black = any(max(color) < JPEG_TOLERANCE for mask in statistics for color in mask.interior_counts)
    color_count = len(colors) + 1 if has_black else len(colors)
    if color_count != 2:
        return _BLACK
    for color in colors:
        filled_count = sum(
            all(compute_max_difference(color, corner) < JPEG_TOLERANCE for corner in mask.corner_colors)
            for mask in statistics
        )
        if max(color) > _MAX_CLASS_ID and filled_count > _MIN_BACKGROUND_CORNER_FRACTION * len(statistics):
            return color
    return _BLACK


def _merge_palettes(statistics: list[_MaskStatistics]) -> dict[Color, int]:
    """Return the palette index of each color, or {} if the files disagree, as they do after PNG optimization."""
    entries = {entry for mask in statistics for entry in mask.palette_indices.items()}
    palette_indices = dict(entries)
    return palette_indices if len(palette_indices) == len(entries) else {}


def _collect_statistics(path: Path) -> _MaskStatistics | None:
    """Return None for an unreadable file, whose error is raised when its image is converted."""
    try:
        values = _load_mask_values(path, path.name)
    except InvalidFileError:
        return None
    colors = frozenset(_count_colors(values))
    is_lossy = path.suffix.lower() in _JPEG_SUFFIXES
    palette_indices: dict[Color, int] = {}
    if path.suffix.lower() == ".png":
        with Image.open(path) as image:
            is_lossy = image.format == "JPEG"  # the file was renamed, not converted
            palette = image.palette.colors if image.palette else {}
            palette_indices = {color: palette[color] for color in colors if color in palette}
    is_flat = _find_flat_pixels(values, _JPEG_FLATNESS_TOLERANCE if is_lossy else 0)
    if is_lossy:  # chroma subsampling leaves flat patches of a false color along edges
        is_flat = cv2.erode(is_flat.view(np.uint8), _KERNEL_3X3, iterations=2) > 0
    return _MaskStatistics(
        colors=colors,
        interior_counts=_count_colors(values, is_flat),
        corner_colors=frozenset(_count_colors(values[np.ix_([0, -1], [0, -1])])),
        palette_indices=palette_indices,
        is_lossy=is_lossy,
        is_16_bit=values.dtype != np.uint8,
    )


def _load_mask_values(path: Path, name: str) -> np.ndarray:
    """Return uint8 or uint16 values of shape (height, width) if the mask is gray, else (height, width, 3)."""
    values = decode_image(path, name)
    if values.ndim == 3:
        red, green, blue = cv2.split(values) if values.dtype == np.uint8 else np.moveaxis(values, 2, 0)
        if np.array_equal(red, green) and np.array_equal(green, blue):
            values = red
    if values.dtype == np.uint8:
        return values
    return np.nan_to_num(values).round().clip(0, 65535).astype(np.uint16)


def _find_flat_pixels(values: np.ndarray, tolerance: int) -> np.ndarray:
    """Return where the range of every channel in a 3 × 3 neighborhood is at most `tolerance`."""
    local_range = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, _KERNEL_3X3)
    if local_range.ndim == 3:
        local_range = np.maximum.reduce(cv2.split(local_range))
    return local_range <= tolerance


def _count_colors(values: np.ndarray, is_counted: np.ndarray | None = None) -> Counter[Color]:
    """Count the colors of a mask's `values`, or of those in `is_counted`. For RGB, return only the most common ones."""
    color_counts: Counter[Color] = Counter()
    if values.ndim == 2:
        level_count = int(np.iinfo(values.dtype).max) + 1
        histogram_mask = None if is_counted is None else is_counted.view(np.uint8)
        counts = cv2.calcHist([values], [0], histogram_mask, [level_count], [0, level_count]).ravel()
        for value in np.flatnonzero(counts).tolist():
            color_counts[value, value, value] = int(counts[value])
        return color_counts
    pixels = values.reshape(-1, 3) if is_counted is None else values[is_counted]
    packed_pixels = pixels.astype(np.int32) @ np.array([65536, 256, 1], np.int32)
    packed_colors, counts = np.unique(packed_pixels, return_counts=True)
    for index in np.argsort(-counts, kind="stable")[:_MAX_COUNTED_COLORS]:
        packed = int(packed_colors[index])
        color_counts[packed >> 16, packed >> 8 & 255, packed & 255] = int(counts[index])
    return color_counts


def _compute_color_distance(pixels: np.ndarray, color: Color) -> np.ndarray:
    """Return the mean absolute channel difference of each pixel from `color`, with shape (height, width)."""
    if pixels.ndim == 3:
        return cv2.transform(np.abs(pixels - np.array(color, np.float32)), np.ones((1, 3))) / 3
    return np.mean([np.abs(pixels - value) for value in sorted(set(color))], axis=0)


def _is_8_bit_gray(values: np.ndarray) -> bool:
    return values.ndim == 2 and values.dtype == np.uint8


def _is_gray(color: Color) -> bool:
    return len(set(color)) == 1
