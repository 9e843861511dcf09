"""The plans of `run`, `train` and `compare`. The planner never changes a setting that the user chose."""

import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from endosynth.data.dataset import Dataset
from endosynth.data.origins import get_origin_categories
from endosynth.downstream.comparison.arms import get_required_synthetic_count
from endosynth.generators.starters import STARTERS
from endosynth.study.compatibility import check_generator_suits_study, needs_annotation
from endosynth.study.leak_checks import check_parent_overlap
from endosynth.study.planning.comparison import ComparisonPlan, describe_comparison, plan_comparison
from endosynth.study.planning.comparison_costs import SyntheticSetSpec
from endosynth.study.planning.generator_costs import GeneratorCosts
from endosynth.study.planning.overrides import PlanOverrides
from endosynth.study.planning.parent_images import choose_parent_percent
from endosynth.study.planning.plan import Plan
from endosynth.study.planning.starter_weights import allows_starter_weights
from endosynth.study.planning.training import PlanDraft, allocate_training_steps, measure_generators
from endosynth.training.device import get_device

logger = logging.getLogger(__name__)

# Fractions of the time budget.
_COMPARISON_FRACTION = 0.27
_STANDALONE_COMPARISON_FRACTION = 0.85
_GENERATION_FRACTION = 0.06  # generating and auditing the images
# A bundled model needs only brief fine-tuning, so the time goes to its images and to a model that converges.
_STARTER_COMPARISON_FRACTION = 0.6
_STARTER_GENERATION_FRACTION = 0.15

_MIN_IMAGE_COUNT = 20
_TARGET_IMAGE_COUNT = 750  # even for a small real dataset, for which 128 generated images helped much less
_AUDIT_REJECTION_MARGIN = 1.3


class _StageEstimate(NamedTuple):
    """One row of the printed plan."""

    stage: str
    seconds: float | None  # None if the stage was not timed
    description: str


def plan_study(real: Dataset, overrides: PlanOverrides, start_time: float) -> list[Plan]:
    """Return one plan per generator, all with equal training time, the same image count and the same comparison.

    The budget counts from `start_time`, a value of `time.perf_counter()`.
    """
    drafts = [PlanDraft.from_overrides(real, values) for values in overrides.values]
    for draft in drafts:
        check_generator_suits_study(draft.plan, real)
        check_parent_overlap(draft.plan, real)

    shared_plan = drafts[0].plan
    parent_percent = choose_parent_percent(real, [draft.plan for draft in drafts])
    is_image_count_fixed = "count" in shared_plan.images.model_fields_set
    costs: list[GeneratorCosts] = []
    if not is_image_count_fixed or any(draft.needs_measuring for draft in drafts):
        drafts, costs = measure_generators(real, drafts)
        costs = [generator_costs.with_audit_costs(real) for generator_costs in costs]

    image_count = shared_plan.images.count if is_image_count_fixed else _choose_image_count(real, shared_plan, costs)
    estimates = _estimate_image_stages(real, drafts, costs, image_count, parent_percent)
    compare_settings = shared_plan.compare
    if real.task:
        comparison = _plan_study_comparison(real, [draft.plan for draft in drafts], image_count)
        compare_settings = comparison.settings
        estimates.append(_describe_comparison_stage(comparison))
    image_settings = shared_plan.images.model_copy(update={"count": image_count, "parent_percent": parent_percent})
    drafts = [draft.with_plan_fields(images=image_settings, compare=compare_settings) for draft in drafts]

    if costs:
        elapsed_seconds = time.perf_counter() - start_time
        later_seconds = sum(estimate.seconds or 0 for estimate in estimates)
        drafts = allocate_training_steps(real, drafts, costs, elapsed_seconds + later_seconds)
    plans = [draft.plan for draft in drafts]
    _log_plan(real, [*_estimate_training_stages(real, plans, costs), *estimates])
    return plans


def plan_training(real: Dataset, overrides: PlanOverrides, start_time: float) -> Plan:
    """Return the plan of the `train` command, which spends the whole budget on one generator."""
    drafts = [PlanDraft.from_overrides(real, overrides.values[0])]
    costs: list[GeneratorCosts] = []
    if drafts[0].needs_measuring:
        drafts, costs = measure_generators(real, drafts)
        drafts = allocate_training_steps(real, drafts, costs, time.perf_counter() - start_time)
    plan = drafts[0].plan
    _log_plan(real, _estimate_training_stages(real, [plan], costs))
    return plan


def plan_standalone_comparison(real: Dataset, images: Dataset, overrides: PlanOverrides) -> Plan:
    """Return the plan of the `compare` command, for images that already exist."""
    plan = overrides.plans[0]
    synthetic = SyntheticSetSpec(len(images), origins=set(get_origin_categories(images).tolist()))
    budget_seconds = _STANDALONE_COMPARISON_FRACTION * plan.budget_seconds
    comparison = plan_comparison(real, synthetic, plan.compare, budget_seconds, plan.seed)
    _log_plan(real, [_describe_comparison_stage(comparison)])
    return plan.model_copy(update={"compare": comparison.settings})


