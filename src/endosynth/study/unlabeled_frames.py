"""Unlabeled frames as training data of a generator, with masks from a segmenter that is fitted to the train split."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from endosynth.annotation.pseudo_labels import fit_segmenter, predict_confident_masks
from endosynth.data.dataset import IGNORE_INDEX, Dataset, DatasetInfo, is_dataset, write_png
from endosynth.data.unlabeled import (
    MODEL_LABELS_DIRECTORY,
    open_model_labeled_frames,
    select_trainable_unlabeled_frames,
)
from endosynth.downstream.settings import MULTILAYER_MODEL, CompareSettings
from endosynth.generators.conditioning.masks import get_class_ids
from endosynth.generators.registry import get_capabilities
from endosynth.generators.spec import GeneratorSettings
from endosynth.io.run_directory import CHECKPOINTS_DIRECTORY
from endosynth.training.distributed import run_on_main_process

logger = logging.getLogger(__name__)

DEFAULT_MAX_UNLABELED = 500
# With 20 frames, this is 9 Dice points more accurate than the probe of `annotate`.
SEGMENTER_SETTINGS = CompareSettings(model=MULTILAYER_MODEL, batch=8, steps=300, views=2, least_views=300)
# The labeled frames are repeated to make up this fraction of the training set, because their masks are exact.
_MIN_LABELED_FRACTION = 1 / 3
_COLUMNS = ("file_name", "fingerprint", "mask_file_name", "label")  # `file_name` is relative to the prepared dataset


def select_candidate_frames(settings: GeneratorSettings, real: Dataset, *, holds_out_center: bool = False) -> Dataset:
    """Return at most `settings.max_unlabelled` evenly spaced frames that are linked to no held-out group of `real`.

    The result is empty unless the generator samples new images with masks.
    """
    capabilities = get_capabilities(settings)
    samples_masks = real.info.mask_classes and capabilities.generates_masks and capabilities.methods[0] == "sample"
    frames = select_trainable_unlabeled_frames(real, holds_out_center=holds_out_center)
    count = min(len(frames), settings.max_unlabelled) if samples_masks else 0
    return frames.select(np.linspace(0, len(frames), count, endpoint=False).astype(int))


def label_frames(frames: Dataset, train_split: Dataset, seed: int, model_directory: Path) -> Dataset:
    """Return those of `frames` that get a confident mask. The masks are stored in `model_directory`, and reused."""
    if len(frames):
        run_on_main_process(lambda: _write_masks(frames, train_split, seed, model_directory))
    return open_model_labeled_frames(model_directory, frames)


def combine_training_frames(train_split: Dataset, model_labeled: Dataset) -> Dataset:
    """Return `train_split`, repeated if it is small, followed by `model_labeled`."""
    if not len(model_labeled):
        return train_split
    min_labeled_count = len(model_labeled) * _MIN_LABELED_FRACTION / (1 - _MIN_LABELED_FRACTION)
    repeat_count = max(1, round(min_labeled_count / len(train_split)))
    table = pd.concat([*[train_split.table] * repeat_count, model_labeled.table], ignore_index=True)
    return replace(train_split, table=table.fillna(""))


def _write_masks(frames: Dataset, train_split: Dataset, seed: int, model_directory: Path) -> None:
    directory = model_directory / MODEL_LABELS_DIRECTORY
    if is_dataset(directory):
        return
    segmenter_directory = model_directory / CHECKPOINTS_DIRECTORY / "segmenter"
    segmenter = fit_segmenter(train_split, SEGMENTER_SETTINGS.steps, seed, segmenter_directory, SEGMENTER_SETTINGS)
    label_by_class_ids = _find_implied_labels(train_split)
    rows = []
    for index, mask in predict_confident_masks(segmenter, frames):
        mask_file_name = f"masks/{index:06d}.png"
        write_png(directory / mask_file_name, mask)
        label = label_by_class_ids.get(_list_class_ids(mask), "")
        rows.append(
            (frames.table["file_name"].iat[index], frames.table["fingerprint"].iat[index], mask_file_name, label)
        )
    logger.info(f"{len(rows):,} of {len(frames):,} unlabeled frames have a confident mask, and will be trained on.")
    info = DatasetInfo(classes=train_split.info.classes, mask_classes=train_split.info.mask_classes)
    Dataset.create(directory, info, pd.DataFrame(rows, columns=_COLUMNS))


def _find_implied_labels(train_split: Dataset) -> dict[frozenset[int], str]:
    """Return the label for each set of mask class IDs whose training frames all have the same label."""
    labels: dict[frozenset[int], str] = {}
    for index, label in enumerate(train_split.table["label"] if train_split.info.classes else ()):
        class_ids = _list_class_ids(train_split.read_mask(index))
        labels[class_ids] = label if labels.get(class_ids, label) == label else ""
    return labels


def _list_class_ids(mask: np.ndarray) -> frozenset[int]:
    return get_class_ids(mask) - {IGNORE_INDEX}
