"""Detection of near-duplicate images: renamed, resized or re-encoded copies, and adjacent frames of a video."""

from dataclasses import dataclass

import cv2
import numpy as np

from endosynth.imaging.field_of_view import get_bounding_window
from endosynth.matching.clusters import merge_pairs

DUPLICATE_THRESHOLD = 0.85  # cosine similarity of two DCT descriptors
_RESIZED_SIZE = 64
_DCT_SIZE = 16
_MAX_BLOCK_ELEMENTS = 4_000_000
_MIN_DETAIL_STD = 0.002  # in log gray levels; an image with less detail is blank
_LOG_OFFSET = 16  # gray levels; keeps the logarithm of black finite


@dataclass(frozen=True)
class Duplicates:
    cluster_ids: np.ndarray  # one for each image; duplicates have the same ID
    nearest_duplicates: np.ndarray  # index of each image's most similar earlier duplicate, or -1


def compute_dct_descriptor(image: np.ndarray, fov_mask: np.ndarray) -> np.ndarray:
    """Return a unit vector (256,) that describes the mid-frequency detail within the field of view.

    `image` is uint8 (height, width, 3) and `fov_mask` is bool (height, width). A blank image gets a zero vector, so
    it matches no other image.
    """
    window = get_bounding_window(fov_mask)
    shape = (_RESIZED_SIZE, _RESIZED_SIZE)
    gray = cv2.cvtColor(image[window], cv2.COLOR_RGB2GRAY)
    log_gray = np.log(cv2.resize(gray, shape, interpolation=cv2.INTER_AREA) + np.float32(_LOG_OFFSET))
    weight = cv2.erode(cv2.resize(fov_mask[window].view(np.uint8), shape), None).astype(np.float32)

    def blur_within_fov(sigma: float) -> np.ndarray:
        # The outline of the FOV is excluded because it is the same in every frame of a recorder.
        return cv2.GaussianBlur(log_gray * weight, (0, 0), sigma) / (cv2.GaussianBlur(weight, (0, 0), sigma) + 1e-4)

    detail = (blur_within_fov(1) - blur_within_fov(3)) * weight
    if detail.std() < _MIN_DETAIL_STD:
        return np.zeros(_DCT_SIZE**2, np.float32)
    saturated = np.tanh(detail / np.abs(detail).mean())  # so that one strong edge cannot dominate the similarity
    coefficients = cv2.dct(saturated)[:_DCT_SIZE, :_DCT_SIZE].ravel()
    return coefficients / np.linalg.norm(coefficients)


def find_duplicates(descriptors: np.ndarray) -> Duplicates:
    """Cluster DCT descriptors (n, 256). All pairs are compared, because an approximate search could miss a leak."""
    image_count = len(descriptors)
    cluster_ids = np.arange(image_count)
    nearest_duplicates = np.full(image_count, -1)
    block_size = max(128, _MAX_BLOCK_ELEMENTS // max(image_count, 1))
    for start in range(0, image_count, block_size):
        stop = min(start + block_size, image_count)
        similarity = descriptors[start:stop] @ descriptors[:stop].T
        similarity[:, start:][np.triu_indices(stop - start)] = 0  # compare only with earlier images
        matched_rows = np.flatnonzero(similarity.max(axis=1) >= DUPLICATE_THRESHOLD)
        if len(matched_rows):
            nearest_duplicates[start + matched_rows] = similarity[matched_rows].argmax(axis=1)
            later, earlier = np.nonzero(similarity[matched_rows] >= DUPLICATE_THRESHOLD)
            cluster_ids = merge_pairs(cluster_ids, start + matched_rows[later], earlier)
    return Duplicates(cluster_ids, nearest_duplicates)
