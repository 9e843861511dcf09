"""The file listing of one input: a directory, a zip archive, a table or a single file."""

import hashlib
import json
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from endosynth.errors import InputError
from endosynth.io.atomic import translate_disk_errors
from endosynth.io.names import decode_file_name
from endosynth.io.output_directory import JOB_FILE, check_finished
from endosynth.io.records import read_json

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm"})
VIDEO_SUFFIXES = frozenset({".mp4", ".avi", ".mov", ".mkv", ".mpg", ".mpeg", ".m4v", ".webm", ".wmv", ".mts"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm"})
TABLE_SUFFIXES = WORKBOOK_SUFFIXES | {".csv", ".tsv"}
MAX_UNPACKED_GB = 20.0
MAX_ZIP_FILES = 1_000_000
MAX_DIRECTORY_DEPTH = 64

_PARSE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError)
_SNIFFED_BYTES = 2**16
_MAX_FULL_HASH_BYTES = 32 * 2**20
_PARTIAL_HASH_BYTES = 2**20
# Operating system metadata, and logs, which change while a job runs and would change the digest.
_IGNORED_NAME = re.compile(r"__MACOSX|Thumbs\.db|desktop\.ini|nohup\.out|slurm-.*\.(out|err)|.*\.log")
_SORT_KEY_DIGITS = 12  # numbers in file names are zero-padded to this width for sorting


@dataclass(frozen=True)
class FileTree:
    """An immutable list of files. The absolute path of a file is `tree.root / file`."""

    root: Path
    files: tuple[PurePosixPath, ...]  # relative to `root`, in natural sort order
    prefix: PurePosixPath = field(default_factory=PurePosixPath)  # the path of `root` relative to the user's input
    table: PurePosixPath | None = None  # set if the user's input is a table

    @classmethod
    def scan(cls, path: Path) -> Self:
        """List a directory, the directory that contains a table, or a single file."""
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if path.is_dir():
            check_finished(path)
            return cls(path, _list_files(path))
        if path.suffix.lower() in TABLE_SUFFIXES:
            return cls(path.parent, _list_files(path.parent), table=PurePosixPath(path.name))
        return cls(path.parent, (PurePosixPath(path.name),))

    @classmethod
    def scan_generated(cls, path: Path) -> Self:
        """Like `scan`, but if that finds no images, include the subdirectories that `generate` wrote."""
        tree = cls.scan(path)
        if tree.images:
            return tree
        files = list(tree.files)
        for job_file in sorted(path.glob(f"*/{JOB_FILE}")):
            if read_json(job_file).get("command") == "generate":
                files += [job_file.parent.name / file for file in cls.scan(job_file.parent).files]
        return replace(tree, files=tuple(files))

    @cached_property
    def images(self) -> list[PurePosixPath]:
        return self.filter_by_suffix(*IMAGE_SUFFIXES)

    def filter_by_suffix(self, *suffixes: str) -> list[PurePosixPath]:
        """Return the files with one of the lowercase `suffixes`, ignoring case."""
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def match_paths(self, pattern: str) -> list[tuple[PurePosixPath, re.Match[str]]]:
        """Return (file, match) for each file whose entire relative path matches the regex `pattern`, ignoring case."""
        regex = re.compile(pattern, re.IGNORECASE)
        return [(file, match) for file in self.files if (match := regex.fullmatch(str(file)))]

    def get_display_name(self, file: PurePosixPath) -> str:
        """Return the path of `file` relative to the user's input."""
        return decode_file_name(self.prefix / file)

    def list_subtrees(self) -> list[Self]:
        """Return a tree for each top-level directory."""
        files_by_directory = defaultdict(list)
        for file in self.files:
            if len(file.parts) > 1:
                files_by_directory[file.parts[0]].append(PurePosixPath(*file.parts[1:]))
        return [
            replace(self, root=self.root / name, files=tuple(files), prefix=self.prefix / name)
            for name, files in files_by_directory.items()
        ]

    def unwrap(self) -> Self:
        """Move the root to the innermost directory that contains all files. Zip archives often add such a level."""
        return next(self.iterate_enclosing_trees())

    def iterate_enclosing_trees(self) -> Iterator[Self]:
        """Yield a tree rooted at each directory that contains all files, from the innermost to `root`."""
        if len({file.parts[0] for file in self.files}) == 1 and len(self.files[0].parts) > 1:
            yield from self.list_subtrees()[0].iterate_enclosing_trees()
        yield self

    def get_parent_view(self) -> Self:
        """Return the same files rooted one level higher, so that every path starts with the name of `root`."""
        root = self.root.resolve() if self.root.name in {"", ".."} else self.root
        files = tuple(root.name / file for file in self.files)
        return replace(self, root=root.parent, files=files, prefix=self.prefix.parent)

    def compute_digest(self) -> str:
        """Hash the names, sizes and contents. Of large media files, only the first and last megabyte are read."""
        digest = hashlib.sha256(str(self.table).encode())
        for file in self.files:
            digest.update(os.fsencode(file))
            # An unreadable file is reported later, together with the other problems of the input.
            with suppress(OSError), (self.root / file).open("rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                digest.update(str(size).encode())
                if size > _MAX_FULL_HASH_BYTES and file.suffix.lower() not in {".json", *TABLE_SUFFIXES}:
                    digest.update(stream.read(_PARTIAL_HASH_BYTES))
                    stream.seek(-_PARTIAL_HASH_BYTES, os.SEEK_END)
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()[:24]

    def extract_archive(self, temporary_directory: Path, max_unpacked_gb: float = MAX_UNPACKED_GB) -> Self:
        """If the input is a zip archive, extract it and return the tree of its contents. Otherwise return `self`."""
        if len(self.files) != 1 or self.files[0].suffix.lower() != ".zip":
            return self
        _extract_zip(self.root / self.files[0], temporary_directory, max_unpacked_gb)
        files = _list_files(temporary_directory)
        if not files:
            # Output directories are skipped when listing, but the archive may consist of just such a directory.
            job_file = next(temporary_directory.glob(f"*/{JOB_FILE}"), None)
            if job_file:
                return self.scan(job_file.parent)
        return type(self)(temporary_directory, files)


@contextmanager
def translate_parse_errors(path: Path, description: str) -> Iterator[None]:
    """Convert the exceptions that parsing a malformed file can raise into an `InputError` that names `path`."""
    try:
        yield
    except RecursionError:
        raise InputError(
            f"{path} cannot be read as {description} (it is nested too deeply). Export it again."
        ) from None
    except _PARSE_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} cannot be read as {description} ({cause}). Restore it, or export it again.") from None


def read_text_lines(path: Path) -> list[str]:
    """Return the nonblank lines of a UTF-8 file, without surrounding whitespace."""
    with translate_parse_errors(path, "UTF-8 text"):
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def read_file_start(path: Path) -> str:
    """Return the first 64 kB of a JSON or XML file as text, to identify its format."""
    with translate_parse_errors(path, "text"), path.open("rb") as file:
        content = file.read(_SNIFFED_BYTES)
    return content.decode(json.detect_encoding(content), "ignore")


def _list_files(root: Path) -> tuple[PurePosixPath, ...]:
    def raise_listing_error(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.")

    files: list[PurePosixPath] = []
    for directory_name, subdirectory_names, file_names in os.walk(root, onerror=raise_listing_error, followlinks=True):
        directory = Path(directory_name)
        subdirectory_names[:] = [name for name in subdirectory_names if _should_descend(directory, name)]
        relative_directory = PurePosixPath(directory.relative_to(root).as_posix())
        _check_depth(root, len(relative_directory.parts))
        files += [relative_directory / name for name in file_names if not _is_ignored(name)]
    return tuple(sorted(files, key=_get_natural_sort_key))


def _check_depth(input_path: Path, depth: int) -> None:
    if depth > MAX_DIRECTORY_DEPTH:
        raise InputError(
            f"{input_path} has directories nested more than {MAX_DIRECTORY_DEPTH} levels deep. Move the files up."
        )


def _should_descend(directory: Path, name: str) -> bool:
    """Skip ignored names, endosynth output directories inside the input, and symlinks to an ancestor."""
    subdirectory = directory / name
    if _is_ignored(name) or (subdirectory / JOB_FILE).exists():
        return False
    return not directory.resolve().is_relative_to(subdirectory.resolve())


def _is_ignored(name: str) -> bool:
    return name.startswith((".", "~$")) or bool(_IGNORED_NAME.fullmatch(name))


def _get_natural_sort_key(file: PurePosixPath) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(_SORT_KEY_DIGITS), str(file)), str(file)


def _extract_zip(path: Path, output_directory: Path, max_unpacked_gb: float) -> None:
    try:
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:  # macOS writes UTF-8 without declaring it
            members = archive.infolist()
            # zipfile stops reading each member at its declared size, so this sum bounds the bytes written.
            unpacked_gb = sum(member.file_size for member in members) / 1e9
            if unpacked_gb > max_unpacked_gb or len(members) > MAX_ZIP_FILES:
                raise InputError(
                    f"{path} unpacks to {unpacked_gb:.3g} GB in {len(members):,} files; the limits are "
                    f"{max_unpacked_gb:g} GB and {MAX_ZIP_FILES:,} files. "
                    "Extract it manually, or increase --max-unpacked-gb."
                )
            for member in members:
                member.filename = member.filename.replace("\\", "/")
                _check_depth(path, member.filename.count("/"))
                if member.filename.startswith("/") or ".." in member.filename.split("/"):
                    raise InputError(
                        f"{path} would write {member.filename} outside the extraction directory. "
                        "Create the archive again with relative paths."
                    )
            with translate_disk_errors(output_directory):
                output_directory.mkdir(parents=True, exist_ok=True)
                archive.extractall(output_directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be unpacked ({error}). Copy it again, or extract it manually.") from None
