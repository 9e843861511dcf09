"""Migration of `prepare.json` from format version 1."""

from typing import Any

from endosynth.migration.keys import rename_keys

_SUMMARY_RENAMES = {
    "centres": "center_count",
    "read": "input_frame_count",
    "largest_group": "largest_group_size",
    "how_split": "split_description",
    "lesion_sizes": "lesion_size_histograms",
    "with_text": "text_frame_count",
    "duplicates": "duplicate_count",
    "shared_between_sources": "cross_source_duplicate_count",
    "overlaps": "overlap_count",
    "leaks": "test_overlap_count",
    "shortcut": "shortcut_check",
}


def migrate_preparation_summary(content: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of a summary. Version 1 has no `shortcut_check.predicts_label`; `ShortcutCheck` derives it."""
    return rename_keys(content, _SUMMARY_RENAMES)
