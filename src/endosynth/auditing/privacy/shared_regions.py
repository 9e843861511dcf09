"""The regions of a real frame that unrelated frames also have, such as a status bar. They identify no patient."""

from collections.abc import Iterable

import cv2
import numpy as np

from endosynth.auditing.privacy.frame_comparison import IndexedFrame
from endosynth.matching.alignment import compute_local_similarity, estimate_alignment
from endosynth.matching.keypoints import MaskedImage

NEIGHBOR_COUNT = 8  # the frames of other groups with which a frame is compared

_MIN_SHARING_FRAMES = 3
_MIN_LOCAL_SIMILARITY = 0.45
_MAX_LINEAR_DEVIATION = 0.25  # from the identity: an overlay is neither rotated nor mirrored
_MAX_SHARED_FRACTION = 0.4  # of the field of view; frames that share more show the same scene
_MARGIN_KERNEL = np.ones((15, 15), np.uint8)


def find_shared_region(frame: IndexedFrame, neighbors: Iterable[IndexedFrame]) -> np.ndarray:
    """Return a boolean mask of the pixels of `frame` that several otherwise different `neighbors` also have.

    The mask is never most of the frame, so a frame that is duplicated under several patient IDs is still searched.
    """
    max_area = _MAX_SHARED_FRACTION * frame.image.fov_mask.sum()
    counts = np.zeros(frame.image.fov_mask.shape, np.uint8)
    for neighbor in neighbors:
        is_matched = _find_matched_pixels(frame, neighbor)
        if is_matched.sum() <= max_area:
            counts += is_matched
    is_shared = counts >= _MIN_SHARING_FRAMES
    if is_shared.sum() > max_area:
        return np.zeros_like(is_shared)
    return cv2.dilate(is_shared.view(np.uint8), _MARGIN_KERNEL).view(bool)


def _find_matched_pixels(frame: IndexedFrame, neighbor: IndexedFrame) -> np.ndarray:
    """Compare the frames in place, and also aligned, because cleaning crops each frame differently."""
    transforms = [np.eye(2, 3)]
    alignment = estimate_alignment(frame.keypoints, neighbor.keypoints, min_inliers=3)
    if alignment is not None and np.abs(alignment.transform[:, :2] - np.eye(2)).max() <= _MAX_LINEAR_DEVIATION:
        transforms.append(alignment.transform)
    # An overlay is inside the detected field of view in some frames, and outside it in others.
    unmasked = MaskedImage(neighbor.image.image, np.ones_like(neighbor.image.fov_mask))
    similarities = [compute_local_similarity(frame.image, unmasked, transform) for transform in transforms]
    return np.max(similarities, axis=0) >= _MIN_LOCAL_SIMILARITY
