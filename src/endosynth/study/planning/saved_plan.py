"""A command's plan is created once and saved in its output directory, so that repeating the command resumes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.io.run_directory import RunDirectory
from endosynth.study.planning.overrides import PlanOverrides, load_overrides
from endosynth.study.planning.plan import Plan, format_plans
from endosynth.training.distributed import run_on_main_process


def load_or_create_plans(
    run_directory: RunDirectory, overrides: PlanOverrides, create_plans: Callable[[], Sequence[Plan]]
) -> tuple[Plan, ...]:
    """Return the saved plans, one per generator, after saving those of `create_plans` if there are none.

    Only the main process plans, because timings differ between processes.
    """

    def save_new_plans() -> None:
        if not run_directory.plan_file.exists():
            write_file(run_directory.plan_file, format_plans(create_plans()))

    run_on_main_process(save_new_plans)
    return _load_saved_plans(run_directory, overrides)


def resolve_seed(run_directory: RunDirectory, overrides: PlanOverrides) -> int:
    """Return the plan's seed, which is needed to prepare the data before a plan can be created."""
    if run_directory.plan_file.exists():
        return _load_saved_plans(run_directory, overrides)[0].seed
    return overrides.plans[0].seed


def _load_saved_plans(run_directory: RunDirectory, overrides: PlanOverrides) -> tuple[Plan, ...]:
    """Raise `InputError` if `overrides` contradict the saved plans, rather than ignoring them."""
    plans = load_overrides(run_directory.plan_file, allow_several=True).plans
    conflicts = _find_plan_conflicts(overrides, plans)
    if conflicts:
        raise InputError(
            f"{run_directory.plan_file} conflicts with the settings now given: {', '.join(conflicts)}. "
            "Omit them to resume, or give --out a new directory."
        )
    return plans


def _find_plan_conflicts(overrides: PlanOverrides, plans: Sequence[Plan]) -> list[str]:
    requested = [
        _select_keys(plan.model_dump(mode="json"), values)
        for values, plan in zip(overrides.values, overrides.plans, strict=True)
    ]
    if len(requested) == 1 and not requested[0].get("generator"):
        requested *= len(plans)  # no generator was specified, so the overrides apply to every saved plan
    if len(requested) != len(plans):
        return [f"generator (saved: {', '.join(plan.generator.name for plan in plans)})"]
    conflicts: list[str] = []
    for values, plan in zip(requested, plans, strict=True):
        conflicts.extend(_find_value_conflicts(values, plan.model_dump(mode="json")))
    return list(dict.fromkeys(conflicts))


def _select_keys(validated: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `validated` that `values` sets. Validation converts types, such as "3" to 3."""
    return {
        key: _select_keys(validated[key], value) if isinstance(value, Mapping) else validated[key]
        for key, value in values.items()
        if key in validated
    }


def _find_value_conflicts(requested: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[str]:
    for key, value in requested.items():
        if isinstance(value, Mapping):
            for conflict in _find_value_conflicts(value, saved.get(key, {})):
                yield f"{key}.{conflict}"
        elif key in saved and value != saved[key]:  # a key is missing only if the generator's name conflicts too
            yield f"{key} (saved: {saved[key]})"
