"""Tables that give the labels, prompts, masks, patients, centers, splits or folds of files.

Several rows may refer to one file, as in the ImageCLEF prompt table. Their labels and prompts are then combined.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from endosynth.data.dataset import SEPARATOR
from endosynth.errors import InputError
from endosynth.io.annotations import UNNAMED_CLASS, LabeledBox
from endosynth.io.file_tree import FileTree
from endosynth.io.images import read_image_size
from endosynth.io.names import (
    CORRUPTED_ID_PATTERN,
    MISSING_VALUE_PATTERN,
    collapse_whitespace,
    deduplicate_names,
    is_known_id,
    normalize_id,
    parse_split_from_stem,
    parse_split_name,
)
from endosynth.io.path_resolver import PathResolver
from endosynth.io.spreadsheets import Sheet
from endosynth.preparation.sources.generic.shapes import Shape
from endosynth.preparation.sources.generic.table_columns import (
    BOX_ROLES,
    GROUP_ROLES,
    TableColumns,
    identify_columns,
    is_flag_set,
)
from endosynth.preparation.sources.generic.table_files import list_table_files, read_table
from endosynth.preparation.sources.options import DISABLED, ReadOptions
from endosynth.preparation.sources.records import Grouping, SourceDataset, SourceRecord, get_weakest_grouping

_OPTIONAL_ROLES = ("mask", "label", "text", "split", "fold")
_ROBOFLOW_NO_CLASS = "Unlabeled"

type _FileMetadata = defaultdict[str, list[str]]  # column role -> the cells of all rows that refer to one file


class _GroupId(NamedTuple):
    grouping: Grouping
    name: str


def apply_tables(tree: FileTree, source: SourceDataset, options: ReadOptions) -> bool:
    """Update the records from the tables in the input, and return whether any table refers to the files.

    If one does, records that are in no table are excluded.
    """
    metadata_by_path = _collect_metadata(tree, source, options)
    if metadata_by_path is None:
        return False
    all_metadata = metadata_by_path.values()
    mask_paths = {Path(mask) for metadata in all_metadata for mask in metadata["mask"]}
    primary_role = next(
        (role for role in GROUP_ROLES if any(_normalize_ids(metadata[role]) for metadata in all_metadata)), None
    )
    valid_records = []
    for record in source.records:
        if record.path not in metadata_by_path:
            if record.path not in mask_paths:
                source.excluded.append((record.name, "not in the table"))
            continue
        try:
            _apply_metadata(record, metadata_by_path[record.path], primary_role)
        except _InconsistentRowsError as error:
            source.problems.append(str(error))
        else:
            valid_records.append(record)
    source.records = valid_records
    _assign_groups(source, metadata_by_path, primary_role)
    return True


class _InconsistentRowsError(Exception):
    """The rows that refer to one file do not determine its metadata."""


def _collect_metadata(tree: FileTree, source: SourceDataset, options: ReadOptions) -> dict[Path, _FileMetadata] | None:
    """Return the metadata of each file, or None if no table has a column of file names."""
    table_files = list_table_files(tree)
    if not table_files:
        return None
    resolver = PathResolver(tree)
    metadata_by_path: dict[Path, _FileMetadata] = defaultdict(lambda: defaultdict(list))
    columns_by_table = {}
    group_column = None if options.group_column == DISABLED else options.group_column
    for file in table_files:
        sheet = read_table(tree, file, resolver)
        if sheet is None:
            source.notes.append(f"{tree.get_display_name(file)} refers to no images, so it was not read.")
            continue
        columns = columns_by_table[file] = identify_columns(tree.root / file, sheet, group_column)
        if columns.summary not in source.notes:
            source.notes.append(columns.summary)
        source.has_group_column |= columns.has_group_column
        defaults = {"split": parse_split_from_stem(file.stem)}
        for path, row in _parse_rows(tree, file, sheet, columns, resolver, source):
            for role, value in (defaults | row).items():
                metadata_by_path[path][role].append(value)
    has_patients = source.grouping == "patient" or any(
        "patient" in columns.index_by_role for columns in columns_by_table.values()
    )
    has_group_option = options.group_column or options.group_regex
    if options.strict and not has_patients and not has_group_option:
        _check_no_unused_identifier(tree, columns_by_table)
    return dict(metadata_by_path) if columns_by_table else None


def _check_no_unused_identifier(tree: FileTree, columns_by_table: dict[PurePosixPath, TableColumns]) -> None:
    for file, columns in columns_by_table.items():
        headings = columns.possible_patient_headings
        if headings:
            raise InputError(
                f"In {tree.root / file}, the column {' or '.join(headings)} may identify patients. If it does, pass "
                f'--group-column "{headings[0]}". If no column does, pass --group-column {DISABLED}.'
            )


def _parse_rows(
    tree: FileTree,
    file: PurePosixPath,
    sheet: Sheet,
    columns: TableColumns,
    resolver: PathResolver,
    source: SourceDataset,
) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield (file path, cells by role) for each valid row, and add each invalid row to `source.problems`."""
    record_paths = {record.path for record in source.records}
    image_paths = {tree.root / image for image in tree.images}
    for line_number, cells in sheet.rows:
        row = {role: cells[index] for role, index in columns.index_by_role.items()}
        if columns.index_by_class:
            classes = [name for name, index in columns.index_by_class.items() if is_flag_set(cells[index])]
            row["label"] = SEPARATOR.join(name for name in classes if name != _ROBOFLOW_NO_CLASS)
        if all(row.get(role) for role in BOX_ROLES):
            row["box"] = json.dumps([row.get("label"), *(row[role] for role in BOX_ROLES)])
        for role in _OPTIONAL_ROLES:
            if role in row and re.fullmatch(MISSING_VALUE_PATTERN, row[role].lower()):
                row[role] = ""
        try:
            path = resolver.resolve(row.pop("file"), file, record_paths)
            if row.get("mask"):
                row["mask"] = str(resolver.resolve(row["mask"], file, image_paths, exclude=path))
            _validate_row(row)
        except ValueError as error:
            source.problems.append(f"{tree.get_display_name(file)}, line {line_number}: {error}")
        else:
            yield path, row


