"""Features of square crops around lesions. A lesion is too small to affect the score of a whole frame."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from endosynth.auditing.encoders import Encoder, create_class_token_encoder
from endosynth.auditing.features import extract_image_features
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.imaging.components import find_largest_components
from endosynth.pretrained.feature_cache import CachedFeatures

MAX_CROPS_PER_SPLIT = 200

_CROP_INPUT_SIZE = 112
_MIN_LESION_EXTENT = 0.04  # as a fraction of the frame's long side
_CROP_SCALE = 1.2  # relative to the long side of the lesion's bounding box


class _CropWindow(NamedTuple):
    top: int
    left: int
    size: int


def create_lesion_encoder() -> Encoder:
    return create_class_token_encoder(_CROP_INPUT_SIZE, allow_int8=True)


def extract_lesion_features(
    dataset: Dataset, cache_directory: Path, rng: np.random.Generator
) -> tuple[np.ndarray, CachedFeatures]:
    """Sample images that have a lesion. Return their indices, and the features of a crop around each largest lesion."""
    windows: dict[int, _CropWindow] = {}
    for _, split_indices in sorted(dataset.table.groupby("split").indices.items()):
        max_window_count = len(windows) + MAX_CROPS_PER_SPLIT
        for index in rng.permutation(split_indices).tolist():
            if len(windows) == max_window_count:
                break
            window = _find_crop_window(dataset.read_mask(index))
            if window is not None:
                windows[index] = window
    indices = np.array(sorted(windows), int)

    def load_crop(crop_index: int) -> np.ndarray:
        top, left, size = windows[indices[crop_index]]
        return dataset.read_image(indices[crop_index])[top : top + size, left : left + size]

    file_hashes = dataset.select(indices).compute_file_hashes()
    keys = [f"{file_hash} {tuple(windows[index])}" for index, file_hash in zip(indices, file_hashes, strict=True)]
    return indices, extract_image_features(keys, load_crop, create_lesion_encoder(), cache_directory)


def _find_crop_window(mask: np.ndarray) -> _CropWindow | None:
    """Return a square inside the frame around the largest lesion, or None if that lesion is missing or too small."""
    foreground = (mask > 0) & (mask != IGNORE_INDEX)
    lesions = find_largest_components(foreground, 1)
    if not lesions:
        return None
    left, top, lesion_mask = lesions[0]
    height, width = lesion_mask.shape
    if max(width, height) < _MIN_LESION_EXTENT * max(mask.shape):
        return None
    frame_height, frame_width = mask.shape
    size = min(round(_CROP_SCALE * max(width, height)), frame_height, frame_width)
    return _CropWindow(
        top=min(max(top + (height - size) // 2, 0), frame_height - size),
        left=min(max(left + (width - size) // 2, 0), frame_width - size),
        size=size,
    )
