"""Geometric verification: align two images by their keypoints, then measure the correlation of their detail."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from endosynth.imaging.field_of_view import get_bounding_window
from endosynth.matching.keypoints import Correspondences, Keypoints, MaskedImage, compute_descriptor_similarity

_MAX_CORRESPONDENCES = 96
_INLIER_TOLERANCE = 2.5  # pixels
_MIN_CORRESPONDENCES_FOR_AFFINE = 8
_COARSE_INLIER_TOLERANCE = 20  # pixels
_MIN_SCALE = 0.2
_MAX_SCALE = 5
_MAX_ANISOTROPY = 2  # the ratio of the two singular values of a transform
_AFFINE_INLIER_MARGIN = 2  # a full affine transform is used only if it gains more inliers than this
_DISTANCE_OFFSET = 1.05  # distance = offset - cosine similarity; above 1, so that distances are positive
_LOCAL_ENERGY_OFFSET = 0.3  # limits the amplification of detail in flat regions
_MAX_ANTIALIASED_SCALE = 0.8  # at this scale or below, an image is blurred before it is downscaled

# Frequency bands, as the two sigmas of a difference of Gaussians.
_FINE_BAND = (0.6, 1.3)
_MEDIUM_BAND = (1.2, 2.6)
# An overlap with less energy than 4,000 pixels of mean squared detail 0.4 has its similarity scaled down.
_MIN_OVERLAP_ENERGY = 4000 * 0.4
_PATCH_SIZE = 37
_LOCAL_WINDOW_SIZE = 21
# The offset lowers the similarity of patches with little texture. Both values were tuned on Kvasir-SEG.
_PATCH_ENERGY_OFFSET = 40
_PATCH_PENALTY = 1.25  # multiplies 1 - similarity


@dataclass(frozen=True)
class Alignment:
    transform: np.ndarray  # (2, 3): from reference pixels to query pixels
    inlier_count: int


def estimate_alignment(query: Keypoints, reference: Keypoints, min_inliers: int) -> Alignment | None:
    """Estimate the affine transform, possibly mirrored, between two images. Return None with too few inliers."""
    if min(len(query.coordinates), len(reference.coordinates)) < min_inliers:
        return None
    correspondences = _match_descriptors(query, reference)
    indices = np.arange(len(correspondences.query_points))
    consistency = correspondences.are_consistent(indices[:, None], indices)
    best_hypothesis = consistency.sum(axis=1).argmax()
    consensus = np.append(np.flatnonzero(consistency[best_hypothesis]), best_hypothesis)
    if len(consensus) < min_inliers:
        return None
    query_points = _convert_to_xy(correspondences.query_points)
    reference_points = _convert_to_xy(correspondences.reference_points)
    has_same_mirroring = correspondences.is_mirrored == correspondences.is_mirrored[best_hypothesis]

    def count_inliers(transform: np.ndarray | None) -> int:
        if transform is None or not _is_plausible(transform):
            return 0
        errors = np.linalg.norm(reference_points @ transform[:, :2].T + transform[:, 2] - query_points, axis=1)
        inlier_points = correspondences.query_points[has_same_mirroring & (errors < _INLIER_TOLERANCE)]
        return len(set(inlier_points.tolist()))  # SIFT can give one point several orientations

    transform = None
    if len(consensus) > 1:
        transform, _ = cv2.estimateAffinePartial2D(
            reference_points[consensus],
            query_points[consensus],
            method=cv2.RANSAC,
            ransacReprojThreshold=_INLIER_TOLERANCE,
            maxIters=100,
        )
    if transform is None:
        transform = correspondences.compute_transform(best_hypothesis)
    if len(consensus) >= _MIN_CORRESPONDENCES_FOR_AFFINE:  # many tools resize frames to squares
        affine_transform, _ = cv2.estimateAffine2D(
            reference_points[has_same_mirroring],
            query_points[has_same_mirroring],
            method=cv2.RANSAC,
            ransacReprojThreshold=_INLIER_TOLERANCE,
            maxIters=300,
        )
        if count_inliers(affine_transform) > count_inliers(transform) + _AFFINE_INLIER_MARGIN:
            transform = affine_transform
    inlier_count = count_inliers(transform)
    if inlier_count < min_inliers:
        return None
    return Alignment(correspondences.include_mirroring(transform, best_hypothesis), inlier_count)


def estimate_coarse_transform(query: Keypoints, reference: Keypoints, min_consensus: int) -> np.ndarray | None:
    """Return the affine transform (2, 3) that approximates a smooth warp from reference to query pixels.

    Return None unless `min_consensus` correspondences imply a similar transform.
    """
    if min(len(query.coordinates), len(reference.coordinates)) < min_consensus:
        return None
    correspondences = _match_descriptors(query, reference)
    indices = np.arange(len(correspondences.query_points))
    consensus_sizes = correspondences.are_consistent(indices[:, None], indices).sum(axis=1)
    best_hypothesis = consensus_sizes.argmax()
    if consensus_sizes[best_hypothesis] < min_consensus:
        return None
    has_same_mirroring = correspondences.is_mirrored == correspondences.is_mirrored[best_hypothesis]
    transform, _ = cv2.estimateAffine2D(
        _convert_to_xy(correspondences.reference_points[has_same_mirroring]),
        _convert_to_xy(correspondences.query_points[has_same_mirroring]),
        method=cv2.RANSAC,
        ransacReprojThreshold=_COARSE_INLIER_TOLERANCE,
        maxIters=200,
    )
    if transform is None or not _is_plausible(transform):
        return None
    return correspondences.include_mirroring(transform, best_hypothesis)


def _convert_to_xy(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points.real, points.imag])


def _match_descriptors(query: Keypoints, reference: Keypoints) -> Correspondences:
    """Return the best correspondences: mutual nearest neighbors first, ordered by Lowe's distance ratio."""
    similarity, is_mirrored = compute_descriptor_similarity(query.descriptors, reference.descriptors)
    rows = np.arange(len(similarity))
    nearest = similarity.argmax(axis=1)
    nearest_similarity = similarity[rows, nearest]
    is_not_mutual = nearest_similarity < similarity.max(axis=0)[nearest]
    similarity[rows, nearest] = -1
    distance_ratio = (_DISTANCE_OFFSET - nearest_similarity) / (_DISTANCE_OFFSET - similarity.max(axis=1))
    selected = np.lexsort((distance_ratio, is_not_mutual))[:_MAX_CORRESPONDENCES]
    matched = nearest[selected]
    return Correspondences.from_keypoints(query[selected], reference[matched], is_mirrored[selected, matched])


