"""The YOLO format: `images/.../1.jpg` with boxes or polygons in `labels/.../1.txt`.

Class names are in a YAML file or `classes.txt`. Darknet and CVAT instead put each label file next to its image, and
the class names in `obj.names`; labelImg does the same with `classes.txt`.
"""

__lazy_modules__ = ["yaml"]

from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import yaml

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.io.annotations import UNNAMED_CLASS
from endosynth.io.file_tree import FileTree, read_text_lines, translate_parse_errors
from endosynth.io.names import find_split_in_path
from endosynth.preparation.sources.generic.class_lists import read_class_list
from endosynth.preparation.sources.generic.shapes import AnnotatedImage, Shape, create_annotated_source
from endosynth.preparation.sources.records import SourceDataset


class _Annotation(NamedTuple):
    class_index: int  # as in the label file
    points: np.ndarray  # (n, 2), as fractions of the image size: polygon vertices, or two opposite box corners

    def to_shape(self, label: str) -> Shape:
        create_shape = Shape.from_polygon if len(self.points) > 2 else Shape.from_corners
        return create_shape(label, self.points, (1, 1))


def read_yolo(tree: FileTree) -> SourceDataset | None:
    label_files = _find_label_files(tree)
    if not any(label_files.values()):
        return None
    # By YOLO convention, an image without a label file has no objects. A split with no label files is unannotated.
    splits = {file: find_split_in_path(file.parts[:-1]) for file in label_files}
    annotated_splits = {"", *(splits[file] for file, label_file in label_files.items() if label_file)}
    annotations_by_image = {
        file: _read_label_file(tree.root / label_file) if label_file else []
        for file, label_file in label_files.items()
        if splits[file] in annotated_splits
    }
    class_indices = {index for annotations in annotations_by_image.values() for index, _ in annotations}
    classes = _read_class_names(tree, class_indices)
    images = [
        AnnotatedImage(file, [annotation.to_shape(classes[annotation.class_index]) for annotation in annotations])
        for file, annotations in annotations_by_image.items()
    ]
    return create_annotated_source("YOLO", tree, images, classes)


def _find_label_files(tree: FileTree) -> dict[PurePosixPath, PurePosixPath | None]:
    """Map each image of the dataset to its label file, or to None if it has none."""
    text_files = {str(file).lower(): file for file in tree.filter_by_suffix(".txt")}
    label_files = {file: text_files.get(_get_label_path(file)) for file in tree.images if _is_in_image_directory(file)}
    if any(label_files.values()) or not tree.match_paths(r"[^/]+\.names|classes\.txt"):
        return label_files
    return {file: text_files.get(str(file.with_suffix(".txt")).lower()) for file in tree.images}


def _is_in_image_directory(file: PurePosixPath) -> bool:
    """Accept `images/...` and `<split>/images/...`."""
    first_part, *other_parts = map(str.lower, file.parts)
    return first_part == "images" or (other_parts[:1] == ["images"] and bool(find_split_in_path((first_part,))))


def _get_label_path(image_file: PurePosixPath) -> str:
    parts = map(str.lower, image_file.with_suffix(".txt").parts)
    return "/".join("labels" if part == "images" else part for part in parts)


def _read_label_file(path: Path) -> list[_Annotation]:
    annotations = []
    with translate_parse_errors(path, "YOLO labels"):
        for line in read_text_lines(path):
            class_index, *coordinates = map(float, line.split())  # `numpy.savetxt` writes the class as 1.000000e+00
            points = np.reshape(coordinates, (-1, 2))
            # Objects may extend past the image border, so coordinates in [-0.5, 1.5] are accepted.
            is_normalized = (np.abs(points - 0.5) <= 1).all()
            if len(points) < 2 or not is_normalized or class_index not in range(IGNORE_INDEX - 1):
                raise ValueError(f"{line[:40]!r} is not a class index followed by coordinates from 0 to 1")
            if len(points) == 2:
                center, size = points
                points = np.array([center - size / 2, center + size / 2])
            annotations.append(_Annotation(int(class_index), points))
    return annotations


def _read_class_names(tree: FileTree, class_indices: set[int]) -> list[str]:
    """Return the name of every class index, including unused ones."""
    listed_names = dict(enumerate(read_class_list(tree).names))
    for file, _ in tree.match_paths(r"[^/]+\.ya?ml"):
        listed_names = _read_yaml_class_names(tree.root / file) or listed_names
    if not listed_names and class_indices == {0}:
        return [UNNAMED_CLASS]
    class_count = min(max([*class_indices, *listed_names], default=-1) + 1, IGNORE_INDEX - 1)
    return [listed_names.get(index) or f"class_{index + 1}" for index in range(class_count)]


def _read_yaml_class_names(path: Path) -> dict[int, str]:
    with translate_parse_errors(path, "a YOLO data file"):
        try:
            # BaseLoader keeps all scalars as strings. Other loaders would read a class named `no` as False.
            content = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
        except yaml.YAMLError as error:
            raise ValueError(error) from None
        names = content.get("names") or []
        if isinstance(names, str):
            names = [names]
        entries = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): str(name) for index, name in entries}
