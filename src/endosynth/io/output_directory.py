"""Output directories that belong to one job, and temporary directories that are cleaned up after a crash."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from endosynth.errors import InputError
from endosynth.io.atomic import translate_disk_errors, write_file
from endosynth.io.records import FORMAT_VERSION, Migration, get_format_version, read_json

JOB_FILE = ".endosynth-job.json"
INPUTS_FILE = ".endosynth-inputs.json"
UNFINISHED_FILE = ".endosynth-unfinished"
LOCK_FILE = ".endosynth.lock"
_TEMPORARY_MARKER_FILE = ".endosynth-temporary"

# The files above, their partially written versions, and the metadata files that file managers create.
_BOOKKEEPING_FILE_NAME = re.compile(r"\.\.?endosynth[-.].*|\.DS_Store|Thumbs\.db|desktop\.ini")


@contextmanager
def acquire_lock(path: Path, busy_message: str) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or raise `InputError(busy_message)` if it is already locked.

    The operating system releases the lock when the process exits, so a crash leaves no stale lock.
    """
    with translate_disk_errors(path.parent):
        try:
            lock = FileLock(path).acquire(timeout=0)
        except Timeout:
            raise InputError(busy_message) from None
    with lock:
        yield


@contextmanager
def lock_output_directory(
    directory: Path, command: str, job: Mapping[str, Any], *, migrate_v1: Migration | None = None
) -> Iterator[None]:
    """Reserve `directory` for one job, which may resume or reuse its own earlier output.

    A job that stops before writing any output releases the directory for other jobs.

    Args:
        directory: Must be new, empty, or last used by the same job.
        command: The name of the command.
        job: JSON-serializable values that determine the job's result.
        migrate_v1: Converts a stored job description from format version 1 before it is compared with `job`.
    """
    with translate_disk_errors(directory):
        for path in (directory, *directory.parents):
            if path.is_file():
                raise InputError(f"{path} is a file. Set --out to a new or empty directory.")
        directory.mkdir(parents=True, exist_ok=True)
        if _has_content(directory) and not (directory / JOB_FILE).exists():
            raise InputError(f"{directory} already contains other files. Set --out to a new or empty directory.")
        busy_message = f"Another endosynth command is writing to {directory}. Wait for it to finish, or change --out."
        with acquire_lock(directory / LOCK_FILE, busy_message):
            if not _has_content(directory):
                _release_directory(directory)
                write_file(directory / UNFINISHED_FILE, "")
            try:
                _write_or_verify(directory / JOB_FILE, {"command": command, **job}, migrate_v1)
                yield
            except BaseException:
                if not _has_content(directory):
                    _release_directory(directory)
                raise
            (directory / UNFINISHED_FILE).unlink(missing_ok=True)


def record_inputs(directory: Path, inputs: Mapping[str, Any], *, migrate_v1: Migration | None = None) -> None:
    """Record the `inputs` that the output in a locked `directory` depends on. Raises `InputError` if they changed.

    `migrate_v1` converts stored inputs from format version 1 before they are compared.
    """
    _write_or_verify(directory / INPUTS_FILE, inputs, migrate_v1)


def check_finished(directory: Path) -> None:
    """Reject an incomplete output directory, which would be mistaken for plain images without labels or groups."""
    if (directory / UNFINISHED_FILE).exists():
        raise InputError(
            f"The endosynth command that writes {directory} has not finished. Wait for it, or run it again to resume."
        )


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a path, not yet created, that only the current user can read and that is deleted afterwards.

    It may hold real frames, so the directories of killed processes, which are no longer locked, are deleted first.
    """
    for marker in Path(tempfile.gettempdir()).glob(f"endosynth-*/{_TEMPORARY_MARKER_FILE}"):
        with suppress(OSError), FileLock(marker.with_name(LOCK_FILE), timeout=0):
            _remove_temporary_directory(marker.parent)
    directory = Path(tempfile.mkdtemp(prefix="endosynth-"))
    with FileLock(directory / LOCK_FILE):
        try:
            # The marker is created under the lock, so that no other process considers the directory stale.
            (directory / _TEMPORARY_MARKER_FILE).touch()
            yield directory / "work"
        finally:
            _remove_temporary_directory(directory)


def _write_or_verify(path: Path, values: Mapping[str, Any], migrate_v1: Migration | None) -> None:
    """Write `values` to `path`, or, if it exists, check that it has the same values."""
    expected = json.loads(json.dumps(values))  # converts tuples to lists, as in the stored file
    expected.pop("format_version", None)
    if not path.exists():
        write_file(path, json.dumps({"format_version": FORMAT_VERSION} | expected, indent=2))
        return
    stored = read_json(path)
    version = get_format_version(stored)
    stored.pop("format_version", None)
    if version == 1 and migrate_v1:
        stored = json.loads(json.dumps(migrate_v1(stored)))
        stored.pop("format_version", None)
    if stored != expected:
        changed_keys = [key for key in expected.keys() & stored.keys() if expected[key] != stored[key]]
        differences = sorted([*changed_keys, *(expected.keys() ^ stored.keys())])
        raise InputError(
            f"{path.parent} contains the output of a different job (differences: {', '.join(differences)}). "
            "Set --out to a new directory, or delete this one to start again."
        )


def _has_content(directory: Path) -> bool:
    """Return whether `directory` contains any symbolic link or file, other than bookkeeping files."""
    paths = (path for path in directory.rglob("*") if not _BOOKKEEPING_FILE_NAME.fullmatch(path.name))
    return any(path.is_symlink() or not path.is_dir() for path in paths)


def _release_directory(directory: Path) -> None:
    for name in (INPUTS_FILE, JOB_FILE, UNFINISHED_FILE):
        (directory / name).unlink(missing_ok=True)


def _remove_temporary_directory(directory: Path) -> None:
    # The marker is deleted last, so that the next command completes an interrupted removal.
    shutil.rmtree(directory / "work", ignore_errors=True)
    shutil.rmtree(directory, ignore_errors=True)
