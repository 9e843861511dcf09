"""CSV files and workbooks that users edit: tolerant parsing, column name matching and formula escaping.

The parser detects the delimiter and skips title rows, blank rows and repeated headers.
"""

__lazy_modules__ = ["pandas"]

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from endosynth.errors import InputError
from endosynth.io.file_tree import WORKBOOK_SUFFIXES
from endosynth.io.names import normalize_name

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50
_MAX_UNPACKED_WORKBOOK_MB = 200

_CELL_START = r"(^|[;\t\r\n])"  # in some locales, a spreadsheet starts a new cell after a semicolon
_FORMULA_START = r"""(?='*[ "]*[=+\-@])"""
_UNESCAPED_FORMULA = re.compile(_CELL_START + _FORMULA_START)
_ESCAPED_FORMULA = re.compile(f"{_CELL_START}'{_FORMULA_START}")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


@dataclass(frozen=True)
class Sheet:
    """A parsed table. All cells are strings without surrounding whitespace."""

    header: list[str]
    rows: list[tuple[int, list[str]]]  # (line number, one cell per column)
    other_sheets: tuple[str, ...] = ()  # the other sheets of the workbook, as CSV text


class ColumnMatcher:
    """Maps column headings to roles, such as `Patient ID` to "patient"."""

    def __init__(self, patterns: Mapping[str, str], ignore_parentheses: bool = False) -> None:
        """`patterns` maps each role to a regex that must match the entire heading after `normalize_name`.

        With `ignore_parentheses`, a heading such as `xmin (px)` is first matched without the part from `(` or `[` on.
        """
        self._patterns = {role: re.compile(pattern) for role, pattern in patterns.items()}
        self._ignore_parentheses = ignore_parentheses

    @classmethod
    def from_names(cls, roles_by_heading: Mapping[str, str]) -> Self:
        """Create a matcher from literal headings. Several headings may have the same role."""
        alternatives: dict[str, list[str]] = {}
        for heading, role in roles_by_heading.items():
            alternatives.setdefault(role, []).append(re.escape(normalize_name(heading)))
        return cls({role: "|".join(headings) for role, headings in alternatives.items()})

    def match(self, heading: str) -> str | None:
        """Return the first role whose pattern matches `heading`, or None."""
        variants = [re.sub(r"[(\[].*", "", heading), heading] if self._ignore_parentheses else [heading]
        for name in map(normalize_name, variants):
            for role, pattern in self._patterns.items():
                if pattern.fullmatch(name):
                    return role
        return None

    def read_sheet(self, path: Path, key_roles: Container[str]) -> Sheet | None:
        """Read the table whose header has a column with one of `key_roles`. Returns None if there is none."""

        def is_key_column(name: str) -> bool:
            role = self.match(name)
            return role is not None and role in key_roles

        return read_sheet(path, is_key_column)


def escape_formula(cell: str) -> str:
    """Insert an apostrophe before any text that a spreadsheet would evaluate as a formula (CSV injection)."""
    return cell if _NUMBER.fullmatch(cell) else _UNESCAPED_FORMULA.sub(r"\1'", cell)


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return _ESCAPED_FORMULA.sub(r"\1", cell)


def read_sheet_texts(path: Path) -> list[str]:
    """Return the text of a CSV file, or of each sheet of a workbook converted to CSV."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook_texts(path)
    try:
        return [path.read_text(encoding="utf-8-sig")]
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None


def read_sheet(path: Path, is_key_column: Callable[[str], bool]) -> Sheet | None:
    """Read the table whose header has a key column. Returns None if there is none.

    `is_key_column` is called with each candidate heading after `normalize_name`.
    """
    sheets = []
    other_texts = []
    for text in read_sheet_texts(path):
        sheet = _parse_sheet(text, path, is_key_column)
        if sheet:
            sheets.append(sheet)
        else:
            other_texts.append(text)
    if len(sheets) > 1:
        raise InputError(f"{path} has {len(sheets)} sheets that could be the table. Save each as a separate file.")
    return replace(sheets[0], other_sheets=tuple(other_texts)) if sheets else None


class _HeaderCandidate(NamedTuple):
    cell_count: int
    line_number: int
    delimiter: str


def _read_workbook_texts(path: Path) -> list[str]:
    try:
        # openpyxl warns about styles and drop-down lists, which do not affect the values.
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_WORKBOOK_MB * 1e6:
                raise ValueError(f"it unpacks to over {_MAX_UNPACKED_WORKBOOK_MB} MB")
            sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except Exception as error:  # openpyxl propagates any exception from its zip and XML parsers
        raise InputError(f'{path} cannot be read as a workbook ({error}). Save it as "CSV UTF-8".') from None
    return [sheet.to_csv(header=False, index=False, lineterminator="\n") for sheet in sheets.values()]


def _parse_sheet(text: str, path: Path, is_key_column: Callable[[str], bool]) -> Sheet | None:
    try:
        candidate = _find_header(text, is_key_column)
        if candidate is None:
            return None
        all_rows = _iterate_rows(text, candidate.delimiter)
        (_, header), *rows = [(number, cells) for number, cells in all_rows if number >= candidate.line_number]
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV file ({error}). Check it for a stray quotation mark.") from None

    has_unbalanced_quotes = text.count('"') % 2 == 1
    for line_number, cells in rows:
        if has_unbalanced_quotes and any("\n" in cell for cell in cells):  # later rows were parsed into this cell
            raise InputError(
                f"{path} has a stray quotation mark, at or above line {line_number}. Remove it, or close it."
            )
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}, has more cells than the header. "
                f"Quote any cell that contains {candidate.delimiter!r}."
            )
    column_count = max(index for index, heading in enumerate(header) if heading) + 1
    padding = [""] * column_count
    padded_rows = [(number, (cells + padding)[:column_count]) for number, cells in rows if cells != header]
    return Sheet(header[:column_count], padded_rows)


def _find_header(text: str, is_key_column: Callable[[str], bool]) -> _HeaderCandidate | None:
    """Of the rows with a key column under any delimiter, return the earliest with the most nonempty cells."""
    candidates = []
    for delimiter in _DELIMITERS:
        for line_number, cells in islice(_iterate_rows(text, delimiter), _MAX_TITLE_ROWS):
            if any(is_key_column(normalize_name(cell)) for cell in cells):
                candidates.append(_HeaderCandidate(sum(map(bool, cells)), line_number, delimiter))
    return max(candidates, key=lambda candidate: (candidate.cell_count, -candidate.line_number), default=None)


def _iterate_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells
