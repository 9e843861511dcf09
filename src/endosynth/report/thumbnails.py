"""Captioned preview images for the galleries of pages and notebooks."""

__lazy_modules__ = ["cv2", "PIL"]

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import cv2
import numpy as np
from PIL import Image, ImageOps

from endosynth.report.rendering import encode_data_uri

_OUTLINE_COLORS = ((80, 255, 190), (255, 230, 70), (110, 180, 255), (255, 255, 255), (200, 140, 255), (30, 200, 60))
_OUTLINE_THICKNESS = 2
_IDS_WITHOUT_OUTLINE = {0, 255}  # background and ignored pixels
_PREVIEW_COUNT = 12
_JPEG_QUALITY = 90


class Thumbnail(TypedDict):
    uri: str  # a data URI
    caption: str
    wide: bool  # several images side by side
    pdf: NotRequired[str]  # for a chart, the same figure as a base64 PDF


type Gallery = list[Thumbnail]
type Galleries = dict[str, Gallery]  # by the name that the template uses


def encode_jpeg_uri(image: np.ndarray) -> str:
    """Encode a uint8 image (height, width, 3) as a JPEG data URI without metadata."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return encode_data_uri("image/jpeg", buffer.getvalue())


def create_thumbnail(images: Sequence[np.ndarray], caption: str) -> Thumbnail:
    """Concatenate uint8 images of equal height from left to right into one thumbnail."""
    return Thumbnail(uri=encode_jpeg_uri(np.hstack(images)), caption=caption, wide=len(images) > 1)


def load_first_thumbnails(image_directory: Path, mask_directory: Path | None = None, size: int = 256) -> Gallery:
    """Return uncaptioned thumbnails of the first images in `image_directory` and its subdirectories.

    If `mask_directory` has a PNG file with an image's stem, the thumbnail shows that mask's outline.
    """
    paths = sorted(path for path in image_directory.rglob("[!.]*") if path.is_file())
    gallery = []
    for path in paths[:_PREVIEW_COUNT]:
        with Image.open(path) as image_file:
            image = pad_to_square(np.array(image_file.convert("RGB")), size)
        mask_path = mask_directory / f"{path.stem}.png" if mask_directory else None
        if mask_path and mask_path.exists():
            with Image.open(mask_path) as mask_file:
                image = overlay_mask_outline(image, pad_to_square(np.array(mask_file), size))
        gallery.append(create_thumbnail([image], ""))
    return gallery


def pad_to_square(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resize an RGB image or a mask of class IDs to fit a square of `size` pixels, and pad it with zeros."""
    resampling = Image.Resampling.BICUBIC if pixels.ndim == 3 else Image.Resampling.NEAREST
    return np.array(ImageOps.pad(Image.fromarray(pixels), (size, size), resampling))


def overlay_mask_outline(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of `image` with the contours of each foreground class of `mask`, one color per class."""
    overlay = image.copy()
    for class_id in set(np.unique(mask).tolist()) - _IDS_WITHOUT_OUTLINE:
        contours, _ = cv2.findContours((mask == class_id).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        color = _OUTLINE_COLORS[(class_id - 1) % len(_OUTLINE_COLORS)]
        cv2.drawContours(overlay, contours, -1, color, _OUTLINE_THICKNESS, cv2.LINE_AA)
    return overlay
