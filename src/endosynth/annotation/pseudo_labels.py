"""Pseudo-label masks from a segmenter, optionally refined by SAM."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch

from endosynth.annotation.prompts import Prompt
from endosynth.annotation.sam import MaskPrediction, SamImageEmbedding
from endosynth.data.dataset import Dataset
from endosynth.downstream.inference.predictor import CARD_FILE, Predictor, find_predictor_directories
from endosynth.downstream.settings import PROBE_MODEL, CompareSettings
from endosynth.errors import InputError
from endosynth.progress import track
from endosynth.training.rng import create_rng

logger = logging.getLogger(__name__)

MAX_TRAINING_FRAMES = 256
_PROBE_SETTINGS = CompareSettings(model=PROBE_MODEL, views=2)
_MIN_REFINEMENT_IOU = 0.7  # between SAM's mask and the segmenter's, for SAM's to be used
_MIN_AREA_FRACTION = 0.002  # of the frame; smaller regions are dropped
_MIN_CONFIDENCE = 0.93  # the expected Dice score of each class in a confident mask
_MAX_EMPTY_MASK_PROBABILITY = 0.05  # of the foreground at any pixel, for an empty mask to be confident
_PREDICTION_BATCH_SIZE = 16


def load_segmenter(directory: Path) -> tuple[Predictor, Path]:
    """Return the segmenter in a predictor, comparison or run directory, and the directory that stores it."""
    for predictor_directory in find_predictor_directories(directory):
        predictor = Predictor.load(predictor_directory)
        if predictor.target.task == "segmentation":
            return predictor, predictor_directory
    raise InputError(f"{directory} contains a classifier but no segmenter. Give a comparison on data with masks.")


def fit_segmenter(
    train: Dataset, steps: int, seed: int, output_directory: Path, model_settings: CompareSettings = _PROBE_SETTINGS
) -> Predictor:
    """Train a segmenter on at most MAX_TRAINING_FRAMES frames of `train`, or reuse the one in `output_directory`."""
    if not (output_directory / CARD_FILE).exists():
        permutation = torch.randperm(len(train), generator=create_rng(seed, "guesser"))
        train = train.select(permutation[:MAX_TRAINING_FRAMES].sort().values)
        logger.info(f"Fitting a segmenter to {len(train):,} training frames with masks.")
        # Only the last checkpoint is validated, so validation selects nothing and can reuse training frames.
        table = pd.concat([train.table, train.table.head(2).assign(split="val")], ignore_index=True)
        settings = model_settings.model_copy(update={"task": "segmentation", "steps": steps, "reviews": 1})
        Predictor.fit(replace(train, table=table), settings, seed).save(output_directory)
    return Predictor.load(output_directory)


def extract_regions(probabilities: np.ndarray) -> list[tuple[int, MaskPrediction]]:
    """Return the class ID and mask of each connected foreground region in probabilities (classes, height, width).

    A region's confidence is the expected Dice score of its whole class under those probabilities.
    """
    class_ids = probabilities.argmax(0)
    regions = []
    for class_id in range(1, len(probabilities)):
        is_predicted = class_ids == class_id
        expected_intersection = probabilities[class_id][is_predicted].sum()
        expected_total_area = is_predicted.sum() + probabilities[class_id].sum()
        expected_dice = float(2 * expected_intersection / max(1.0, expected_total_area))
        component_count, component_ids = cv2.connectedComponents(is_predicted.view(np.uint8))
        for component_id in range(1, component_count):
            region = component_ids == component_id
            if region.mean() >= _MIN_AREA_FRACTION:
                regions.append((class_id, MaskPrediction(region, expected_dice)))
    return regions


def predict_confident_masks(segmenter: Predictor, frames: Dataset) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the mask of each frame for which `create_confident_mask` returns one."""
    for start in track(range(0, len(frames), _PREDICTION_BATCH_SIZE), "Predicting masks"):
        indices = range(len(frames))[start : start + _PREDICTION_BATCH_SIZE]
        probability_maps = segmenter.predict_probability_maps([frames.read_image(index) for index in indices])
        for index, probabilities in zip(indices, probability_maps, strict=True):
            mask = create_confident_mask(probabilities)
            if mask is not None:
                yield index, mask


def create_confident_mask(probabilities: np.ndarray) -> np.ndarray | None:
    """Return uint8 class IDs (height, width) for probabilities (classes, height, width), or None if uncertain."""
    mask = np.zeros(probabilities.shape[1:], np.uint8)
    regions = extract_regions(probabilities)
    if not regions:
        return mask if 1 - probabilities[0].min() <= _MAX_EMPTY_MASK_PROBABILITY else None
    for class_id, prediction in regions:
        if prediction.confidence < _MIN_CONFIDENCE:
            return None
        mask[prediction.region] = class_id
    return mask


def refine_with_sam(prediction: MaskPrediction, embedding: SamImageEmbedding) -> MaskPrediction:
    """Prompt SAM with the bounding box of `prediction`, and use SAM's mask if the two mostly overlap.

    SAM finds edges well but does not recognize lesions, so the segmenter's mask is kept if they disagree.
    """
    height, width = prediction.region.shape
    left, top, box_width, box_height = cv2.boundingRect(prediction.region.view(np.uint8))
    box = (left / width, top / height, (left + box_width) / width, (top + box_height) / height)
    region = embedding.predict_mask(Prompt(box=box, is_approximate=True)).region
    intersection = (region & prediction.region).sum()
    union = (region | prediction.region).sum()
    return MaskPrediction(region, prediction.confidence) if intersection > _MIN_REFINEMENT_IOU * union else prediction
