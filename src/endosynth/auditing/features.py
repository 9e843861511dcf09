"""Extraction of an encoder's features through the on-disk feature cache."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from endosynth.auditing.encoders import Encoder
from endosynth.data.dataset import Dataset
from endosynth.pretrained import feature_cache
from endosynth.pretrained.feature_cache import CachedFeatures


def extract_features(dataset: Dataset, encoder: Encoder, cache_directory: Path) -> CachedFeatures:
    """Return the features of every image of `dataset`, extracting those that are not in `cache_directory`."""
    return extract_image_features(dataset.compute_file_hashes(), dataset.read_image, encoder, cache_directory)


def extract_image_features(
    keys: Sequence[str], load_image: Callable[[int], np.ndarray], encoder: Encoder, cache_directory: Path
) -> CachedFeatures:
    """Return the features of `load_image(index)` for each index of `keys`. A key must change if its image does."""
    return feature_cache.extract_features(
        keys,
        lambda index: encoder.preprocess(load_image(index)),
        encoder.network,
        cache_directory=cache_directory,
        extractor_id=(encoder.name, encoder.weights, encoder.feature_description, encoder.variant),
        description=f"Extracting {encoder.name} features",
        cpu_batch_size=encoder.cpu_batch_size,
    )
