"""Choosing a comparison's model, batch size, view count and step count to fit a time budget.

The probe, `multilayer` and `dinov2-middle` are trained on the cached features of a frozen encoder. A view is one
augmented copy of an image.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.compare import check_comparison, resolve_architectures
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import MIDDLE_BLOCKS_MODEL, MULTILAYER_MODEL, PROBE_MODEL, CompareSettings
from endosynth.downstream.training.hard_examples import get_selected_count
from endosynth.pretrained.dinov2 import DINOV2_PATCH_SIZE, DINOV2_WIDTH
from endosynth.stats.jackknife import MIN_SEED_COUNT
from endosynth.study.planning.batch_size import BatchSizeError, estimate_dataset_bytes, find_max_batch_sizes
from endosynth.study.planning.comparison_costs import ComparisonCosts, SyntheticSetSpec
from endosynth.training.device import get_device

_FINETUNING_DEFAULTS = {"model": "dinov2", "batch": 8}
_MIDDLE_BLOCKS_DEFAULTS = {"model": MIDDLE_BLOCKS_MODEL, "batch": 4, "max_unlabelled": 750}
_MULTILAYER_DEFAULTS = {"model": MULTILAYER_MODEL, "batch": 8, "max_unlabelled": 750}
_PROBE_DEFAULTS = {"model": PROBE_MODEL, "max_unlabelled": 750}

# With equal steps, part of a pretrained segmenter's gain would only show that the baseline has not converged.
_PRETRAINED_STEP_RATIO = 4

_MIN_STEPS = 100
_MIN_PRETRAINED_STEPS = 40
# With fewer steps, the next cheaper model is the better one.
_MIN_CPU_FINETUNING_STEPS = 900
_MIN_GPU_FINETUNING_STEPS = 300
_MIN_MIDDLE_BLOCKS_STEPS = 150
_MIN_MULTILAYER_STEPS = 200
_MAX_PROBE_STEPS = 2000
_MAX_FINETUNING_STEPS = 10_000
_BUDGET_TOLERANCE = 1.01

# A probe trained on too few views of the real images is a weak baseline, which any added images would beat.
_TOTAL_VIEW_OPTIONS = (300, 640, 1280, 2560)  # candidates for `least_views`
_MIN_VIEWS_PER_IMAGE = 2  # a single view would amount to no augmentation
_MAX_VIEWS_PER_IMAGE = 16
_TOTAL_VIEWS_BUDGET_FRACTION = 0.5
_VIEWS_BUDGET_FRACTION = 0.6
_MAX_FEATURE_CACHE_BYTES = 2 << 30
_BYTES_PER_FEATURE = 2  # float16


class _Scope(NamedTuple):
    """Settings that add training runs, and the steps that each run must still get, relative to the model's minimum."""

    settings: dict[str, Any]
    min_step_ratio: float
    counts_baseline_steps: bool = False  # only the arms without generated images must get those steps


_SCHEDULES = ("throughout", "first")
_WEAK_ARMS = ("real_none", "real_classic", "real_light")
_MAIN_ARMS = tuple(arm for arm in CompareSettings().arms if arm not in _WEAK_ARMS)
_VERDICT_ARMS = tuple(arm for arm in _MAIN_ARMS if arm != "synthetic_only")
_SCOPES = (  # the widest first
    _Scope({"mixes": (50, 25, 75), "schedules": _SCHEDULES}, 5),
    _Scope({"mixes": (50, 25), "schedules": _SCHEDULES}, 2.5),
    _Scope({"schedules": _SCHEDULES}, 2),
    _Scope({"schedules": _SCHEDULES, "arms": _MAIN_ARMS}, 2),
    _Scope({"arms": _MAIN_ARMS}, 1),
    _Scope({"arms": _VERDICT_ARMS, "seeds": MIN_SEED_COUNT}, 1, counts_baseline_steps=True),
)


class ComparisonPlan(NamedTuple):
    settings: CompareSettings
    estimated_seconds: float


