"""The COCO format: one JSON file, or one per split, with polygons, run-length masks or only boxes."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from endosynth.io.annotations import fill_polygon
from endosynth.io.file_tree import FileTree, translate_parse_errors
from endosynth.io.names import collapse_whitespace, deduplicate_names, find_split_in_path
from endosynth.io.path_resolver import PathResolver
from endosynth.preparation.sources.generic.class_lists import is_background_name
from endosynth.preparation.sources.generic.shapes import AnnotatedImage, Shape, create_annotated_source, decode_rle_mask
from endosynth.preparation.sources.records import SourceDataset

type _JsonObject = dict[str, Any]


class _ImageEntry(NamedTuple):
    image: AnnotatedImage
    segmentations: list[Any]  # as in the file, to compare two annotations of one image


def read_coco(tree: FileTree) -> SourceDataset | None:
    json_files = [
        file
        for file in tree.filter_by_suffix(".json")
        if _is_annotation_directory(file.parent) and _is_coco_file(tree.root / file)
    ]
    return read_coco_files(tree, json_files) if json_files else None


def read_coco_files(tree: FileTree, json_files: list[PurePosixPath]) -> SourceDataset:
    """Merge the annotation files. If several list an image, an explicit split is preferred, and "test" most of all."""
    resolver = PathResolver(tree)
    entries: dict[PurePosixPath, _ImageEntry] = {}
    classes: list[str] = []
    problems: list[str] = []
    for json_file in json_files:
        with translate_parse_errors(tree.root / json_file, "COCO annotations"):
            content = json.loads((tree.root / json_file).read_bytes())
            classes += _list_classes(content)
            for entry in _parse_images(content, tree, json_file, resolver, problems):
                previous = entries.get(entry.image.file)
                if previous and _has_conflict(previous, entry):
                    problems.append(
                        f"{tree.get_display_name(entry.image.file)} is annotated again, differently, in "
                        f"{tree.get_display_name(json_file)}. Keep one annotation."
                    )
                elif not previous or not previous.image.split or entry.image.split == "test":
                    entries[entry.image.file] = entry
    images = [entry.image for entry in entries.values()]
    source = create_annotated_source("COCO", tree, images, deduplicate_names(classes))
    source.problems += problems
    return source


def _is_annotation_directory(directory: PurePosixPath) -> bool:
    """Accept the root and directories named for annotations or a split. Any other may be a separate dataset."""
    return all(part.lower().startswith("annot") or find_split_in_path((part,)) for part in directory.parts)


def _is_coco_file(path: Path) -> bool:
    """Also accept a truncated file, so that it is reported and its images are not read as unannotated."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "ignore").rstrip()
    return '"images"' in text and '"file_name"' in text and ('"category_id"' in text or not text.endswith("}"))


def _list_classes(content: _JsonObject) -> list[str]:
    """Return the category names by ID. Drop an unused supercategory or background at ID 0, which Roboflow adds."""
    categories = sorted(content["categories"], key=lambda category: float(category["id"]))
    used_ids = {annotation["category_id"] for annotation in content["annotations"]}
    parent_names = {category.get("supercategory") for category in categories[1:]}
    if categories and categories[0]["id"] == 0 and 0 not in used_ids:
        first_name = _get_category_name(categories[0])
        if first_name in parent_names or is_background_name(first_name):
            categories = categories[1:]
    return list(map(_get_category_name, categories))


def _has_conflict(first: _ImageEntry, second: _ImageEntry) -> bool:
    if first.image.split != second.image.split:
        return False
    first_boxes, second_boxes = (
        [(shape.label, shape.box) for shape in entry.image.shapes] for entry in (first, second)
    )
    return first_boxes != second_boxes or first.segmentations != second.segmentations


def _parse_images(
    content: _JsonObject, tree: FileTree, json_file: PurePosixPath, resolver: PathResolver, problems: list[str]
) -> Iterator[_ImageEntry]:
    display_name = tree.get_display_name(json_file)
    files_by_path = {tree.root / file: file for file in tree.images}
    class_names = {category["id"]: _get_category_name(category) for category in content["categories"]}
    annotations_by_image = defaultdict(list)
    for annotation in content["annotations"]:
        annotations_by_image[_normalize_image_id(annotation["image_id"])].append(annotation)

    # A duplicate or unknown ID would give an image the lesions of another image, or none.
    id_counts = Counter(_normalize_image_id(entry["id"]) for entry in content["images"])
    duplicate_ids = [image_id for image_id, count in id_counts.items() if count > 1]
    if duplicate_ids:
        raise ValueError(f"several images have the ID {duplicate_ids[0]}")
    unknown_ids = annotations_by_image.keys() - id_counts.keys()
    if unknown_ids:
        problems.append(
            f"{display_name} annotates the image ID {min(unknown_ids)}, which it does not list. Correct the ID."
        )

    for entry in content["images"]:
        try:
            file = files_by_path[_resolve_image(entry, resolver, json_file, files_by_path)]
        except ValueError as error:
            problems.append(f"{display_name}: {error}")
            continue
        annotations = annotations_by_image[_normalize_image_id(entry["id"])]
        shapes = [_parse_shape(class_names[annotation["category_id"]], annotation, entry) for annotation in annotations]
        size = (entry.get("width"), entry.get("height"))
        split = find_split_in_path(json_file.parts) or find_split_in_path(file.parts[:-1])
        yield _ImageEntry(AnnotatedImage(file, shapes, size, split), list(map(_get_segmentation, annotations)))


def _get_category_name(category: _JsonObject) -> str:
    return collapse_whitespace(str(category["name"] or "")) or f"class_{category['id']}"


def _normalize_image_id(value: object) -> str:
    """Make the IDs 5, 5.0 and "5" equal."""
    return str(value).removesuffix(".0")


def _resolve_image(
    entry: _JsonObject, resolver: PathResolver, json_file: PurePosixPath, candidates: dict[Path, PurePosixPath]
) -> Path:
    """Try the nonstandard `path` field first. It may be valid only on the machine where the annotations were made."""
    with suppress(ValueError):
        return resolver.resolve(entry.get("path") or "", json_file, candidates)
    return resolver.resolve(entry["file_name"], json_file, candidates)


def _get_segmentation(annotation: _JsonObject) -> Any:
    """Return None for a box without a segmentation, which annotation tools write as `[]` or `[[]]`."""
    segmentation = annotation.get("segmentation")
    return segmentation if segmentation and any(segmentation) else None


def _parse_shape(label: str, annotation: _JsonObject, entry: _JsonObject) -> Shape:
    box = None
    if annotation.get("bbox"):
        left, top, width, height = annotation["bbox"]
        box = Shape.from_corners(label, [left, top, left + width, top + height], (entry["width"], entry["height"])).box
    segmentation = _get_segmentation(annotation)
    return Shape(label, box, partial(_fill_segmentation, segmentation) if segmentation else None)


def _fill_segmentation(segmentation: Any, mask: np.ndarray, class_id: int) -> None:
    if isinstance(segmentation, dict):
        mask[decode_rle_mask(segmentation["counts"], mask.shape, order="F")] = class_id
    else:
        for polygon in filter(None, segmentation):
            fill_polygon(mask, np.array(polygon, float).reshape(-1, 2), class_id)
