"""Self-training (Lee, 2013): a teacher's predictions on unlabeled frames become a student's targets."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

from endosynth.data.dataset import Dataset, DatasetInfo
from endosynth.data.unlabeled import select_trainable_unlabeled_frames
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.tasks import Task, probabilities_to_mask

_SUPPORTED_TASKS = ("segmentation", "classification", "triplets")


def select_unlabeled_frames(real: Dataset, task: Task, settings: CompareSettings) -> Dataset:
    """Return the frames for self-training: those of `--unlabelled`, and training frames that lack `task`'s annotation.

    If there are more than `settings.max_unlabelled`, evenly spaced ones are kept.
    """
    train = real.split("train")
    is_annotated = train.table["file_name"].isin(task.select_usable(train).table["file_name"])
    tables = [
        train.table[~is_annotated & (train.table["origin"] == "real")],
        select_trainable_unlabeled_frames(real, holds_out_center=settings.centres).table,
    ]
    table = pd.concat(tables, ignore_index=True).fillna("").assign(mask_file_name="", label="")
    count = min(len(table), settings.max_unlabelled) if task.target.task in _SUPPORTED_TASKS else 0
    indices = np.linspace(0, len(table), count, endpoint=False).astype(int)
    return replace(real, info=DatasetInfo(), table=table).select(indices)


def create_pseudo_labels(task: Task, logits: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """Convert `logits` to uint8 targets: class IDs (n, *shape) for masks, or else multi-hot labels (n, classes)."""
    probabilities = task.compute_probabilities(logits)
    if task.uses_masks:
        return torch.from_numpy(np.stack([probabilities_to_mask(class_maps, shape) for class_maps in probabilities]))
    if task.target.single_label:
        return F.one_hot(torch.from_numpy(probabilities.argmax(1)), probabilities.shape[1]).byte()
    return torch.from_numpy(probabilities > 0.5).byte()