def plan_comparison(
    real: Dataset, synthetic: SyntheticSetSpec, requested: CompareSettings, budget_seconds: float, seed: int
) -> ComparisonPlan:
    """Complete `requested` so that the comparison fits in `budget_seconds`. Explicitly set fields are kept.

    Unless a model was requested, it is the best one that time and memory allow: fine-tuned DINOv2, then
    `dinov2-middle` for masks, then `multilayer`, then the probe. The time that is left goes to the weakly augmented
    arms and to tuning on the validation split.
    """
    if requested.starter_weights and "model" not in requested.model_fields_set:
        requested = requested.model_copy(update={"model": _get_cached_model(real, requested)})
    check_comparison(real, synthetic.image_count, requested, seed)
    planner = _ComparisonPlanner(real, synthetic, requested, budget_seconds)
    if "model" in requested.model_fields_set:
        return planner.fit_budget(_MIDDLE_BLOCKS_DEFAULTS if requested.model == MIDDLE_BLOCKS_MODEL else {})
    if requested.head != "linear" or requested.learning_rate != "auto":
        with suppress(BatchSizeError):
            return planner.fit_budget(_FINETUNING_DEFAULTS)
    min_finetuning_steps = _MIN_GPU_FINETUNING_STEPS if get_device().is_accelerator else _MIN_CPU_FINETUNING_STEPS
    (probe,) = resolve_architectures(real, requested).values()
    candidates = [(_FINETUNING_DEFAULTS, min_finetuning_steps)]
    if probe.target.task == "segmentation":
        candidates.append((_MIDDLE_BLOCKS_DEFAULTS, _MIN_MIDDLE_BLOCKS_STEPS))
    candidates.append((_MULTILAYER_DEFAULTS, _MIN_MULTILAYER_STEPS))
    for defaults, min_steps in candidates:
        with suppress(BatchSizeError):
            if plan := planner.find_widest_plan(defaults, min_steps):
                return plan
    # A detection head on the last layer alone is much worse, and hardly faster.
    return planner.fit_budget(_MULTILAYER_DEFAULTS if probe.target.task == "detection" else _PROBE_DEFAULTS)


def _get_cached_model(real: Dataset, settings: CompareSettings) -> str:
    """Return the best model on cached features for the task."""
    task = Architecture.from_model_name(PROBE_MODEL, real, settings).target.task
    return MIDDLE_BLOCKS_MODEL if task == "segmentation" else MULTILAYER_MODEL


