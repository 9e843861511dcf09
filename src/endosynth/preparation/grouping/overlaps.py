"""Merging the groups of partially overlapping frames: crops, rotated or mirrored copies, and nearby video frames."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from endosynth.matching.alignment import AlignedPair, estimate_alignment
from endosynth.matching.clusters import merge_pairs
from endosynth.matching.keypoints import MaskedImage, detect_keypoints_in_images
from endosynth.matching.retrieval import retrieve_candidates
from endosynth.parallel import parallel_map
from endosynth.progress import track

_DETECTION_SIZE = 128
_MAX_KEYPOINTS = 160
_CANDIDATE_COUNT = 8
_PROBE_COUNT = 2


class _OverlapCriterion(NamedTuple):
    min_inliers: int
    min_similarity: float


_SAME_IMAGE = _OverlapCriterion(min_inliers=4, min_similarity=0.6)
_SAME_SCENE = _OverlapCriterion(min_inliers=8, min_similarity=0.25)  # camera motion lowers the similarity


def merge_overlapping_groups(
    group_ids: np.ndarray, load_image: Callable[[int], np.ndarray], is_blank: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the merged group IDs, and for each frame the earlier frame whose overlap caused a merge, or -1.

    Two frames that are both marked in `is_blank` are not compared, because they may show only one sensor's defects.
    """
    partners = np.full(len(group_ids), -1)
    if (group_ids == group_ids[0]).all():
        return group_ids, partners

    def load_masked_image(index: int) -> MaskedImage:
        return MaskedImage.from_image(load_image(index))

    keypoints = detect_keypoints_in_images(len(group_ids), load_masked_image, _DETECTION_SIZE, _MAX_KEYPOINTS)
    candidates = retrieve_candidates(keypoints, keypoints, _CANDIDATE_COUNT, _PROBE_COUNT, group_ids)

    def verify_overlap(pair: tuple[int, int]) -> bool:
        first, second = pair
        alignment = estimate_alignment(
            keypoints.select_image(first), keypoints.select_image(second), _SAME_IMAGE.min_inliers
        )
        if alignment is None:
            return False
        aligned = AlignedPair.from_transform(load_masked_image(first), load_masked_image(second), alignment.transform)
        similarity = aligned.compute_similarity()
        return any(
            alignment.inlier_count >= criterion.min_inliers and similarity >= criterion.min_similarity
            for criterion in (_SAME_IMAGE, _SAME_SCENE)
        )

    # The best candidates are verified first, so that later ranks can skip frames whose groups are already merged.
    verified_pairs: set[tuple[int, int]] = set()
    for rank in track(range(_CANDIDATE_COUNT), "Aligning frames"):
        matches = candidates.indices[:, rank]
        has_votes = candidates.votes[:, rank] > 0
        indices = np.flatnonzero(has_votes & (group_ids != group_ids[matches]) & ~(is_blank & is_blank[matches]))
        pairs = {(min(pair), max(pair)) for pair in zip(indices.tolist(), matches[indices].tolist(), strict=True)}
        new_pairs = sorted(pairs - verified_pairs)
        verified_pairs.update(new_pairs)
        is_overlap = np.fromiter(parallel_map(verify_overlap, new_pairs), bool)
        earlier, later = np.array(new_pairs, int).reshape(-1, 2)[is_overlap].T
        group_ids = merge_pairs(group_ids, earlier, later)
        partners[later] = earlier
    return group_ids, partners
