"""Choosing each generator's image size, batch sizes and step counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from endosynth.data.dataset import Dataset
from endosynth.data.unlabeled import open_unlabeled_frames
from endosynth.errors import InputError
from endosynth.generators.base import StageCost
from endosynth.generators.registry import DEFAULT_GENERATOR, get_generator_spec, parse_generator_settings
from endosynth.generators.saved_model import read_model_card
from endosynth.schema import deep_merge
from endosynth.study.compatibility import check_trainable
from endosynth.study.planning.batch_size import find_max_batch_sizes
from endosynth.study.planning.generator_costs import GeneratorCosts, estimate_training_bytes
from endosynth.study.planning.plan import Plan, PlanValues
from endosynth.study.unlabeled_frames import DEFAULT_MAX_UNLABELED
from endosynth.training.device import get_device

_USABLE_BUDGET_FRACTION = 0.96  # a short timing underestimates a long run
_SUGGESTED_BUDGET_MARGIN = 1.6
_MIN_STEPS_PER_STAGE = 50
_MIN_STEPS_TO_MEASURE = 200  # fewer steps take hardly longer to run than to time
_SIZE_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class PlanDraft:
    """One generator's plan while the planner completes it."""

    plan: Plan
    stages_with_fixed_steps: frozenset[str]  # the user set their `steps`
    stages_with_fixed_batch: frozenset[str]  # the user set their `batch`

    @classmethod
    def from_overrides(cls, real: Dataset, values: PlanValues) -> Self:
        """Merge the user's `values` over the generator's defaults, and check that it can be trained on `real`."""
        generator_values = values.get("generator", {})
        defaults = _get_generator_defaults(real, generator_values)
        plan = Plan.validate_input(deep_merge({"generator": defaults}, values), "The plan")
        check_trainable(plan, real)
        stage_tables = {stage: table for stage, table in generator_values.items() if isinstance(table, Mapping)}
        return cls(
            plan=plan,
            stages_with_fixed_steps=frozenset(stage for stage, table in stage_tables.items() if "steps" in table),
            stages_with_fixed_batch=frozenset(stage for stage, table in stage_tables.items() if "batch" in table),
        )

    @property
    def needs_measuring(self) -> bool:
        """False if the user set the steps of every stage, and they are too few to be worth timing."""
        stage_steps = self.plan.generator.get_stage_steps()
        return self.get_fixed_steps() != stage_steps or sum(stage_steps.values()) >= _MIN_STEPS_TO_MEASURE

    def get_fixed_steps(self) -> dict[str, int]:
        stage_steps = self.plan.generator.get_stage_steps()
        return {stage: steps for stage, steps in stage_steps.items() if stage in self.stages_with_fixed_steps}

    def with_plan_fields(self, **changes: Any) -> Self:
        return replace(self, plan=self.plan.model_copy(update=changes))

    def with_stage_setting(self, key: str, values_by_stage: Mapping[str, int]) -> Self:
        """Return a draft with the setting `key`, such as "steps", changed in some of the generator's stages."""
        changes = {stage: {key: value} for stage, value in values_by_stage.items()}
        settings = parse_generator_settings(deep_merge(self.plan.generator.model_dump(), changes))
        return self.with_plan_fields(generator=settings)


def _get_generator_defaults(real: Dataset, generator_values: PlanValues) -> PlanValues:
    """Return the parent model's settings when fine-tuning, and otherwise the defaults for this device and data."""
    device_defaults = {"noise": "counter"} if get_device().is_accelerator else {}
    parent = generator_values.get("start_from")
    if parent:
        parent_settings = read_model_card(parent).settings
        parent_defaults = parent_settings.get_finetuning_defaults()
        if parent_settings.noise == "counter" and not get_device().is_accelerator:  # it was planned for a GPU
            for stage in parent_settings.get_stage_steps():
                parent_defaults[stage].pop("batch", None)
        return parent_defaults | device_defaults | _get_unlabeled_defaults(real)

    spec = get_generator_spec(generator_values.get("name", DEFAULT_GENERATOR))
    defaults: PlanValues = {"name": spec.name, **device_defaults}
    if get_device().is_cuda:
        defaults |= spec.gpu_settings
    default_size = parse_generator_settings(defaults).size
    candidate_sizes = [size for size in spec.sizes if size <= default_size]
    native_size = _estimate_native_size(real.split("train"))
    nearest_size = min(candidate_sizes, key=lambda size: abs(size - native_size), default=default_size)
    return defaults | {"size": nearest_size}


def _get_unlabeled_defaults(real: Dataset) -> PlanValues:
    can_label_frames = real.info.mask_classes and open_unlabeled_frames(real)
    return {"max_unlabelled": DEFAULT_MAX_UNLABELED} if can_label_frames else {}


