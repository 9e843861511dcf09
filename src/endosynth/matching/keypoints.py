"""SIFT keypoints (Lowe 2004), compressed to about 72 bytes each, with descriptors that also match mirrored images.

Points are complex numbers x + iy, so a rotation and scaling is a complex multiplication.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from endosynth.imaging.field_of_view import detect_field_of_view
from endosynth.imaging.inpainting import inpaint_holes
from endosynth.imaging.resize import limit_image_size
from endosynth.parallel import parallel_map
from endosynth.progress import track
from endosynth.training.memory_map import allocate_array

MATCHING_SIZE = 256  # larger images are downscaled to this size
_CONTRAST_THRESHOLD = 0.004  # a tenth of SIFT's default, because mucosa has low contrast
_DESCRIPTOR_NORM = 127
_SIFT_DIMENSIONS = 128
_SIFT_SIGMA = 1.6  # OpenCV's default blur at the start of each octave, in pixels
_MAX_POSE_DIFFERENCE = 0.35  # between two consistent correspondences, relative to the first one's scale


def _create_descriptor_basis() -> tuple[np.ndarray, int]:
    """Return a low-frequency basis (128, 55) over SIFT's 4 × 4 cells and 8 orientations, and its even dimension count.

    Mirroring an image preserves the even dimensions, which come first, and negates the other (odd) dimensions.
    """
    spatial_basis = np.cos(np.pi / 4 * np.outer(range(4), np.arange(4) + 0.5))
    angles = np.arange(8) * np.pi / 4
    angular_basis = np.array([np.ones(8), np.cos(angles), np.sin(angles), np.cos(2 * angles), np.sin(2 * angles)])
    basis = np.einsum("vy,ux,hd->vuhyxd", spatial_basis, spatial_basis, angular_basis).reshape(80, _SIFT_DIMENSIONS)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    y_frequency, x_frequency, harmonic = np.indices((4, 4, 5)).reshape(3, -1)
    angular_frequency = (harmonic + 1) // 2
    is_constant = y_frequency + x_frequency + harmonic == 0
    is_selected = (y_frequency + x_frequency + abs(angular_frequency - 1) <= 4) & ~is_constant
    is_sine = np.isin(harmonic, (2, 4))
    is_odd = (y_frequency % 2 == 1) != is_sine
    even_vectors = basis[is_selected & ~is_odd]
    odd_vectors = basis[is_selected & is_odd]
    return np.vstack([even_vectors, odd_vectors]).T.astype(np.float32), len(even_vectors)


_DESCRIPTOR_BASIS, EVEN_DIMENSIONS = _create_descriptor_basis()
DESCRIPTOR_DIMENSIONS = _DESCRIPTOR_BASIS.shape[1]


@dataclass(frozen=True)
class MaskedImage:
    image: np.ndarray  # uint8 (height, width, 3), or grayscale (height, width)
    fov_mask: np.ndarray  # uint8 (height, width): 1 inside the field of view, excluding a margin

    @classmethod
    def from_image(cls, image: np.ndarray) -> Self:
        """Downscale an RGB image to `MATCHING_SIZE` and detect its field of view."""
        resized = np.ascontiguousarray(limit_image_size(image, MATCHING_SIZE))
        margin = max(1, max(resized.shape) // 80)
        kernel = np.ones((2 * margin + 1, 2 * margin + 1), np.uint8)
        return cls(resized, cv2.erode(detect_field_of_view(resized).view(np.uint8), kernel))

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(function(self.image), function(self.fov_mask))

    @property
    def gray(self) -> np.ndarray:
        return self.image if self.image.ndim == 2 else cv2.cvtColor(self.image, cv2.COLOR_RGB2GRAY)


@dataclass(frozen=True)
class Keypoints:
    """The keypoints of one image, or of several images along a leading axis, padded with zeros."""

    coordinates: np.ndarray  # complex64, in pixels of the `MaskedImage`
    poses: np.ndarray  # complex64: the magnitude is the size and the angle is the orientation
    descriptors: np.ndarray  # int8 (..., 55), with a norm of 127

    @classmethod
    def stack(cls, per_image: Iterable["Keypoints"], image_count: int, max_keypoints: int) -> Self:
        """Combine the keypoints of several images into arrays (image_count, max_keypoints, ...), mapped if large."""
        coordinates = allocate_array((image_count, max_keypoints), np.complex64)
        poses = allocate_array((image_count, max_keypoints), np.complex64)
        descriptors = allocate_array((image_count, max_keypoints, DESCRIPTOR_DIMENSIONS), np.int8)
        for array in (coordinates, poses, descriptors):
            array.fill(0)
        for index, keypoints in enumerate(per_image):
            count = len(keypoints.coordinates)
            coordinates[index, :count] = keypoints.coordinates
            poses[index, :count] = keypoints.poses
            descriptors[index, :count] = keypoints.descriptors
        return cls(coordinates, poses, descriptors)

    @classmethod
    def concatenate(cls, parts: Sequence["Keypoints"]) -> Self:
        """Combine several sets of keypoints of the same image."""
        return cls(
            coordinates=np.concatenate([part.coordinates for part in parts]),
            poses=np.concatenate([part.poses for part in parts]),
            descriptors=np.concatenate([part.descriptors for part in parts]),
        )

    def __getitem__(self, index: np.ndarray | slice | tuple) -> Self:
        return self.map_arrays(lambda array: array[index])

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(function(self.coordinates), function(self.poses), function(self.descriptors))

    def select_image(self, index: int) -> Self:
        """Return the keypoints of one image of a stack, without the padding."""
        return self[index, : np.count_nonzero(self.poses[index])]


def detect_keypoints_in_images(
    image_count: int, load_image: Callable[[int], MaskedImage], size: int, max_keypoints: int
) -> Keypoints:
    """Run `detect_keypoints` on `load_image(index)` for each index, and stack the results."""
    per_image = parallel_map(lambda index: detect_keypoints(load_image(index), size, max_keypoints), range(image_count))
    return Keypoints.stack(track(per_image, "Detecting keypoints", image_count), image_count, max_keypoints)


def detect_keypoints(masked_image: MaskedImage, size: int, max_keypoints: int) -> Keypoints:
    """Return the strongest keypoints of an image, detected after downscaling it to at most `size` pixels."""
    gray = limit_image_size(masked_image.gray, size)
    fov_mask = cv2.resize(masked_image.fov_mask, gray.shape[::-1])
    # The border is inpainted because the outline of the FOV is the strongest edge in every frame of a recorder.
    gray = inpaint_holes(gray, fov_mask == 0, fov_mask > 0)
    sift = cv2.SIFT.create(2 * max_keypoints, contrastThreshold=_CONTRAST_THRESHOLD, enable_precise_upscale=True)
    detections = sift.detect(gray, fov_mask)
    attributes = np.array([(*point.pt, point.size, point.angle, point.response) for point in detections])
    x, y, diameter, angle, response = attributes.reshape(-1, 5).T
    strength = response * diameter**0.5  # large keypoints are more robust to blur
    selected = np.lexsort((angle, x, -strength))[:max_keypoints]
    scale = max(masked_image.fov_mask.shape) / max(fov_mask.shape)
    coordinates = (x + 1j * y + 0.5 + 0.5j) * scale - 0.5 - 0.5j
    poses = diameter * scale * np.exp(1j * np.radians(angle))
    histograms = _compute_histograms(gray, [detections[index] for index in selected.tolist()])
    # RootSIFT: the cosine of square roots of histograms is their Hellinger kernel (Arandjelović and Zisserman 2012).
    descriptors = np.sqrt(histograms) @ _DESCRIPTOR_BASIS
    return Keypoints(
        coordinates=coordinates[selected].astype(np.complex64),
        poses=poses[selected].astype(np.complex64),
        descriptors=quantize_descriptors(descriptors),
    )


def _compute_histograms(gray: np.ndarray, detections: list[cv2.KeyPoint]) -> np.ndarray:
    """Return SIFT's gradient histograms (n, 128). The `octave` of each detection is overwritten.

    Octave o + 1 of a pyramid with half the sigma has the same blur as octave o, on a quarter of the pixels. That
    resolution is sufficient, because only the low frequencies of the histograms are kept.
    """
    if not detections:
        return np.zeros((0, _SIFT_DIMENSIONS), np.float32)
    for point in detections:
        point.octave = point.octave & ~0xFF | (point.octave + 1) & 0xFF  # the low byte is the signed octave
    return cv2.SIFT.create(sigma=_SIFT_SIGMA / 2).compute(gray, detections)[1]


def quantize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Scale each row to a norm of 127 and round it to int8."""
    norms = np.linalg.norm(descriptors, axis=1, keepdims=True)
    return (descriptors * _DESCRIPTOR_NORM / (norms + 1e-6)).round().astype(np.int8)


