"""The arms of a comparison: the training data of each, and its hyperparameter trials."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from endosynth.downstream.comparison.results import Trial
from endosynth.downstream.settings import (
    BASELINE_ARM,
    CONTROL_ARM,
    SELF_TRAINING_ARM,
    SELF_TRAINING_TREATMENT_ARM,
    TREATMENT_ARM,
    CompareSettings,
    ScheduleName,
)
from endosynth.errors import InputError
from endosynth.training.augmentation import CLASSIC, LIGHT, STRONG, Augmentation

_MAX_LEARNING_RATE_SCALE = 3.0
_DEFAULT_GENERATED_PERCENT = 50
_MIN_FRAMES_TO_HALVE = 4


class Arm(NamedTuple):
    augmentation: Augmentation
    datasets: tuple[Literal["train", "unlabelled", "synthetic"], ...] = ("train",)
    max_synthetic_count: int | None = None
    teacher: str | None = None  # the arm whose model with the same seed labels the unlabeled frames

    @property
    def is_real_only(self) -> bool:
        return "synthetic" not in self.datasets


ARMS: dict[str, Arm] = {
    CONTROL_ARM: Arm(STRONG),
    "real_none": Arm(Augmentation()),
    "real_classic": Arm(CLASSIC),
    "real_light": Arm(LIGHT),
    BASELINE_ARM: Arm(STRONG),
    SELF_TRAINING_ARM: Arm(STRONG, ("train", "unlabelled"), teacher=BASELINE_ARM),
    TREATMENT_ARM: Arm(STRONG, ("train", "synthetic")),
    SELF_TRAINING_TREATMENT_ARM: Arm(STRONG, ("train", "unlabelled", "synthetic"), teacher=TREATMENT_ARM),
    "synthetic_only": Arm(STRONG, ("synthetic",)),
}
# The arms that generated images must beat.
BASELINE_CANDIDATES = tuple(name for name, arm in ARMS.items() if arm.is_real_only and name != CONTROL_ARM)


def get_ratio_arm_name(percent: int) -> str:
    """Return the name of the arm that adds `percent` synthetic images per 100 real training frames."""
    return f"real_plus_{percent}_percent"


def get_required_synthetic_count(percent: int, real_count: int) -> int:
    return max(1, round(real_count * percent / 100))


def select_arms(
    settings: CompareSettings, real_count: int, synthetic_count: int, unlabeled_count: int = 0
) -> dict[str, Arm]:
    """Return the requested arms by name, without those that need a kind of image of which there is none."""
    requested_names: set[str] = set(settings.arms)
    if real_count < _MIN_FRAMES_TO_HALVE:
        requested_names.discard(CONTROL_ARM)
    is_available = {"train": True, "synthetic": synthetic_count > 0, "unlabelled": unlabeled_count > 0}
    arms = {
        name: arm
        for name, arm in ARMS.items()
        if name in requested_names and all(is_available[dataset] for dataset in arm.datasets)
    }
    if not synthetic_count:
        return arms
    for percent in sorted(settings.shares):
        required_count = get_required_synthetic_count(percent, real_count)
        if required_count > synthetic_count:
            raise InputError(
                f"--shares {percent} requires {required_count:,} synthetic images, but only {synthetic_count:,} are "
                "usable. Generate more images, or give smaller values."
            )
        arms[get_ratio_arm_name(percent)] = ARMS[TREATMENT_ARM]._replace(max_synthetic_count=required_count)
    return arms


def list_trials(
    arm: str, settings: CompareSettings, real_count: int, generated_counts: Mapping[str, int], unlabeled_count: int = 0
) -> list[Trial]:
    """Return the hyperparameter trials of an arm, with its default first.

    The arms with real and generated images try mixes and schedules. Every other arm tries the same number of learning
    rates, so that tuning favors none. `generated_counts` has the numbers of "edited" and "synthetic" images.
    """
    trials = _list_treatment_trials(settings, real_count, generated_counts)
    if arm not in (TREATMENT_ARM, SELF_TRAINING_TREATMENT_ARM):
        trials = _create_learning_rate_trials(len(trials))
    if arm == SELF_TRAINING_ARM:
        return [_add_pseudo_labels(trial, {"real": real_count}, unlabeled_count / real_count) for trial in trials]
    if arm == SELF_TRAINING_TREATMENT_ARM:
        pooled_mix = {"real": real_count, **generated_counts}
        return [_add_pseudo_labels(trial, pooled_mix, unlabeled_count / real_count) for trial in trials]
    return trials


def _list_treatment_trials(
    settings: CompareSettings, real_count: int, generated_counts: Mapping[str, int]
) -> list[Trial]:
    """With both categories of generated images and several mixes, each category is also tried alone."""
    if not generated_counts or TREATMENT_ARM not in settings.arms:
        return [Trial()]
    # In a single pool, generated images that outnumber the real ones would displace them and cancel the gain.
    if not settings.mixes and sum(generated_counts.values()) <= real_count:
        return [Trial(schedule=schedule) for schedule in settings.schedules]
    compositions = [generated_counts]
    if len(generated_counts) > 1 and len(settings.mixes) > 1:
        compositions += [{category: 1} for category in sorted(generated_counts)]
    return [
        _create_mix_trial(percent, counts, schedule)
        for percent in settings.mixes or (_DEFAULT_GENERATED_PERCENT,)
        for counts in compositions
        for schedule in settings.schedules
    ]


def _create_mix_trial(generated_percent: int, generated_counts: Mapping[str, int], schedule: ScheduleName) -> Trial:
    """Divide `generated_percent` among the categories in proportion to their counts."""
    total_count = sum(generated_counts.values())
    mix: dict[str, float] = {"real": 100 - generated_percent}
    for category, count in sorted(generated_counts.items()):
        mix[category] = generated_percent * count / total_count
    return Trial(mix=mix, schedule=schedule)


def _add_pseudo_labels(trial: Trial, default_mix: Mapping[str, float], unlabeled_ratio: float) -> Trial:
    """Sample `unlabeled_ratio` pseudo-labeled frames per real frame, but at most one."""
    weights = dict(trial.mix or default_mix)
    weights["pseudo"] = weights["real"] * min(1, unlabeled_ratio)
    total_weight = sum(weights.values())
    return trial.model_copy(update={"mix": {name: 100 * weight / total_weight for name, weight in weights.items()}})


def _create_learning_rate_trials(count: int) -> list[Trial]:
    """Return log-uniformly spaced learning rate scales, ordered by their distance from 1."""
    half_count = count // 2
    offsets = sorted(range(-half_count, count - half_count), key=abs)
    scales = [_MAX_LEARNING_RATE_SCALE ** (offset / max(1, half_count)) for offset in offsets]
    return [Trial(learning_rate_scale=round(scale, 2)) for scale in scales]
