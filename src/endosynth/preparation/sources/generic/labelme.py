"""labelme's working directory: one JSON file of shapes per image."""

import base64
import io
import json
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from endosynth.io.file_tree import FileTree, read_file_start, translate_parse_errors
from endosynth.io.names import collapse_whitespace
from endosynth.preparation.sources.generic.class_lists import read_class_list
from endosynth.preparation.sources.generic.shapes import (
    AnnotatedImage,
    ImageSize,
    Shape,
    create_annotated_source,
    fill_patch,
)
from endosynth.preparation.sources.generic.sidecars import pair_sidecar_files
from endosynth.preparation.sources.records import SourceDataset


def read_labelme(tree: FileTree) -> SourceDataset | None:
    json_files = [file for file in tree.filter_by_suffix(".json") if '"shapes"' in read_file_start(tree.root / file)]
    pairs, problems = pair_sidecar_files(tree, json_files)
    if not pairs:
        return None
    images = [_read_annotation_file(tree, json_file, image_file) for image_file, json_file in pairs.items()]
    source = create_annotated_source("labelme", tree, images, read_class_list(tree).get_foreground_names())
    source.problems += problems
    return source


def _read_annotation_file(tree: FileTree, json_file: PurePosixPath, image_file: PurePosixPath) -> AnnotatedImage:
    with translate_parse_errors(tree.root / json_file, "labelme annotations"):
        content = json.loads((tree.root / json_file).read_bytes())
        size = (int(content["imageWidth"]), int(content["imageHeight"]))
        shapes = [_parse_shape(shape, size) for shape in content["shapes"]]
        flags = [Shape(name) for name, is_set in (content.get("flags") or {}).items() if is_set]
        return AnnotatedImage(image_file, shapes + flags, size)


def _parse_shape(shape: dict[str, Any], size: ImageSize) -> Shape:
    label = collapse_whitespace(str("" if shape["label"] is None else shape["label"]))
    if not label:
        raise ValueError("a shape has no label")
    points = np.array(shape["points"], float)
    match shape.get("shape_type") or "polygon":
        case "polygon":
            return Shape.from_polygon(label, points, size)
        case "rectangle":
            return Shape.from_corners(label, points, size)
        case "circle":
            return Shape.from_ellipse(label, points[0], np.linalg.norm(points[1] - points[0]), size)
        case "mask":
            patch = _decode_mask_patch(shape["mask"], size)
            left, top = points.min(0).astype(int).tolist()
            box = Shape.from_corners(label, [left, top, left + patch.shape[1], top + patch.shape[0]], size).box
            return Shape(label, box, partial(fill_patch, patch, left, top))
        case _:  # points and lines have no area
            return Shape(label)


def _decode_mask_patch(encoded_png: str, frame_size: ImageSize) -> np.ndarray:
    """Decode the mask that a shape embeds. Raises ValueError, before decoding, if it is larger than its frame."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(encoded_png)))
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    with image:
        if max(image.size) > max(frame_size) + 1:  # labelme's boxes include both end points
            raise ValueError("a shape's mask is larger than its image")
        return np.array(image.convert("L")) > 0
