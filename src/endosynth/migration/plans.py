"""Version 1 to 2: `study.toml`, the `results.json` of a study, and the recorded inputs of generator training."""

from typing import Any

from endosynth.migration.audits import migrate_audit
from endosynth.migration.downstream import migrate_comparison
from endosynth.migration.generators import migrate_generator_settings

_VERSION_2 = {"format_version": 2}


def migrate_plan(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate a complete or partial plan, whose `generator` is one table or a list of tables."""
    migrated = dict(content)
    generator = content.get("generator")
    if isinstance(generator, list):
        migrated["generator"] = [_migrate_generator_table(table) for table in generator]
    elif generator is not None:
        migrated["generator"] = _migrate_generator_table(generator)
    return migrated


def _migrate_generator_table(table: Any) -> Any:
    """Leave malformed tables unchanged, for validation to report."""
    if isinstance(table, dict) and isinstance(table.get("name"), str):
        return migrate_generator_settings(table)
    return table


def migrate_training_inputs(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the `.endosynth-inputs.json` of a model directory, which has a plan's `generator` table."""
    return migrate_plan(content)


def migrate_study_result(content: dict[str, Any]) -> dict[str, Any]:
    migrated = migrate_comparison(content)
    if "audit" in content:
        migrated["audit"] = migrate_audit(content["audit"]) | _VERSION_2
    if "plan" in content:
        migrated["plan"] = migrate_plan(content["plan"]) | _VERSION_2
    return migrated


def migrate_ranking(content: dict[str, Any]) -> dict[str, Any]:
    studies = content.get("generators", {})
    return content | {"generators": {name: migrate_study_result(study) | _VERSION_2 for name, study in studies.items()}}
