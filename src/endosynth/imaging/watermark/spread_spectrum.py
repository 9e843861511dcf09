"""An invisible spread-spectrum watermark in the luminance of an image.

A fixed grid of random signs is stretched over the image, so the watermark is independent of the resolution and coarse
enough to survive JPEG compression. The signs are public: the watermark prevents accidental misuse, but not deliberate
removal or forgery. All images are uint8 (height, width, 3).
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

# A score is a sum of random signs with unit variance. Detection computes up to 32: 4 windows in 8 orientations.
# For an image without a watermark, each exceeds t with a probability under exp(-t² / 2) (Hoeffding), so the false
# positive rate is at most 1 in 40 million.
DETECTION_THRESHOLD = 6.5
MIN_PSNR = 40.0  # in dB, between an image and its watermarked version

_GRID_SIZE = 44
_ANALYSIS_SIZE = 6 * _GRID_SIZE  # every image is resized to this size for detection
# A border line is darker than this fraction of the brightest line. Detection tries several, as JPEG blurs the edge.
_EMBEDDING_BORDER_THRESHOLD = 0.04
_DETECTION_BORDER_THRESHOLDS = (0.015, _EMBEDDING_BORDER_THRESHOLD, 0.08)
_TARGET_SCORE = 13.0  # after downscaling by half and JPEG compression
_STRENGTHS = np.geomspace(0.9, 4.5, 16)  # root mean square, in gray levels
_BISECTION_STEPS = 9
_FULL_STRENGTH_GRAY_LEVEL = 24  # in darker pixels, the pattern fades linearly to zero

_PATTERN_SEED = b"endosynth mark 1"  # changing it makes existing watermarks undetectable
_BITS = np.unpackbits(np.frombuffer(hashlib.shake_128(_PATTERN_SEED).digest(_GRID_SIZE**2 // 8), np.uint8))
_SIGNS = _BITS.reshape(_GRID_SIZE, _GRID_SIZE).astype(np.float32) * 2 - 1
_SIGNS_BY_ORIENTATION = np.stack([np.rot90(grid, rotation) for grid in (_SIGNS, _SIGNS.T) for rotation in range(4)])
_MIN_LOCAL_BRIGHTNESS_RATIO = 0.4  # of a content line to its brightest neighboring line
_DEGRADATION_JPEG_QUALITY = 75


class _Window(NamedTuple):
    """A region, in pixels of the resized grayscale image."""

    top: int
    bottom: int
    left: int
    right: int


def compute_watermark_score(image: np.ndarray) -> float:
    """Return the correlation with the watermark, in standard deviations above chance."""
    scores_by_window = _score_windows(_resize_to_gray(image))
    return float(max(scores.max() for scores in scores_by_window.values()))


def has_watermark(image: np.ndarray) -> bool:
    return compute_watermark_score(image) >= DETECTION_THRESHOLD


def embed_watermark(image: np.ndarray) -> np.ndarray:
    """Add the weakest watermark that survives downscaling and JPEG, or else the strongest within `MIN_PSNR`."""
    windows = sorted(_find_windows(_resize_to_gray(image), [_EMBEDDING_BORDER_THRESHOLD]))
    pattern = np.sum([_render_pattern(image, window, _SIGNS) for window in windows], axis=0) / np.sqrt(len(windows))
    watermarked = image
    for strength in _STRENGTHS:
        candidate = _add_luminance(image, strength * pattern)
        if cv2.PSNR(image, candidate) < MIN_PSNR:
            break
        watermarked = candidate
        degraded = _resize_to_gray(_simulate_degradation(watermarked))
        if all(_score_orientations(degraded, window)[0] >= _TARGET_SCORE for window in windows):
            break
    return watermarked


def remove_watermark(image: np.ndarray) -> np.ndarray:
    """Subtract the pattern until its correlation with the image is zero. Return `image` if it has no watermark."""
    gray = _resize_to_gray(image)
    scores_by_window = _score_windows(gray)
    best_window = max(scores_by_window, key=lambda window: scores_by_window[window].max())
    if scores_by_window[best_window].max() < DETECTION_THRESHOLD:
        return image
    orientation = int(scores_by_window[best_window].argmax())
    candidates = sorted(_find_windows(gray, [_EMBEDDING_BORDER_THRESHOLD]) | {best_window})
    windows = [window for window in candidates if scores_by_window[window][orientation] >= DETECTION_THRESHOLD / 2]
    pattern = np.sum([_render_pattern(image, window, _SIGNS_BY_ORIENTATION[orientation]) for window in windows], axis=0)
    min_strength = 0.0
    max_strength = 2 * _STRENGTHS[-1]
    for _ in range(_BISECTION_STEPS):
        strength = (min_strength + max_strength) / 2
        restored = _add_luminance(image, -strength * pattern)
        restored_gray = _resize_to_gray(restored)
        residual_score = sum(_score_orientations(restored_gray, window)[orientation] for window in windows)
        if residual_score > 0:
            min_strength = strength
        else:
            max_strength = strength
    return restored


def _resize_to_gray(image: np.ndarray) -> np.ndarray:
    resized = cv2.resize(image, (_ANALYSIS_SIZE, _ANALYSIS_SIZE))
    return cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY).astype(np.float32)


def _find_windows(gray: np.ndarray, border_thresholds: Sequence[float]) -> set[_Window]:
    """Return the full image and the region inside its black borders, which survives adding or cropping borders."""
    row_means = gray.mean(axis=1)
    column_means = gray.mean(axis=0)
    windows = {_Window(0, _ANALYSIS_SIZE, 0, _ANALYSIS_SIZE)}
    for threshold in border_thresholds:
        top, bottom = _find_content_range(row_means, threshold)
        left, right = _find_content_range(column_means, threshold)
        windows.add(_Window(top, bottom, left, right))
    return windows


def _find_content_range(line_means: np.ndarray, border_threshold: float) -> tuple[int, int]:
    """Return the start and stop indices of the rows or columns between the black borders."""
    # JPEG spreads an edge into the border, so a line must also be bright relative to its neighbors.
    local_max = cv2.dilate(line_means[None], np.ones((1, 7), np.uint8))[0]
    content_lines = np.flatnonzero(
        line_means > np.maximum(border_threshold * line_means.max(), _MIN_LOCAL_BRIGHTNESS_RATIO * local_max)
    )
    if len(content_lines) < _GRID_SIZE:
        return 0, _ANALYSIS_SIZE
    return int(content_lines[0]), int(content_lines[-1]) + 1


def _score_windows(gray: np.ndarray) -> dict[_Window, np.ndarray]:
    windows = sorted(_find_windows(gray, _DETECTION_BORDER_THRESHOLDS))
    return {window: _score_orientations(gray, window) for window in windows}


def _score_orientations(gray: np.ndarray, window: _Window) -> np.ndarray:
    """Return the score of `window` for each of the eight flips and 90° rotations of the pattern."""
    region = gray[window.top : window.bottom, window.left : window.right]
    detail = _apply_high_pass(cv2.resize(region, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA))
    local_energy = cv2.blur(detail * detail, (3, 3))
    detail = _apply_high_pass(detail / (local_energy + 2))  # attenuates edges and specular highlights
    return _SIGNS_BY_ORIENTATION.reshape(8, -1) @ detail.ravel() / (np.linalg.norm(detail) + 1e-6)


def _apply_high_pass(grid: np.ndarray) -> np.ndarray:
    return cv2.Laplacian(grid, -1, scale=-0.25)


def _render_pattern(image: np.ndarray, window: _Window, signs: np.ndarray) -> np.ndarray:
    """Return a float32 (height, width) pattern of about unit power. It fades in dark regions, so black is unchanged."""
    height, width = image.shape[:2]
    top, bottom, left, right = np.rint(np.array(window) * [height, height, width, width] / _ANALYSIS_SIZE).astype(int)
    pattern = np.zeros((height, width), np.float32)
    if bottom > top and right > left:
        grid = 1.4 * (signs - cv2.GaussianBlur(signs, (0, 0), 1))  # low frequencies are visible and are not scored
        pattern[top:bottom, left:right] = cv2.resize(grid, (right - left, bottom - top), interpolation=cv2.INTER_CUBIC)
    attenuation = np.minimum(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) / np.float32(_FULL_STRENGTH_GRAY_LEVEL), 1)
    return pattern * attenuation


def _add_luminance(image: np.ndarray, offset: np.ndarray) -> np.ndarray:
    rounded_offset = np.rint(offset).astype(np.int16)
    return cv2.add(image, cv2.merge([rounded_offset] * 3), dtype=cv2.CV_8U)


def _simulate_degradation(image: np.ndarray) -> np.ndarray:
    """Downscale by half and compress as a JPEG."""
    height, width = image.shape[:2]
    downscaled = cv2.resize(image, ((width + 1) // 2, (height + 1) // 2), interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(".jpg", downscaled[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _DEGRADATION_JPEG_QUALITY])
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
