"""Resolution of the file references in tables and annotation files to actual paths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Container
from pathlib import Path, PurePosixPath

from endosynth.io.file_tree import FileTree
from endosynth.io.names import find_split_in_path

_ROOT_MARKER = "/"
_FOREIGN_PATH = re.compile(r"[/\\]|\.\.[/\\]|[a-zA-Z][a-zA-Z0-9]*:[/\\]")  # absolute, outside the input, or a URL


class PathResolver:
    """Finds files by the trailing parts of their path, ignoring case, slash direction and a missing file extension."""

    def __init__(self, tree: FileTree) -> None:
        self._root = tree.root
        # A key is a file name followed by any number of its parent directories, innermost first. Indexing by name
        # alone would be slow if thousands of patient directories each contain `1.png`.
        self._files_by_key: dict[tuple[str, ...], list[PurePosixPath]] = defaultdict(list)
        for file in tree.files:
            parents = [*map(_normalize_path, reversed(file.parts[:-1])), _ROOT_MARKER]
            for name in {_normalize_path(file.name), _normalize_path(file.stem)}:
                for depth in range(len(parents) + 1):
                    self._files_by_key[name, *parents[:depth]].append(file)

    def has_file_name(self, reference: str) -> bool:
        """Return whether the last part of `reference` is the name or stem of any file."""
        return (_normalize_path(reference).rpartition("/")[2],) in self._files_by_key

    def resolve(
        self,
        reference: str,
        table_path: PurePosixPath,
        candidates: Container[Path],
        exclude: Path | None = None,
        split: str = "",
    ) -> Path:
        """Return the one path in `candidates`, other than `exclude`, that `reference` refers to.

        `table_path` is the file that contains the reference, relative to the tree's root. Files below its directory
        are preferred, and then files of `split`, or else of the table's split.
        Raises ValueError if there is no match or no best match.
        """
        if not reference:
            raise ValueError("the file name is empty. Fill it in, or remove the entry.")
        literal_path = self._root / table_path.parent / reference
        if literal_path in candidates and literal_path != exclude:
            return literal_path
        for key in _list_lookup_keys(reference):
            paths_by_priority = defaultdict(list)
            for file in self._files_by_key.get(key, ()):
                path = self._root / file
                if path in candidates and path != exclude:
                    paths_by_priority[_get_priority(file, table_path, split)].append(path)
            if not paths_by_priority:
                continue
            best_paths = paths_by_priority[max(paths_by_priority)]
            if len(best_paths) > 1:
                raise ValueError(f"{reference!r} matches {len(best_paths)} files. Include its directory.")
            return best_paths[0]
        raise ValueError(f"there is no image {reference!r}. Correct the name, or remove the entry.")


def _list_lookup_keys(reference: str) -> list[tuple[str, ...]]:
    """Return the key for paths that have `reference` as a suffix, then keys for paths that are a suffix of it."""
    *directories, name = _normalize_path(reference).split("/")
    parents = [part for part in reversed(directories) if part not in {"", ".", ".."}]
    full_path_keys = [(name, *parents[:depth], _ROOT_MARKER) for depth in reversed(range(len(parents)))]
    keys = [(name, *parents), *full_path_keys]
    if _FOREIGN_PATH.match(reference.strip()):  # its directories need not exist in the input
        keys += [(name, *parents[:depth]) for depth in reversed(range(len(parents)))]
    return keys


def _get_priority(file: PurePosixPath, table_path: PurePosixPath, preferred_split: str) -> tuple[bool, bool]:
    split = find_split_in_path(file.parts[:-1])
    is_same_split = bool(split) and split == (preferred_split or find_split_in_path(table_path.parts))
    return file.is_relative_to(table_path.parent), is_same_split


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path.strip()).casefold().replace("\\", "/")
