"""The default layout: images, videos or DICOM files in directories whose names carry the metadata.

`train/polyp/patient_7/images/3.jpg` has a split, a class and a group, and its mask is `.../masks/3.png`. A table in the
input overrides what the directory names imply.
"""

import re
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from endosynth.errors import InputError
from endosynth.io.annotations import BACKGROUND, UNNAMED_CLASS
from endosynth.io.file_tree import FileTree, read_file_start
from endosynth.io.images import InvalidFileError, read_alpha_channel
from endosynth.io.names import deduplicate_names
from endosynth.preparation.sources.generic.class_lists import ClassList, read_class_list
from endosynth.preparation.sources.generic.mask_encoding import attach_mask_readers
from endosynth.preparation.sources.generic.media_files import classify_media_files, get_pairing_key, pair_masks
from endosynth.preparation.sources.generic.metadata import apply_metadata
from endosynth.preparation.sources.generic.path_roles import parse_directory
from endosynth.preparation.sources.options import ALPHA_MASKS, CLASS_DIRECTORIES, ReadOptions
from endosynth.preparation.sources.public.kvasir import apply_kvasir_boxes
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

_UNSUPPORTED_SUFFIXES = frozenset(
    {".heic", ".heif", ".avif", ".jp2", ".pgm", ".m2ts", ".ts", ".flv", ".vob", ".mxf", ".zip", ".7z", ".rar"}
)
_STRUCTURED_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml")
_ANNOTATION_SUFFIXES = (*_STRUCTURED_TEXT_SUFFIXES, ".txt", ".npy", ".npz", ".mat", ".nii", ".gz", ".nrrd")
_ALPHA_SAMPLE_SIZE = 20


def read_directories(tree: FileTree, options: ReadOptions) -> SourceDataset:
    """Read `tree` by its directory names and tables. This is the fallback for inputs of no known layout."""
    files = classify_media_files(tree, skip_auxiliary=options.layout != CLASS_DIRECTORIES)
    records = {
        file: SourceRecord.from_file(tree, file, split=parse_directory(file.parent).split) for file in files.frames
    }
    source = SourceDataset("folders", list(records.values()))
    source.excluded += [(tree.get_display_name(file), reason) for file, reason in files.skipped.items()]
    for file in tree.filter_by_suffix(*_UNSUPPORTED_SUFFIXES):
        source.excluded.append((tree.get_display_name(file), "file type not read"))
    pair_masks(tree, source, records, files.masks)
    box_files = apply_kvasir_boxes(tree, source)
    _check_annotation_files(tree, source, set(box_files), options)
    has_table = apply_metadata(tree, source, options)

    if any(record.mask_path for record in source.records) or (files.masks and not has_table):
        _drop_records_without_masks(source)
        paired_mask_paths = {record.mask_path for record in records.values()}
        for mask_files in files.masks.values():
            if tree.root / mask_files[0] not in paired_mask_paths:
                source.excluded.append((tree.get_display_name(mask_files[0]), "mask without an image"))
        class_list = read_class_list(tree)
        box_labels = deduplicate_names(box.label for record in source.records for box in record.boxes)
        attach_mask_readers(source, class_list if class_list.names else ClassList(box_labels), options.class_map)
    elif options.layout == ALPHA_MASKS:
        _attach_alpha_masks(source)
    elif any(read_alpha_channel(record.path) is not None for record in source.records[:_ALPHA_SAMPLE_SIZE]):
        source.notes.append(f"Some images are partly transparent. If that is their mask, pass --layout {ALPHA_MASKS}.")

    if has_table:
        source.layout += " and table"
    if source.mask_classes:
        source.layout += " and masks"
    return source


def _check_annotation_files(
    tree: FileTree, source: SourceDataset, read_files: set[PurePosixPath], options: ReadOptions
) -> None:
    """Reject an unread file that is named after a frame or mentions one, unless the user has chosen the layout."""
    stems = {get_pairing_key(PurePosixPath(record.path.name))[-1] for record in source.records}
    names = {record.path.name.casefold() for record in source.records}
    names |= {record.path.stem.casefold() for record in source.records if not record.path.stem.isdecimal()}

    def is_annotation_file(file: PurePosixPath) -> bool:
        stem = get_pairing_key(PurePosixPath(file.name.removesuffix(".gz")))[-1]
        if stem in stems or file.stem.casefold() in names:
            return True
        if file.suffix.lower() not in _STRUCTURED_TEXT_SUFFIXES:
            return False
        values = re.findall(r"""(?<=["'>/\\])[^"'<>/\\]+(?=["'<])""", read_file_start(tree.root / file).casefold())
        return not names.isdisjoint(values)

    candidates = (file for file in tree.filter_by_suffix(*_ANNOTATION_SUFFIXES) if file not in read_files)
    unread_file = next(filter(is_annotation_file, candidates), None)
    if unread_file is None:
        return
    if options.strict and not options.layout:
        raise InputError(
            f"{tree.root / unread_file} appears to annotate the images, but its format was not recognized. Export the "
            "annotations as COCO, YOLO or Pascal VOC. To ignore such files, pass --layout images, --layout "
            "class-directories or --layout patient-directories."
        )
    source.notes.append(f"Files such as {tree.get_display_name(unread_file)} were not read.")


def _drop_records_without_masks(source: SourceDataset) -> None:
    for record in source.records:
        if not record.mask_path:
            source.problems.append(
                f"{record.name} has no mask. Add one with the same name (all black if there is no lesion)."
            )
    source.records = [record for record in source.records if record.mask_path]


def _attach_alpha_masks(source: SourceDataset) -> None:
    source.mask_classes = (BACKGROUND, UNNAMED_CLASS)
    for record in source.records:
        record.mask_reader = partial(_read_alpha_mask, record.path, record.name)


def _read_alpha_mask(path: Path, name: str, _shape: tuple[int, int]) -> np.ndarray:
    alpha = read_alpha_channel(path)
    if alpha is None:
        raise InvalidFileError(f"{name} has no transparent pixels, but --layout {ALPHA_MASKS} needs them. Add a mask.")
    return (alpha > 127).astype(np.uint8)
