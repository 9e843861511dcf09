"""Reading and validating a table of answers that were collected with another tool."""

import logging
import re
import unicodedata
from pathlib import Path

import pandas as pd

from endosynth.errors import InputError
from endosynth.io.names import CORRUPTED_ID_PATTERN, MISSING_VALUE_PATTERN, normalize_id, normalize_name
from endosynth.io.spreadsheets import ColumnMatcher, Sheet, unescape_formula
from endosynth.readers.analysis.progress import EXCLUDED_BY_ORGANIZER, FAILED_ATTENTION_CHECK, UNFINISHED
from endosynth.readers.analysis.responses import NOT_DISPLAYED, OPTIONAL_COLUMNS, RATING_PREFIX, REQUIRED_COLUMNS
from endosynth.readers.design import CLASSES

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 100 * 2**20

_CLASS_BY_NAME: dict[str, str] = {
    **{name: name for name in CLASSES},
    "fake": "synthetic",
    "generated": "synthetic",
    "augmented": "pseudosynthetic",
}
_COLUMN_MATCHER = ColumnMatcher.from_names(
    {
        **{name: name for name in (*REQUIRED_COLUMNS, *OPTIONAL_COLUMNS, "confidence", "screen", "seconds")},
        "notes": "note",
    }
)
# "None" does not mean an empty cell here, because it can be a level of experience.
_EMPTY_CELL_PATTERN = rf"{MISSING_VALUE_PATTERN}|[-\u2013\u2014.?]+"
_KNOWN_EXCLUSION_REASONS = (UNFINISHED, FAILED_ATTENTION_CHECK, EXCLUDED_BY_ORGANIZER, NOT_DISPLAYED)
_GENERIC_EXCLUSION_REASON = "marked in the file"


def read_answer_file(path: Path) -> pd.DataFrame:
    """Return the answers in the same form as `load_responses`, indexed by line number."""
    table = _read_known_columns(path)
    for column in ("reader", "image", "truth"):
        is_empty = table[column] == ""
        if is_empty.any():
            raise InputError(f"{path} has no {column} in line {is_empty.idxmax()}. Fill it in, or delete the row.")
    for column in ("reader", "image", "group", "generator", "site", "patient"):
        table[column] = _unify_spellings(table[column], path)
    table["left_out"] = table["left_out"].map(_parse_exclusion_reason)
    for column in ("truth", "answer"):
        table[column] = _parse_classes(table[column], path)
    _check_unique_answers(table, path)
    for column in ("truth", "generator", "site", "patient"):
        table[column] = _propagate_values(table, "image", column, path)
    table["group"] = _propagate_values(table, "reader", "group", path)
    return table


def _read_known_columns(path: Path) -> pd.DataFrame:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_FILE_BYTES >> 20} MB for a table of answers.")
    sheet = _COLUMN_MATCHER.read_sheet(path, REQUIRED_COLUMNS)
    header = [_match_column(heading) for heading in sheet.header] if sheet else []
    missing_columns = [name for name in REQUIRED_COLUMNS if name not in header]
    if sheet is None or missing_columns:
        raise InputError(
            f"{path} has no column for {', '.join(missing_columns)}. Add a header with {', '.join(REQUIRED_COLUMNS)}."
        )
    columns = [name for name in header if name]
    duplicates = [name for name in columns if columns.count(name) > 1]
    if duplicates:
        raise InputError(f"{path} has two columns named {duplicates[0]}. Rename or delete one.")
    if not sheet.rows:
        raise InputError(f"{path} has a header but no answers. Add a row for each reader and image.")
    _check_quotes_are_closed(sheet, path)
    unused_headings = [heading for heading, name in zip(sheet.header, header, strict=True) if heading and not name]
    if unused_headings:
        logger.info(f"Unused columns of {path.name}: {', '.join(unused_headings)}.")

    line_numbers, rows = zip(*sheet.rows, strict=True)
    table = pd.DataFrame(list(rows), index=list(line_numbers), columns=header)[columns].map(unescape_formula)
    for name in set(columns) - {"reader", "image"}:  # "NA" can be a reader's initials
        table[name] = table[name].mask(table[name].str.casefold().str.fullmatch(_EMPTY_CELL_PATTERN), "")
    return table.assign(**{name: "" for name in OPTIONAL_COLUMNS if name not in columns})


