"""Discovery of the metadata tables in an input."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from endosynth.errors import InputError
from endosynth.io.file_tree import TABLE_SUFFIXES, VIDEO_SUFFIXES, WORKBOOK_SUFFIXES, FileTree
from endosynth.io.names import is_known_id, normalize_id
from endosynth.io.path_resolver import PathResolver
from endosynth.io.spreadsheets import Sheet, read_sheet_texts
from endosynth.preparation.sources.generic.table_columns import COLUMN_MATCHER

_UNSUPPORTED_TABLE_SUFFIXES = (".xls", ".ods", ".numbers")
_MAX_SCANNED_CHARACTERS = 100_000  # per sheet, when searching a table without a header for file names


def list_table_files(tree: FileTree) -> list[PurePosixPath]:
    """Return the tables of the input. A workbook is omitted if there is a CSV file with the same stem."""
    if tree.table:
        return [tree.table]
    files = tree.filter_by_suffix(*TABLE_SUFFIXES - WORKBOOK_SUFFIXES)
    csv_stems = {file.with_suffix("") for file in files}
    files += [file for file in tree.filter_by_suffix(*WORKBOOK_SUFFIXES) if file.with_suffix("") not in csv_stems]
    readable_stems = {file.with_suffix("") for file in files}
    for file in tree.filter_by_suffix(*_UNSUPPORTED_TABLE_SUFFIXES):
        if file.with_suffix("") not in readable_stems:
            raise InputError(
                f"{tree.root / file} may contain labels or patient IDs, but its format is not supported. Save it as "
                '.xlsx or "CSV UTF-8" with the same name in the same directory, or move it out of the input.'
            )
    return files


def read_table(tree: FileTree, file: PurePosixPath, resolver: PathResolver) -> Sheet | None:
    """Return the table, or None if it is unrelated to the images.

    A table that mentions the images may also identify their patients, and ignoring it could cause leakage. It is
    therefore an error if such a table, or such a sheet of a workbook, has no column of file names.
    """
    path = tree.root / file
    key_roles = ("file", "video") if tree.filter_by_suffix(*VIDEO_SUFFIXES) else ("file",)
    sheet = COLUMN_MATCHER.read_sheet(path, key_roles)
    if not tree.table:
        _check_workbook_agrees(tree, file, sheet, key_roles)
    if sheet is None:
        texts = read_sheet_texts(path)
        is_empty = not any(text.strip(',;\t|"\r\n') for text in texts)
        if tree.table or is_empty or _mentions_files(texts, resolver):
            raise InputError(
                f"{path} has no header row with a column of file names. Name that column `file`, and the others "
                "`label`, `prompt`, `patient`, `centre` or `split`."
            )
    elif _mentions_files(sheet.other_sheets, resolver):
        raise InputError(
            f"Another sheet of {path} also refers to the images, but has no column `file`. "
            "Put all image metadata on one sheet."
        )
    return sheet


def _check_workbook_agrees(tree: FileTree, file: PurePosixPath, sheet: Sheet | None, key_roles: Sequence[str]) -> None:
    """Compare a table with any workbook of the same stem, because either may have been edited last."""
    for workbook_file in tree.filter_by_suffix(*WORKBOOK_SUFFIXES):
        if workbook_file == file or workbook_file.with_suffix("") != file.with_suffix(""):
            continue
        try:
            workbook_sheet = COLUMN_MATCHER.read_sheet(tree.root / workbook_file, key_roles)
        except InputError:  # the user probably saved the CSV file because the workbook is unreadable
            continue
        if workbook_sheet and (sheet is None or _normalize_rows(workbook_sheet) != _normalize_rows(sheet)):
            raise InputError(
                f"{tree.root / file} and {workbook_file.name} contain different image metadata. "
                "Move the outdated one out of the input."
            )


def _normalize_rows(sheet: Sheet) -> set[frozenset[tuple[str, str]]]:
    """Return the recognized cells in a form that is independent of row order, column order and number formatting."""
    roles = [COLUMN_MATCHER.match(heading) for heading in sheet.header]
    return {
        frozenset(
            (role, normalize_id(cell)) for role, cell in zip(roles, cells, strict=True) if role and is_known_id(cell)
        )
        for _, cells in sheet.rows
    }


def _mentions_files(texts: Sequence[str], resolver: PathResolver) -> bool:
    """Search unparsed tables for the name of an input file. Plain numbers are ignored because they are ambiguous."""
    cells = re.split(r'[,;\t|"\r\n]+', "\n".join(text[:_MAX_SCANNED_CHARACTERS] for text in texts))
    return any(resolver.has_file_name(cell) for cell in cells if cell and not cell.strip().isdecimal())
