"""The export format "CVAT for images": one `annotations.xml` with boxes, polygons, ellipses, masks and tags."""

import re
from functools import partial
from xml.etree import ElementTree

import numpy as np

from endosynth.io.file_tree import FileTree, read_file_start, translate_parse_errors
from endosynth.io.names import find_split_in_path
from endosynth.io.path_resolver import PathResolver
from endosynth.preparation.sources.generic.shapes import (
    AnnotatedImage,
    ImageSize,
    Shape,
    create_annotated_source,
    decode_rle_mask,
    fill_patch,
)
from endosynth.preparation.sources.records import SourceDataset


def read_cvat(tree: FileTree) -> SourceDataset | None:
    xml_files = [
        file for file, _ in tree.match_paths(r"[^/]+\.xml") if "<annotations>" in read_file_start(tree.root / file)
    ]
    if not xml_files:
        return None
    resolver = PathResolver(tree)
    files_by_path = {tree.root / file: file for file in tree.images}
    images = []
    classes: dict[str, None] = {}
    problems = []
    for xml_file in xml_files:
        with translate_parse_errors(tree.root / xml_file, "CVAT annotations"):
            root = ElementTree.parse(tree.root / xml_file).getroot()
            for label in root.iterfind("meta//labels/label"):
                if label.findtext("type") != "tag":
                    classes[label.findtext("name") or ""] = None
            for element in root.iterfind("image"):
                size = (int(element.attrib["width"]), int(element.attrib["height"]))
                shapes = [_parse_shape(child, size) for child in element]
                split = find_split_in_path((element.get("subset", ""),))
                try:
                    path = resolver.resolve(element.attrib["name"], xml_file, files_by_path, split=split)
                except ValueError as error:
                    problems.append(f"{tree.get_display_name(xml_file)}: {error}")
                else:
                    images.append(AnnotatedImage(files_by_path[path], shapes, size, split))
    if not images and not problems:
        return None
    source = create_annotated_source("CVAT", tree, images, list(classes))
    source.problems += problems
    return source


def _parse_shape(element: ElementTree.Element, size: ImageSize) -> Shape:
    label = element.attrib["label"]

    def get_numbers(*names: str) -> list[float]:
        return [float(value) for name in names for value in re.split("[,;]", element.attrib[name])]

    if float(element.get("rotation") or 0):
        raise ValueError(f"a {element.tag} of the class {label!r} is rotated, which is not supported")
    match element.tag:
        case "box":
            return Shape.from_corners(label, get_numbers("xtl", "ytl", "xbr", "ybr"), size)
        case "polygon":
            return Shape.from_polygon(label, get_numbers("points"), size)
        case "ellipse":
            return Shape.from_ellipse(label, get_numbers("cx", "cy"), get_numbers("rx", "ry"), size)
        case "mask":
            left, top, width, height = map(int, get_numbers("left", "top", "width", "height"))
            box = Shape.from_corners(label, [left, top, left + width, top + height], size).box
            runs = list(map(int, get_numbers("rle")))
            return Shape(label, box, partial(_fill_rle_patch, runs, left, top, (height, width)))
        case _:  # tags, points and lines have no area
            return Shape(label)


def _fill_rle_patch(
    runs: list[int], left: int, top: int, shape: tuple[int, int], mask: np.ndarray, class_id: int
) -> None:
    if shape[0] * shape[1] > mask.size:
        raise ValueError("it is larger than the image")
    fill_patch(decode_rle_mask(runs, shape, order="C"), left, top, mask, class_id)
