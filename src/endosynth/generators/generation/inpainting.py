"""Choosing real images, and regions in them, to inpaint with new lesions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch

from endosynth.data.dataset import Dataset
from endosynth.data.unlabeled import open_model_labeled_frames, select_trainable_unlabeled_frames
from endosynth.errors import InputError
from endosynth.generators.conditioning.bank import ConditionBank, SampleSpec
from endosynth.generators.conditioning.mask_sampler import AreaRange
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, create_label_map, get_foreground, has_movable_lesion
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import choose_prompt, choose_random
from endosynth.imaging.resize import get_letterbox_window, letterbox_image
from endosynth.io.annotations import UNNAMED_CLASS

_MAX_TARGET_ATTEMPTS = 30


@dataclass(frozen=True)
class InpaintingInput:
    """A real image and the new lesion to inpaint into it."""

    spec: SampleSpec
    image: np.ndarray  # uint8 (size, size, 3), letterboxed
    region: np.ndarray  # bool (size, size), the new lesion
    mask: np.ndarray  # the existing and the new lesions, in the shape of `spec.label_map`
    source: str  # the real image's `source` column
    is_model_labeled: bool  # a model predicted the real image's mask


def check_movable_lesion(dataset: Dataset, size: int) -> None:
    """Raise InputError unless some mask of `dataset` has a lesion whose shape can be reused for inpainting."""
    if dataset.info.mask_classes:
        for index in range(len(dataset)):
            image = letterbox_image(dataset.read_image(index), size)
            mask = letterbox_image(dataset.read_mask(index), size)
            if has_movable_lesion(create_label_map(image, mask)):
                return
    raise InputError(
        "Editing requires masks of lesions that lie entirely inside the field of view, and this data has none. "
        "Use the mode `synthetic`."
    )


def select_inpainting_targets(dataset: Dataset, conditioning: ConditioningSpec, model_directory: Path) -> Dataset:
    """Return the training images of `dataset` that have masks, after checking that their classes are the model's.

    They are followed by the trainable unlabeled frames of `dataset` for which `model_directory` has a mask.
    """
    train_dataset = dataset.split("train")
    model_classes = conditioning.mask_classes
    dataset_classes = train_dataset.info.mask_classes
    is_single_unnamed_class = len(model_classes) == 2 and dataset_classes[1:] == (UNNAMED_CLASS,)
    if not model_classes or (dataset_classes != model_classes and not is_single_unnamed_class):
        raise InputError(
            f"--edit requires {dataset.root} and the model to have masks of the same classes. The model's are: "
            f"{', '.join(model_classes[1:]) or 'none'}. Fine-tune it on this data first, with `endosynth train --from`."
        )
    has_mask = train_dataset.has_mask()
    if not has_mask.any():
        raise InputError(f"No training image of {dataset.root} has a mask. Pass --edit a dataset with masks.")
    targets = train_dataset.select(has_mask)
    model_labeled = open_model_labeled_frames(model_directory, select_trainable_unlabeled_frames(dataset))
    if not len(model_labeled):
        return targets
    return replace(targets, table=pd.concat([targets.table, model_labeled.table], ignore_index=True).fillna(""))


def sample_inpainting_input(
    targets: Dataset,
    condition_bank: ConditionBank,
    candidates: Sequence[int],
    *,
    prompt: str | None,
    size: int,
    rng: torch.Generator,
    area_range: AreaRange | None = None,
) -> InpaintingInput:
    """Choose an image of `targets`, and a new lesion that keeps a margin from its existing ones.

    The lesion's shape comes from one of the `candidates` in `condition_bank`. `prompt` overrides its stored prompt.
    `area_range` bounds the area of the new lesion.
    """
    margin_kernel = np.ones((size // 10, size // 10), np.uint8)
    for _ in range(_MAX_TARGET_ATTEMPTS):
        target = targets.select([choose_random(range(len(targets)), rng)])
        original = target.read_image(0)
        window = get_letterbox_window(original.shape[0], original.shape[1], size)
        image = letterbox_image(original, size)
        letterboxed_mask = letterbox_image(target.read_mask(0), size)
        label_map = create_label_map(image, letterboxed_mask)[window]
        mask = letterboxed_mask[window]
        free_area = (label_map == 0) & (cv2.dilate((mask > 0).astype(np.uint8), margin_kernel) == 0)
        lesion = condition_bank.sample_lesion(label_map != OUTSIDE_FOV, free_area, candidates, rng, area_range)
        if lesion is None:
            continue
        labels = condition_bank.labels[lesion.source_index]
        lesion_prompt = choose_prompt(condition_bank.prompts[lesion.source_index], rng)
        if get_foreground(label_map).any():
            labels = sorted({*labels, *target.get_values("label")[0]})
            lesion_prompt = ""  # it would describe only one of the lesions
        region = np.zeros((size, size), bool)
        region[window] = lesion.class_ids > 0
        return InpaintingInput(
            spec=SampleSpec(label_map + lesion.class_ids, labels, prompt or lesion_prompt),
            image=image,
            region=region,
            mask=mask + lesion.class_ids,
            source=target.table["source"].iat[0],
            is_model_labeled=target.count_model_labeled() > 0,
        )
    raise InputError(
        f"No new lesion fits into the free area of an image of {targets.root}. Generate whole images, without --edit."
    )
