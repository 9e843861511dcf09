"""Identification of the columns of a metadata table."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from endosynth.errors import InputError
from endosynth.io.names import is_known_id, normalize_id, normalize_name, split_camel_case
from endosynth.io.spreadsheets import ColumnMatcher, Sheet
from endosynth.preparation.sources.generic.class_terms import is_clinical_text
from endosynth.preparation.sources.generic.path_roles import FILE_FORMAT_NAMES, get_format_rank
from endosynth.preparation.sources.records import Grouping

GROUP_ROLES: tuple[Grouping, ...] = ("patient", "case", "video")  # coarsest first
BOX_ROLES = ("xmin", "ymin", "xmax", "ymax")

_ID_SUFFIX = "(id|no|nr|number|code|name)?"
_FORMAT_PREFIX = f"({'|'.join(FILE_FORMAT_NAMES)})?"
_PATIENT_WORDS = "patient(en)?|subject|participant|pat|pt|paciente|paziente|proband|患者|病人"
COLUMN_MATCHER = ColumnMatcher(
    {
        "file": rf"{_FORMAT_PREFIX}(image|img|video|frame)?(file|filename|filepath|path)s?"
        r"|(image|img|picture|photo)(name|id)?s?",
        "mask": rf"{_FORMAT_PREFIX}(mask|segmentation)(file|filename|filepath|path|name)?s?",
        "label": r"(label|class|classe|finding|diagnosis|category)(s|name)?",
        "text": r"(text|prompt|caption|description)s?",
        "patient": rf"({_PATIENT_WORDS}){_ID_SUFFIX}|pid|mrn|(nhs|medicalrecord){_ID_SUFFIX}",
        "case": rf"(case|procedure|exam|examination|study){_ID_SUFFIX}",
        "video": rf"(video|recording|sequence|seq|clip){_ID_SUFFIX}",
        "centre": rf"(centre|center|site|clinic){_ID_SUFFIX}|hospital(id|code|name)?",
        "split": r"split|set|subset|partition",
        "fold": r"fold",
        **{role: role for role in BOX_ROLES},
    },
    ignore_parentheses=True,
)

# These patterns match the lowercase words of a heading, separated by spaces.
_IDENTIFIER_HEADING = re.compile(
    r"id\b|name\b|\b(no|nr|number|code|key|ref|hash|pseudonym|initials|group|dob|birth|nom|nombre)\b|番号|编号|姓名|氏名"
)
_PATIENT_HEADING = re.compile(r"(patient|subject|participant).*(id|key|hash|ref|num|pseudonym)|hospital n[oru]")
_NON_PATIENT_HEADING = re.compile(
    r"\b(frame|image|class|category|label|annotat\w+|reader|rater|width|height|size|area|age|score|time\w*)\b"
)
_CODE = re.compile(r"[^\W\d]{1,8}[\W_]?\d{2,}\S*|\d{5,}|\d+([-/.]\d+){2}|[0-9a-f-]{12,}")
_MIN_CODE_COUNT = 4
_MIN_RUN_COUNT = 8


@dataclass
class TableColumns:
    index_by_role: dict[str, int] = field(default_factory=dict)
    index_by_class: dict[str, int] = field(default_factory=dict)  # one-hot or multi-hot label columns
    possible_patient_headings: list[str] = field(default_factory=list)
    has_group_column: bool = False  # the column that --group-column names is present
    summary: str = ""  # for the user: which columns are used, and as what


def identify_columns(path: Path, sheet: Sheet, group_column: str | None = None) -> TableColumns:
    """Assign a role to each recognized column. Raises InputError if that is ambiguous."""
    roles = [COLUMN_MATCHER.match(heading) for heading in sheet.header]
    is_roboflow_table = path.name == "_classes.csv"
    if is_roboflow_table:  # every other heading is a class, even `clip` or `mask`
        file_index = min(range(len(roles)), key=lambda index: (roles[index] != "file", index))
        roles = ["file" if index == file_index else None for index in range(len(roles))]
    columns = TableColumns()
    normalized_headings = list(map(normalize_name, sheet.header))
    if group_column and normalize_name(group_column) in normalized_headings:
        columns.has_group_column = True
        group_index = normalized_headings.index(normalize_name(group_column))
        group_role = roles[group_index] if roles[group_index] in GROUP_ROLES else "patient"
        columns.index_by_role[str(group_role)] = group_index
        roles = [None if role in GROUP_ROLES or index == group_index else role for index, role in enumerate(roles)]
    for index in sorted(range(len(roles)), key=lambda index: _rank_heading(sheet.header[index])):
        role = roles[index]
        first_heading = sheet.header[columns.index_by_role.setdefault(role, index)] if role else ""
        is_conflict = role and columns.index_by_role[role] != index and role not in GROUP_ROLES
        if is_conflict and _rank_heading(first_heading) == _rank_heading(sheet.header[index]):
            raise InputError(
                f"{path} has two columns for the {role}: {first_heading} and {sheet.header[index]}. Keep one."
            )
    _check_patient_column(path, sheet, columns.index_by_role.get("patient"))

    used_indices = set(columns.index_by_role.values())
    unused_indices = [index for index, heading in enumerate(sheet.header) if heading and index not in used_indices]
    if "label" not in columns.index_by_role:
        columns.index_by_class = _find_class_columns(sheet, unused_indices, is_roboflow_table)
        unused_indices = [index for index in unused_indices if index not in columns.index_by_class.values()]
    columns.summary = _summarize_columns(path, sheet, columns, unused_indices)
    if "file" not in columns.index_by_role:  # in a table of videos, the `video` column has the file names
        columns.index_by_role["file"] = list(map(COLUMN_MATCHER.match, sheet.header)).index("video")
        columns.index_by_role.pop("video", None)
    columns.possible_patient_headings = [
        sheet.header[index] for index in unused_indices if _may_identify_patients(sheet, index, columns.index_by_role)
    ]
    return columns


def _rank_heading(heading: str) -> tuple[bool, int]:
    """Return a sort key: `png_path` precedes `tif_path`, and `image_id`, which may be a row number, is last."""
    name = normalize_name(heading)
    file_format = next((file_format for file_format in FILE_FORMAT_NAMES if name.startswith(file_format)), "")
    return name == "imageid", get_format_rank(file_format)


def _check_patient_column(path: Path, sheet: Sheet, patient_index: int | None) -> None:
    if patient_index is not None and sheet.rows and not any(cells[patient_index] for _, cells in sheet.rows):
        # Formula errors in a workbook, such as #REF!, are read as blank cells.
        raise InputError(
            f"In {path}, the column {sheet.header[patient_index]} is blank or contains only formula errors. "
            "Enter the IDs as plain values, or remove the column."
        )


def is_flag_set(cell: str) -> bool:
    return normalize_id(cell) in {"1", "true"}


def _find_class_columns(sheet: Sheet, indices: list[int], is_roboflow_table: bool) -> dict[str, int]:
    """Return the 0/1 columns by heading, if exactly one is set in each row or their headings are clinical terms."""
    flag_columns = {
        sheet.header[index]: index
        for index in indices
        if all(normalize_id(cells[index]) in {"", "0", "1", "true", "false"} for _, cells in sheet.rows)
    }
    flag_columns = {name: index for name, index in flag_columns.items() if any(cells[index] for _, cells in sheet.rows)}
    is_one_hot = all(sum(is_flag_set(cells[index]) for index in flag_columns.values()) == 1 for _, cells in sheet.rows)
    if is_roboflow_table or (len(flag_columns) > 1 and (is_one_hot or all(map(is_clinical_text, flag_columns)))):
        return flag_columns
    return {}


def _may_identify_patients(sheet: Sheet, index: int, index_by_role: dict[str, int]) -> bool:
    """Return whether a column looks like an identifier, and has a value that several groups or files share."""
    group_index = next(index_by_role[role] for role in (*GROUP_ROLES, "file") if role in index_by_role)
    rows = [cells for _, cells in sheet.rows if is_known_id(cells[index])]
    groups_by_value = defaultdict(set)
    for cells in rows:
        groups_by_value[cells[index]].add(cells[group_index])
    words = " ".join(re.findall(r"[^\W_]+", split_camel_case(sheet.header[index]).casefold()))
    if _PATIENT_HEADING.search(words):
        return True  # even with one frame each, another table may have the same patients
    has_shared_value = any(len(groups) > 1 for groups in groups_by_value.values())
    if not has_shared_value or len(groups_by_value) < 2 or _NON_PATIENT_HEADING.search(words):
        return False
    if _IDENTIFIER_HEADING.search(words):
        return True
    if all(map(is_clinical_text, groups_by_value)):
        return False
    has_codes = len(groups_by_value) >= _MIN_CODE_COUNT and all(map(_CODE.fullmatch, groups_by_value))
    run_count = len(list(groupby(cells[index] for cells in rows)))
    are_values_contiguous = run_count == len(groups_by_value)  # each value is one block of rows
    return has_codes or (are_values_contiguous and run_count >= _MIN_RUN_COUNT)


def _summarize_columns(path: Path, sheet: Sheet, columns: TableColumns, unused_indices: list[int]) -> str:
    descriptions = [f"{sheet.header[index]} as {role}" for role, index in columns.index_by_role.items()]
    descriptions += [f"{heading} as a class" for heading in columns.index_by_class]
    summary = f"Columns of {path.name}: {', '.join(descriptions)}"
    if unused_indices:
        summary += f"; not used: {', '.join(sheet.header[index] for index in unused_indices)}"
    return summary