def _is_plausible(transform: np.ndarray) -> bool:
    linear_map = transform[:, :2]
    if not np.isfinite(linear_map).all():
        return False
    singular_values: np.ndarray = np.linalg.svdvals(linear_map)
    major_scale, minor_scale = singular_values.tolist()
    return minor_scale > _MIN_SCALE and major_scale < min(_MAX_SCALE, _MAX_ANISOTROPY * minor_scale)


def extract_detail(gray: np.ndarray, weight: np.ndarray, band: tuple[float, float]) -> np.ndarray:
    """Band-pass filter `gray` where the float32 mask `weight` is 1. `band` has the sigmas of two Gaussians.

    The result is divided by its local contrast, so that a single strong edge cannot produce a match.
    """

    def compute_local_mean(values: np.ndarray, sigma: float) -> np.ndarray:
        return cv2.GaussianBlur(values * weight, (0, 0), sigma) / (cv2.GaussianBlur(weight, (0, 0), sigma) + 1e-6)

    fine_sigma, coarse_sigma = band
    detail = (compute_local_mean(gray, fine_sigma) - compute_local_mean(gray, coarse_sigma)) * weight
    return detail / np.sqrt(compute_local_mean(detail * detail, 1.5 * coarse_sigma) + _LOCAL_ENERGY_OFFSET)


