"""The `boxes` column of a dataset: a JSON list of [class, left, top, right, bottom], in fractions of the image."""

import json
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from endosynth.data.dataset import TABLE_FILE, Dataset
from endosynth.errors import InputError
from endosynth.imaging.resize import get_letterbox_window
from endosynth.io.annotations import LabeledBox

BOXES_COLUMN = "boxes"

_DECIMALS = 4


def format_boxes(boxes: Iterable[LabeledBox]) -> str:
    """Return a cell of the `boxes` column. "[]" marks an image that is known to contain no object."""
    rows = [[label, *(round(edge, _DECIMALS) for edge in edges)] for label, *edges in boxes]
    return json.dumps(rows, ensure_ascii=False)


def read_boxes(dataset: Dataset) -> list[list[LabeledBox]]:
    """Return the boxes of each image. An empty cell gives an empty list."""
    boxes_by_image = []
    for index, cell in enumerate(_get_cells(dataset)):
        try:
            rows = json.loads(cell or "[]") or ()
            boxes_by_image.append([LabeledBox(str(label), *map(float, edges)) for label, *edges in rows])
        except (ValueError, TypeError, RecursionError):
            raise InputError(
                f"{dataset.root / TABLE_FILE} has invalid boxes for {dataset.table['file_name'].iat[index]}. "
                'Write a JSON list such as [["polyp", 0.1, 0.2, 0.5, 0.6]], or prepare the data again.'
            ) from None
    return boxes_by_image


def list_box_classes(dataset: Dataset) -> tuple[str, ...]:
    """Return `info.box_classes`, followed by the other classes that have a box, in alphabetical order."""
    names = {box.label for boxes in read_boxes(dataset) for box in boxes}
    return (*dataset.info.box_classes, *sorted(names.difference(dataset.info.box_classes)))


def has_box_annotation(dataset: Dataset) -> np.ndarray:
    """Return whether each image's boxes are known, as boolean (n,).

    An empty cell can mean "no object" or "not annotated". It means "no object" if the image has labels and none is
    associated with boxes, or if it has no label and the labels of the dataset were derived from its boxes.
    """
    is_annotated = np.array([cell != "" for cell in _get_cells(dataset)], dtype=bool)
    has_box = [bool(boxes) for boxes in read_boxes(dataset)]
    if not any(has_box):
        return is_annotated
    labels_by_image = dataset.get_values("label")
    boxed_labels = {name for index in np.flatnonzero(has_box) for name in labels_by_image[index]}
    boxed_labels.update(list_box_classes(dataset))
    are_labels_from_boxes = has_box == [bool(labels) for labels in labels_by_image]
    for index, labels in enumerate(labels_by_image):
        # An action triplet, "instrument,verb,target", is associated with the boxes of its instrument.
        names = {*labels, *(part for name in labels for part in name.split(","))}
        is_annotated[index] |= names.isdisjoint(boxed_labels) if labels else are_labels_from_boxes
    return is_annotated


def compute_mask_boxes(mask: np.ndarray, mask_classes: Sequence[str]) -> list[LabeledBox]:
    """Return the box of each connected component of each foreground class in `mask`, uint8 (height, width)."""
    height, width = mask.shape
    boxes = []
    for class_id, name in enumerate(mask_classes[1:], start=1):
        class_mask = mask == class_id
        if not class_mask.any():
            continue
        _, _, statistics, _ = cv2.connectedComponentsWithStats(class_mask.view(np.uint8))
        for left, top, box_width, box_height, _ in statistics[1:].tolist():
            right = left + box_width
            bottom = top + box_height
            boxes.append(LabeledBox(name, left / width, top / height, right / width, bottom / height))
    return boxes


def letterbox_boxes(boxes: Iterable[LabeledBox], height: int, width: int, size: int) -> list[LabeledBox]:
    """Return the boxes of a `height` × `width` image after `letterbox_image(image, size)`."""
    rows, columns = get_letterbox_window(height, width, size)
    offset = np.array([columns.start, rows.start] * 2)
    scale = np.array([columns.stop, rows.stop] * 2) - offset
    return [LabeledBox(label, *((offset + scale * edges) / size).tolist()) for label, *edges in boxes]


def _get_cells(dataset: Dataset) -> list[str]:
    return list(dataset.table.get(BOXES_COLUMN, [""] * len(dataset)))
