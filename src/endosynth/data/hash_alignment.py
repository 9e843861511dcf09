"""Matching a frame to stored perceptual hashes when it is a mirrored, rotated or cropped version of a hashed frame.

A hash cannot be transformed, but the query frame can. Its detail is resampled under many hypotheses, and each result is
correlated with the stored signs. Flips and quarter turns only negate and transpose DCT coefficients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple, Self

import cv2
import numpy as np

from endosynth.imaging.field_of_view import get_bounding_window

_DCT_SIZE = 16  # frequencies per axis; also the L2 norm of a hash's 256 signs
_DETAIL_SIZE = 64  # the side of the image that is reconstructed from a descriptor
_RESAMPLED_SIZE = 32  # the side of that image after a pose is applied
_REFERENCE_CHUNK_SIZE = 4096
# The margins that a crop removed at the two ends of one axis, as fractions of the query's extent.
_AXIS_MARGINS = ((0, 0), (0.05, 0.05), (0.1, 0.1), (0.15, 0.15), (0.06, 0), (0, 0.06), (0.12, 0.02), (0.02, 0.12))
_ANGLES = np.radians([angle for angle in range(-45, 45, 5) if angle])
_MIN_SPREAD_SAMPLE_COUNT = 10  # with fewer references, the highest threshold applies
_SPREAD_SAMPLE_COUNT = 64  # the maximum number of references that the spread is computed on
# Unrelated frames reached 0.50 in Kvasir, CP-CHILD and CVC-ClinicDB, and 0.70 in the phantom, whose spread is larger.
_THRESHOLD_RANGE = (0.56, 0.75)
_SPREAD_RANGE = (0.071, 0.077)  # mapped linearly to `_THRESHOLD_RANGE`
_REFINED_CANDIDATE_COUNT = 2
_REFINEMENT_STEPS = (0.02, 0.02, 0.01)  # fractions of the query's extent, or radians

# The rotation in radians, then the left, top, right and bottom margins that are added to the query's field of view.
type _Pose = np.ndarray


@dataclass(frozen=True)
class _Query:
    detail: np.ndarray  # float32 (64, 64): the inverse DCT of the descriptor
    extent: np.ndarray  # (width, height) of the field of view's bounding box
    outline: np.ndarray  # (n, 2): the convex hull of the field of view, in pixels from its center

    @classmethod
    def from_descriptor(cls, descriptor: np.ndarray, fov_mask: np.ndarray) -> Self:
        coefficients = np.zeros((_DETAIL_SIZE, _DETAIL_SIZE), np.float32)
        coefficients[:_DCT_SIZE, :_DCT_SIZE] = descriptor.reshape(_DCT_SIZE, _DCT_SIZE)
        cropped_mask = fov_mask[get_bounding_window(fov_mask)].astype(np.uint8)
        extent = np.array(cropped_mask.shape[::-1], float)
        contours, _ = cv2.findContours(cropped_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        outline = cv2.convexHull(np.concatenate(contours)).reshape(-1, 2) + 0.5 - extent / 2
        return cls(cv2.idct(coefficients), extent, outline)

    def list_poses(self) -> np.ndarray:
        """Return the initial hypotheses (n, 5): crops, and rotations within a fixed or an enlarged canvas."""
        crops = product(_AXIS_MARGINS, repeat=2)
        poses: list[tuple[float, ...]] = [(0, left, top, right, bottom) for (left, right), (top, bottom) in crops]
        for angle in _ANGLES:
            upright_outline = self.outline @ _create_rotation(angle) / self.extent
            start_margins = -upright_outline.min(axis=0) - 0.5
            end_margins = upright_outline.max(axis=0) - 0.5
            poses += [(angle, 0, 0, 0, 0), (angle, *start_margins, *end_margins)]
        return np.array(poses)

    def compute_soft_signs(self, poses: np.ndarray) -> np.ndarray:
        """Return unit vectors (n, 256) that predict the hash of the original frame under each of `poses` (n, 5)."""
        rotations = np.moveaxis(_create_rotation(poses[:, 0]), -1, 0)
        rotations = _DETAIL_SIZE * rotations * self.extent / self.extent[:, None]
        pixel_sizes = (1 + poses[:, 1:3] + poses[:, 3:]) / _RESAMPLED_SIZE
        origins = pixel_sizes / 2 - poses[:, 1:3] - 0.5
        offsets = rotations @ origins[..., None] + (_DETAIL_SIZE - 1) / 2
        # Affine maps (n, 2, 3) from the pixels of the resampled image to those of `detail`.
        transforms = np.concatenate([rotations * pixel_sizes[:, None], offsets], axis=2)
        shape = (_RESAMPLED_SIZE, _RESAMPLED_SIZE)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        resampled = np.stack([cv2.warpAffine(self.detail, transform, shape, flags=flags) for transform in transforms])
        basis = _create_dct_basis()
        coefficients = (basis @ resampled @ basis.T).reshape(len(poses), -1)
        soft_signs = np.tanh(2 * coefficients / (np.abs(coefficients).mean(axis=1, keepdims=True) + 1e-9))
        return soft_signs / (np.linalg.norm(soft_signs, axis=1, keepdims=True) + 1e-9)


class HashSimilarity(NamedTuple):
    best: float  # the highest cosine similarity to any reference, over all hypotheses
    spread: float  # the standard deviation over references and hypotheses; 1/16 if the bits were independent


def compare_with_hashes(descriptor: np.ndarray, fov_mask: np.ndarray, reference_signs: np.ndarray) -> HashSimilarity:
    """Compare a frame with stored hashes, over flips, rotations and crops.

    Args:
        descriptor: The frame's DCT descriptor (256,). A zero vector has a similarity of 0.
        fov_mask: The bool (height, width) field of view that `descriptor` was computed in.
        reference_signs: The bits of at least one stored hash, as float32 (n, 256) of ±1.
    """
    if not descriptor.any():
        return HashSimilarity(best=0, spread=0)
    query = _Query.from_descriptor(descriptor, fov_mask)
    poses = query.list_poses()
    hypotheses = _list_orientations(query.compute_soft_signs(poses)).reshape(-1, _DCT_SIZE**2) / _DCT_SIZE
    chunks = np.split(reference_signs, range(_REFERENCE_CHUNK_SIZE, len(reference_signs), _REFERENCE_CHUNK_SIZE))
    coarse_scores = np.concatenate([(chunk @ hypotheses.T).max(axis=1) for chunk in chunks])
    similarities = []
    for signs in reference_signs[np.argsort(-coarse_scores)[:_REFINED_CANDIDATE_COUNT]]:
        orientation, pose_index = divmod(int((hypotheses @ signs).argmax()), len(poses))
        similarities.append(_refine_pose(query, poses[pose_index], orientation, signs / _DCT_SIZE))
    sampled_signs = reference_signs[:: 1 + len(reference_signs) // _SPREAD_SAMPLE_COUNT]
    return HashSimilarity(best=max(similarities), spread=float((sampled_signs @ hypotheses.T).std()))


def compute_match_threshold(similarities: Sequence[HashSimilarity], reference_count: int) -> float:
    """Return the value of `best` from which one of these frames counts as a transformed reference.

    Uniform scenes, such as concentric folds around a lumen, resemble each other by chance. A large `spread` raises
    the threshold for them.
    """
    if reference_count < _MIN_SPREAD_SAMPLE_COUNT:
        return max(_THRESHOLD_RANGE)
    spreads = [similarity.spread for similarity in similarities if similarity.spread]
    return float(np.interp(np.median(spreads or [0]), _SPREAD_RANGE, _THRESHOLD_RANGE))


def _refine_pose(query: _Query, pose: _Pose, orientation: int, unit_signs: np.ndarray) -> float:
    """Improve `pose` by a coordinate search, and return the highest similarity."""
    directions = np.eye(len(pose))
    best_similarity = 0.0
    for step in _REFINEMENT_STEPS:
        candidates = np.vstack([pose, pose + step * directions, pose - step * directions])
        similarities = _list_orientations(query.compute_soft_signs(candidates))[orientation] @ unit_signs
        best_similarity = max(best_similarity, float(similarities.max()))
        increased, decreased = np.split(similarities[1:], 2)
        is_improved = np.maximum(increased, decreased) > similarities[0]
        pose = pose + step * np.sign(increased - decreased) * is_improved
    return best_similarity


def _list_orientations(vectors: np.ndarray) -> np.ndarray:
    """Map DCT coefficients (n, 256) to those of the eight flips and quarter turns of each image, (8, n, 256)."""
    grids = vectors.reshape(-1, _DCT_SIZE, _DCT_SIZE)
    flip = np.resize(np.array([1, -1], np.float32), _DCT_SIZE)  # a flip negates the odd frequencies
    flipped = np.stack([grids, grids * flip, grids * flip[:, None], grids * np.outer(flip, flip)])
    return np.concatenate([flipped, flipped.swapaxes(2, 3)]).reshape(8, len(vectors), -1)


def _create_rotation(angle: float | np.ndarray) -> np.ndarray:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


@cache
def _create_dct_basis() -> np.ndarray:
    """Return the lowest rows (16, 32) of the orthonormal DCT-II matrix."""
    return cv2.dct(np.eye(_RESAMPLED_SIZE, dtype=np.float32), flags=cv2.DCT_ROWS).T[:_DCT_SIZE].copy()
