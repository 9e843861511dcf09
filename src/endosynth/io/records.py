"""Versioned JSON records. Older versions are migrated in memory when read; newer versions are rejected."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.schema import FrozenModel

FORMAT_VERSION = 2

type Migration = Callable[[dict[str, Any]], dict[str, Any]]


def write_record(path: Path, record: FrozenModel) -> None:
    """Write `record` as JSON. Raises `InputError` instead of overwriting a file with a newer format version."""
    with suppress(OSError, ValueError):
        check_format_version(get_format_version(json.loads(path.read_bytes())), path)
    write_file(path, record.model_dump_json(indent=2) + "\n")


def read_record[R: FrozenModel](path: Path, record_type: type[R]) -> R:
    """Read, migrate and validate a JSON record. `record_type` must have a `format_version` field."""
    return parse_record(read_json(path), record_type, path)


def parse_record[R: FrozenModel](content: Any, record_type: type[R], path: Path) -> R:
    """Migrate and validate `content`, which was read from `path`."""
    check_format_version(get_format_version(content), path)
    if isinstance(content, dict):
        # Malformed content can break a migration. Validating it unmigrated then reports the invalid keys.
        with suppress(AttributeError, KeyError, TypeError):
            content = migrate_content(content, record_type.migrate_v1)
    return record_type.validate_input(content, path)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object and check its format version, without migrating it."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("the top-level value is not an object")
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path} is missing. Check the directory name, or finish the command that writes it."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it, or create it again.") from None
    check_format_version(get_format_version(content), path)
    return content


def migrate_content(content: dict[str, Any], migrate_v1: Migration | None) -> dict[str, Any]:
    """Return `content` in the current format version, applying `migrate_v1` if it is in version 1."""
    if get_format_version(content) != 1:
        return content
    migrated = migrate_v1(content) if migrate_v1 else content
    return migrated | {"format_version": FORMAT_VERSION}


def get_format_version(content: Any) -> Any:
    """Return the stored format version, unvalidated. Content that has none is in version 1."""
    return content.get("format_version", 1) if isinstance(content, dict) else 1


def check_format_version(version: object, path: Path) -> None:
    """Raise `InputError` if `version`, which was read from `path`, is newer than this release supports."""
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this release reads versions up to {FORMAT_VERSION}. "
            "Upgrade endosynth."
        )
