"""The export formats. Each chooses the path of an image, and writes the annotation files for all images."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml

from endosynth.data.boxes import BOXES_COLUMN, list_box_classes
from endosynth.data.dataset import Dataset, DatasetInfo, write_png
from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.sharing.nnunet import NnunetLabelWriter, get_nnunet_image_path
from endosynth.sharing.polygons import trace_polygons

_MAX_DIRECTORY_NAME_LENGTH = 60


class ExportContent(NamedTuple):
    """The exported images. `table`, `originals` and `image_shapes` are in the same order."""

    table: pd.DataFrame  # the metadata that may be shared
    info: DatasetInfo  # redacted, so that it may be shared
    originals: Dataset  # the same images in the audited dataset, with their private metadata
    image_shapes: list[tuple[int, int]]  # (height, width)


class ExportFormat(ABC):
    supports_ignore: bool  # whether the format can mark the mask or the boxes of an image as unknown
    loading_instructions: str  # for the dataset card
    has_labels_in_paths = False

    def __init__(self, dataset: Dataset) -> None:
        self.has_masks = bool(dataset.info.mask_classes)

    def get_image_path(self, file_name: str, label: str) -> str:
        """Return the path of an image relative to the output directory."""
        return f"images/{file_name}"

    @abstractmethod
    def write_annotations(self, content: ExportContent, output_directory: Path) -> None:
        """Write all files of the format other than the images."""


class ImageFolderFormat(ExportFormat):
    """A Hugging Face imagefolder, which is also endosynth's dataset format."""

    supports_ignore = True
    loading_instructions = 'datasets.load_dataset("imagefolder", data_dir=DIRECTORY)'

    def write_annotations(self, content: ExportContent, output_directory: Path) -> None:
        table = content.table
        if self.has_masks:
            mask_paths = [f"masks/{Path(image_path).name}" for image_path in table["file_name"]]
            for index, mask_path in enumerate(mask_paths):
                write_png(output_directory / mask_path, content.originals.read_mask(index))
            table = table.assign(mask_file_name=mask_paths)
        if BOXES_COLUMN in content.originals.table:
            table = table.assign(**{BOXES_COLUMN: content.originals.table[BOXES_COLUMN]})
        Dataset.create(output_directory, content.info, table)


class _Instance(NamedTuple):
    category_index: int  # from 0
    box: list[float]  # left, top, width and height, in pixels
    area: float
    vertices: np.ndarray | None  # (n, 2) in pixels, or None if there is only a box


class _InstanceFormat(ExportFormat):
    """A format that stores objects as polygons or, if the dataset has no masks, as boxes."""

    supports_ignore = False

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self.categories = list(dataset.info.mask_classes[1:]) or list(list_box_classes(dataset))

    def iterate_instances(self, content: ExportContent, index: int) -> Iterator[_Instance]:
        if self.has_masks:
            for class_id, vertices, area in trace_polygons(content.originals.read_mask(index)):
                box = [*vertices.min(0).tolist(), *np.ptp(vertices, axis=0).tolist()]
                yield _Instance(category_index=class_id - 1, box=box, area=area, vertices=vertices)
        elif self.categories:
            height, width = content.image_shapes[index]
            for label, *edges in json.loads(content.originals.table["boxes"].iat[index] or "[]"):
                top_left, bottom_right = np.reshape(edges, (2, 2)) * (width, height)
                box = np.round([*top_left, *(bottom_right - top_left)], 2).tolist()
                yield _Instance(self.categories.index(label), box=box, area=box[2] * box[3], vertices=None)


class CocoFormat(_InstanceFormat):
    loading_instructions = 'pycocotools.coco.COCO("annotations.json")'

    def write_annotations(self, content: ExportContent, output_directory: Path) -> None:
        images = []
        annotations: list[dict[str, Any]] = []
        for index, row in enumerate(content.table.to_dict("records")):
            height, width = content.image_shapes[index]
            file_name = Path(row["file_name"]).name
            images.append({**row, "id": index + 1, "file_name": file_name, "height": height, "width": width})
            for instance in self.iterate_instances(content, index):
                annotation = {
                    "id": len(annotations) + 1,
                    "image_id": index + 1,
                    "category_id": instance.category_index + 1,
                    "bbox": instance.box,
                    "area": instance.area,
                    "segmentation": [] if instance.vertices is None else [instance.vertices.ravel().tolist()],
                    "iscrowd": 0,
                }
                annotations.append(annotation)
        document = {
            "info": {"description": "Generated images, exported by endosynth"},
            "licenses": [],
            "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(self.categories, 1)],
            "images": images,
            "annotations": annotations,
        }
        write_file(output_directory / "annotations.json", json.dumps(document))


