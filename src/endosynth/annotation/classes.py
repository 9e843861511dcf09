"""Negative labels, which mean that a frame shows no lesion, and the class IDs of new masks."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from endosynth.annotation.prompts import PromptsByFrame
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.errors import InputError
from endosynth.io.annotations import BACKGROUND, UNNAMED_CLASS
from endosynth.io.names import HEALTHY_LABEL_PATTERN, NEGATION_PATTERN, deduplicate_names, normalize_name

_GENERIC_LESION_PATTERNS = ("lesion", "finding", "patholog(y|ies)", "abnormalit(y|ies)", "disease")


@dataclass(frozen=True)
class NegativeLabelMatcher:
    """Recognizes labels and text prompts that mean "no lesion".

    A negation counts only if it names a lesion class or a generic word for lesions: `Non-Polyp` is negative, but
    `non-neoplastic` is not.
    """

    lesion_classes: Sequence[str]
    overrides: Mapping[str, bool]  # whether a normalized label is negative, regardless of its wording

    def is_negative_label(self, label: str) -> bool:
        name = normalize_name(label)
        if name in self.overrides:
            return self.overrides[name]
        return bool(re.fullmatch(HEALTHY_LABEL_PATTERN, name)) or self._is_negation(name)

    def find_negative_frames(self, dataset: Dataset) -> np.ndarray:
        """Return a boolean per frame: whether all its labels are negative or, if it has none, one of its texts is."""
        is_negative = [
            all(map(self.is_negative_label, labels)) if labels else any(map(self._is_negative_text, texts))
            for labels, texts in zip(dataset.get_values("label"), dataset.get_values("text"), strict=True)
        ]
        return np.array(is_negative, dtype=bool)

    def _is_negation(self, normalized_text: str) -> bool:
        lesion_pattern = "|".join([*_GENERIC_LESION_PATTERNS, *map(normalize_name, self.lesion_classes)])
        return bool(re.fullmatch(f"({NEGATION_PATTERN})(a|an|any)?({lesion_pattern})s?", normalized_text))

    def _is_negative_text(self, text: str) -> bool:
        """Return whether the last two or three words of `text` negate the only lesion class."""
        words = text.split()
        ends_with_negation = any(self._is_negation(normalize_name("".join(words[-count:]))) for count in (2, 3))
        # With several lesion classes, negating one of them says nothing about the others.
        return ends_with_negation and sum(not self.is_negative_label(name) for name in self.lesion_classes) <= 1


@dataclass(frozen=True)
class MaskClasses:
    names: tuple[str, ...]  # by class ID, with the background first

    @classmethod
    def from_names(cls, existing_names: Sequence[str], new_names: Iterable[str]) -> Self:
        """Append `new_names` to `existing_names`, whose IDs do not change.

        If the only existing class is unnamed and there is one new name, they are taken to be the same class.
        """
        foreground_names = {normalize_name(name): name for name in existing_names[1:]}
        for name in deduplicate_names(new_names):
            if name != UNNAMED_CLASS:
                foreground_names.setdefault(normalize_name(name), name)
        if len(foreground_names) >= IGNORE_INDEX:
            raise InputError(f"The masks would have {len(foreground_names)} classes. Keep at most {IGNORE_INDEX - 1}.")
        if tuple(existing_names[1:]) == (UNNAMED_CLASS,) and len(foreground_names) == 2:
            return cls(tuple(existing_names))
        background_name = existing_names[0] if existing_names else BACKGROUND
        return cls((background_name, *(foreground_names.values() or [UNNAMED_CLASS])))

    @property
    def foreground_names(self) -> tuple[str, ...]:
        return self.names[1:]

    def find_class_id(self, labels: Iterable[str]) -> int | None:
        """Return the ID of the only foreground class, or of the one class that `labels` name; otherwise None."""
        if len(self.foreground_names) == 1:
            return 1
        normalized_labels = set(map(normalize_name, labels))
        class_ids = [
            class_id
            for class_id, name in enumerate(self.foreground_names, 1)
            if normalize_name(name) in normalized_labels
        ]
        return class_ids[0] if len(class_ids) == 1 else None


def is_empty_mask(mask: np.ndarray) -> bool:
    return bool(((mask == 0) | (mask == IGNORE_INDEX)).all())


def infer_negative_labels(masked_frames: Dataset) -> dict[str, bool]:
    """Map each normalized label to whether all frames with that label have an empty mask."""
    is_negative: dict[str, bool] = {}
    for index, labels in enumerate(masked_frames.get_values("label")):
        for name in map(normalize_name, labels):
            is_negative[name] = is_negative.get(name, True) and is_empty_mask(masked_frames.read_mask(index))
    return is_negative


def find_detection_negatives(dataset: Dataset, boxes: PromptsByFrame) -> np.ndarray:
    """Return a boolean per frame: whether it is a frame without boxes from a detection dataset.

    YOLO and COCO sources derive labels from boxes. So a source counts as a detection dataset if it has boxes, and its
    labeled frames are exactly those with boxes.
    """
    table = dataset.table
    has_label = table["label"] != ""
    has_box = table.index.isin(list(boxes))
    frames = pd.DataFrame({"is_consistent": has_label == has_box, "has_box": has_box})
    sources = frames.groupby(table.get("centre", pd.Series("", table.index)))
    is_detection_source = sources["is_consistent"].transform("all") & sources["has_box"].transform("any")
    return (is_detection_source & ~has_label).to_numpy()
