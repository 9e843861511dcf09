"""Decoding of user-supplied images in any mode, bit depth and orientation, including multi-page files."""

__lazy_modules__ = ["cv2", "tifffile"]

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

MAX_PIXELS = 50_000_000  # an 8K frame has 33 million

_TIFF_SUBFILE_TYPE_TAG = 254
_TIFF_BITS_PER_SAMPLE_TAG = 258
_PNG_BIT_DEPTH_OFFSET = 24
_MIN_HIDDEN_DEVIATION = 4  # gray levels; below this, the transparent pixels are a flat fill
_AUXILIARY_PAGE_FLAGS = 0b101  # the subfile type bits of a thumbnail and of a transparency mask
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, IndexError, EOFError, TypeError)
_COMMON_BIT_DEPTHS = (1, 8, 10, 12, 14, 16)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the stricter limit
_SIGNED_RANGE_THRESHOLD = -0.05  # a lower minimum indicates values in [-1, 1]


class InvalidFileError(Exception):
    """One input file cannot be used, but others may be. The message names the file, the cause and the next step."""


def check_image_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidFileError(
            f"{name} is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels per image. Downscale it."
        )


def read_image(path: Path, name: str) -> np.ndarray:
    """Return a single-page frame as RGB uint8 (height, width, 3). `name` identifies the file in error messages."""
    return convert_to_rgb(decode_image(path, name, is_frame=True))


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the displayed (width, height) from the header. Raises ValueError if the file is unreadable."""
    try:
        with Image.open(path) as image:
            width, height = image.size
    except (*_DECODING_ERRORS, Image.DecompressionBombError):
        raise ValueError(f"{path.name} is not a readable image") from None
    swaps_axes = read_exif_orientation(path) > 4
    return (height, width) if swaps_axes else (width, height)


def read_exif_orientation(path: Path) -> int:
    """Return the EXIF orientation from 1 (upright, or no tag) to 8. From 5 on, width and height are swapped."""
    with suppress(*_DECODING_ERRORS, Image.DecompressionBombError), Image.open(path) as image:
        # The method of the base class reads the header only, whereas that of PNG decodes the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if orientation in range(1, 9):
            return int(orientation)
    return 1


def read_alpha_channel(path: Path) -> np.ndarray | None:
    """Return the opacity as uint8 (height, width), or None if the file is opaque or unreadable."""
    with suppress(*_DECODING_ERRORS, Image.DecompressionBombError), Image.open(path) as image:
        if image.has_transparency_data and image.width * image.height <= MAX_PIXELS:
            alpha = np.array(ImageOps.exif_transpose(image).convert("RGBA").getchannel("A"))
            return alpha if alpha.min() < 255 else None
    return None


def decode_image(path: Path, name: str, *, is_frame: bool = False) -> np.ndarray:
    """Return the stored values of a single-page image, in the form described in `iterate_pages`."""
    first_page, *other_pages = islice(iterate_pages(path, name, is_frame=is_frame), 2)
    if other_pages:
        raise InvalidFileError(f"{name} contains several images, but one is expected. Save each as a separate file.")
    return first_page


def has_multiple_pages(path: Path) -> bool:
    """Check the headers only. Returns False for an unreadable file, whose error is raised when it is decoded."""
    try:
        with Image.open(path) as image:
            return len(list(islice(_iterate_pillow_pages(image), 2))) > 1
    except (*_DECODING_ERRORS, Image.DecompressionBombError):
        return False


def iterate_pages(path: Path, name: str, *, is_frame: bool = False) -> Iterator[np.ndarray]:
    """Yield each page as (height, width) or (height, width, 3), at its stored bit depth.

    EXIF rotation is applied, and transparent pixels are composited onto black. With `is_frame`, they keep their
    color if it is part of the picture, as it is when the alpha channel holds a mask.
    """
    try:
        try:
            with Image.open(path) as image:
                for page in _iterate_pillow_pages(image):
                    check_image_size(name, *page.size)
                    if _has_16_bit_color(page, path):
                        yield _decode_16_bit_color(path, page.tell())
                    else:
                        yield _convert_to_array(_apply_exif_orientation(page), is_frame)
        except UnidentifiedImageError:
            if path.suffix.lower() not in {".tif", ".tiff"}:
                raise
            yield from _iterate_tifffile_pages(path, name)
    except Image.DecompressionBombError:
        raise InvalidFileError(f"{name} is over the limit of {MAX_PIXELS:,} pixels per image. Downscale it.") from None
    except _DECODING_ERRORS as error:
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise InvalidFileError(f"{name} cannot be read ({cause}). Replace it with an intact copy.") from None


def convert_to_rgb(values: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Return uint8 (height, width, 3). Other dtypes are rescaled from `bit_depth`, which is inferred if None."""
    if values.dtype != np.uint8:
        values = np.nan_to_num(values.astype(np.float32))
        if values.min() < _SIGNED_RANGE_THRESHOLD and values.max() < 2:  # network output in [-1, 1]
            values = (values + 1) / 2
        values = values.clip(0)
        # Cameras store 10 or 12 bits in 16-bit files. Floating-point values in [0, 1] get a depth of 1.
        bit_depth = bit_depth or next((depth for depth in _COMMON_BIT_DEPTHS if values.max() < 2**depth), 32)
        values = (values * (255 / (2**bit_depth - 1))).round().clip(0, 255).astype(np.uint8)
    return np.repeat(values[..., None], 3, axis=2) if values.ndim == 2 else values


