"""Single-scale keypoints at small bright blobs.

They are three times as dense as SIFT keypoints, and each descriptor covers only 12 px. Even a small lesion therefore
contains keypoints whose descriptors do not depend on its surroundings.
"""

import cv2
import numpy as np

from endosynth.matching.keypoints import DESCRIPTOR_DIMENSIONS, EVEN_DIMENSIONS, Keypoints, quantize_descriptors

PATCH_RADIUS = 6
_BLOB_SIGMA = 1.2  # pixels
_MIN_RESPONSE = 0.1  # gray levels
_PATCH_OFFSETS = np.arange(-PATCH_RADIUS, PATCH_RADIUS) + 0.5
_PATCH_GRID = (_PATCH_OFFSETS + 1j * _PATCH_OFFSETS[:, None]).ravel().astype(np.complex64)
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(12) / 12).astype(np.complex64)
_FREQUENCY_EXPONENT = 1.6  # each DCT basis vector is weighted by its frequency to this power
_ORIENTATION_RING_RADIUS = 0.55 * PATCH_RADIUS  # pixels; a blob's orientation is measured on this circle


def _create_descriptor_basis() -> np.ndarray:
    """Return a DCT basis (144, 55) over a circular window, without the mean, with the even dimensions first."""
    size = len(_PATCH_OFFSETS)
    cosines = np.cos(np.pi / size * np.outer(range(size), np.arange(size) + 0.5))
    basis = np.einsum("vy,ux->vuyx", cosines, cosines).reshape(size**2, -1)
    y_frequency, x_frequency = np.indices((size, size)).reshape(2, -1)
    frequency = np.hypot(y_frequency, x_frequency)
    # High frequencies are amplified, because the low frequencies of all blobs are similar.
    basis *= frequency[:, None] ** _FREQUENCY_EXPONENT / np.linalg.norm(basis, axis=1, keepdims=True)
    order = np.argsort(frequency, kind="stable")[1:]
    is_even = y_frequency[order] % 2 == 0
    even_indices = order[is_even][:EVEN_DIMENSIONS]
    odd_indices = order[~is_even][: DESCRIPTOR_DIMENSIONS - EVEN_DIMENSIONS]
    # A radial window that is flat at the center and falls linearly to 0 at 1.25 patch radii.
    window = np.clip(1.25 - np.abs(_PATCH_GRID) / PATCH_RADIUS, 0, 0.6)
    centering_matrix = np.diag(window) - np.outer(window, window) / window.sum()
    return (centering_matrix @ basis[np.concatenate([even_indices, odd_indices])].T).astype(np.float32)


_DESCRIPTOR_BASIS = _create_descriptor_basis()


def detect_blob_keypoints(gray: np.ndarray, fov_mask: np.ndarray, max_keypoints: int, scale: float = 1) -> Keypoints:
    """Return the strongest blobs inside `fov_mask`, detected after resizing the image by `scale`.

    `gray` and `fov_mask` are uint8 (height, width). The coordinates are in pixels of the original image.
    """
    if scale != 1:
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        gray = cv2.resize(gray, None, fx=scale, fy=scale, interpolation=interpolation)
        fov_mask = cv2.resize(fov_mask, None, fx=scale, fy=scale, interpolation=interpolation)
    intensity = gray.astype(np.float32)
    blurred = cv2.GaussianBlur(intensity, (0, 0), _BLOB_SIGMA)
    response = blurred - cv2.GaussianBlur(blurred, (0, 0), 1.5 * _BLOB_SIGMA)
    is_peak = (response >= cv2.dilate(response, None)) & (response > _MIN_RESPONSE) & (fov_mask > 0)
    y, x = np.add(np.nonzero(is_peak[1:-1, 1:-1]), 1)
    if not len(x):
        return Keypoints.stack([], image_count=1, max_keypoints=0).select_image(0)

    border_distance = cv2.distanceTransform(fov_mask, cv2.DIST_L2, 3)[y, x]
    border_weight = np.minimum(border_distance / PATCH_RADIUS, 1) ** 3
    selected = np.argsort(-response[y, x] * border_weight, kind="stable")[:max_keypoints]
    y = y[selected]
    x = x[selected]
    x_offset = _compute_subpixel_offset(response[y, x - 1], response[y, x], response[y, x + 1])
    y_offset = _compute_subpixel_offset(response[y - 1, x], response[y, x], response[y + 1, x])
    points = x + x_offset + 1j * (y + y_offset)

    ring_values = _sample_bilinear(blurred, points[:, None] + _ORIENTATION_RING_RADIUS * _UNIT_CIRCLE)
    orientations = np.exp(1j * np.angle(ring_values @ _UNIT_CIRCLE))  # the direction of the intensity gradient
    patches = _sample_bilinear(intensity, points.astype(np.complex64)[:, None] + orientations[:, None] * _PATCH_GRID)
    return Keypoints(
        coordinates=(points + 0.5 + 0.5j) / scale - 0.5 - 0.5j,
        poses=orientations * PATCH_RADIUS / scale,
        descriptors=quantize_descriptors(patches @ _DESCRIPTOR_BASIS),
    )


def _compute_subpixel_offset(before: np.ndarray, peak: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the position of the vertex of the parabola through a peak and its two neighbors."""
    return (before - after) / (2 * (before + after - 2 * peak) - 1e-6)


def _sample_bilinear(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    coordinates = points.astype(np.complex64, copy=False).view(np.float32).reshape(*points.shape, 2)
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