def _match_column(heading: str) -> str:
    """Return the canonical name of a column, or "" if the analysis does not use it."""
    rating = re.fullmatch(r"rating[\W_]+(\w.*)", heading.lower())
    if rating:
        return RATING_PREFIX + rating[1]
    return _COLUMN_MATCHER.match(heading) or ""


def _check_quotes_are_closed(sheet: Sheet, path: Path) -> None:
    """An unclosed quotation mark in a note is valid CSV, but it turns the following rows into part of that cell."""
    for line_number, cells in sheet.rows:
        for cell in cells:
            if any(map(_is_answer_row, cell.splitlines()[1:])):
                first_line_number = line_number - cell.count("\n")
                raise InputError(
                    f"In {path}, a quotation mark near line {first_line_number} is not closed, so the rows below it "
                    "would be lost. Close it, or delete it."
                )


def _is_answer_row(line: str) -> bool:
    """Return whether `line` has enough fields for a row, and two class names: a ground truth and an answer."""
    fields = re.split(r"[,;\t|]", line)
    class_count = sum(normalize_name(field) in _CLASS_BY_NAME for field in fields)
    return len(fields) >= len(REQUIRED_COLUMNS) and class_count > 1


def _unify_spellings(cells: pd.Series, path: Path) -> pd.Series:
    """Replace each identifier by its first spelling in the column."""
    is_corrupted = cells.str.fullmatch(CORRUPTED_ID_PATTERN, case=False)
    if is_corrupted.any():
        raise InputError(
            f"In {path}, the {cells.name} in line {is_corrupted.idxmax()} is in scientific notation or is a formula "
            "error. Format the column as text, and enter the value again."
        )
    return cells.groupby(cells.map(_normalize_identifier)).transform("first")


def _normalize_identifier(identifier: str) -> str:
    """Ignore letter case and leading zeros (`017` equals `17`), but keep punctuation (`1-12` is not `11-2`)."""
    identifier = unicodedata.normalize("NFKC", identifier)
    if re.fullmatch(r"\d+([.,]0+)?", identifier):
        return normalize_id(identifier)
    return " ".join(identifier.casefold().split())


def _parse_exclusion_reason(cell: str) -> str:
    """Free text is replaced by a generic reason, because it can name a reader and reasons are shareable."""
    if _normalize_identifier(cell) in ("", "0", "no", "n", "false", "f", "none"):
        return ""
    return cell.lower() if cell.lower() in _KNOWN_EXCLUSION_REASONS else _GENERIC_EXCLUSION_REASON


def _parse_classes(cells: pd.Series, path: Path) -> pd.Series:
    """Digits and yes/no are rejected, because studies disagree on which value means real."""
    classes = cells.map(lambda cell: _CLASS_BY_NAME.get(normalize_name(cell)) if cell else "")
    is_unknown = classes.isna()
    if is_unknown.any():
        line_number = is_unknown.idxmax()
        raise InputError(
            f"In {path}, the {cells.name} is {cells[line_number]!r} in line {line_number}. "
            "Write real, pseudosynthetic or synthetic."
        )
    return classes.astype(str)


def _check_unique_answers(table: pd.DataFrame, path: Path) -> None:
    is_duplicate = table.duplicated(["reader", "image"])
    if is_duplicate.any():
        reader, image = table.loc[is_duplicate, ["reader", "image"]].iloc[0]
        raise InputError(
            f"In {path}, reader {reader!r} answers image {image!r} more than once (line {is_duplicate.idxmax()}). "
            "Keep one answer, or give different images different names."
        )


def _propagate_values(table: pd.DataFrame, key_column: str, column: str, path: Path) -> pd.Series:
    """Copy each value of `column` to all rows with the same `key_column`. Conflicting values are an error."""
    pairs = table.loc[table[column] != "", [key_column, column]].drop_duplicates()
    is_conflict = pairs.duplicated(key_column)
    if is_conflict.any():
        key = pairs.loc[is_conflict, key_column].iloc[0]
        values = ", ".join(map(repr, pairs.loc[pairs[key_column] == key, column]))
        raise InputError(
            f"In {path}, {key_column} {key!r} has more than one {column}: {values}. "
            f"Correct it, or give different {key_column}s different names."
        )
    return pairs.set_index(key_column)[column].reindex(table[key_column], fill_value="").set_axis(table.index)