def compute_descriptor_similarity(query: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compare descriptors (n, 55) and (m, 55), both directly and mirrored.

    Return the higher of the two cosine similarities (n, m), and a bool (n, m) that is True if that is the mirrored one.
    """
    query = query.astype(np.float32) / _DESCRIPTOR_NORM**2
    reference = reference.astype(np.float32)
    odd_similarity = query[:, EVEN_DIMENSIONS:] @ reference[:, EVEN_DIMENSIONS:].T
    is_mirrored = odd_similarity < 0
    similarity = query[:, :EVEN_DIMENSIONS] @ reference[:, :EVEN_DIMENSIONS].T
    similarity += np.abs(odd_similarity, out=odd_similarity)
    return similarity, is_mirrored


@dataclass(frozen=True)
class Correspondences:
    """Pairs of a query keypoint and a reference keypoint. Each pair implies a rotation, scaling and translation."""

    query_points: np.ndarray
    reference_points: np.ndarray  # with y negated where `is_mirrored`
    relative_poses: np.ndarray  # complex: the rotation and scaling from the reference to the query
    is_mirrored: np.ndarray

    @classmethod
    def from_keypoints(cls, query: Keypoints, reference: Keypoints, is_mirrored: np.ndarray) -> Self:
        reference_points = np.where(is_mirrored, reference.coordinates.conj(), reference.coordinates)
        reference_poses = np.where(is_mirrored, reference.poses.conj(), reference.poses)
        return cls(query.coordinates, reference_points, query.poses / reference_poses, is_mirrored)

    def compute_transform(self, index: int) -> np.ndarray:
        """Return the affine matrix (2, 3) from `reference_points` to `query_points` that one pair implies."""
        pose = self.relative_poses[index]
        translation = self.query_points[index] - pose * self.reference_points[index]
        return np.array([[pose.real, -pose.imag, translation.real], [pose.imag, pose.real, translation.imag]], float)

    def include_mirroring(self, transform: np.ndarray, index: int) -> np.ndarray:
        """Convert a transform of `reference_points` into one of the reference image, mirrored if pair `index` is."""
        y_sign = -1 if self.is_mirrored[index] else 1
        return transform * [1, y_sign, 1]

    def are_consistent(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return whether the pairs at two arrays of indices are at different points and imply similar transforms."""
        first_poses = self.relative_poses[first]
        second_poses = self.relative_poses[second]
        query_offsets = self.query_points[second] - self.query_points[first]
        reference_offsets = self.reference_points[second] - self.reference_points[first]
        errors = np.abs(reference_offsets * (first_poses + second_poses) / 2 - query_offsets)
        distances = np.abs(query_offsets)
        has_similar_pose = np.abs(first_poses - second_poses) < _MAX_POSE_DIFFERENCE * np.abs(first_poses)
        has_same_mirroring = self.is_mirrored[first] == self.is_mirrored[second]
        are_distinct = distances > 3  # pixels
        has_small_error = errors < 0.2 * distances + 1  # 20% of the distance, plus 1 pixel
        return has_similar_pose & has_same_mirroring & are_distinct & has_small_error
