"""`dataset.json`: format version 1 to 2."""

from typing import Any

from endosynth.migration.generators import migrate_generator_settings
from endosynth.migration.keys import rename_keys

# In version 1, an imported dataset repeated every key of its source's provenance. Only these were ever read.
_IMPORT_KEYS = frozenset(
    {"command", "input_digest", "like", "size", "clean", "cutouts"}
    | {"generator", "settings", "weights", "seed", "annotate"}
)


def migrate_dataset_info(content: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of `dataset.json`."""
    if not isinstance(content.get("made_by"), dict):
        return content
    return content | {"made_by": migrate_provenance(content["made_by"])}


def migrate_provenance(made_by: dict[str, Any]) -> dict[str, Any]:
    """Convert the `made_by` record of a dataset."""
    migrated = rename_keys(made_by, {"images": "input_digest", "shipped": "is_bundled", "hosts": "input_frames_digest"})
    if isinstance(migrated.get("settings"), dict):
        migrated["settings"] = migrate_generator_settings(migrated["settings"])
    if migrated.get("command") == "open images":
        return {key: value for key, value in migrated.items() if key in _IMPORT_KEYS}
    return migrated
