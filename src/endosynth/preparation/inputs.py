"""Reading the inputs of a job, and managing the output directory into which they are converted."""

import shutil
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from endosynth.data.dataset import is_dataset
from endosynth.data.unlabeled import UNLABELED_DIRECTORY
from endosynth.errors import InputError
from endosynth.io.file_tree import FileTree
from endosynth.io.names import decode_file_name
from endosynth.io.output_directory import JOB_FILE, lock_output_directory
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.options import DISABLED
from endosynth.preparation.sources.records import SourceDataset
from endosynth.preparation.sources.registry import read_sources

EXCLUDED_DIRECTORY = ".excluded"  # hidden, so that dataset loaders do not read its frames as training data
_TEMPORARY_DIRECTORY_NAME = ".scratch"  # constant across releases, so that any release cleans up an interrupted run


@contextmanager
def create_dataset_directory(
    output_directory: Path,
    command: str,
    job: Mapping[str, Any],
    *,
    migrate_v1: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> Iterator[Path]:
    """Lock `output_directory` for `job`, and yield a temporary directory that is removed afterwards.

    An `InputError` removes the partial output, so that the same command succeeds once the data is fixed.
    """
    temporary_directory = output_directory / _TEMPORARY_DIRECTORY_NAME
    with lock_output_directory(output_directory, command, job, migrate_v1=migrate_v1):
        try:
            yield temporary_directory
        except InputError:
            if not is_dataset(output_directory):
                for name in ("images", "masks", EXCLUDED_DIRECTORY, UNLABELED_DIRECTORY):
                    shutil.rmtree(output_directory / name, ignore_errors=True)
                shutil.rmtree(temporary_directory, ignore_errors=True)
                (output_directory / JOB_FILE).unlink()
            raise
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def remove_on_input_error(directory: Path) -> Iterator[None]:
    """Remove `directory` on an `InputError`, so that corrected images can be converted into it.

    A directory that existed before is kept, because finished results may depend on it or it may be the user's.
    """
    is_new = not directory.exists()
    try:
        yield
    except InputError:
        if is_new:
            shutil.rmtree(directory, ignore_errors=True)
        raise


def extract_archives(trees: Sequence[FileTree], temporary_directory: Path, settings: PrepareSettings) -> list[FileTree]:
    """Return `trees`, with each zip archive replaced by its contents, which are extracted to `temporary_directory`."""
    return [
        tree.extract_archive(temporary_directory / f"input-{index}", settings.max_unpacked_gb)
        for index, tree in enumerate(trees)
    ]


def read_inputs(
    paths: Sequence[Path], trees: Sequence[FileTree], settings: PrepareSettings, *, strict: bool = False
) -> list[list[SourceDataset]]:
    """Return the sources in each input, with unique names. `trees` are the result of `extract_archives`.

    With `strict`, directory names, columns and files that may hold unread patient IDs or labels raise InputError.
    """
    sources_by_input = []
    used_names: set[str] = set()
    for path, tree in zip(paths, trees, strict=True):
        sources = read_sources(tree, settings.to_read_options(strict=strict))
        if not sources:
            raise InputError(
                f"{path} contains no images, videos or DICOM files. Pass a CSV table of files, or a directory or zip "
                "file with images, with `images` and `masks` directories, or with one directory per class."
            )
        input_name = path.resolve().name if path.is_dir() else path.stem
        for source in sources:
            source.original_name = decode_file_name(source.name or input_name)
            source.name = _make_unique_name(source.original_name, used_names)
            used_names.add(source.name)
        sources_by_input.append(sources)
    has_group_column = any(source.has_group_column for sources in sources_by_input for source in sources)
    if strict and settings.group_column not in {None, DISABLED} and not has_group_column:
        raise InputError(
            f"No table of the data has the column {settings.group_column}. Correct --group-column, or remove it."
        )
    return sources_by_input


def _make_unique_name(base_name: str, used_names: Container[str]) -> str:
    name = base_name
    suffix = 2
    while name in used_names:
        name = f"{base_name}-{suffix}"
        suffix += 1
    return name