@dataclass(frozen=True)
class AlignedPair:
    """Two grayscale images on the pixel grid of the one with the lower resolution."""

    fixed: np.ndarray
    warped: np.ndarray
    overlap_mask: np.ndarray  # float32: 1 inside both fields of view

    @classmethod
    def from_transform(cls, query: MaskedImage, reference: MaskedImage, transform: np.ndarray) -> Self:
        """Align two images. `transform` (2, 3) maps reference pixels to query pixels."""
        linear_map = transform[:, :2]
        determinant: float = np.linalg.det(linear_map)
        scale = abs(determinant) ** 0.5
        if scale > 1:
            return cls._warp(reference, query, cv2.invertAffineTransform(transform), 1 / scale)
        return cls._warp(query, reference, transform, scale)

    @classmethod
    def _warp(cls, fixed: MaskedImage, moving: MaskedImage, transform: np.ndarray, scale: float) -> Self:
        moving_gray = moving.gray
        if scale <= _MAX_ANTIALIASED_SCALE:
            moving_gray = cv2.GaussianBlur(moving_gray, (0, 0), 0.4 / scale)
        output_size = fixed.fov_mask.shape[::-1]
        warped_gray = cv2.warpAffine(moving_gray, transform, output_size)
        warped_mask = cv2.warpAffine(moving.fov_mask, transform, output_size)
        overlap_mask = cv2.erode(warped_mask, None) & fixed.fov_mask
        window = get_bounding_window(overlap_mask)
        return cls(fixed.gray[window], warped_gray[window], overlap_mask[window].astype(np.float32))

    def compute_similarity(self) -> float:
        """Return the correlation of detail over the whole overlap, in [-1, 1]. It ignores color and illumination."""
        fixed_detail, warped_detail = self.extract_details(_MEDIUM_BAND)
        energy = np.linalg.norm(fixed_detail) * np.linalg.norm(warped_detail)
        return float((fixed_detail * warped_detail).sum() / max(energy, _MIN_OVERLAP_ENERGY))

    def compute_best_patch_similarity(
        self, weight: np.ndarray | float = 1, energy_offset: float = _PATCH_ENERGY_OFFSET
    ) -> float:
        """Return the highest correlation of fine detail in any small patch, with a penalty for chance agreement.

        `weight` multiplies the detail at each pixel. `energy_offset` is added to the energy of each patch.
        """
        fixed_detail, warped_detail = self.extract_details(_FINE_BAND)
        correlation = _correlate_patches(fixed_detail * weight, warped_detail * weight, _PATCH_SIZE, energy_offset)
        return 1 - _PATCH_PENALTY * (1 - float(correlation.max()))

    def refine(self) -> Self:
        """Return the pair with its alignment improved by ECC maximization (Evangelidis and Psarakis 2008)."""
        fixed_detail, warped_detail = self.extract_details(_MEDIUM_BAND)
        identity = np.eye(2, 3, dtype=np.float32)
        criteria = (cv2.TERM_CRITERIA_COUNT, 8, 0)
        try:
            _, correction = cv2.findTransformECC(
                fixed_detail, warped_detail, identity, cv2.MOTION_AFFINE, criteria, None, 1
            )
        except cv2.error:  # ECC does not converge on uncorrelated images
            return self
        output_size = self.warped.shape[::-1]
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        warped = cv2.warpAffine(self.warped, correction, output_size, flags=flags)
        warped_mask = cv2.warpAffine(self.overlap_mask, correction, output_size, flags=flags)
        return replace(self, warped=warped, overlap_mask=self.overlap_mask * (warped_mask > 0.99))

    def extract_details(self, band: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
        return extract_detail(self.fixed, self.overlap_mask, band), extract_detail(self.warped, self.overlap_mask, band)


def compute_local_similarity(fixed: MaskedImage, moving: MaskedImage, transform: np.ndarray) -> np.ndarray:
    """Return the correlation of fine detail around each pixel of `fixed`. `transform` maps `moving` onto it."""
    output_size = fixed.fov_mask.shape[::-1]
    overlap_mask = (cv2.warpAffine(moving.fov_mask, transform, output_size) & fixed.fov_mask).astype(np.float32)
    pair = AlignedPair(fixed.gray, cv2.warpAffine(moving.gray, transform, output_size), overlap_mask)
    return _correlate_patches(*pair.extract_details(_FINE_BAND), _LOCAL_WINDOW_SIZE, _PATCH_ENERGY_OFFSET)


def _correlate_patches(first: np.ndarray, second: np.ndarray, patch_size: int, energy_offset: float) -> np.ndarray:
    """Return the correlation of two detail images in the patch around each pixel."""

    def sum_over_patches(values: np.ndarray) -> np.ndarray:
        return cv2.boxFilter(values, -1, (patch_size, patch_size), normalize=False, borderType=cv2.BORDER_CONSTANT)

    return sum_over_patches(first * second) / (sum_over_patches((first**2 + second**2) / 2) + energy_offset)