def _choose_image_count(real: Dataset, plan: Plan, costs: Sequence[GeneratorCosts]) -> int:
    """Aim for at least as many images as there are real training images, within the budget for generation."""
    train_count = len(real.split("train"))
    seconds_per_image = sum(
        generator_costs.estimate_generation_seconds(1) + generator_costs.embed_seconds + generator_costs.match_seconds
        for generator_costs in costs
    )
    fraction = _STARTER_GENERATION_FRACTION if plan.generator.start_from in STARTERS else _GENERATION_FRACTION
    affordable_count = fraction * plan.budget_seconds / seconds_per_image
    candidates_per_selected_image = 100 / plan.compare.hardest
    target_count = candidates_per_selected_image * max(_TARGET_IMAGE_COUNT, train_count)
    image_count = round(max(_MIN_IMAGE_COUNT, min(target_count, affordable_count)))
    if plan.compare.shares:
        required_count = get_required_synthetic_count(max(plan.compare.shares), train_count)
        candidate_count = math.ceil(_AUDIT_REJECTION_MARGIN * candidates_per_selected_image * required_count)
        image_count = max(image_count, candidate_count)
    return image_count


def _plan_study_comparison(real: Dataset, plans: Sequence[Plan], image_count: int) -> ComparisonPlan:
    plan = plans[0]
    origins = ("edited", "synthetic") if plan.images.mode == "both" else ("synthetic",)
    synthetic = SyntheticSetSpec(image_count, origins, len(plans), allows_starter_weights(real, plans))
    fraction = _STARTER_COMPARISON_FRACTION if plan.generator.start_from in STARTERS else _COMPARISON_FRACTION
    settings = plan.compare
    if "final_fit" not in settings.model_fields_set:
        settings = settings.model_copy(update={"final_fit": True})
    return plan_comparison(real, synthetic, settings, fraction * plan.budget_seconds, plan.seed)


def _estimate_training_stages(
    real: Dataset, plans: Sequence[Plan], costs: Sequence[GeneratorCosts]
) -> list[_StageEstimate]:
    """`costs` has one entry per plan, or is empty if nothing was timed."""
    estimates = []
    for index, plan in enumerate(plans):
        settings = plan.generator
        stage_steps = settings.get_stage_steps()
        seconds = None
        if costs:
            stage_steps = {stage: stage_steps[stage] for stage in costs[index].stages}
            seconds = costs[index].estimate_training_seconds(real, stage_steps)
        work = ", ".join(f"{steps:,} {stage} steps" for stage, steps in stage_steps.items()) or "no training needed"
        description = f"{settings.name} at {settings.size} px: {work}"
        if settings.start_from:
            description += f", from {settings.start_from}"
        estimates.append(_StageEstimate("train", seconds, description))
    return estimates


def _estimate_image_stages(
    real: Dataset, drafts: Sequence[PlanDraft], costs: Sequence[GeneratorCosts], image_count: int, parent_percent: int
) -> list[_StageEstimate]:
    """Estimate the generate and audit stages. `costs` has one entry per draft, or is empty if nothing was timed."""
    generation_seconds = 0.0
    audit_seconds = 0.0
    for draft, generator_costs in zip(drafts, costs, strict=False):
        generation_seconds += generator_costs.estimate_generation_seconds(image_count)
        if needs_annotation(draft.plan, real):
            generation_seconds += generator_costs.estimate_annotation_seconds(real, image_count, draft.plan.masks)
        audit_seconds += generator_costs.estimate_audit_seconds(real, image_count)
    description = f"{image_count:,} images"
    if len(drafts) > 1:
        description += " per generator"
    if parent_percent:
        description += f", about {parent_percent}% of the new ones from the bundled model itself"
    return [
        _StageEstimate("generate", generation_seconds if costs else None, description),
        _StageEstimate("audit", audit_seconds if costs else None, "realism, copies and labels"),
    ]


def _describe_comparison_stage(comparison: ComparisonPlan) -> _StageEstimate:
    return _StageEstimate("compare", comparison.estimated_seconds, describe_comparison(comparison.settings))


def _log_plan(real: Dataset, estimates: Sequence[_StageEstimate]) -> None:
    rows = list(estimates)
    durations = [estimate.seconds for estimate in estimates if estimate.seconds is not None]
    if len(durations) == len(estimates):
        rows.append(_StageEstimate("total", sum(durations), ""))

    split_sizes = ", ".join(f"{len(real.split(split)):,} {split}" for split in ("train", "val", "test"))
    lines = [f"Plan for {split_sizes} frames on {get_device()}"]
    for row in rows:
        duration = "" if row.seconds is None else f"{row.seconds / 60:.1f} min"
        lines.append(f"  {row.stage:<9}{duration:>9}   {row.description}".rstrip())
    logger.info("\n".join(lines))
