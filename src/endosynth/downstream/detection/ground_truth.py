"""The boxes that a detector is trained and scored on: those of the `boxes` column, or else those of the masks."""

from collections.abc import Sequence

import numpy as np
import torch

from endosynth.data.boxes import compute_mask_boxes, has_box_annotation, list_box_classes, read_boxes
from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.io.annotations import LabeledBox

MAX_TARGET_BOXES = 32  # per image, in training; scores use all boxes
_MIN_COMPONENT_AREA = 2e-4  # as a fraction of the image; smaller mask components are compression artifacts


def list_detection_classes(real: Dataset) -> tuple[str, ...]:
    """Return the classes of the `boxes` column or, if it has no box, the foreground classes of the masks."""
    return list_box_classes(real) if any(read_boxes(real)) else real.info.mask_classes[1:]


def has_ground_truth(dataset: Dataset, classes: Sequence[str]) -> np.ndarray:
    """Return whether each image's objects are known, as boolean (n,). An image may be known to have none."""
    if not _get_mask_classes(dataset, classes):
        return has_box_annotation(dataset)
    return dataset.has_mask() | np.array([bool(boxes) for boxes in read_boxes(dataset)], dtype=bool)


def read_ground_truth(dataset: Dataset, classes: Sequence[str]) -> list[np.ndarray]:
    """Return float32 (boxes, 5) for each image: left, top, right and bottom in 0..1, and the index in `classes`."""
    class_ids = {name: class_id for class_id, name in enumerate(classes)}
    mask_classes = _get_mask_classes(dataset, classes)
    arrays = []
    for index, boxes in enumerate(read_boxes(dataset)):
        unknown_labels = {box.label for box in boxes}.difference(classes)
        if mask_classes and (unknown_labels or not boxes):
            mask_boxes = compute_mask_boxes(dataset.read_mask(index), mask_classes)
            boxes = [box for box in mask_boxes if _compute_area(box) >= _MIN_COMPONENT_AREA]
        elif unknown_labels:
            raise InputError(
                f"{dataset.root} has boxes of classes that the real data lacks: {', '.join(sorted(unknown_labels))}. "
                f"Rename them to one of: {', '.join(classes)}."
            )
        rows = [[*edges, class_ids[label]] for label, *edges in boxes]
        arrays.append(np.array(rows, np.float32).reshape(-1, 5))
    return arrays


def pad_ground_truth(ground_truth: Sequence[np.ndarray]) -> torch.Tensor:
    """Stack the largest boxes of each image into (n, MAX_TARGET_BOXES, 5). A box without area is padding."""
    targets = np.zeros((len(ground_truth), MAX_TARGET_BOXES, 5), np.float32)
    for index, boxes in enumerate(ground_truth):
        areas = (boxes[:, 2:4] - boxes[:, :2]).prod(1)
        largest = boxes[np.argsort(-areas, kind="stable")[:MAX_TARGET_BOXES]]
        targets[index, : len(largest)] = largest
    return torch.from_numpy(targets)


def _get_mask_classes(dataset: Dataset, classes: Sequence[str]) -> tuple[str, ...]:
    """Return the names of the mask values in terms of `classes`, or () if the masks show other classes."""
    mask_classes = dataset.info.mask_classes
    if len(mask_classes) == 2 and len(classes) == 1:  # binary masks, whatever the foreground is called
        return (mask_classes[0], classes[0])
    return mask_classes if set(mask_classes[1:]) <= set(classes) else ()


def _compute_area(box: LabeledBox) -> float:
    return (box.right - box.left) * (box.bottom - box.top)
