"""The search by thumbnails, which finds blurred copies whose keypoints differ from those of the original."""

from collections.abc import Collection, Sequence

import cv2
import numpy as np

from endosynth.auditing.privacy.matches import WHOLE_FRAMES, Matches
from endosynth.matching.alignment import extract_detail
from endosynth.matching.keypoints import MaskedImage

THUMBNAIL_SIZE = 48
_THUMBNAIL_BAND = (0.6, 1.5)  # the two sigmas of the band-pass filter
_THUMBNAIL_BATCH_SIZE = 64


def compute_thumbnail(frame: MaskedImage) -> np.ndarray:
    """Return the band-pass filtered field of view, resized to a square, with a norm of at most 1."""
    left, top, width, height = cv2.boundingRect(frame.fov_mask)
    window = np.s_[top : top + max(height, 1), left : left + max(width, 1)]
    shape = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    gray = cv2.resize(frame.gray[window].astype(np.float32), shape, interpolation=cv2.INTER_AREA)
    weight = cv2.resize(frame.fov_mask[window].astype(np.float32), shape, interpolation=cv2.INTER_AREA)
    detail = extract_detail(gray, cv2.erode(weight, None), _THUMBNAIL_BAND)
    return detail / max(float(np.linalg.norm(detail)), 1.0)


def match_thumbnails(query: np.ndarray, reference: np.ndarray, declared_sources: Sequence[Collection[int]]) -> Matches:
    """Compare all pairs under the 8 symmetries of the square."""
    nearest = np.zeros(len(query), int)
    similarity = np.zeros(len(query))
    nearest_undeclared = np.zeros(len(query), int)
    undeclared_similarity = np.zeros(len(query))
    for start in range(0, len(query), _THUMBNAIL_BATCH_SIZE):
        batch_slice = slice(start, start + _THUMBNAIL_BATCH_SIZE)
        batch = query[batch_slice]
        variants = np.stack([np.rot90(images, turns, (1, 2)) for images in (batch, batch.mT) for turns in range(4)])
        correlations = variants.reshape(-1, THUMBNAIL_SIZE**2) @ reference.reshape(len(reference), -1).T
        scores = correlations.reshape(len(variants), len(batch), -1).max(axis=0)
        nearest[batch_slice] = scores.argmax(axis=1)
        similarity[batch_slice] = scores.max(axis=1).clip(-1, 1)
        for image_scores, sources in zip(scores, declared_sources[batch_slice], strict=True):
            image_scores[list(sources)] = -1
        nearest_undeclared[batch_slice] = scores.argmax(axis=1)
        undeclared_similarity[batch_slice] = scores.max(axis=1).clip(-1, 1)
    return Matches(
        nearest=nearest,
        similarity=similarity,
        whole_frame_similarity=similarity.copy(),
        nearest_undeclared=nearest_undeclared,
        undeclared_similarity=undeclared_similarity,
        undeclared_regions=[WHOLE_FRAMES] * len(query),
    )
