"""Hard example mining: selecting the generated images for which real frames alone prepare a model least."""

import math
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd

from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.imaging.resize import resize_image

# How well a model fitted to the real training frames agrees with the image's mask or label. The audit computes it.
AGREEMENT_COLUMN = "agreement"

_MAX_WEIGHT_RATIO = 20  # of the hardest image to the easiest; easy images remain possible, to keep the set diverse
_MEASUREMENT_SHAPE = (96, 96)
_SURROUNDING_KERNEL = np.ones((9, 9), np.uint8)


def get_selected_count(percent: int, image_count: int) -> int:
    return math.ceil(image_count * percent / 100)


def add_agreement_column(images: Dataset, agreement: np.ndarray) -> Dataset:
    return replace(images, table=images.table.assign(**{AGREEMENT_COLUMN: agreement.astype(str)}))


def select_hard_examples(images: Dataset, train: Dataset, percent: int, seed: int) -> Dataset:
    """Sample `percent` % of `images`, favoring difficult images and classes that are rare in the real split `train`."""
    if percent == 100 or not len(images):
        return images
    agreement = images.table[AGREEMENT_COLUMN].to_numpy(float)
    area, contrast = measure_lesions(images).T
    # Agreement is passed twice, so that it accounts for half of the difficulty.
    weights = compute_difficulty_weights(agreement, agreement, area, contrast) * _compute_rarity_weights(images, train)
    return images.select(sample_indices(weights, get_selected_count(percent, len(images)), seed))


def compute_difficulty_weights(*measures: np.ndarray) -> np.ndarray:
    """Return sampling weights from measures (n) that are low for hard images. Only ranks count; NaN is the median."""
    easiness = pd.DataFrame(np.stack(measures, 1)).rank(pct=True).fillna(0.5).mean(axis=1)
    return _MAX_WEIGHT_RATIO ** -easiness.rank(pct=True).to_numpy()


def sample_indices(weights: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return `count` sorted indices, sampled without replacement in proportion to `weights`."""
    return np.sort(np.random.default_rng(seed).choice(len(weights), count, replace=False, p=weights / weights.sum()))


def measure_lesions(images: Dataset) -> np.ndarray:
    """Return (n, 2): the lesions' area fraction, and their Lab color distance from the surrounding tissue.

    Both are NaN for an image without a lesion. One frame does not show height, so low contrast is a proxy for flatness.
    """
    measures = np.full((len(images), 2), np.nan)
    if not images.info.mask_classes:
        return measures
    for index in range(len(images)):
        mask = resize_image(images.read_mask(index), _MEASUREMENT_SHAPE)
        lesion = (mask > 0) & (mask != IGNORE_INDEX)
        surrounding = (cv2.dilate(lesion.view(np.uint8), _SURROUNDING_KERNEL) > 0) & (mask == 0)
        if surrounding.any():
            colors = cv2.cvtColor(resize_image(images.read_image(index), _MEASUREMENT_SHAPE), cv2.COLOR_RGB2Lab)
            contrast = np.linalg.norm(np.median(colors[lesion], 0) - np.median(colors[surrounding], 0))
            measures[index] = (lesion.mean(), contrast)
    return measures


def _compute_rarity_weights(images: Dataset, train: Dataset) -> np.ndarray:
    """Return 1 / sqrt(k) for each image, where k is the number of frames in `train` with the image's rarest class."""

    def get_class_presence(dataset: Dataset) -> np.ndarray:
        if len(train.info.mask_classes) > 2 and images.info.mask_classes:
            class_ids = np.arange(1, len(train.info.mask_classes))
            presence = np.array([np.isin(class_ids, dataset.read_mask(index)) for index in range(len(dataset))])
        else:
            presence = dataset.get_label_matrix(train.info.classes)
        return np.column_stack([presence, ~presence.any(1)])  # "no class" counts as one more class

    frame_counts = get_class_presence(train).sum(0)
    frame_counts = np.where(frame_counts, frame_counts, len(train))  # a class that `train` lacks is not favored
    return (get_class_presence(images) / np.sqrt(frame_counts)).max(1)
