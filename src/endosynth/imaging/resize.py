"""Resizing uint8 images (height, width, 3) and masks (height, width) of class IDs."""

import cv2
import numpy as np

# The limits of an image size that a user requests, in pixels.
MIN_IMAGE_SIZE = 16
MAX_IMAGE_SIZE = 4096


def resize_image(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize an image or a mask to `shape`, which is (height, width), ignoring the aspect ratio."""
    if pixels.ndim != 3:
        interpolation = cv2.INTER_NEAREST_EXACT
    elif max(pixels.shape[:2]) >= max(shape):
        interpolation = cv2.INTER_AREA
    else:
        interpolation = cv2.INTER_CUBIC
    return cv2.resize(pixels, shape[::-1], interpolation=interpolation)


def resize_long_side(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resize an image or a mask so that its longer side is `size`, keeping the aspect ratio."""
    return resize_image(pixels, _scale_shape(pixels.shape[0], pixels.shape[1], size))


def limit_image_size(pixels: np.ndarray, max_size: int) -> np.ndarray:
    """Downscale by area averaging so that the longer side is at most `max_size`. Not suitable for class IDs."""
    height, width = pixels.shape[:2]
    scale = max_size / max(height, width)
    if scale >= 1:
        return pixels
    new_width = max(1, round(width * scale))
    new_height = max(1, round(height * scale))
    return cv2.resize(pixels, (new_width, new_height), interpolation=cv2.INTER_AREA)


def get_letterbox_window(height: int, width: int, size: int) -> tuple[slice, slice]:
    """Return the rows and columns that a `height` × `width` image occupies when letterboxed to `size` × `size`."""
    new_height, new_width = _scale_shape(height, width, size)
    top = (size - new_height) // 2
    left = (size - new_width) // 2
    return slice(top, top + new_height), slice(left, left + new_width)


def letterbox_image(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resize an image or a mask to fit a `size` × `size` square, centered and padded with zeros."""
    square = np.zeros((size, size, *pixels.shape[2:]), np.uint8)
    square[get_letterbox_window(pixels.shape[0], pixels.shape[1], size)] = resize_long_side(pixels, size)
    return square


def _scale_shape(height: int, width: int, long_side: int) -> tuple[int, int]:
    longest = max(height, width)
    return max(1, round(height * long_side / longest)), max(1, round(width * long_side / longest))
