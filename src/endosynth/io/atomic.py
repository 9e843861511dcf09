"""Atomic file writes, readable disk errors, and helpers for paths and content hashes."""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from endosynth.errors import InputError

_FREE_SPACE = "Free some disk space and run the same command again."
_CHANGE_PERMISSIONS = "Change its permissions, or use another directory."
_REMEDY_BY_ERRNO = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EACCES: _CHANGE_PERMISSIONS,
    errno.EPERM: _CHANGE_PERMISSIONS,
    errno.EROFS: "Use a writable directory.",
    errno.EFBIG: "Use a disk that supports larger files.",
}


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` on success, so that `path` is never partially written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _get_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    except Exception as error:
        error_code = _get_disk_errno(error)
        if error_code is not None:  # add the file name, which errors such as ENOSPC lack
            raise OSError(error_code, os.strerror(error_code), str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` atomically, creating parent directories. Text is encoded as UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def translate_disk_errors(directory: Path) -> Iterator[None]:
    """Convert disk-full and permission errors from any library to `InputError`.

    The message names `directory` if the original error has no file name.
    """
    try:
        yield
    except Exception as error:
        error_code = _get_disk_errno(error)
        if error_code is None:
            raise
        path = getattr(error, "filename2", None) or getattr(error, "filename", None) or directory
        raise InputError(f"{path}: {os.strerror(error_code)}. {_REMEDY_BY_ERRNO[error_code]}") from error


def get_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to the directory `start`, in POSIX form. It stays valid if a common parent is moved.

    If the two are on different Windows drives, there is no relative path, and the absolute path is returned.
    """
    path = path.resolve()
    try:
        return Path(os.path.relpath(path, start.resolve())).as_posix()
    except ValueError:
        return path.as_posix()


def hash_bytes(content: bytes | memoryview) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:16]


def _get_temporary_path(path: Path) -> Path:
    """Return a name that includes the process rank, so that several ranks can write `path` concurrently."""
    rank_suffix = os.environ.get("RANK", "").lstrip("0")
    return path.with_name(f".{path.name}{rank_suffix}.partial")


def _get_disk_errno(error: Exception) -> int | None:
    """Return the errno of a disk error that has a remedy, or None for any other exception."""
    if isinstance(error, InputError):
        return None
    # Rust extensions, such as safetensors, report the errno only in the message.
    match = re.search(r"\(os error (\d+)\)", str(error))
    error_code = int(match[1]) if match else getattr(error, "errno", None)
    return error_code if error_code in _REMEDY_BY_ERRNO else None
