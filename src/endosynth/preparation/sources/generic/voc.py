"""The Pascal VOC detection format: one XML file of boxes per image, in `Annotations` or next to the image."""

from pathlib import PurePosixPath
from xml.etree import ElementTree

from endosynth.io.file_tree import FileTree, read_file_start, translate_parse_errors
from endosynth.io.images import read_image_size
from endosynth.io.names import collapse_whitespace
from endosynth.preparation.sources.generic.class_lists import ClassList, read_class_list
from endosynth.preparation.sources.generic.mask_encoding import attach_mask_readers
from endosynth.preparation.sources.generic.media_files import classify_media_files, pair_masks
from endosynth.preparation.sources.generic.shapes import AnnotatedImage, ImageSize, Shape, create_annotated_source
from endosynth.preparation.sources.generic.sidecars import pair_sidecar_files
from endosynth.preparation.sources.records import SourceDataset


def read_voc(tree: FileTree) -> SourceDataset | None:
    xml_files = [file for file in tree.filter_by_suffix(".xml") if _is_voc_file(tree, file)]
    if not xml_files:
        return None
    pairs, problems = pair_sidecar_files(tree, xml_files)
    images = [_read_annotation_file(tree, xml_file, image_file) for image_file, xml_file in pairs.items()]
    class_list = read_class_list(tree)
    source = create_annotated_source("Pascal VOC", tree, images, class_list.get_foreground_names())
    source.problems += problems
    pair_masks(tree, source, dict(zip(pairs, source.records, strict=True)), classify_media_files(tree).masks)
    if not class_list.names and len(source.box_classes) == 1:
        class_list = ClassList(source.box_classes)
    attach_mask_readers(source, class_list)
    return source


def _is_voc_file(tree: FileTree, file: PurePosixPath) -> bool:
    text = read_file_start(tree.root / file)
    return "<annotation>" in text or "<annotation " in text


def _read_annotation_file(tree: FileTree, xml_file: PurePosixPath, image_file: PurePosixPath) -> AnnotatedImage:
    with translate_parse_errors(tree.root / xml_file, "Pascal VOC annotations"):
        root = ElementTree.parse(tree.root / xml_file).getroot()
        size = (float(root.findtext("size/width") or 0), float(root.findtext("size/height") or 0))
        if not all(size):  # labelImg writes zeros for some image formats
            size = read_image_size(tree.root / image_file)
        return AnnotatedImage(image_file, [_parse_object(element, size) for element in root.findall("object")])


def _parse_object(element: ElementTree.Element, size: ImageSize) -> Shape:
    label = collapse_whitespace(_get_required_text(element, "name"))
    left, top, right, bottom = (
        float(_get_required_text(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")
    )
    # VOC numbers pixels from 1, and includes both edges.
    return Shape.from_corners(label, [max(left - 1, 0), max(top - 1, 0), right, bottom], size)


def _get_required_text(element: ElementTree.Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise ValueError(f"an object has no {path}")
    return text
