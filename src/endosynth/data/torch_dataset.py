"""Datasets on disk as PyTorch datasets, whose items a default `DataLoader` can batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from torchvision import tv_tensors

from endosynth.arguments import check_arguments
from endosynth.data.boxes import has_box_annotation, letterbox_boxes, list_box_classes, read_boxes
from endosynth.data.dataset import Dataset, Split, is_dataset
from endosynth.errors import InputError
from endosynth.imaging.resize import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, letterbox_image
from endosynth.imaging.watermark.spread_spectrum import remove_watermark
from endosynth.io.annotations import LabeledBox
from endosynth.io.output_directory import check_finished
from endosynth.io.run_directory import RunDirectory

MAX_BOX_COUNT = 100  # per image, as in COCO's evaluation
# The class index of a padding box or an unlabeled image: the default `ignore_index` of PyTorch's losses.
NO_CLASS = -100

Target = Literal["mask", "boxes", "label"]
type Item = dict[str, Any]
type Transform = Callable[[Item], Item]


@dataclass(frozen=True)
class ItemFormat:
    """The keys, shapes and class indices of a dataset's items."""

    size: int
    target: Target | None  # None if there is no annotation
    classes: tuple[str, ...]  # by index; for masks, background first
    is_multi_label: bool

    @classmethod
    def select(
        cls,
        classes_by_target: dict[Target, tuple[str, ...]],
        target: str | None,
        *,
        size: int,
        labels: Sequence[Sequence[str]],
        source: object,
    ) -> Self:
        """Return the format for `target` or, by default, for the first target that has classes.

        `labels` are those of every image, and `source` names the dataset or model in error messages.
        """
        if not MIN_IMAGE_SIZE <= size <= MAX_IMAGE_SIZE:
            raise InputError(f"Invalid size {size}. Pass a size from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE} pixels.")
        available_targets = [name for name in get_args(Target) if classes_by_target[name]]
        if target is not None and target not in available_targets:
            raise InputError(f"{source} has no target {target!r}. It has: {', '.join(available_targets) or 'none'}.")
        selected = next((name for name in available_targets if target in (None, name)), None)
        classes = classes_by_target[selected] if selected else ()
        is_multi_label = len(classes) == 1 or any(len(names) > 1 for names in labels)
        return cls(size, selected, classes, is_multi_label)

    def create_item(
        self, image: np.ndarray, mask: np.ndarray | None, labels: Sequence[str], boxes: Sequence[LabeledBox]
    ) -> Item:
        """Convert a square uint8 image (size, size, 3) and its annotations."""
        item: Item = {"image": tv_tensors.Image(torch.from_numpy(image).permute(2, 0, 1).contiguous())}
        if self.target == "mask":
            item["mask"] = tv_tensors.Mask(mask, dtype=torch.int64)
        elif self.target == "boxes":
            item |= self._encode_boxes(boxes)
        elif self.target == "label":
            item["label"] = self._encode_labels(labels)
        return item

    def _encode_labels(self, labels: Sequence[str]) -> torch.Tensor:
        if self.is_multi_label:
            return torch.tensor([name in labels for name in self.classes], dtype=torch.float32)
        return torch.tensor(self.classes.index(labels[0]) if len(labels) == 1 else NO_CLASS)

    def _encode_boxes(self, boxes: Sequence[LabeledBox]) -> Item:
        if len(boxes) > MAX_BOX_COUNT:
            raise InputError(f"An image has {len(boxes)} boxes. At most {MAX_BOX_COUNT} are supported.")
        edges = torch.zeros(MAX_BOX_COUNT, 4)
        class_indices = torch.full((MAX_BOX_COUNT,), NO_CLASS)
        for index, (label, *fractions) in enumerate(boxes):
            edges[index] = torch.tensor(fractions) * self.size
            class_indices[index] = self.classes.index(label)
        canvas_size = (self.size, self.size)
        return {
            "boxes": tv_tensors.BoundingBoxes(edges, format="XYXY", canvas_size=canvas_size),
            "labels": class_indices,
        }


class ImageDataset(torch.utils.data.Dataset[Item]):
    """One split of a dataset on disk. `load_dataset` creates it and describes its items."""

    def __init__(self, frames: Dataset, item_format: ItemFormat, transform: Transform | None = None) -> None:
        self.frames = frames
        self.item_format = item_format
        self.transform = transform
        self._labels = frames.get_values("label")
        self._boxes = read_boxes(frames)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names by index."""
        return self.item_format.classes

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Item:
        size = self.item_format.size
        image = self.frames.read_image(index)
        if self.frames.info.made_by.command == "export":  # a model could learn the watermark as a shortcut
            image = remove_watermark(image)
        mask = letterbox_image(self.frames.read_mask(index), size) if self.item_format.target == "mask" else None
        boxes = letterbox_boxes(self._boxes[index], image.shape[0], image.shape[1], size)
        item = self.item_format.create_item(letterbox_image(image, size), mask, self._labels[index], boxes)
        return self.transform(item) if self.transform else item


@check_arguments
def load_dataset(
    path: str | Path,
    split: str = "train",
    *,
    size: int = 256,
    target: str | None = None,
    transform: Transform | None = None,
) -> ImageDataset:
    """Load one split of a prepared, generated or exported dataset, without the images that lack the target.

    An item is a dictionary. "image" is a uint8 `tv_tensors.Image` (3, size, size). The other keys depend on the target:

    - "mask": an int64 `tv_tensors.Mask` (size, size) of class indices, with 255 for unannotated pixels.
    - "boxes": `tv_tensors.BoundingBoxes` (100, 4) in XYXY pixels, and "labels", int64 (100,), padded with -100.
    - "label": an int64 class index or, if an image can have several labels, a float multi-hot vector.

    Args:
        path: The dataset's directory, the result of the command that wrote it, or a run directory for its real data.
        split: "train", "val" or "test". Generated images are all in "train".
        size: Each image is resized to fit a square of this size, and padded with black.
        target: "mask", "boxes" or "label". The default is the first of these that the dataset has.
        transform: Applied to each item, such as a `torchvision.transforms.v2` pipeline.
    """
    dataset = _open_dataset(Path(path))
    splits: list[Split] = [name for name in get_args(Split) if name in set(dataset.table["split"])]
    if split not in splits:
        raise InputError(f"{path} has no split {split!r}. It has: {', '.join(splits) or 'none'}.")
    classes_by_target: dict[Target, tuple[str, ...]] = {
        "mask": dataset.info.mask_classes,
        "boxes": list_box_classes(dataset),
        "label": dataset.info.classes,
    }
    labels = dataset.get_values("label")
    item_format = ItemFormat.select(classes_by_target, target, size=size, labels=labels, source=path)
    is_selected = (dataset.table["split"] == split).to_numpy()
    if item_format.target == "boxes":
        is_selected = is_selected & has_box_annotation(dataset)
    elif item_format.target == "label" and not item_format.is_multi_label:
        is_selected = is_selected & (dataset.table["label"] != "").to_numpy()
    frames = dataset.select(is_selected)
    if item_format.target == "mask":
        frames = frames.select(frames.has_mask())
    return ImageDataset(frames, item_format, transform)


def _open_dataset(path: Path) -> Dataset:
    for directory in (path, RunDirectory(path).data):
        if is_dataset(directory):
            return Dataset.open(directory)
    check_finished(path)
    raise InputError(f"{path} is not an endosynth dataset. Convert it with `endosynth.prepare` first.")
