"""The settings that the user chose, from a `--config` file and from options, resolved and validated once."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from endosynth.errors import InputError
from endosynth.generators.registry import apply_preset
from endosynth.generators.saved_model import resolve_parent_settings
from endosynth.io.records import FORMAT_VERSION, get_format_version, parse_record
from endosynth.migration.generators import migrate_generator_settings
from endosynth.migration.plans import migrate_plan
from endosynth.schema import deep_merge
from endosynth.study.planning.plan import Plan, PlanValues, split_by_generator

AUTOMATIC_START = "auto"  # the value of --from that leaves the choice to the plan file, or else to `run`
_SCRATCH_START = "scratch"

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"\s*(\d+(?:\.\d+)?)\s*(s(?:ec(?:onds?)?)?|m(?:in(?:utes?)?)?|h(?:ours?)?)\s*"


@dataclass(frozen=True)
class PlanOverrides:
    """The user's settings, with one entry per generator in each field. The planner never changes these settings."""

    values: tuple[PlanValues, ...]  # only the keys that were set, with generator presets expanded
    plans: tuple[Plan, ...]  # the same settings, validated and completed with defaults

    @classmethod
    def from_values(cls, values: PlanValues, source: object = "The options") -> Self:
        """Validate part of a plan. `source` names its origin in error messages."""
        per_generator = tuple(split_by_generator(values))
        return cls(per_generator, tuple(Plan.validate_input(entry, source) for entry in per_generator))

    def with_defaults(self, defaults: PlanValues) -> Self:
        """Return these overrides with `defaults` for the keys that the user did not set."""
        values = tuple(deep_merge(defaults, entry) for entry in self.values)
        return type(self)(values, tuple(Plan.model_validate(entry) for entry in values))


def load_overrides(
    config: str | Path | Mapping[str, Any] | None = None,
    *,
    budget: str | float | None = None,
    seed: int | None = None,
    generator: str | Sequence[str] | None = None,
    start_from: str | Path | None = None,
    sections: PlanValues | None = None,
    allow_several: bool = False,
) -> PlanOverrides:
    """Merge a command's options over `config`, a file or a dictionary. None means that an option was not given.

    `generator` has the form "name" or "name:preset"; more than one requires `allow_several`. `sections` holds any
    other options, nested as in a plan.
    """
    budget_seconds = None if budget is None else parse_duration(budget)
    if isinstance(config, Mapping):
        file_values = {"format_version": FORMAT_VERSION} | _copy_plan_values(config)
        config = "`config`"  # its name in error messages
    else:
        file_values = read_plan_file(Path(config)) if config else {}
    is_version_1 = get_format_version(file_values) == 1
    file_values.pop("format_version", None)
    values = deep_merge(file_values, {"budget_seconds": budget_seconds, "seed": seed, **(sections or {})})

    tables = _select_generator_tables(values, generator)
    if not all(isinstance(table, Mapping) for table in tables):
        raise InputError(f"In {config}, `generator` must be a table ([generator]) or several ([[generator]]).")
    if len(tables) > 1 and not allow_several:
        raise InputError("Only `endosynth run` takes several generators. Name one, with --generator or in the plan.")
    tables = [resolve_parent_settings(_set_parent(table, start_from)) for table in tables]
    if is_version_1:  # a table that had no `name` in the file can be migrated only now
        tables = [migrate_generator_settings(table) for table in tables]
    tables = [apply_preset(table) for table in tables]
    values["generator"] = tables if len(tables) > 1 else tables[0]
    return PlanOverrides.from_values(values, f"{config}, combined with the options," if config else "The options")


def _select_generator_tables(values: PlanValues, generator: str | Sequence[str] | None) -> list[Any]:
    """Return the file's `generator` tables or, if the `generator` option is given, one table per name in it."""
    file_tables = [entry.get("generator", {}) for entry in split_by_generator(values)]
    if not generator:
        return file_tables
    joined_options = generator if isinstance(generator, str) else ",".join(generator)
    return [_create_generator_table(option.strip(), file_tables) for option in joined_options.split(",")]


def _create_generator_table(option: str, file_tables: Sequence[Any]) -> PlanValues:
    """Merge "name" or "name:preset" over the first of `file_tables` that has the same name or no name."""
    name, _, preset = option.partition(":")
    matching_tables = (table for table in file_tables if isinstance(table, Mapping) and table.get("name", name) == name)
    return deep_merge(next(matching_tables, {}), {"name": name, "preset": preset or None})


def _set_parent(table: PlanValues, start_from: str | Path | None) -> PlanValues:
    if start_from in (None, AUTOMATIC_START):
        return table
    if start_from == _SCRATCH_START:
        return table | {"start_from": ""}
    if isinstance(start_from, str):
        return table | {"start_from": start_from}
    # A `Path` always means a directory, even one that is named like the bundled model.
    return table | {"start_from": str(start_from.absolute())}


def _copy_plan_values(config: Mapping[str, Any]) -> PlanValues:
    try:
        return json.loads(json.dumps(dict(config), default=os.fspath))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"`config` may contain only numbers, strings, lists and dictionaries: {error}") from None


def read_plan_file(path: Path) -> PlanValues:
    """Read and validate a complete or partial plan. The keys of a version 1 file are migrated."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path given to --config.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from None
    if get_format_version(values) == 1:
        values = migrate_plan(values)
    for entry in split_by_generator(values):
        _validate_file_entry(entry, path)
    return values


def _validate_file_entry(values: PlanValues, path: Path) -> None:
    table = values.get("generator")
    if isinstance(table, Mapping):
        # A table without a name is validated later, because an option may still name its generator.
        values = values | {"generator": apply_preset(table) if "name" in table else {}}
    parse_record(values, Plan, path)


def parse_duration(duration: str | float) -> float:
    """Return the seconds in `duration`: a number of seconds, or text such as "90s", "45m" or "1h30m"."""
    if not isinstance(duration, str):
        return float(duration)
    text = duration.lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise InputError(f"The budget {duration!r} is not a duration. Write it with a unit, such as 90s, 45m or 1h30m.")
    return sum(float(amount) * _SECONDS_PER_UNIT[unit[0]] for amount, unit in re.findall(_DURATION_PART, text))