class YoloFormat(_InstanceFormat):
    """Ultralytics' segmentation or detection layout or, without masks and boxes, its classification layout."""

    loading_instructions = "Add real validation images, as `images/val` and `labels/val` or as `val/CLASS`, and train."

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self.has_labels_in_paths = not self.categories
        self._directory_by_label = _create_class_directory_names(dataset) if self.has_labels_in_paths else {}

    def get_image_path(self, file_name: str, label: str) -> str:
        if self.has_labels_in_paths:
            return f"train/{self._directory_by_label[label]}/{file_name}"
        return f"images/train/{file_name}"

    def write_annotations(self, content: ExportContent, output_directory: Path) -> None:
        if self.has_labels_in_paths:
            return
        for index, image_path in enumerate(content.table["file_name"]):
            instances = self.iterate_instances(content, index)
            lines = [_format_yolo_line(instance, content.image_shapes[index]) for instance in instances]
            write_file(output_directory / "labels" / "train" / f"{Path(image_path).stem}.txt", "".join(lines))
        config = {"train": "images/train", "val": "images/val", "names": dict(enumerate(self.categories))}
        comment = "# Validate on real frames: put them in images/val and labels/val.\n"
        write_file(
            output_directory / "data.yaml", comment + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        )


class NnunetFormat(ExportFormat):
    supports_ignore = False  # nnU-Net can ignore pixels, but cannot train on an image without any annotation
    loading_instructions = "Copy the directory to $nnUNet_raw/Dataset501_NAME, and run nnUNetv2_plan_and_preprocess."

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        if not self.has_masks:
            raise InputError("nnU-Net requires masks, but the images have none. Use another --format.")

    def get_image_path(self, file_name: str, label: str) -> str:
        return get_nnunet_image_path(f"synthetic_{Path(file_name).stem}")

    def write_annotations(self, content: ExportContent, output_directory: Path) -> None:
        labels = NnunetLabelWriter(output_directory, content.info.mask_classes)
        for index, image_path in enumerate(content.table["file_name"]):
            labels.write_mask(Path(image_path).stem.removesuffix("_0000"), content.originals.read_mask(index))
        labels.write_description("Generated images, exported by endosynth")


EXPORT_FORMATS: dict[str, type[ExportFormat]] = {
    "imagefolder": ImageFolderFormat,
    "coco": CocoFormat,
    "yolo": YoloFormat,
    "nnunet": NnunetFormat,
}


def _create_class_directory_names(dataset: Dataset) -> dict[str, str]:
    """Return a safe directory name for each label."""
    if any(len(labels) != 1 for labels in dataset.get_values("label")):
        raise InputError("YOLO requires masks, boxes or exactly one class per image. Use --format imagefolder.")
    directory_by_label = {
        label: re.sub(r"[^\w\-+, ]", "_", label)[:_MAX_DIRECTORY_NAME_LENGTH].strip() or "_"
        for label in set(dataset.table["label"])
    }
    if len({name.casefold() for name in directory_by_label.values()}) < len(directory_by_label):
        raise InputError("Two classes would have the same directory name. Rename one, or use --format imagefolder.")
    return directory_by_label


def _format_yolo_line(instance: _Instance, image_shape: tuple[int, int]) -> str:
    """Format the class index followed by the polygon vertices, or by the center and the size of the box."""
    points = instance.vertices
    if points is None:
        left, top, width, height = instance.box
        points = np.array([[left + width / 2, top + height / 2], [width, height]])
    fractions = (points / image_shape[::-1]).clip(0, 1).ravel()
    return " ".join([str(instance.category_index), *(f"{fraction:.6f}" for fraction in fractions)]) + "\n"
