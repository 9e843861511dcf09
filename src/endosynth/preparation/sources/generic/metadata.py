"""The groups, splits and labels that a general-purpose format takes from paths, split lists and tables."""

from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.generic.directory_classes import assign_directory_labels_or_centers
from endosynth.preparation.sources.generic.directory_names import assign_directory_groups
from endosynth.preparation.sources.generic.file_names import apply_group_pattern, assign_file_name_groups
from endosynth.preparation.sources.generic.split_lists import apply_split_lists
from endosynth.preparation.sources.generic.tables import apply_tables
from endosynth.preparation.sources.options import ReadOptions
from endosynth.preparation.sources.records import SourceDataset


def apply_metadata(
    tree: FileTree, source: SourceDataset, options: ReadOptions, *, read_split_lists: bool = True
) -> bool:
    """Set the groups, splits and labels of `source.records`, and return whether a metadata table lists them."""
    uninterpreted_names = assign_directory_groups(tree, source, options.has_patient_directories)
    if read_split_lists:
        apply_split_lists(tree, source)
    has_table = apply_tables(tree, source, options)
    if options.group_pattern is None:
        assign_file_name_groups(source)
    elif options.group_regex:
        apply_group_pattern(source, options.group_regex)
    assign_directory_labels_or_centers(tree, source, uninterpreted_names, options)
    return has_table
