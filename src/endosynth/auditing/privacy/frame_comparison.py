"""The comparison of two whole frames: rigidly, patch by patch, and under a smooth warp."""

from typing import NamedTuple

import cv2
import numpy as np

from endosynth.auditing.privacy.matches import (
    MIN_COPY_THRESHOLD,
    WHOLE_FRAMES,
    MatchedRegions,
    trace_convex_outline,
    transform_points,
)
from endosynth.matching.alignment import (
    AlignedPair,
    compute_local_similarity,
    estimate_alignment,
    estimate_coarse_transform,
)
from endosynth.matching.deformation import align_nonrigidly
from endosynth.matching.keypoints import Keypoints, MaskedImage

CERTAIN_MATCH_SIMILARITY = 0.9  # no further search can change the verdict

# These values were chosen on Kvasir-SEG. Without the limits, optical flow would align unrelated, smooth frames.
_MIN_VOTES_FOR_WARP = 6
_MIN_WARP_CONSENSUS = 16
_MIN_WARP_OVERLAP = 0.25  # of the smaller field of view
_MIN_REGION_SIMILARITY = 0.5  # relative to the best local similarity


class IndexedFrame(NamedTuple):
    image: MaskedImage
    keypoints: Keypoints

    def exclude_region(self, region: np.ndarray) -> "IndexedFrame":
        """Return the frame without the pixels and keypoints in the boolean mask `region`."""
        points = self.keypoints.coordinates
        rows = points.imag.astype(int).clip(0, region.shape[0] - 1)
        columns = points.real.astype(int).clip(0, region.shape[1] - 1)
        image = MaskedImage(self.image.image, self.image.fov_mask * ~region)
        return IndexedFrame(image, self.keypoints[~region[rows, columns]])


class FrameSimilarity(NamedTuple):
    best: float = 0  # the higher of the whole-frame and the patch similarity
    regions: MatchedRegions = WHOLE_FRAMES
    whole_frame: float = 0


def compare_frames(query: IndexedFrame, reference: IndexedFrame, votes: int) -> FrameSimilarity:
    """Align and compare two frames. `votes` is their number of consistent keypoint correspondences."""
    rigid = _compare_rigidly(query, reference)
    if votes < _MIN_VOTES_FOR_WARP or rigid.whole_frame >= CERTAIN_MATCH_SIMILARITY:
        return rigid
    warped = _compare_nonrigidly(query, reference)
    best = warped if warped.best > rigid.best else rigid
    return best._replace(whole_frame=max(rigid.whole_frame, warped.whole_frame))


def _compare_rigidly(query: IndexedFrame, reference: IndexedFrame) -> FrameSimilarity:
    alignment = estimate_alignment(query.keypoints, reference.keypoints, min_inliers=3)
    if alignment is None:
        return FrameSimilarity()
    pair = AlignedPair.from_transform(query.image, reference.image, alignment.transform)
    whole_frame = pair.compute_similarity()
    best = max(whole_frame, pair.compute_best_patch_similarity())
    if best < MIN_COPY_THRESHOLD:
        return FrameSimilarity(best, whole_frame=whole_frame)
    locate = _locate_overlap if whole_frame >= MIN_COPY_THRESHOLD else _locate_best_patch
    return FrameSimilarity(best, locate(query.image, reference.image, alignment.transform), whole_frame)


def _compare_nonrigidly(query: IndexedFrame, reference: IndexedFrame) -> FrameSimilarity:
    transform = estimate_coarse_transform(query.keypoints, reference.keypoints, _MIN_WARP_CONSENSUS)
    if transform is None:
        return FrameSimilarity()
    pair = AlignedPair.from_transform(query.image, reference.image, transform)
    if pair.overlap_mask.sum() < _MIN_WARP_OVERLAP * min(query.image.fov_mask.sum(), reference.image.fov_mask.sum()):
        return FrameSimilarity()
    similarity = align_nonrigidly(pair).compute_similarity()
    return FrameSimilarity(similarity, _locate_overlap(query.image, reference.image, transform), similarity)


def _locate_overlap(query: MaskedImage, reference: MaskedImage, transform: np.ndarray) -> MatchedRegions:
    overlap = query.fov_mask & cv2.warpAffine(reference.fov_mask, transform, query.fov_mask.shape[::-1])
    return _outline_region(overlap, reference, transform)


def _locate_best_patch(query: MaskedImage, reference: MaskedImage, transform: np.ndarray) -> MatchedRegions:
    """Return the connected region of high local similarity around its maximum."""
    similarity = compute_local_similarity(query, reference, transform)
    _, components = cv2.connectedComponents((similarity >= _MIN_REGION_SIMILARITY * similarity.max()).view(np.uint8))
    region = components == components.flat[similarity.argmax()]
    return _outline_region(region.view(np.uint8), reference, transform)


def _outline_region(query_region: np.ndarray, reference: MaskedImage, transform: np.ndarray) -> MatchedRegions:
    outline = trace_convex_outline(query_region)
    reference_outline = transform_points(outline, cv2.invertAffineTransform(transform))
    return MatchedRegions(outline / query_region.shape[::-1], reference_outline / reference.fov_mask.shape[::-1])
