"""Reproducible transforms of an image and its mask.

Operations are written as text, such as "flip; crop 0.150 0.300 0.700; brightness 1.120". Images are produced by parsing
that text, so applying it to the source image, at the output size, gives the same pixels again.
"""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from PIL import Image, ImageEnhance

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.errors import InputError

_ENHANCER_CLASSES = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
}
_SHARPEN_KERNEL = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], np.float32)


def sample_reader_study_operations(rng: np.random.Generator) -> str:
    """Follow Ioanovici et al. (2025): a flip, quarter turns, a 10-20% crop, and 10-20% color changes."""
    operations = []
    if rng.integers(2):
        operations.append("flip")
    if quarter_turns := int(rng.integers(4)):
        operations.append(f"quarter-turns {quarter_turns}")
    operations.append(f"crop {rng.uniform(0.1, 0.2):.3f} {rng.random():.3f} {rng.random():.3f}")
    for name in _ENHANCER_CLASSES:
        factor = 1 + rng.choice([1, -1]) * rng.uniform(0.1, 0.2)
        operations.append(f"{name} {factor:.3f}")
    return "; ".join(operations)


def sample_endometriosis_operations(rng: np.random.Generator) -> str:
    """Follow the endometriosis study: sharpening, a flip, and up to 30° of rotation, 10% of zoom and 20% of shift."""
    degrees, zoom, shift_x, shift_y = rng.uniform([-30, 0.9, -0.2, -0.2], [30, 1.1, 0.2, 0.2])
    operations = ["sharpen"]
    if rng.integers(2):
        operations.append("flip")
    operations.append(f"move {degrees:.1f} {zoom:.3f} {shift_x:.3f} {shift_y:.3f}")
    return "; ".join(operations)


RECIPES = {"reader-study": sample_reader_study_operations, "endometriosis": sample_endometriosis_operations}


def apply_operations(operations: str, pixels: np.ndarray) -> np.ndarray:
    """Apply `operations` to a uint8 image (height, width, 3), or only the geometric ones to a mask (height, width)."""
    functions = _GEOMETRIC_OPERATIONS | _PHOTOMETRIC_OPERATIONS
    for name, *arguments in map(str.split, operations.split(";")):
        if name not in functions:
            raise InputError(f"Unknown operation {name!r} in {operations!r}. Choose from: {', '.join(functions)}.")
        if name in _GEOMETRIC_OPERATIONS or pixels.ndim == 3:
            pixels = np.ascontiguousarray(functions[name](pixels, *map(float, arguments)))
    return pixels


def _crop_and_resize(pixels: np.ndarray, removed_area: float, left_fraction: float, top_fraction: float) -> np.ndarray:
    """Remove the fraction `removed_area` and resize the rest to the original size.

    `left_fraction` of the removed width is on the left, and `top_fraction` of the removed height at the top.
    """
    image = Image.fromarray(pixels)
    scale = np.sqrt(1 - removed_area)
    left = image.width * (1 - scale) * left_fraction
    top = image.height * (1 - scale) * top_fraction
    right = min(image.width, left + image.width * scale)
    bottom = min(image.height, top + image.height * scale)
    resampling = Image.Resampling.LANCZOS if pixels.ndim == 3 else Image.Resampling.NEAREST
    return np.array(image.resize(image.size, resampling, (left, top, right, bottom)))


def _apply_affine(pixels: np.ndarray, degrees: float, zoom: float, shift_x: float, shift_y: float) -> np.ndarray:
    """Rotate and zoom about the center, then shift by fractions of the size. Borders are replicated, as in Keras."""
    height, width = pixels.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, zoom)
    matrix[:, 2] += (shift_x * width, shift_y * height)
    interpolation = cv2.INTER_LINEAR if pixels.ndim == 3 else cv2.INTER_NEAREST
    warped = cv2.warpAffine(pixels, matrix, (width, height), flags=interpolation, borderMode=cv2.BORDER_REPLICATE)
    if pixels.ndim == 2:  # the replicated edge of a lesion is neither lesion nor background
        zero_padded = cv2.warpAffine(pixels, matrix, (width, height), flags=interpolation)
        warped[warped != zero_padded] = IGNORE_INDEX
    return warped


def _enhance_image(enhancer_class: type, image: np.ndarray, factor: float) -> np.ndarray:
    return np.array(enhancer_class(Image.fromarray(image)).enhance(factor))


_GEOMETRIC_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "flip": np.fliplr,
    "quarter-turns": lambda pixels, count: np.rot90(pixels, int(count)),
    "crop": _crop_and_resize,
    "move": _apply_affine,
}
_PHOTOMETRIC_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: partial(_enhance_image, enhancer_class) for name, enhancer_class in _ENHANCER_CLASSES.items()},
    "sharpen": lambda image: cv2.filter2D(image, -1, _SHARPEN_KERNEL),
}
