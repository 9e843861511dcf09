"""Fixed rules that flag uninformative frames. Nothing is fitted, so the test split cannot influence them."""

from dataclasses import dataclass

import cv2
import numpy as np

from endosynth.imaging.resize import limit_image_size

DARK = "dark"
WASHED_OUT = "washed out"
BLURRED = "blurred"
OUTSIDE_BODY = "outside the body"
_ANALYSIS_SIZE = 128
# Thresholds on the fields of `_FrameStatistics`.
_MIN_BRIGHTNESS = 35
_MAX_WHITE_FRACTION = 0.5
_MAX_GRAYSCALE_CHROMA = 12
_MIN_TISSUE_FRACTION = 0.05
_MIN_SHARPNESS = 0.02

_WHITE_LEVEL = 235  # a pixel is white if all its channels exceed this value


@dataclass(frozen=True)
class _FrameStatistics:
    brightness: float  # 90th percentile of the brightest channel, in [0, 255]
    white_fraction: float
    sharpness: float  # 95th percentile of the high-pass magnitude, relative to the mean brightness
    max_chroma: float
    tissue_fraction: float


def detect_quality_issue(image: np.ndarray, fov_mask: np.ndarray) -> str:
    """Return the quality issue of a cleaned uint8 (height, width, 3) frame, or "" if it has none."""
    statistics = _compute_statistics(image, fov_mask)
    if statistics.brightness < _MIN_BRIGHTNESS:
        return DARK
    if statistics.white_fraction > _MAX_WHITE_FRACTION:
        return WASHED_OUT
    is_color_image = statistics.max_chroma > _MAX_GRAYSCALE_CHROMA
    if is_color_image and statistics.tissue_fraction < _MIN_TISSUE_FRACTION:
        return OUTSIDE_BODY
    if statistics.sharpness < _MIN_SHARPNESS:
        return BLURRED
    return ""


def _compute_statistics(image: np.ndarray, fov_mask: np.ndarray) -> _FrameStatistics:
    resized = limit_image_size(image, _ANALYSIS_SIZE)
    interior = cv2.erode(cv2.resize(fov_mask.view(np.uint8), resized.shape[1::-1]), np.ones((7, 7), np.uint8)) > 0
    if not interior.any():
        interior = np.ones_like(interior)
    red, green, blue = (channel[interior].astype(np.float32) for channel in cv2.split(resized))
    max_channel = np.maximum(np.maximum(red, green), blue)
    min_channel = np.minimum(np.minimum(red, green), blue)
    gray = cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY).astype(np.float32)
    high_pass = np.abs(gray - cv2.GaussianBlur(gray, (0, 0), 1.5))[interior]
    return _FrameStatistics(
        brightness=_compute_quantile(max_channel, 0.9),
        white_fraction=float((min_channel > _WHITE_LEVEL).mean()),
        sharpness=_compute_quantile(high_pass, 0.95) / float(gray[interior].mean() + 20),
        max_chroma=float((max_channel - min_channel).max()),
        # Tissue reflects more red than blue under white light, and at least as much under narrow-band light.
        tissue_fraction=float((red > blue + 0.04 * max_channel).mean()),
    )


def _compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return a quantile without interpolation. On small arrays this is several times faster than `np.quantile`."""
    rank = int(fraction * len(values))
    return float(np.partition(values, rank)[rank])