@dataclass(frozen=True)
class _ComparisonPlanner:
    real: Dataset
    synthetic: SyntheticSetSpec
    requested: CompareSettings
    budget_seconds: float

    def fit_budget(self, defaults: dict[str, Any]) -> ComparisonPlan:
        """Return a plan with all arms, or without the weakly augmented ones if those would exceed the budget."""
        settings, costs = self._measure_costs(self._apply_defaults(defaults))
        plan = self._complete_settings(settings, costs)
        is_length_fixed = bool({"steps", "epochs"} & self.requested.model_fields_set)
        if is_length_fixed or self._is_within_budget(plan):
            return plan
        return self._complete_settings(self._update_unset(settings, arms=_MAIN_ARMS), costs)

    def find_widest_plan(self, defaults: dict[str, Any], min_steps: int) -> ComparisonPlan | None:
        """Return the plan of the first scope that leaves enough steps within the budget, or None if none does."""
        settings, costs = self._measure_costs(self._apply_defaults(defaults))
        for scope in _SCOPES:
            plan = self._complete_settings(self._update_unset(settings, **scope.settings), costs)
            step_ratio = plan.settings.real_step_ratio if scope.counts_baseline_steps else 1
            has_enough_steps = step_ratio * plan.settings.steps >= scope.min_step_ratio * min_steps
            if has_enough_steps and self._is_within_budget(plan):
                return plan
        return None

    def _apply_defaults(self, defaults: dict[str, Any]) -> CompareSettings:
        """Apply a model's `defaults`, and then decide whether to use the starter's weights."""
        settings = self._update_unset(self.requested, **defaults)
        architectures = resolve_architectures(self.real, settings).values()
        if self.synthetic.allows_starter_weights and any(model.supports_starter_weights for model in architectures):
            settings = self._update_unset(settings, starter_weights=True)
        if settings.starter_weights and any(model.name == MIDDLE_BLOCKS_MODEL for model in architectures):
            settings = self._update_unset(settings, real_step_ratio=_PRETRAINED_STEP_RATIO)
        return settings

    def _is_within_budget(self, plan: ComparisonPlan) -> bool:
        return plan.estimated_seconds <= _BUDGET_TOLERANCE * self.budget_seconds

    def _complete_settings(self, settings: CompareSettings, costs: Sequence[ComparisonCosts]) -> ComparisonPlan:
        settings = self._choose_steps(self._choose_views(settings, costs), costs)
        return ComparisonPlan(settings, self._estimate_seconds(settings, costs))

    @property
    def _synthetic_count(self) -> int:
        return get_selected_count(self.requested.hardest, self.synthetic.image_count)

    def _update_unset(self, settings: CompareSettings, **changes: Any) -> CompareSettings:
        """Apply `changes`, except to the fields that the user set."""
        user_fields = self.requested.model_fields_set
        return settings.model_copy(update={key: value for key, value in changes.items() if key not in user_fields})

    def _estimate_seconds(self, settings: CompareSettings, costs: Sequence[ComparisonCosts], **changes: int) -> float:
        settings = self._update_unset(settings, **changes)
        return sum(model_costs.estimate_seconds(self.real, self.synthetic, settings) for model_costs in costs)

    def _measure_costs(self, settings: CompareSettings) -> tuple[CompareSettings, list[ComparisonCosts]]:
        """Find one batch size that fits in memory for every model, and measure each model's costs at that size."""
        architectures = resolve_architectures(self.real, settings).values()
        image_count = len(self.real) + self._synthetic_count

        def apply_batch_size(batch_sizes: dict[str, int]) -> CompareSettings:
            return settings.model_copy(update={"batch": batch_sizes.get("training", settings.batch)})

        def measure_models(batch_sizes: dict[str, int]) -> list[ComparisonCosts]:
            trial_settings = apply_batch_size(batch_sizes)
            return [ComparisonCosts.measure(self.real, architecture, trial_settings) for architecture in architectures]

        is_batch_size_fixed = bool({"batch", "batches"} & self.requested.model_fields_set)
        batch_sizes, costs = find_max_batch_sizes(
            model_name=", ".join(settings.models),
            default_sizes={} if is_batch_size_fixed else {"training": settings.batch},
            run_trial=measure_models,
            dataset_bytes=max(_estimate_resident_bytes(architecture, image_count) for architecture in architectures),
            growth_factor=max(map(_compute_resolution_growth, architectures)),
        )
        return apply_batch_size(batch_sizes), costs

    def _choose_views(self, settings: CompareSettings, costs: Sequence[ComparisonCosts]) -> CompareSettings:
        """Choose `least_views` first, because the baseline's strength depends on it, and then `views`.

        Neither caches more views than a training run samples, since that time is better spent on steps.
        """
        view_bytes = max(map(_estimate_view_bytes, resolve_architectures(self.real, settings).values()))
        train_count = len(self.real.split("train"))

        def count_samples(**changes: int) -> int:
            trial_settings = self._choose_steps(self._update_unset(settings, **changes), costs)
            return trial_settings.get_max_sample_count(train_count)

        def is_total_affordable(total_views: int) -> bool:
            changes = {"least_views": total_views, "views": _MIN_VIEWS_PER_IMAGE}
            if total_views > settings.real_step_ratio * count_samples(**changes):
                return False
            seconds = self._estimate_seconds(settings, costs, **changes, steps=0)
            cache_bytes = 2 * total_views * view_bytes  # the generated images get as many views as the real ones
            is_within_budget = seconds <= _TOTAL_VIEWS_BUDGET_FRACTION * self.budget_seconds
            return is_within_budget and cache_bytes <= _MAX_FEATURE_CACHE_BYTES

        def is_affordable_per_image(views: int) -> bool:
            if views * max(train_count, self._synthetic_count) > count_samples(views=views):
                return False
            seconds = self._estimate_seconds(settings, costs, views=views, steps=0)
            return seconds <= _VIEWS_BUDGET_FRACTION * self.budget_seconds

        if "views" in self.requested.model_fields_set:
            return settings
        total_views = max(filter(is_total_affordable, _TOTAL_VIEW_OPTIONS), default=_TOTAL_VIEW_OPTIONS[0])
        settings = self._update_unset(settings, least_views=total_views)

        views_within_budget = max(filter(is_affordable_per_image, range(1, _MAX_VIEWS_PER_IMAGE + 1)), default=1)
        cache_bytes_per_view = view_bytes * (2 * len(self.real) + self._synthetic_count + costs[0].unlabeled_count)
        views_within_memory = _MAX_FEATURE_CACHE_BYTES // max(1, cache_bytes_per_view)
        views = max(_MIN_VIEWS_PER_IMAGE, min(views_within_budget, views_within_memory))
        return self._update_unset(settings, views=views)

    def _choose_steps(self, settings: CompareSettings, costs: Sequence[ComparisonCosts]) -> CompareSettings:
        fixed_seconds = self._estimate_seconds(settings, costs, steps=0)
        seconds_per_step = self._estimate_seconds(settings, costs, steps=1) - fixed_seconds
        steps = settings.steps
        if seconds_per_step:  # zero if the user set `steps` or `epochs`
            steps = int((self.budget_seconds - fixed_seconds) / seconds_per_step)
        max_steps = _MAX_PROBE_STEPS if costs[0].caches_features else _MAX_FINETUNING_STEPS
        min_steps = _MIN_PRETRAINED_STEPS if settings.real_step_ratio > 1 else _MIN_STEPS
        return self._update_unset(settings, steps=min(max(steps, min_steps), max_steps))


