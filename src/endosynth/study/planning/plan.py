"""The plan: every setting that determines a study's result, as stored in `study.toml`."""

from collections.abc import Sequence
from typing import Any

import tomli_w
from pydantic import Field

from endosynth.annotation.settings import DEFAULT_SAM_MODEL, AnnotateSettings
from endosynth.data.provenance import Credit
from endosynth.downstream.settings import BUILT_IN_SUBGROUPS, CompareSettings
from endosynth.generators.generation.request import BALANCED_MIX, DEFAULT_BATCH_SIZE, REAL_MIX, GenerationSettings
from endosynth.generators.registry import (
    REDACTED,
    AnyGeneratorSettings,
    get_shareable_settings,
    parse_generator_settings,
    redact_free_text,
)
from endosynth.io.records import FORMAT_VERSION
from endosynth.migration.plans import migrate_plan
from endosynth.schema import FrozenModel

# Some or all of a plan's keys, nested as in `study.toml`.
type PlanValues = dict[str, Any]

_MAX_BATCH_SIZE = 4096

_TOML_HEADER = """\
# The plan of an endosynth study. With the same data, CPU and thread count, it reproduces the same result.
# You can edit any stage that has not started, then repeat the command. To reuse the plan, pass this file to --config.

"""


class Plan(FrozenModel):
    """The settings of one generator's study. The plans of a run with several generators differ only in `generator`."""

    format_version: int = FORMAT_VERSION
    seed: int = Field(default=0, ge=0)
    budget_seconds: float = Field(default=45 * 60, gt=0)  # the step and image counts were chosen to fit it
    sampling_batch: int = Field(default=DEFAULT_BATCH_SIZE, ge=1, le=_MAX_BATCH_SIZE)  # for generating images
    credit: Credit = Credit()  # attribution of the real data
    generator: AnyGeneratorSettings = parse_generator_settings({})
    images: GenerationSettings = GenerationSettings()
    masks: AnnotateSettings = AnnotateSettings()  # used only if the generator produces no masks
    compare: CompareSettings = CompareSettings()

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_plan(content)

    def to_toml(self, *, shareable: bool = False) -> str:
        return format_plans([self], shareable=shareable)


def format_plans(plans: Sequence[Plan], *, shareable: bool = False) -> str:
    """Return the text of `study.toml` for plans that differ only in their generator.

    With `shareable`, the class names, prompts and paths that the user wrote are redacted.
    """
    values = plans[0].model_dump(mode="json")
    values["masks"] = plans[0].masks.model_dump(exclude_defaults=True)
    if shareable:
        _redact_shared_sections(values, plans[0])
        generators = [get_shareable_settings(plan.generator) for plan in plans]
    else:
        generators = [plan.generator.model_dump(mode="json") for plan in plans]
    values["generator"] = generators if len(generators) > 1 else generators[0]
    return _TOML_HEADER + tomli_w.dumps({key: value for key, value in values.items() if value != {}})


def _redact_shared_sections(values: PlanValues, plan: Plan) -> None:
    """Replace the free text outside the `generator` section of `values`, in place."""
    redacted_masks = redact_free_text(plan.masks, {DEFAULT_SAM_MODEL})
    values["masks"] = {key: redacted_masks[key] for key in values["masks"]}
    if plan.images.mix not in (BALANCED_MIX, REAL_MIX):
        values["images"]["mix"] = REDACTED
    values["compare"]["by"] = [column if column in BUILT_IN_SUBGROUPS else REDACTED for column in plan.compare.by]


def split_by_generator(values: PlanValues) -> list[PlanValues]:
    """Expand the contents of a plan file, whose `generator` may be a list, into one dictionary per generator."""
    generators = values.get("generator")
    if isinstance(generators, list) and generators:
        return [values | {"generator": generator} for generator in generators]
    return [values]
