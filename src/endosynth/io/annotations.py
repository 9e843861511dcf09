"""Annotation primitives shared by the dataset formats: class names, boxes, polygons and run-length masks."""

__lazy_modules__ = ["cv2"]

import re
from typing import NamedTuple

import cv2
import numpy as np

type Color = tuple[int, int, int]  # a gray value v is (v, v, v)

BACKGROUND = "background"
UNNAMED_CLASS = "lesion"  # the foreground class of binary masks that come without a class name
VOC_VOID_COLOR = (224, 224, 192)  # unlabeled pixels in Pascal VOC masks

# OpenCV fills every pixel that an edge touches, which would dilate a mask by half a pixel without supersampling.
_SUPERSAMPLING = 4
_MAX_COORDINATE = 2**20

# Bits of one character in COCO's compressed run-length encoding.
_RLE_VALUE_BITS = 0b011111
_RLE_SIGN_BIT = 0b010000
_RLE_CONTINUATION_BIT = 0b100000


class LabeledBox(NamedTuple):
    """A bounding box, with edges as fractions of the image width and height."""

    label: str
    left: float
    top: float
    right: float
    bottom: float


def parse_color(text: str) -> Color | None:
    """Parse `#ff0000` or `255, 0, 0`. Returns None for any other text."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
    elif match := re.fullmatch(r"(\d+)[,;\s]+(\d+)[,;\s]+(\d+)", text):
        red, green, blue = map(int, match.groups())
    else:
        return None
    return (red, green, blue) if max(red, green, blue) <= 255 else None


def fill_polygon(mask: np.ndarray, points: np.ndarray, class_id: int) -> None:
    """Set the pixels of `mask` inside a polygon to `class_id`, in place.

    `points` has shape (n, 2) and holds x and y in pixels, with the origin at the top-left corner of the first pixel.
    """
    if not np.isfinite(points).all():
        raise ValueError("a polygon vertex is not a finite number")
    left, top = np.floor(points.min(axis=0)).clip(0).astype(int)
    right, bottom = np.ceil(points.max(axis=0)).clip(0, mask.shape[::-1]).astype(int)
    window = mask[top:bottom, left:right]
    if not window.size:
        return
    scaled_points = (points - (left, top)) * _SUPERSAMPLING - 0.5
    vertices = scaled_points.round().clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.int32)
    supersampled = cv2.fillPoly(np.zeros(np.multiply(window.shape, _SUPERSAMPLING), np.uint8), [vertices], 255)
    coverage = cv2.resize(supersampled, window.shape[::-1], interpolation=cv2.INTER_AREA)
    window[coverage > 127] = class_id


def decode_run_lengths(counts: list[int] | str) -> list[int]:
    """Return the run lengths in the `counts` of a COCO mask, which is either a list or a compressed string.

    The string holds signed variable-length integers with 5 bits per character. From the fourth run on, each is stored
    as the difference from the run two positions earlier.
    """
    if not isinstance(counts, str):
        return counts
    runs: list[int] = []
    value = shift = 0
    for character in counts:
        code = ord(character) - ord("0")
        value |= (code & _RLE_VALUE_BITS) << shift
        shift += 5
        if code & _RLE_CONTINUATION_BIT:
            continue
        if code & _RLE_SIGN_BIT:
            value -= 1 << shift
        if len(runs) > 2:
            value += runs[-2]
        runs.append(value)
        value = shift = 0
    return runs
