"""Groups (patients, cases or videos) from directory names.

A directory is a group if it has a name like `patient_7`, contains a record number, or is one of more than ten numbered
directories. If a path has several, the group is chosen in this order: a name that contains `patient_N` or `subject_N`,
the outermost one that is not a date, a date. `directory_classes` interprets the other names.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from endosynth.io.file_tree import FileTree
from endosynth.io.names import decode_file_name, normalize_name
from endosynth.preparation.sources.generic.path_roles import DirectoryChain, parse_directory
from endosynth.preparation.sources.records import UNKNOWN_CENTER, Grouping, SourceDataset, get_weakest_grouping

_GROUPING_BY_PREFIX: dict[str, Grouping] = {
    **dict.fromkeys(("patient", "pat", "pt", "p", "subject", "sub", "id"), "patient"),
    **dict.fromkeys(("case", "procedure", "exam", "study"), "case"),
    **dict.fromkeys(("video", "vid", "sequence", "seq", "clip"), "video"),
}
# A prefix and a number. The lookahead excludes tumor stages such as `pT2`.
_GROUP_NAME = re.compile(rf"[\W_]*(?!(?-i:pT))({'|'.join(_GROUPING_BY_PREFIX)})[\W_]*(\d+)", re.IGNORECASE)
_PATIENT_NAME = re.compile(r"(patient|subject)[\W_]*(\d+)", re.IGNORECASE)
_DATE = re.compile(r"((19|20)\d\d[\W_]?[01]\d[\W_]?[0-3]\d|\d\d?[\W_]\d\d?[\W_](19|20)\d\d)([\W_]+[\d\W_]+)?")
_YEAR = re.compile(r"(19|20)\d\d")

# These patterns match normalized names.
_VISIT = re.compile(r"(visit|v|session|ses|day)\d+")
_VISIT_SUFFIX = re.compile(rf"{_VISIT.pattern}|\d*|[a-z]")
_NUMBERED = re.compile(r"[a-z]{0,3}\d+")
_RECORD_NUMBER = re.compile(r".*\d{5}.*|(?!19|20)\d{4}")

_MAX_NUMBERED_CLASSES = 10
_MAX_AMBIGUOUS_PREFIX_LENGTH = 3


class _Group(NamedTuple):
    name: str
    grouping: Grouping


def assign_directory_groups(tree: FileTree, source: SourceDataset, patient_folders: bool) -> dict[Path, DirectoryChain]:
    """Set the group of each record, and return the uninterpreted names in the path of each record's directory.

    With `patient_folders`, the innermost directory that is not a date or a visit is a patient.
    """
    chains = {
        directory: parse_directory(PurePosixPath(directory.relative_to(tree.root))).chain
        for directory in {record.path.parent for record in source.records}
    }
    common_names = set.intersection(*map(set, chains.values())) if chains else set()
    named_groups = find_named_groups({name for chain in chains.values() for name in chain}, patient_folders)
    ids = named_groups.keys() | (_find_numbered_ids(chains.values()) - common_names)
    groups = {}
    other_names = {}
    for directory, chain in chains.items():
        patient_name = _find_innermost_name(chain) if patient_folders else None
        group_name = max((name for name in chain if name in ids or name == patient_name), key=_rank_id, default=None)
        if group_name:
            group = named_groups.get(group_name, _Group(group_name, "case"))
            groups[directory] = group._replace(grouping="patient") if patient_folders else group
        ignored_names = {group_name, *filter(_is_visit, chain)} if group_name else set(filter(_DATE.fullmatch, chain))
        other_names[directory] = tuple(
            decode_file_name(name)
            for name in chain
            if name not in ids and name not in common_names and name not in ignored_names
        )

    visit_names = [name for name, group in named_groups.items() if group.name != name]
    if visit_names:
        example = min(visit_names)
        source.notes.append(
            f"Directories such as {decode_file_name(example)} count as part of {named_groups[example].name}."
        )
    source.grouping = get_weakest_grouping(group.grouping for group in groups.values())
    for record in source.records:
        if record.path.parent in groups:
            record.group = decode_file_name(groups[record.path.parent].name)
    return other_names


def group_by_source_names(sources: Collection[SourceDataset], patient_folders: bool) -> None:
    """Treat several sources with names like `patient_7` as groups, not as centers.

    Annotation tools produce such inputs when each patient is exported separately.
    """
    raw_sources = [source for source in sources if not source.is_prepared]
    source_names = [source.original_name for source in raw_sources]
    # A source named `study_1` is a clinical study, not an examination.
    candidates = [name for name in source_names if not normalize_name(name).startswith("study")]
    groups = find_named_groups(candidates, patient_folders)
    if patient_folders and all(source.grouping != "patient" for source in raw_sources):
        groups = {name: _Group(name, "patient") for name in source_names} | groups
    if len(groups) < 2:
        return
    for source in raw_sources:
        group = groups.get(source.original_name)
        if group is None:
            continue
        is_coarser = get_weakest_grouping([group.grouping, source.grouping]) != group.grouping
        for record in source.records:
            if is_coarser or not record.group:
                record.group = group.name
            record.center = record.center or UNKNOWN_CENTER
        source.grouping = group.grouping


def _is_visit(name: str) -> bool:
    return bool(_DATE.fullmatch(name) or _YEAR.fullmatch(name) or _VISIT.fullmatch(normalize_name(name)))


def _find_innermost_name(chain: DirectoryChain) -> str | None:
    return max(reversed(chain), key=lambda name: not _is_visit(name), default=None)


def _rank_id(name: str) -> tuple[bool, bool]:
    return bool(_PATIENT_NAME.search(name)), not _DATE.fullmatch(name)


def _find_numbered_ids(chains: Iterable[DirectoryChain]) -> set[str]:
    """Return the record numbers, and the numbered names at each depth that has too many of them to be grades."""
    ids = set()
    numbered_by_depth = defaultdict(set)
    for chain in chains:
        for depth, name in enumerate(chain):
            if _RECORD_NUMBER.fullmatch(normalize_name(name)):
                ids.add(name)
            if _NUMBERED.fullmatch(normalize_name(name)):
                numbered_by_depth[depth].add(name)
    return ids.union(*(names for names in numbered_by_depth.values() if len(names) > _MAX_NUMBERED_CLASSES))


def find_named_groups(names: Iterable[str], patient_folders: bool) -> dict[str, _Group]:
    """Map each name like `patient_7` to its group.

    A suffix, as in `patient_7_2` or `patient_7b`, is read as a visit of the same patient. That is the safe error:
    merging two patients cannot cause leakage, but splitting one patient can.
    """
    matches = {name: match for name in names if (match := _PATIENT_NAME.search(name) or _GROUP_NAME.match(name))}
    numbers_by_prefix = defaultdict(set)
    for match in matches.values():
        numbers_by_prefix[match[1].lower()].add(int(match[2]))
    groups = {}
    for name, match in matches.items():
        prefix = match[1].lower()
        suffix = normalize_name(name[match.end() :])
        # Short prefixes also occur in class names, such as `p16_positive` and `P2_bleeding`.
        is_unambiguous = (
            len(prefix) > _MAX_AMBIGUOUS_PREFIX_LENGTH
            or match[0] in matches
            or len(numbers_by_prefix[prefix]) > _MAX_NUMBERED_CLASSES
        )
        if is_unambiguous or _VISIT_SUFFIX.fullmatch(suffix):
            group_name = name if patient_folders and suffix.isdecimal() else match[0]
            groups[name] = _Group(group_name, _GROUPING_BY_PREFIX[prefix])
    return groups
