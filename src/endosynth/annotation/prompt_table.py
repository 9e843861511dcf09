"""The table given to `--prompts`, which has one box or point per row."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np

from endosynth.annotation.prompts import FULL_FRAME, Box, Point, Prompt, PromptsByFrame
from endosynth.data.dataset import Dataset
from endosynth.data.provenance import ImportProvenance, PrepareProvenance
from endosynth.errors import InputError
from endosynth.io.annotations import BACKGROUND
from endosynth.io.file_tree import IMAGE_SUFFIXES, FileTree
from endosynth.io.images import read_image
from endosynth.io.names import normalize_name
from endosynth.io.path_resolver import PathResolver
from endosynth.io.spreadsheets import ColumnMatcher
from endosynth.preparation.cleaning import clean_frame
from endosynth.preparation.convert import CROP_WINDOW_COLUMN

_COLUMN_MATCHER = ColumnMatcher(
    {
        "file": r"(image|img|frame)?(file|filename|filepath|path)|(image|img|picture|frame)(name)?",
        "label": r"(label|class|category|finding)(name)?",
        "object": r"(object|instance|lesion)(id|no|nr|number)",
        "left": r"left|xmin|minx|x1",
        "top": r"top|ymin|miny|y1",
        "right": r"right|xmax|maxx|x2",
        "bottom": r"bottom|ymax|maxy|y2",
        "x": r"(point)?x",
        "y": r"(point)?y",
        "extent": r"(box|bbox)?(width|height|w|h)",
    },
    ignore_parentheses=True,
)
_BOX_ROLES = ("left", "top", "right", "bottom")
_POINT_ROLES = ("x", "y")
_EDGE_TOLERANCE = 0.02  # the fraction of the frame by which a coordinate may lie outside it
_MAX_REPORTED_ERRORS = 20


class _TableRow(NamedTuple):
    line_number: int
    file: str
    label: str
    object_id: str
    coordinates: tuple[float, ...]  # four for a box, two for a point, none for a row that only labels the frame

    @property
    def is_point(self) -> bool:
        return len(self.coordinates) == 2

    @property
    def is_background(self) -> bool:
        return normalize_name(self.label) == BACKGROUND


@dataclass(frozen=True)
class PromptTable:
    path: Path
    rows: list[_TableRow]

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give --prompts a CSV table of boxes or points.")
        sheet = _COLUMN_MATCHER.read_sheet(path, {"file"})
        columns = _find_columns(path, sheet.header if sheet else [])
        assert sheet is not None  # `_find_columns` rejects an empty header
        rows = []
        with _collect_row_errors(path) as errors:
            for line_number, cells in sheet.rows:
                try:
                    rows.append(_parse_row(line_number, {role: cells[index] for role, index in columns.items()}))
                except ValueError as error:
                    errors.append(f"line {line_number}: {error}")
        if not any(row.coordinates for row in rows):
            raise InputError(f"{path} contains no box or point. Add one row for each.")
        return cls(path, rows)

    def get_prompts(self, dataset: Dataset, originals: FileTree | None) -> PromptsByFrame:
        """Return the prompts in the coordinates of the frames of `dataset`.

        If `originals` is given, the table refers to those files, from which `dataset` was cleaned and cropped.
        """
        is_in_pixels = any(value > 1 + _EDGE_TOLERANCE for row in self.rows for value in row.coordinates)
        prompts: PromptsByFrame = {}
        with _collect_row_errors(self.path) as errors:
            for (index, path), rows in self._group_by_frame(dataset, originals, errors).items():
                image = read_image(path, path.name) if originals else dataset.read_image(index)
                height, width = image.shape[:2]
                scale = np.array([width, height] if is_in_pixels else [1, 1])
                crop_window = _get_crop_window(image, dataset, index) if originals else FULL_FRAME
                frame_labels = []
                located_rows = []
                for row in rows:
                    if row.coordinates:
                        try:
                            located_rows.append(_normalize_coordinates(row, scale, crop_window))
                        except ValueError as error:
                            errors.append(f"line {row.line_number}: {error} {row.file}, which is {width}x{height}.")
                    elif row.label:
                        frame_labels.append(Prompt(row.label))
                prompts[index] = frame_labels + _merge_into_objects(located_rows, errors)
        return prompts

    def _group_by_frame(
        self, dataset: Dataset, originals: FileTree | None, errors: list[str]
    ) -> dict[tuple[int, Path], list[_TableRow]]:
        """Group the rows by their frame's index and image path, and append unresolved file names to `errors`."""
        table = dataset.table

        def create_tree(column: str) -> FileTree:
            return FileTree(dataset.root, tuple(PurePosixPath(name) for name in table[column] if name))

        tree = originals or create_tree("file_name")
        names = table.get("input_name", table["source"]) if originals else table["file_name"]
        indices_by_path = {tree.root / name: index for index, name in enumerate(names)}
        image_paths = {tree.root / file for file in tree.filter_by_suffix(*IMAGE_SUFFIXES)} & indices_by_path.keys()
        resolver = PathResolver(tree)
        stored_names = set(table["file_name"])
        # A prepared dataset does not store the sizes of its originals, so coordinates on them cannot be converted.
        original_resolver = None
        if not originals and isinstance(dataset.info.made_by, PrepareProvenance):
            original_resolver = PathResolver(create_tree("source"))
        rows_by_frame = defaultdict(list)
        for row in self.rows:
            if original_resolver and row.file not in stored_names and original_resolver.has_file_name(row.file):
                errors.append(
                    f"line {row.line_number}: {row.file!r} is the name of a frame before `prepare` cropped it. Give "
                    "the original images as DATA, or annotate the prepared images and name them as in `file_name`."
                )
                continue
            try:
                path = resolver.resolve(row.file, PurePosixPath(self.path.name), image_paths)
            except ValueError as error:
                errors.append(f"line {row.line_number}: {error}")
            else:
                rows_by_frame[indices_by_path[path], path].append(row)
        return rows_by_frame


