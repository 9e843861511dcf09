"""Directory names that are neither structural nor groups: classes, centers, or ambiguous names that need --layout."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from endosynth.errors import InputError
from endosynth.io.file_tree import FileTree
from endosynth.io.names import normalize_name, parse_split_name
from endosynth.preparation.sources.generic.class_terms import is_clinical_text
from endosynth.preparation.sources.generic.directory_names import find_named_groups
from endosynth.preparation.sources.generic.path_roles import DirectoryChain
from endosynth.preparation.sources.options import CENTER_DIRECTORIES, CLASS_DIRECTORIES, ReadOptions
from endosynth.preparation.sources.records import SourceDataset

_CENTER_NAME = re.compile(
    r".*(hospital|cent(er|re)|clinic|klinik).*|site.{1,3}|(kvasir|cvc|etis|bkai|polypgen|piccolo|hyperkvasir|cholec|glenda|endoscapes).*"
)
_MIN_SPLITTABLE_PATIENTS = 4


def assign_directory_labels_or_centers(
    tree: FileTree, source: SourceDataset, chains: Mapping[Path, DirectoryChain], options: ReadOptions
) -> None:
    """Set labels or centers from `chains`, the uninterpreted names of each directory.

    Raises InputError if the names could be patients, because a wrong guess would leak or mislabel.
    """
    if options.group_regex:
        groups = {record.group for record in source.records}
        chains = {
            directory: tuple(name for name in chain if name not in groups and not re.search(options.group_regex, name))
            for directory, chain in chains.items()
        }
    record_chains = [chains[record.path.parent] for record in source.records]
    names = sorted({name for chain in record_chains for name in chain})
    if not names:
        return
    has_labels = any(record.labels for record in source.records)
    layout = options.layout if options.layout in {CLASS_DIRECTORIES, CENTER_DIRECTORIES, "images"} else None
    layout = layout or _detect_layout(source, record_chains, names)
    if layout is None and options.strict and not _are_directories_irrelevant(source, names, options):
        raise InputError(
            f"In {tree.root}, directories such as {', '.join(names[:3])} could be classes, patients or centers. Pass "
            "--layout class-directories, --layout patient-directories (or --patient-folders), --layout "
            "center-directories, or --layout images to ignore their names. For patient IDs elsewhere in the path, "
            "pass --group-pattern REGEX."
        )
    if layout == CLASS_DIRECTORIES and not has_labels:
        for record, chain in zip(source.records, record_chains, strict=True):
            record.labels = chain[-1:]
    elif layout == CENTER_DIRECTORIES:
        for record, chain in zip(source.records, record_chains, strict=True):
            record.center = record.center or next(iter(chain), "")
        source.notes.append(f"Directories such as {names[0]} are centers. To change this, pass --layout.")
    else:
        source.notes.append(f"Directory names such as {names[0]} were not used.")


def may_be_patient_names(names: Collection[str]) -> bool:
    """Return whether enough of `names` are neither centers, splits nor recognized groups to be split as patients."""
    groups = find_named_groups(names, patient_folders=False)
    unknown_names = [
        name
        for name in names
        if name not in groups and not parse_split_name(name) and not _CENTER_NAME.fullmatch(normalize_name(name))
    ]
    return len(unknown_names) >= _MIN_SPLITTABLE_PATIENTS


def _detect_layout(source: SourceDataset, chains: list[DirectoryChain], names: Collection[str]) -> str | None:
    """Return the meaning of `names` if it is evident."""
    if all(_CENTER_NAME.fullmatch(normalize_name(name)) for name in names):
        return CENTER_DIRECTORIES
    splits_by_name = defaultdict(set)
    for record, chain in zip(source.records, chains, strict=True):
        for name in chain:
            splits_by_name[name].add(record.split)
    is_nested = any(len(chain) > 1 for chain in chains)
    clinical_count = sum(map(is_clinical_text, names))
    if clinical_count == len(names) or (not is_nested and 2 * clinical_count >= len(names)):
        return CLASS_DIRECTORIES
    if is_nested:
        return None
    if _has_annotations(source):
        is_test_only = all(splits == {"test"} for splits in splits_by_name.values())
        return CENTER_DIRECTORIES if is_test_only else None
    is_in_several_splits = all(len(splits) > 1 for splits in splits_by_name.values())
    is_grade = set(names) == set(map(str, range(len(names))))
    are_plain_classes = source.grouping == "none" and (is_grade or 1 < len(names) < _MIN_SPLITTABLE_PATIENTS)
    if are_plain_classes or is_in_several_splits or _contain_patients(source, chains):
        return CLASS_DIRECTORIES
    return None


def _has_annotations(source: SourceDataset) -> bool:
    return any(record.labels or record.texts or record.mask_path or record.mask_reader for record in source.records)


def _contain_patients(source: SourceDataset, chains: list[DirectoryChain]) -> bool:
    """Return whether each directory has several patients on average, and so cannot itself be a patient."""
    patient_count = len({record.group for record in source.records})
    return source.grouping == "patient" and patient_count >= 2 * len(set(chains))


def _are_directories_irrelevant(source: SourceDataset, names: Collection[str], options: ReadOptions) -> bool:
    """Return whether ignoring `names` can lose neither a patient ID nor a label."""
    if len(names) == 1:
        return True
    labels = {normalize_name(label) for record in source.records for label in record.labels}
    if labels.issuperset(map(normalize_name, names)):
        return True
    has_given_groups = source.grouping == "patient" or options.group_regex or source.has_group_column
    return bool(has_given_groups) and not options.has_patient_directories and _has_annotations(source)