def _validate_row(row: dict[str, str]) -> None:
    for role in GROUP_ROLES:
        if re.fullmatch(CORRUPTED_ID_PATTERN, row.get(role, ""), re.IGNORECASE):
            raise ValueError(
                f"the {role} ID {row[role]!r} is in scientific notation or is a formula error. "
                "Format the column as text and re-enter the ID."
            )
    if row.get("split") and not parse_split_name(row["split"]):
        raise ValueError(f"the split {row['split']!r} is unknown. Use train, val or test.")
    if row.get("fold") and not normalize_id(row["fold"]).isdecimal():
        raise ValueError(f"the fold {row['fold']!r} is not an integer. Number the folds.")


def _normalize_ids(cells: list[str]) -> tuple[str, ...]:
    return deduplicate_names(normalize_id(cell) for cell in cells if is_known_id(cell))


def _apply_metadata(record: SourceRecord, metadata: _FileMetadata, primary_role: Grouping | None) -> None:
    """Set all fields but the group. `primary_role` is the coarsest group role for which the tables have any ID."""
    primary_cells = metadata[primary_role] if primary_role else []
    if primary_cells and not any(primary_cells) and not record.group:
        # Spreadsheets save the value of merged cells in the first row only.
        raise _InconsistentRowsError(
            f"{record.name} has a blank {primary_role}. Repeat the ID in each row, or write `unknown`."
        )
    values_by_role: dict[str, tuple[str, ...]] = {
        **{role: _normalize_ids(metadata[role]) for role in GROUP_ROLES},
        "split": deduplicate_names(map(parse_split_name, metadata["split"])),
        "fold": deduplicate_names(map(normalize_id, metadata["fold"])),
        "centre": deduplicate_names(metadata["centre"]),
        "mask": deduplicate_names(metadata["mask"]),
    }
    for role, values in values_by_role.items():
        if len(values) > 1:
            raise _InconsistentRowsError(f"{record.name} has more than one {role} ({', '.join(values)}). Keep one.")
    value_by_role = {role: values[0] for role, values in values_by_role.items() if values}

    record.split = value_by_role.get("split", record.split)
    record.center = value_by_role.get("centre", record.center)
    record.fold = int(value_by_role["fold"]) if "fold" in value_by_role else None
    if "mask" in value_by_role:
        record.mask_path = Path(value_by_role["mask"])
    if metadata["label"]:
        labels = [label for cell in metadata["label"] for label in re.split(r"[|;]", cell)]
        record.labels = deduplicate_names(map(_normalize_label, labels))
    if metadata["box"]:
        record.boxes = _parse_boxes(record, metadata["box"])
    texts = [text for cell in metadata["text"] for text in cell.split(SEPARATOR)]
    record.texts = deduplicate_names(map(collapse_whitespace, texts))


def _parse_boxes(record: SourceRecord, cells: list[str]) -> tuple[LabeledBox, ...]:
    """Each cell is a JSON array of a label and four pixel coordinates."""
    try:
        size = read_image_size(record.path)
        shapes = [
            Shape.from_corners(_normalize_label(label or UNNAMED_CLASS), list(map(float, edges)), size)
            for label, *edges in map(json.loads, cells)
        ]
    except ValueError as error:
        raise _InconsistentRowsError(f"A box of {record.name} cannot be read ({error}). Correct its row.") from None
    return tuple(shape.box for shape in shapes if shape.box)


def _normalize_label(label: str) -> str:
    """Collapse whitespace, and write a numeric grade such as `1.0` as `1`."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", collapse_whitespace(label))


def _assign_groups(
    source: SourceDataset, metadata_by_path: dict[Path, _FileMetadata], primary_role: Grouping | None
) -> None:
    """Use the coarsest known ID of each record as its group, whether it comes from a table or a directory name."""
    ids_by_record = []
    for record in source.records:
        ids = []
        for role in GROUP_ROLES:
            for name in _normalize_ids(metadata_by_path[record.path][role]):
                # Qualify secondary IDs with their role, so that video 3 differs from patient 3.
                ids.append(_GroupId(role, name if role == primary_role else f"{role} {name}"))
        if record.group:
            ids.append(_GroupId(source.grouping, record.group))
        ids_by_record.append(sorted(ids, key=lambda group_id: GROUP_ROLES.index(group_id.grouping)))

    selected_ids = {ids[0] for ids in ids_by_record if ids}
    for record, ids in zip(source.records, ids_by_record, strict=True):
        record.group = ids[0].name if ids else ""
        # If another record is grouped by one of this record's finer IDs, the two belong together.
        record.linked_ids = tuple(group_id.name for group_id in ids[1:] if group_id in selected_ids)
    source.grouping = get_weakest_grouping(group_id.grouping for group_id in selected_ids)