@contextmanager
def _collect_row_errors(path: Path) -> Iterator[list[str]]:
    """Yield a list for error messages, and raise them together as one InputError at the end of the block."""
    errors: list[str] = []
    yield errors
    if errors:
        lines = [f"Correct these rows of {path}:", *errors[:_MAX_REPORTED_ERRORS]]
        if len(errors) > _MAX_REPORTED_ERRORS:
            lines.append(f"... and {len(errors) - _MAX_REPORTED_ERRORS:,} more")
        raise InputError("\n  ".join(lines))


def _find_columns(path: Path, header: Sequence[str]) -> dict[str, int]:
    """Map each role to the index of its column."""
    columns: dict[str, int] = {}
    for index, heading in enumerate(header):
        role = _COLUMN_MATCHER.match(heading)
        if role is None:
            continue
        if role in columns and role != "extent":
            raise InputError(f"{path} has two columns for `{role}`: {header[columns[role]]} and {heading}. Keep one.")
        columns[role] = index
    has_boxes = columns.keys() >= set(_BOX_ROLES)
    # With a width and a height, x and y are ambiguous: a box's corner, its center, or a point beside the frame's size.
    has_points = columns.keys() >= set(_POINT_ROLES) and "extent" not in columns
    if "file" not in columns or not (has_boxes or has_points):
        raise InputError(
            f"{path} needs a column `file`, and either `xmin`, `ymin`, `xmax` and `ymax` for boxes, or `x` and `y` "
            "(without a width or height) for points. Rename its columns accordingly."
        )
    return columns


def _parse_row(line_number: int, cells: Mapping[str, str]) -> _TableRow:
    """Parse the cells of one row, keyed by role. Raises ValueError if the coordinates are invalid."""
    has_box = any(cells.get(role) for role in _BOX_ROLES)
    has_point = any(cells.get(role) for role in _POINT_ROLES)
    if has_box and has_point:
        raise ValueError("the row has both a box and a point. Put them in two rows with the same `object_id`.")
    coordinates: tuple[float, ...] = ()
    if has_box or has_point:
        roles = _BOX_ROLES if has_box else _POINT_ROLES
        coordinates = tuple(_parse_coordinate(role, cells.get(role, "")) for role in roles)
    if has_box:
        left, top, right, bottom = coordinates
        if right <= left or bottom <= top:
            raise ValueError("the box ends before it starts. Give its left, top, right and bottom edges.")
    return _TableRow(
        line_number=line_number,
        file=cells["file"],
        label=" ".join(cells.get("label", "").split()),
        object_id=cells.get("object", ""),
        coordinates=coordinates,
    )


def _parse_coordinate(role: str, cell: str) -> float:
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"the {role} coordinate is {cell!r}, which is not a number.")
    return value


def _get_crop_window(image: np.ndarray, dataset: Dataset, index: int) -> Box:
    """Return the part of an original image that frame `index` of `dataset` kept."""
    if CROP_WINDOW_COLUMN in dataset.table:
        return tuple(json.loads(dataset.table[CROP_WINDOW_COLUMN].iat[index]))
    # Release 0.1.0 did not store the window. It cleaned each frame alone, so the cleaning is rerun.
    provenance = dataset.info.made_by
    assert isinstance(provenance, PrepareProvenance | ImportProvenance)  # `annotate` has just converted the originals
    return clean_frame(image, None, (), provenance.size, resize_only=not provenance.clean).crop_window


def _normalize_coordinates(row: _TableRow, scale: np.ndarray, crop_window: Box) -> _TableRow:
    """Convert coordinates to fractions of `crop_window`. The caller appends the file name to a ValueError."""
    points = np.reshape(row.coordinates, (-1, 2)) / scale
    if points.min() < -_EDGE_TOLERANCE or points.max() > 1 + _EDGE_TOLERANCE:
        raise ValueError("the coordinates are outside")
    window_origin = crop_window[:2]
    window_size = np.subtract(crop_window[2:], window_origin)
    points = (points - window_origin) / window_size
    is_outside_window = points[0].max() > 1 + _EDGE_TOLERANCE or points[-1].min() < -_EDGE_TOLERANCE
    if is_outside_window and not row.is_background:
        raise ValueError("the coordinates are outside the field of view of")
    return row._replace(coordinates=tuple(points.clip(0, 1).ravel().tolist()))


def _merge_into_objects(rows: Sequence[_TableRow], errors: list[str]) -> list[Prompt]:
    """Merge one frame's rows that have the same label and object ID. `background` points are added to every object."""
    objects: dict[str | int, Prompt] = {}
    background_points = []
    for row in rows:
        if row.is_point and row.is_background:
            x, y = row.coordinates
            background_points.append(Point(x, y, is_foreground=False))
            continue
        key = f"{row.label}/{row.object_id}" if row.object_id else row.line_number
        prompt = objects.get(key, Prompt(row.label))
        if row.is_point:
            x, y = row.coordinates
            objects[key] = replace(prompt, points=(*prompt.points, Point(x, y)))
        elif prompt.box:
            errors.append(f"line {row.line_number}: the object {row.object_id} has a second box. Give it another ID.")
        else:
            left, top, right, bottom = row.coordinates
            objects[key] = replace(prompt, box=(left, top, right, bottom))
    return [replace(prompt, points=(*prompt.points, *background_points)) for prompt in objects.values()]
