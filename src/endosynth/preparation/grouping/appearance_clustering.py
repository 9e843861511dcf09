"""Inference of groups for frames without IDs, by clustering frames that appear to be from the same examination.

The features are texture (channel statistics of two middle layers of a ResNet) and color. They depend on the patient,
the endoscope and the illumination, and change less with camera motion than a class token does.
"""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import nn

from endosynth.device_selection import cache_per_device
from endosynth.imaging.field_of_view import compute_max_channel
from endosynth.matching.ann_index import partition_vectors, split_into_chunks
from endosynth.matching.clusters import cluster_by_average_linkage, merge_by_key
from endosynth.parallel import parallel_map
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.pretrained.resnet import load_frozen_resnet
from endosynth.progress import track
from endosynth.training.device import get_device

_MIN_IMAGE_SIZE = 32
_MAX_IMAGE_SIZE = 112
_PIXELS_PER_BATCH = 16 * _MAX_IMAGE_SIZE**2
_PARTITION_SIZE = 1024
_COLOR_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])

# Feature columns, and their weights in the cosine similarity.
_FEATURE_BLOCKS = (
    (slice(0, 256), 0.3),  # ResNet layer 2
    (slice(256, 768), 0.55),  # ResNet layer 3
    (slice(768, None), 0.15),  # color
)
# Cosine similarity thresholds, tuned on CVC-ClinicDB and Kvasir-SEG.
_SAME_SCENE_THRESHOLD = 0.6
_SAME_EXAMINATION_THRESHOLD = 0.17
_CROSS_SOURCE_THRESHOLD = 0.7
# A burst is a cluster of frames of one scene. The threshold falls as the fraction of frames in bursts rises.
_MIN_BURST_SIZE = 3
_BURST_FRACTION_RANGE = (0.25, 0.55)
_MAX_BLACK_BRIGHTNESS = 30


def extract_appearance_features(image_count: int, load_image: Callable[[int], np.ndarray], max_size: int) -> np.ndarray:
    """Return float32 (image_count, 783) features of uint8 (height, width, 3) frames of at most `max_size` pixels."""
    encoder = _load_encoder()
    size = int(np.clip(max_size, _MIN_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    batch_size = _PIXELS_PER_BATCH // size**2

    @torch.no_grad()
    def extract_batch(start: int) -> np.ndarray:
        indices = range(start, min(start + batch_size, image_count))
        images = [cv2.resize(load_image(index), (size, size), interpolation=cv2.INTER_AREA) for index in indices]
        batch = get_device().to_float_images(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2))
        statistics = []
        for feature_map in encoder(normalize_imagenet(batch)):
            statistics += [feature_map.mean((2, 3)), feature_map.std((2, 3))]
        texture_features = torch.cat(statistics, dim=1).cpu().numpy()
        color_features = np.array([_extract_color_features(image) for image in images], np.float32)
        return np.hstack([texture_features, color_features])

    starts = range(0, image_count, batch_size)
    return np.vstack(list(track(parallel_map(extract_batch, starts), "Comparing frames", len(starts))))


def cluster_by_appearance(features: np.ndarray, known_group_ids: np.ndarray) -> np.ndarray:
    """Return a cluster ID for each row of `features`. Rows with equal `known_group_ids` stay together.

    Frames of the same scene are clustered first. If many of them form bursts, the data was extracted from videos,
    where moderate similarity usually means the same examination, so the threshold is lowered. Among independent
    still images, moderate similarity would be due to chance.
    """
    vectors = _normalize_features(features)
    indices = np.arange(len(features))
    scene_ids = cluster_by_average_linkage(vectors, indices, _SAME_SCENE_THRESHOLD)
    burst_fraction = (np.bincount(scene_ids)[scene_ids] >= _MIN_BURST_SIZE).mean()
    threshold_range = (_SAME_SCENE_THRESHOLD, _SAME_EXAMINATION_THRESHOLD)
    threshold = float(np.interp(burst_fraction, _BURST_FRACTION_RANGE, threshold_range))
    # Known groups are merged before the second pass. Merged after it, a few links would chain large clusters together.
    return cluster_by_average_linkage(vectors, merge_by_key(scene_ids, indices, known_group_ids), threshold)


def find_cross_source_matches(features: np.ndarray, is_in_source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows marked in `is_in_source` that show the same scene as an unmarked row, and those rows."""
    vectors = _normalize_features(features)
    nearest_rows = np.zeros(len(vectors), int)
    nearest_similarity = np.zeros(len(vectors))
    partitions = partition_vectors(
        references=vectors,
        reference_indices=np.flatnonzero(~is_in_source),
        queries=vectors,
        query_indices=np.flatnonzero(is_in_source),
        partition_size=_PARTITION_SIZE,
        probe_count=2,
        rng=np.random.default_rng(0),
    )
    for reference_rows, query_rows in partitions:
        references = vectors[reference_rows].T
        for chunk in split_into_chunks(query_rows, _PARTITION_SIZE):
            similarity = vectors[chunk] @ references
            is_closer = similarity.max(axis=1) > nearest_similarity[chunk]
            nearest_rows[chunk[is_closer]] = reference_rows[similarity[is_closer].argmax(axis=1)]
            nearest_similarity[chunk[is_closer]] = similarity[is_closer].max(axis=1)
    matched_rows = np.flatnonzero(nearest_similarity >= _CROSS_SOURCE_THRESHOLD)
    return matched_rows, nearest_rows[matched_rows]


@cache_per_device
def _load_encoder() -> nn.Module:
    return get_device().move_module(load_frozen_resnet())


def _extract_color_features(image: np.ndarray) -> np.ndarray:
    """Return quantiles (15,) of the log color ratios and the log brightness of the non-black pixels."""
    pixels = image[::2, ::2].reshape(-1, 3).astype(np.float32)
    is_non_black = compute_max_channel(image[::2, ::2]).ravel() > _MAX_BLACK_BRIGHTNESS
    if is_non_black.any():
        pixels = pixels[is_non_black]
    red, green, blue = pixels.T + 4  # the offset keeps the ratios and logarithms finite
    sorted_values = np.sort(np.log([red / green, blue / green, red + green + blue]))  # faster than `np.quantile`
    ranks = np.arange(len(pixels))
    quantiles = [np.interp(_COLOR_QUANTILES * ranks[-1], ranks, values) for values in sorted_values]
    return np.stack(quantiles, axis=1).ravel()


def _normalize_features(features: np.ndarray) -> np.ndarray:
    """Standardize each feature, and scale the blocks so that a dot product is a weighted mean of cosines."""
    blocks = []
    for columns, weight in _FEATURE_BLOCKS:
        block = features[:, columns]
        standardized = (block - block.mean(axis=0)) / (block.std(axis=0) + 1e-3)
        norms = np.maximum(np.linalg.norm(standardized, axis=1, keepdims=True), 1e-6)
        blocks.append(standardized / norms * weight**0.5)
    return np.hstack(blocks)
