"""Renaming the keys of stored dictionaries."""

from collections.abc import Mapping
from typing import Any


def rename_keys(content: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    """Return a shallow copy of `content` with its top-level keys renamed as in `renames` (old name -> new name)."""
    return {renames.get(key, key): value for key, value in content.items()}