def _iterate_pillow_pages(image: Image.Image) -> Iterator[Image.Image]:
    yield image
    # An MPO file is a camera JPEG followed by its previews.
    if not getattr(image, "is_animated", False) or image.format == "MPO":
        return
    for page in islice(ImageSequence.Iterator(image), 1, None):
        if not page.getexif().get(_TIFF_SUBFILE_TYPE_TAG, 0) & _AUXILIARY_PAGE_FLAGS:
            yield page


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Like `ImageOps.exif_transpose`, but without a copy of an upright image."""
    image.load()  # loading rotates a TIFF, and reads the EXIF chunk at the end of a PNG
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return image if is_upright else ImageOps.exif_transpose(image)


def _has_16_bit_color(image: Image.Image, path: Path) -> bool:
    if image.mode not in {"RGB", "RGBA"}:
        return False
    if image.format == "PNG":
        with path.open("rb") as file:
            return file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16
    return image.format == "TIFF" and 16 in np.atleast_1d(image.getexif().get(_TIFF_BITS_PER_SAMPLE_TAG, 8))


def _decode_16_bit_color(path: Path, page_index: int) -> np.ndarray:
    """Decode with OpenCV. Pillow keeps only the high byte, which makes 10-bit and 12-bit frames nearly black."""
    content = np.fromfile(path, np.uint8)
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
    is_decoded, pages = cv2.imdecodemulti(content, flags, range=(page_index, page_index + 1))
    if not is_decoded:
        raise ValueError("its 16-bit samples cannot be decoded")
    return np.ascontiguousarray(pages[0][..., ::-1])


def _convert_to_array(image: Image.Image, is_frame: bool) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return np.array(image)
    if image.has_transparency_data:
        rgba_image = image.convert("RGBA")
        pixels = np.array(rgba_image)
        colors = pixels[..., :3]
        hidden_colors = colors[pixels[..., 3] < 255]
        if is_frame and len(hidden_colors) and hidden_colors.std(axis=0).max() > _MIN_HIDDEN_DEVIATION:
            return np.ascontiguousarray(colors)
        if not is_frame and len(hidden_colors) and not colors.any():  # a black mask on a transparent background
            return np.ascontiguousarray(pixels[..., 3])
        background = Image.new("RGBA", image.size, "black")
        return np.array(Image.alpha_composite(background, rgba_image).convert("RGB"))
    mode = "L" if image.mode in {"1", "L"} else "RGB"
    return np.array(image if image.mode == mode else image.convert(mode))


def _iterate_tifffile_pages(path: Path, name: str) -> Iterator[np.ndarray]:
    """Read TIFFs that Pillow rejects, such as CVC-ClinicDB's, which declare grayscale but have three channels."""
    with tifffile.TiffFile(path) as tiff:
        later_pages = [page for page in tiff.pages[1:] if not page.subfiletype & _AUXILIARY_PAGE_FLAGS]
        for page in [tiff.pages[0], *later_pages]:
            check_image_size(name, page.imagewidth * max(1, page.samplesperpixel // 4), page.imagelength)
            values = page.asarray()
            if page.axes == "SYX":  # channels first
                values = np.moveaxis(values, 0, -1)
            values = np.atleast_3d(values)
            if not values.size:
                raise ValueError("a page has no pixels")
            yield np.ascontiguousarray(values[..., :3] if values.shape[2] >= 3 else values[..., 0])
