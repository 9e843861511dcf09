"""Time estimates for a comparison, measured on this device."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self

from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.arms import ARMS, Arm, list_trials
from endosynth.downstream.comparison.compare import make_dataset_splits
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import BASELINE_ARM, CONTROL_ARM, TREATMENT_ARM, CompareSettings
from endosynth.downstream.training.hard_examples import get_selected_count
from endosynth.downstream.training.pseudo_labels import select_unlabeled_frames
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.study.planning.timing import measure_seconds_per_image, select_timing_sample
from endosynth.training.augmentation import STRONG
from endosynth.training.loop import measure_step_seconds

_FIXED_SECONDS_PER_GENERATOR = 5.0
_STEP_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class SyntheticSetSpec:
    """The generated images that a comparison will receive."""

    image_count: int  # per generator
    origins: Collection[str] = ("synthetic",)  # "synthetic", "edited" or both
    generator_count: int = 1  # each generator has a separate comparison, and they share the real-only arms
    allows_starter_weights: bool = False


class _SplitSizes(NamedTuple):
    train: int
    val: int
    test: int

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        counts = Counter(dataset.table["split"].tolist())
        return cls(counts["train"], counts["val"], counts["test"])


@dataclass(frozen=True)
class ComparisonCosts:
    """Measured costs of one downstream model. A view is one augmented copy of an image."""

    view_seconds: float  # to load one image and, if `caches_features`, to embed one view of it
    step_seconds: float  # per optimizer step
    score_seconds: float  # to evaluate one image
    caches_features: bool = True  # the model is a probe: a head trained on cached features of a frozen encoder
    predicts_labels: bool = False  # as opposed to masks or boxes
    unlabeled_count: int = 0  # the frames that are available for self-training
    pretrained: Self | None = None  # the costs in the arms with generated images, if they differ

    @classmethod
    def measure(cls, real: Dataset, architecture: Architecture, settings: CompareSettings) -> Self:
        costs = cls._measure_network(real, architecture, settings)
        # Only the classifier gains layers. The segmenter is the same network with other initial weights.
        if settings.starter_weights and architecture.supports_starter_weights and costs.predicts_labels:
            return replace(costs, pretrained=cls._measure_network(real, architecture.add_starter_weights(), settings))
        return costs

    @classmethod
    def _measure_network(cls, real: Dataset, architecture: Architecture, settings: CompareSettings) -> Self:
        settings = settings.model_copy(update={"views": 1, "least_views": 1})
        trainer = DownstreamTrainer(architecture, settings)
        timing_sample = select_timing_sample(trainer.task.select_usable(real.split("train")))
        source = trainer.create_source(timing_sample, STRONG)
        training_task = trainer.create_training_task([source], 1000, settings.batch, 0)

        def create_uncached_source() -> None:
            DownstreamTrainer(architecture, settings).create_source(timing_sample, STRONG)

        # Steps are timed at the start of training, but some models increase their resolution later.
        pixel_counts = [math.prod(architecture.get_training_shape(tenth / 10)) for tenth in range(10)]
        resolution_factor = fmean(pixel_counts) / pixel_counts[0]
        return cls(
            view_seconds=measure_seconds_per_image(create_uncached_source),
            step_seconds=measure_step_seconds(training_task, _STEP_TIMING_SECONDS) * resolution_factor,
            score_seconds=measure_seconds_per_image(lambda: trainer.evaluate(training_task.network, source)),
            caches_features=architecture.uses_frozen_features,
            predicts_labels=not trainer.task.localizes_objects,
            unlabeled_count=len(select_unlabeled_frames(real, trainer.task, settings)),
        )

    def estimate_seconds(self, real: Dataset, synthetic: SyntheticSetSpec, settings: CompareSettings) -> float:
        """Estimate the whole comparison, excluding any retraining of the generator for folds or `real_sizes`."""
        selected_count = get_selected_count(settings.hardest, synthetic.image_count)
        counts_by_origin = dict.fromkeys(synthetic.origins, selected_count)
        trial_count = len(list_trials(BASELINE_ARM, settings, len(real), counts_by_origin))
        seconds = _FIXED_SECONDS_PER_GENERATOR * synthetic.generator_count
        for real_size, folds in make_dataset_splits(real, settings, 0).items():
            arms = _list_arms(settings, is_reduced_real_set=real_size > 0, has_synthetic=selected_count > 0)
            arms = [arm for arm in arms if self.unlabeled_count or not arm.teacher]
            sizes = _SplitSizes.from_dataset(folds[0])
            view_count = self._count_loaded_views(sizes, arms, selected_count, synthetic.generator_count, settings)
            training_seconds = self._estimate_training_seconds(
                sizes, arms, trial_count, synthetic.generator_count, settings
            )
            seconds += len(folds) * (view_count * self.view_seconds + training_seconds)
        if settings.final_fit:
            final_seconds = self._estimate_final_fit_seconds(_SplitSizes.from_dataset(real), selected_count, settings)
            seconds += synthetic.generator_count * final_seconds
        return seconds

    def _estimate_final_fit_seconds(self, sizes: _SplitSizes, synthetic_count: int, settings: CompareSettings) -> float:
        """Assume that the most expensive arm wins. Only cross-validation has not cached the training views."""
        train_count = sizes.train
        sample_count = settings.get_max_sample_count(train_count)
        run_count = 2 if self.unlabeled_count and settings.uses_self_training else 1  # a teacher and a student
        step_seconds = max(settings.real_step_ratio * self.step_seconds, (self.pretrained or self).step_seconds)
        image_count = sizes.val
        if settings.is_cross_validation or not self.caches_features:
            image_count += train_count + synthetic_count
        view_count = image_count * (settings.get_view_count(train_count) if self.caches_features else 1)
        return run_count * sample_count / settings.batch * step_seconds + view_count * self.view_seconds

    def _count_loaded_views(
        self,
        sizes: _SplitSizes,
        arms: Sequence[Arm],
        synthetic_count: int,
        generator_count: int,
        settings: CompareSettings,
    ) -> int:
        """Count the views of real and generated images that are loaded for one fold."""
        train_count = sizes.train
        held_out_count = sizes.val + sizes.test
        unlabeled_count = self.unlabeled_count if any(arm.teacher for arm in arms) else 0
        if not self.caches_features:
            return generator_count * (train_count + held_out_count + synthetic_count + unlabeled_count)

        # Each augmentation has a separate feature cache, and all generators share those of the real images.
        view_count = held_out_count + generator_count * synthetic_count * settings.get_view_count(synthetic_count)
        view_count += unlabeled_count * (1 + settings.get_view_count(unlabeled_count))
        for augmentation in {arm.augmentation for arm in arms}:
            needs_several_views = augmentation.degrees or (augmentation.flips and self.predicts_labels)
            views_per_image = settings.get_view_count(train_count) if needs_several_views else 1
            view_count += train_count * views_per_image
        return view_count

    def _estimate_training_seconds(
        self, sizes: _SplitSizes, arms: Sequence[Arm], trial_count: int, generator_count: int, settings: CompareSettings
    ) -> float:
        """Estimate the grid search, the hyperparameter trials and the final training runs of one fold."""
        seconds = 0.0
        for arm in arms:
            costs = self if arm.is_real_only else self.pretrained or self
            arm_seconds = costs._estimate_arm_seconds(sizes, arm, trial_count, settings)
            seconds += arm_seconds if arm.is_real_only else generator_count * arm_seconds
        return seconds

    def _estimate_arm_seconds(self, sizes: _SplitSizes, arm: Arm, trial_count: int, settings: CompareSettings) -> float:
        validation_seconds = settings.reviews * sizes.val * self.score_seconds
        sample_seconds = settings.get_step_ratio(is_real_only=arm.is_real_only) * self.step_seconds / settings.batch
        grid_seconds = [
            point.steps * point.batch_size * sample_seconds + validation_seconds
            for point in settings.get_grid(sizes.train)
        ]
        run_seconds = max(grid_seconds)
        seconds = settings.seeds * (run_seconds + sizes.test * self.score_seconds)
        if trial_count > 1 and arm is not ARMS[CONTROL_ARM]:
            # With cached features, the selected trial is reused as the first seed.
            seconds += (trial_count - 1 if self.caches_features else trial_count) * run_seconds
        if arm.teacher:
            seconds += settings.seeds * self.unlabeled_count * self.score_seconds
        if len(grid_seconds) > 1 and (arm is ARMS[BASELINE_ARM] or arm is ARMS[TREATMENT_ARM]):
            seconds += sum(grid_seconds)
        return seconds


def _list_arms(settings: CompareSettings, *, is_reduced_real_set: bool, has_synthetic: bool) -> list[Arm]:
    if is_reduced_real_set:
        names = [BASELINE_ARM, TREATMENT_ARM]
    else:
        names = [*settings.arms, *(TREATMENT_ARM for _ in settings.shares)]
    return [ARMS[name] for name in names if has_synthetic or ARMS[name].is_real_only]