def _estimate_native_size(dataset: Dataset) -> int:
    """Return the largest width or height among a few evenly spaced images."""
    stride = math.ceil(len(dataset) / _SIZE_SAMPLE_COUNT)
    return max(max(dataset.read_image(index).shape) for index in range(0, len(dataset), stride))


def measure_generators(real: Dataset, drafts: Sequence[PlanDraft]) -> tuple[list[PlanDraft], list[GeneratorCosts]]:
    """Return the drafts with batch sizes that fit in memory, and each generator's costs at those batch sizes."""
    measurements = [_measure_generator(real, draft) for draft in drafts]
    drafts = [draft for draft, _ in measurements]
    costs = [generator_costs for _, generator_costs in measurements]
    if "sampling_batch" not in drafts[0].plan.model_fields_set:
        sampling_batch_size = min(generator_costs.sampling_batch_size for generator_costs in costs)
        drafts = [draft.with_plan_fields(sampling_batch=sampling_batch_size) for draft in drafts]
    return drafts, costs


def _measure_generator(real: Dataset, draft: PlanDraft) -> tuple[PlanDraft, GeneratorCosts]:
    def measure_costs(batch_sizes: dict[str, int]) -> GeneratorCosts:
        return GeneratorCosts.measure(real, draft.with_stage_setting("batch", batch_sizes).plan)

    default_sizes = {
        stage: stage_settings.batch
        for stage, stage_settings in draft.plan.generator
        if hasattr(stage_settings, "batch") and stage not in draft.stages_with_fixed_batch
    }
    dataset_bytes = estimate_training_bytes(real, draft.plan)
    batch_sizes, costs = find_max_batch_sizes(draft.plan.generator.name, default_sizes, measure_costs, dataset_bytes)
    return draft.with_stage_setting("batch", batch_sizes), costs


@dataclass(frozen=True)
class _TrainingLoad:
    """One generator's training time, divided into the part that is known and the stages still to be planned."""

    fixed_seconds: float  # set-up, validation, and the stages whose steps the user set
    open_stages: dict[str, StageCost]

    @classmethod
    def from_draft(cls, real: Dataset, draft: PlanDraft, costs: GeneratorCosts) -> Self:
        fixed_steps = draft.get_fixed_steps()
        return cls(
            fixed_seconds=costs.estimate_training_seconds(real, fixed_steps),
            open_stages={name: stage for name, stage in costs.stages.items() if name not in fixed_steps},
        )


def allocate_training_steps(
    real: Dataset, drafts: Sequence[PlanDraft], costs: Sequence[GeneratorCosts], reserved_seconds: float
) -> list[PlanDraft]:
    """Set the steps of every stage for which the user has not, so that training fills the rest of the budget.

    `reserved_seconds` is the time already used plus the estimated time of the stages after training. The generators
    get equal time, and each divides it among its stages in proportion to their `time_fraction`.
    """
    budget_seconds = drafts[0].plan.budget_seconds
    loads = [_TrainingLoad.from_draft(real, *pair) for pair in zip(drafts, costs, strict=True)]
    reserved_seconds += sum(load.fixed_seconds for load in loads if not load.open_stages)
    open_generator_count = sum(1 for load in loads if load.open_stages)
    if not open_generator_count:
        return list(drafts)
    seconds_per_generator = (_USABLE_BUDGET_FRACTION * budget_seconds - reserved_seconds) / open_generator_count

    completed_drafts = []
    min_seconds_per_generator = 0.0
    for draft, load in zip(drafts, loads, strict=True):
        total_fraction = sum(stage.time_fraction for stage in load.open_stages.values())
        stage_steps = {}
        for name, stage in load.open_stages.items():
            # One step of this stage, plus the time that the other open stages get for it.
            budget_per_step = stage.seconds_per_step * total_fraction / stage.time_fraction
            stage_steps[name] = max(1, int((seconds_per_generator - load.fixed_seconds) / budget_per_step))
            min_seconds = load.fixed_seconds + _MIN_STEPS_PER_STAGE * budget_per_step
            min_seconds_per_generator = max(min_seconds_per_generator, min_seconds)
        completed_drafts.append(draft.with_stage_setting("steps", stage_steps))

    required_seconds = (reserved_seconds + open_generator_count * min_seconds_per_generator) / _USABLE_BUDGET_FRACTION
    if required_seconds > budget_seconds:
        suggested_minutes = math.ceil(_SUGGESTED_BUDGET_MARGIN * required_seconds / 60)
        raise InputError(
            f"A budget of {budget_seconds / 60:.3g} minutes leaves no time to train on this data and device. "
            f"Use --budget {suggested_minutes}m or more."
        )
    return completed_drafts