def _estimate_view_bytes(architecture: Architecture) -> int:
    """Return the size of the cached features of one view: the class token and the patch tokens."""
    if not architecture.uses_frozen_features:
        return 0
    token_count = 1 + math.prod(architecture.shape) // DINOV2_PATCH_SIZE**2
    return token_count * max(1, len(architecture.token_layers)) * DINOV2_WIDTH * _BYTES_PER_FEATURE


def _estimate_resident_bytes(architecture: Architecture, image_count: int) -> int:
    """Return the memory that the images, their masks and the smallest feature cache occupy during training."""
    feature_bytes = _MIN_VIEWS_PER_IMAGE * image_count * _estimate_view_bytes(architecture)
    return estimate_dataset_bytes(image_count, *architecture.shape) + feature_bytes


def _compute_resolution_growth(architecture: Architecture) -> float:
    """Return the ratio of the final training resolution to the initial one, in pixels."""
    return math.prod(architecture.shape) / math.prod(architecture.get_training_shape(0))


def describe_comparison(settings: CompareSettings) -> str:
    arm_count = len(settings.arms) + len(settings.shares)
    steps = "a grid of step counts" if settings.epochs else f"{settings.steps:,} steps"
    description = f"{', '.join(settings.models)}: up to {arm_count} arms × {settings.seeds} seeds × {steps}"
    if settings.real_step_ratio > 1:
        description += f" ({settings.real_step_ratio} times as many without generated images)"
    if settings.starter_weights:
        description += ", with the starter's weights in the arms with generated images"
    if len(settings.mixes) > 1 or len(settings.schedules) > 1:
        description += ", after tuning on the validation split"
    if settings.final_fit:
        description += ", then a final fit"
    if settings.requires_refit:
        description += "; the time to retrain the generator is not included"
    return description
