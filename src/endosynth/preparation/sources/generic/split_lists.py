"""Text files such as `train.txt` and `test_list.txt`, which list the images of a split."""

from endosynth.io.file_tree import FileTree, read_text_lines
from endosynth.io.names import parse_split_from_stem
from endosynth.io.path_resolver import PathResolver
from endosynth.preparation.sources.records import SourceDataset

_SPLIT_ORDER = ("train", "val", "test")  # an image in several lists gets the last of these splits


def apply_split_lists(tree: FileTree, source: SourceDataset) -> None:
    """Set the split of every record that a list file names."""
    splits = {file: split for file in tree.filter_by_suffix(".txt") if (split := parse_split_from_stem(file.stem))}
    if not splits:
        return
    resolver = PathResolver(tree)
    records_by_path = {record.path: record for record in source.records}
    has_test_list = "test" in splits.values()
    for file, split in sorted(splits.items(), key=lambda entry: _SPLIT_ORDER.index(entry[1])):
        if split == "val" and not has_test_list:  # the only held-out list is the test set, as in Kvasir-SEG
            split = "test"
        for line in read_text_lines(tree.root / file):
            try:
                path = resolver.resolve(_extract_file_reference(line, resolver), file, records_by_path)
            except ValueError as error:
                source.problems.append(f"{tree.get_display_name(file)}: {error}")
            else:
                records_by_path[path].split = split


def _extract_file_reference(line: str, resolver: PathResolver) -> str:
    """A line is either a file name, which may contain spaces, or a file name followed by a label or a mask name."""
    words = line.replace(",", " ").split()
    if not words:
        return line
    first_word = words[0]
    candidates = [first_word, line] if "." in first_word else [line, first_word]
    return next(filter(resolver.has_file_name, candidates), line)
