"""Reconciliation of label spellings and mask class IDs between sources."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import cv2
import numpy as np

from endosynth.data.dataset import IGNORE_INDEX, SEPARATOR, DatasetInfo
from endosynth.errors import InputError
from endosynth.io.annotations import BACKGROUND, UNNAMED_CLASS, parse_color
from endosynth.io.names import collapse_whitespace, deduplicate_names
from endosynth.preparation.sources.generic.mask_names import find_nearest_color
from endosynth.preparation.sources.records import MaskReader, SourceDataset

_IGNORE = "ignore"
_COLORS_BY_NAME = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "cyan": (0, 255, 255),
    "magenta": (255, 0, 255),
}


def unify_class_names(sources: Sequence[SourceDataset], reference: DatasetInfo | None = None) -> tuple[str, ...]:
    """Give each label one spelling and each mask class one ID in all `sources`, and return the mask classes.

    The records are modified in place. If `reference` is given, its spellings and IDs are used.
    """
    _unify_labels(sources, reference.classes if reference else ())
    if not any(source.mask_classes for source in sources):
        return ()
    return _unify_mask_classes(sources, reference.mask_classes[1:] if reference else ())


def apply_class_map(sources: Sequence[SourceDataset], class_map: Mapping[str, str]) -> None:
    """Rename or merge the labels, box classes and mask classes of `sources` in place.

    The new name `background` removes a class. `ignore` marks its mask pixels as unannotated, and excludes the frames
    without a mask that have it as a label. Raises InputError if no source has one of the old names.
    """
    if not class_map:
        return
    names = deduplicate_names(name for source in sources for name in _list_class_names(source))
    new_names: dict[str, str] = {}
    for old_name, new_name in class_map.items():
        matching_names = [name for name in names if _refers_to_class(old_name, name)]
        if not matching_names:
            raise InputError(
                f"--class-map names the class {old_name!r}, but the data has: {', '.join(names) or 'none'}."
            )
        is_reserved = new_name.casefold() in {BACKGROUND, _IGNORE}
        new_names |= dict.fromkeys(matching_names, new_name.casefold() if is_reserved else new_name)
    ignored_names = {name for name, new_name in new_names.items() if new_name == _IGNORE}
    label_map = {name: "" if new_name in {BACKGROUND, _IGNORE} else new_name for name, new_name in new_names.items()}
    for source in sources:
        kept_records = []
        for record in source.records:
            if record.mask_reader or ignored_names.isdisjoint(record.labels):
                kept_records.append(record)
            else:
                source.excluded.append((record.name, "class ignored by --class-map"))
        source.records = kept_records
        _rename_labels(source, lambda label: label_map.get(label, label))
        if source.mask_classes:
            _rename_mask_classes(source, [new_names.get(name, name) for name in source.mask_classes[1:]])


def _list_class_names(source: SourceDataset) -> list[str]:
    labels = {label for record in source.records for label in record.labels}
    box_labels = {box.label for record in source.records for box in record.boxes}
    return [*source.mask_classes[1:], *source.box_classes, *sorted(labels | box_labels)]


def _refers_to_class(reference: str, name: str) -> bool:
    """An unnamed mask class such as `class_fe0000` or `class_3` also matches its color, color name or value."""
    if _get_class_key(name) in {_get_class_key(reference), _get_class_key(f"class_{reference}")}:
        return True
    color = parse_color("#" + name.removeprefix("class_")) if name.startswith("class_") else None
    reference_color = _COLORS_BY_NAME.get(reference.casefold()) or parse_color("#" + reference.removeprefix("#"))
    return bool(color and reference_color and find_nearest_color(color, [reference_color]))


def _rename_mask_classes(source: SourceDataset, new_foreground_names: list[str]) -> None:
    kept_names = deduplicate_names(name for name in new_foreground_names if name not in {BACKGROUND, _IGNORE})
    if not kept_names:
        raise InputError("--class-map removes every mask class. Keep at least one.")
    source.mask_classes = (BACKGROUND, *kept_names)
    class_ids = {name: class_id for class_id, name in enumerate(source.mask_classes)} | {_IGNORE: IGNORE_INDEX}
    _remap_class_ids(source, [class_ids[name] for name in new_foreground_names])


def list_box_classes(sources: Sequence[SourceDataset]) -> tuple[str, ...]:
    """Return the declared box classes of `sources` in order, followed by any other box label."""
    used_labels = {box.label for source in sources for record in source.records for box in record.boxes}
    if not used_labels:
        return ()
    return deduplicate_names([*(name for source in sources for name in source.box_classes), *sorted(used_labels)])


def _unify_labels(sources: Sequence[SourceDataset], reference_labels: Sequence[str]) -> None:
    """Use the reference spelling of each label, or else its most common spelling."""
    records = [record for source in sources for record in source.records]
    label_counts = Counter(label for record in records for label in record.labels)
    spelling_by_key: dict[str, str] = {}
    declared_labels = [name for source in sources for name in source.box_classes]
    box_labels = deduplicate_names(box.label for record in records for box in record.boxes)
    for label in [
        *reference_labels,
        *(label for label, _ in label_counts.most_common()),
        *declared_labels,
        *box_labels,
    ]:
        spelling_by_key.setdefault(_get_class_key(label), label.replace(SEPARATOR, "/"))
    for source in sources:
        _rename_labels(source, lambda label: spelling_by_key[_get_class_key(label)] if label else UNNAMED_CLASS)


def _rename_labels(source: SourceDataset, get_new_name: Callable[[str], str]) -> None:
    """Rename the image labels and box labels. A label whose new name is empty is removed."""
    source.box_classes = deduplicate_names(map(get_new_name, source.box_classes))
    for record in source.records:
        record.labels = deduplicate_names(map(get_new_name, record.labels))
        renamed_boxes = [box._replace(label=get_new_name(box.label)) for box in record.boxes]
        record.boxes = tuple(box for box in renamed_boxes if box.label)


def _unify_mask_classes(sources: Sequence[SourceDataset], reference_classes: Sequence[str]) -> tuple[str, ...]:
    """`reference_classes` excludes the background. If it is not empty, no other class is allowed."""
    name_by_key = {_get_class_key(name): name for name in reference_classes}  # in the order of the new IDs
    name_by_placeholder = {f"class_{class_id}": name for class_id, name in enumerate(reference_classes, 1)}
    all_names = [name for source in sources for name in source.mask_classes[1:]]
    named_class_count = len(deduplicate_names(_get_class_key(name) for name in all_names if name != UNNAMED_CLASS))

    # Sources with unnamed binary masks come last, so that they can adopt the class name of another source.
    for source in sorted(sources, key=_has_unnamed_binary_masks):
        names = list(source.mask_classes[1:])
        can_adopt_name = bool(reference_classes) or (_has_unnamed_binary_masks(source) and named_class_count == 1)
        if can_adopt_name and len(names) == 1 and len(name_by_key) == 1:
            names = list(name_by_key.values())
        names = [name if _get_class_key(name) in name_by_key else name_by_placeholder.get(name, name) for name in names]
        for name in names:
            if reference_classes and _get_class_key(name) not in name_by_key:
                raise InputError(
                    f"The masks have a class {name!r}, but the real dataset has {', '.join(reference_classes)}. Save "
                    "the masks as PNG files with the class IDs of the real dataset, and list the names in classes.txt."
                )
            name_by_key.setdefault(_get_class_key(name), name)
        _remap_class_ids(source, [list(name_by_key).index(_get_class_key(name)) + 1 for name in names])
    return (BACKGROUND, *name_by_key.values())


def _has_unnamed_binary_masks(source: SourceDataset) -> bool:
    return source.mask_classes[1:] == (UNNAMED_CLASS,)


def _remap_class_ids(source: SourceDataset, new_foreground_ids: list[int]) -> None:
    lookup_table = np.full(256, IGNORE_INDEX, np.uint8)
    lookup_table[: len(new_foreground_ids) + 1] = [0, *new_foreground_ids]
    for record in source.records:
        if record.mask_reader:
            record.mask_reader = partial(_read_remapped_mask, record.mask_reader, lookup_table)


def _read_remapped_mask(mask_reader: MaskReader, lookup_table: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return cv2.LUT(mask_reader(shape), lookup_table)


def _get_class_key(name: str) -> str:
    """Normalize a class name so that `Non-Polyp` equals `non_polyp.`, but `HP+` differs from `HP-`."""
    name = unicodedata.normalize("NFKC", name).casefold().rstrip(". ")
    return collapse_whitespace(re.sub(r"_|(?<=\w)-(?=\w)", " ", name))
