"""Format version 1 to 2 for comparison results, predictors and predictions."""

from contextlib import suppress
from typing import Any

from endosynth.migration.keys import rename_keys

# These patterns are applied to every tensor file, so each one matches the keys of a single downstream network.
# `network.` and `best.` are the prefixes in a training checkpoint.
_PREFIX = r"^((?:network\.|best\.)?"
TENSOR_RENAMES = (
    (r"^outcomes$", "per_image_results"),
    (_PREFIX + r"(?:head\.)?)unfold\.(weight|bias)$", r"\1subpixel.\2"),
    (_PREFIX + r")read\.0\.(weight|bias)$", r"\1projection.0.\2"),
    (_PREFIX + r")decide\.(weight|bias)$", r"\1classifier.\2"),
    (_PREFIX + r")whole\.(encoder|decoder|segmentation_head)\.", r"\1model.\2."),
    (_PREFIX + r"(?:verbs|targets)\.)own\.", r"\1query_key_value."),
    (_PREFIX + r"layers\.\d+\.)feed\.(0\.[01]|1)\.", r"\1feed_forward.\2."),
)

_TARGET_RENAMES = {"one_label": "single_label", "positive": "positive_class"}
_SCORE_RENAMES = {"validation": "validation_score"}
_GRID_RENAMES = _SCORE_RENAMES | {"batch": "batch_size"}
_TRIAL_RENAMES = _SCORE_RENAMES | {"rate": "learning_rate_scale", "chosen": "selected"}
_CONTRAST_RENAMES = {"without": "baseline", "added": "with_synthetic", "test_frames": "test_frame_count"}
# A stored report page is rendered from plain JSON, so the defaults of the result model do not apply to it.
_MODEL_RESULT_DEFAULTS: dict[str, Any] = {
    "baseline_arm": "real_strong",
    "treatment_arm": "real_plus_synthetic",
    "gain": None,
    "positive_control": None,
    "required_size": None,
}
_MODEL_RESULT_RENAMES = {
    "images": "image_counts",
    "test_groups": "test_group_count",
    "model_labelled": "model_labeled_mask_count",
    "batch": "batch_size",
    "validation": "validation_scores",
    "curves": "validation_curves",
    "losses": "loss_curves",
    "confusion": "confusion_matrices",
    "roc": "roc_curves",
}


def migrate_comparison(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the comparison's keys in `results.json`, and leave all other top-level keys unchanged."""
    migrated = rename_keys(_migrate_model_result(content), {"side_verdicts": "secondary_verdict_count"})
    if isinstance(migrated.get("other_models"), dict):
        migrated["other_models"] = {
            model: _migrate_model_result(result) if isinstance(result, dict) else result
            for model, result in migrated["other_models"].items()
        }
    return _rename_nested(migrated, "best/*", _SCORE_RENAMES)


def migrate_comparison_inputs(content: dict[str, Any], default_settings: dict[str, Any]) -> dict[str, Any]:
    """Migrate a comparison's `.endosynth-inputs.json`. Settings that version 1 lacks take their default values."""
    return content | {"compare": default_settings | content.get("compare", {})}


def migrate_predictor_card(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate `predictor.json`."""
    return _rename_nested(rename_keys(content, _SCORE_RENAMES), "architecture/target", _TARGET_RENAMES)


def migrate_predictions(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate `predictions.json`."""
    return _rename_nested(content, "targets/*", _TARGET_RENAMES)


def _migrate_model_result(content: dict[str, Any]) -> dict[str, Any]:
    migrated = _MODEL_RESULT_DEFAULTS | rename_keys(content, _MODEL_RESULT_RENAMES)
    with suppress(KeyError, TypeError):  # the verdict of version 1 is always about this difference
        migrated["gain"] = migrated["differences"]["real_plus_synthetic"][migrated["metric"]]
    migrated = _rename_nested(migrated, "architecture/target", _TARGET_RENAMES)
    migrated = _rename_nested(migrated, "grid/*", _GRID_RENAMES)
    migrated = _rename_nested(migrated, "tuning/*/*", _TRIAL_RENAMES)
    with suppress(KeyError, TypeError, AttributeError):
        migrated["tuning"] = {
            arm: [{"schedule": "throughout"} | trial for trial in trials] for arm, trials in migrated["tuning"].items()
        }
    for path in ("shares/*", "real_sizes/*", "subgroups/*/*"):
        migrated = _rename_nested(migrated, path, _CONTRAST_RENAMES)
    return migrated


def _rename_nested(value: Any, path: str, renames: dict[str, str]) -> Any:
    """Return a copy of `value` with `renames` applied to the objects at `path`, in which `*` matches every child.

    A value with an unexpected structure is returned unchanged, so that validation reports it.
    """
    if not path:
        return rename_keys(value, renames) if isinstance(value, dict) else value
    pattern, _, remaining_path = path.partition("/")
    if isinstance(value, list) and pattern == "*":
        return [_rename_nested(child, remaining_path, renames) for child in value]
    if isinstance(value, dict):
        return {
            key: _rename_nested(child, remaining_path, renames) if pattern in ("*", key) else child
            for key, child in value.items()
        }
    return value
