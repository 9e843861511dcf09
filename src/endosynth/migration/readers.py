"""Migration of reader studies from format version 1. `AnswerStore` upgrades the answer database."""

from typing import Any

from endosynth.migration.keys import rename_keys


def migrate_reader_study(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of `study.json`."""
    migrated = rename_keys(content, {"side": "image_size"})
    migrated["items"] = [rename_keys(item, {"check": "is_attention_check"}) for item in content["items"]]
    if content.get("run"):
        migrated["run"] = rename_keys(content["run"], {"folder": "directory"})
    return migrated


def migrate_reader_secrets(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of `secrets.json`."""
    return rename_keys(content, {"organiser": "organizer"})
