"""Confidence intervals and verdicts from the per-image results of all jobs.

The primary verdict compares the treatment arm with the best arm without generated images, for a model selected without
the test split. It uses the 95% interval, so its rate of false `helps` is at most 2.5%. All secondary verdicts together
get half of that rate (Bonferroni), which keeps a whole study below 5% even if the intervals are slightly too narrow.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from endosynth.data.boxes import read_boxes
from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.arms import BASELINE_CANDIDATES, get_ratio_arm_name
from endosynth.downstream.comparison.experiment import FoldResult
from endosynth.downstream.comparison.positive_control import evaluate_positive_control
from endosynth.downstream.comparison.results import Contrast, ModelResult, PositiveControl
from endosynth.downstream.comparison.splits import concatenate_datasets
from endosynth.downstream.comparison.subgroups import Subgroups, find_subgroups
from endosynth.downstream.comparison.training_setup import describe_training_setup
from endosynth.downstream.detection.class_scores import compute_class_scores
from endosynth.downstream.metrics import compute_confusion_matrix, compute_mean_roc_curve
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import (
    BASELINE_ARM,
    CONTROL_ARM,
    SELF_TRAINING_TREATMENT_ARM,
    TREATMENT_ARM,
    CompareSettings,
)
from endosynth.downstream.tasks import Scorer, create_task
from endosynth.downstream.training.trainer import LOSS_NAME, get_validation_score
from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import Verdict, decide_verdict, estimate_over_groups_and_seeds, make_jackknife_masks
from endosynth.stats.sample_size import ComparisonSize, estimate_required_size
from endosynth.training.checkpoints import Curve

_MAX_JACKKNIFE_BLOCKS = 100
_METRIC_BOUNDS = {
    "psnr": (0.0, math.inf),
    "hd95": (0.0, math.inf),
    "false_alarms_per_frame": (0.0, math.inf),
    "ssim": (-1.0, 1.0),
}
_DEFAULT_BOUNDS = (0.0, 1.0)


@dataclass(frozen=True)
class JackknifeScores:
    """The scores of several arms on one set of test frames."""

    # By arm, then by metric: (seeds, 1 + blocks), on all frames and then with each block of groups excluded.
    values: dict[str, dict[str, np.ndarray]]
    frame_count: int
    group_count: int

    @property
    def primary_metric(self) -> str:
        return next(iter(self.values[BASELINE_ARM]))

    def estimate_score(self, arm: str, metric: str) -> Estimate:
        bounds = _METRIC_BOUNDS.get(metric, _DEFAULT_BOUNDS)
        return estimate_over_groups_and_seeds(self.values[arm][metric], self.group_count, bounds)

    def estimate_gain(
        self, arm: str, metric: str, comparison_count: int = 1, reference_arm: str = BASELINE_ARM
    ) -> Estimate:
        """Estimate the paired difference from `reference_arm`, with a Bonferroni correction for `comparison_count`."""
        differences = self.values[arm][metric] - self.values[reference_arm][metric]
        _, max_score = _METRIC_BOUNDS.get(metric, _DEFAULT_BOUNDS)
        return estimate_over_groups_and_seeds(differences, self.group_count, (-max_score, max_score), comparison_count)

    def decide_verdict(
        self, arm: str, margin: float, comparison_count: int, reference_arm: str = BASELINE_ARM
    ) -> Verdict:
        gain = self.estimate_gain(arm, self.primary_metric, comparison_count, reference_arm)
        seed_count = len(self.values[arm][self.primary_metric])
        return decide_verdict(gain, margin, self.group_count, seed_count)

    def estimate_required_size(self, arm: str, reference_arm: str, margin: float) -> ComparisonSize | None:
        differences = self.values[arm][self.primary_metric] - self.values[reference_arm][self.primary_metric]
        return estimate_required_size(differences, self.group_count, margin)

    def select_baseline_arm(self, treatment_arm: str, validation_scores: Mapping[str, float]) -> str:
        """Return the arm without generated images that has the best validation score.

        A few validation frames can favor a weak arm. So if the treatment beats that arm but not all of the others, the
        one that it beats least clearly is returned: `helps` is an intersection-union test, which needs no correction.
        """
        candidates = [arm for arm in BASELINE_CANDIDATES if arm in self.values]
        best_arm = max(reversed(candidates), key=validation_scores.__getitem__)  # ties go to stronger augmentation
        if treatment_arm not in self.values:
            return best_arm
        lower_limits = {
            arm: self.estimate_gain(treatment_arm, self.primary_metric, reference_arm=arm).low for arm in candidates
        }
        closest_arm = min(candidates, key=lower_limits.__getitem__)
        return closest_arm if lower_limits[closest_arm] <= 0 < lower_limits[best_arm] else best_arm

    def compute_contrast(self, arm: str, margin: float, comparison_count: int) -> Contrast:
        return Contrast(
            baseline=self.estimate_score(BASELINE_ARM, self.primary_metric),
            with_synthetic=self.estimate_score(arm, self.primary_metric),
            gain=self.estimate_gain(arm, self.primary_metric),
            verdict=self.decide_verdict(arm, margin, comparison_count),
            test_frame_count=self.frame_count,
        )


@dataclass(frozen=True)
class CrossValidationResult:
    """The results of one model at one training set size, pooled over one or more folds."""

    architecture: Architecture
    folds: Sequence[FoldResult]

    @cached_property
    def test(self) -> Dataset:
        return concatenate_datasets([fold.test for fold in self.folds])

    @cached_property
    def arms(self) -> list[str]:
        """The arms that ran in every fold. A fold lacks some arms if its audit rejected all synthetic images."""
        first_fold_arms = self.folds[0].per_image_results
        return [arm for arm in first_fold_arms if all(arm in fold.per_image_results for fold in self.folds)]

    @cached_property
    def per_image_results(self) -> dict[str, list[np.ndarray]]:
        """By arm, then by seed, with the folds concatenated."""
        # In a resumed run, jobs of format version 1 lack the last columns.
        all_jobs = [job for fold in self.folds for arm in self.arms for job in fold.per_image_results[arm]]
        column_count = min(job.shape[1] for job in all_jobs)
        results = {}
        for arm in self.arms:
            folds_by_seed = zip(*(fold.per_image_results[arm] for fold in self.folds), strict=True)
            results[arm] = [np.concatenate([job[:, :column_count] for job in jobs]) for jobs in folds_by_seed]
        return results

    @cached_property
    def validation_scores(self) -> dict[str, float]:
        """By arm, in the first fold, averaged over seeds."""
        return self.average_validation_scores(self.folds[:1])

    def average_validation_scores(self, folds: Sequence[FoldResult]) -> dict[str, float]:
        return {
            arm: float(np.mean([get_validation_score(history) for fold in folds for history in fold.histories[arm]]))
            for arm in self.arms
        }

    @cached_property
    def _scorers(self) -> dict[str, list[Scorer]]:
        task = create_task(self.architecture.target)
        return {
            arm: [task.create_scorer(results, self.test) for results in results_by_seed]
            for arm, results_by_seed in self.per_image_results.items()
        }

    def compute_scores(self) -> JackknifeScores:
        """Score every arm on all test frames."""
        return self._score_frames(np.ones(len(self.test), bool), self.arms)

    def compute_subgroup_scores(self, is_member: np.ndarray) -> JackknifeScores:
        """Score the baseline and treatment arms on the test frames that the boolean array `is_member` selects."""
        return self._score_frames(is_member, [BASELINE_ARM, TREATMENT_ARM])

    def _score_frames(self, is_selected: np.ndarray, arms: Sequence[str]) -> JackknifeScores:
        groups = self.test.table["group"].to_numpy()[is_selected]
        keep_masks = make_jackknife_masks(groups, _MAX_JACKKNIFE_BLOCKS)
        subsets = np.tile(is_selected, (1 + len(keep_masks), 1))
        subsets[1:, is_selected] = keep_masks
        values = {}
        for arm in arms:
            scores_by_seed = [[scorer(subset) for subset in subsets] for scorer in self._scorers[arm]]
            values[arm] = {
                metric: np.array([[scores[metric] for scores in seed_scores] for seed_scores in scores_by_seed])
                for metric in scores_by_seed[0][0]
            }
        return JackknifeScores(values, frame_count=len(groups), group_count=len(set(groups)))


@dataclass(frozen=True)
class ModelEvaluation:
    """All experiments with one model."""

    full: CrossValidationResult  # with all real training frames
    subsampled: Mapping[int, CrossValidationResult]  # by the number of real training frames
    settings: CompareSettings

    @property
    def verdict_count(self) -> int:
        subgroup_count = sum(map(len, self._subgroups.values()))
        count = len(self._compared_arms) + len(self.subsampled) + subgroup_count
        return count + 1 if self._has_separate_main_verdict else count

    def compute_result(self, secondary_verdict_count: int, *, is_primary_model: bool) -> ModelResult:
        """`secondary_verdict_count` covers all models of the comparison."""
        training_fields = {
            "training_setup": describe_training_setup(self.full.architecture, self.settings, self.full.arms),
            "tuning": {arm: self.full.folds[0].tuning[arm] for arm in self.full.arms},
            "validation_curves": {arm: self._compute_validation_curve(arm) for arm in self.full.arms},
            "loss_curves": {arm: self._compute_loss_curve(arm) for arm in self.full.arms},
        }
        result = self.compute_test_result(secondary_verdict_count, is_primary_model=is_primary_model)
        return result.model_copy(update=training_fields)

    def compute_test_result(self, secondary_verdict_count: int, *, is_primary_model: bool) -> ModelResult:
        """Return the result without the fields that need training histories."""
        margin = self.settings.margin
        comparison_count = 2 * max(1, secondary_verdict_count)  # secondary verdicts get half of the primary error rate
        scores = self._scores
        verdicts = {arm: scores.decide_verdict(arm, margin, comparison_count) for arm in self._compared_arms}
        verdict: Verdict = "inconclusive"
        gain = None
        required_size = None
        if self._treatment_arm in self.full.arms:
            main_count = 1 if is_primary_model else comparison_count
            verdict = scores.decide_verdict(self._treatment_arm, margin, main_count, self._baseline_arm)
            gain = scores.estimate_gain(self._treatment_arm, scores.primary_metric, reference_arm=self._baseline_arm)
            if verdict == "inconclusive":
                required_size = scores.estimate_required_size(self._treatment_arm, self._baseline_arm, margin)
            if not self._has_separate_main_verdict:
                verdicts[TREATMENT_ARM] = verdict
        first_fold = self.full.folds[0]
        return ModelResult(
            architecture=self.full.architecture,
            verdict=verdict,
            baseline_arm=self._baseline_arm,
            treatment_arm=self._treatment_arm,
            gain=gain,
            positive_control=self._evaluate_positive_control(gain),
            required_size=required_size,
            metric=scores.primary_metric,
            arms={
                arm: {metric: scores.estimate_score(arm, metric) for metric in scores.values[arm]}
                for arm in self.full.arms
            },
            differences={
                arm: {metric: scores.estimate_gain(arm, metric) for metric in scores.values[arm]}
                for arm in self._compared_arms
            },
            verdicts=verdicts,
            image_counts=first_fold.image_counts | {"test": scores.frame_count},
            group_counts=first_fold.group_counts,
            test_group_count=scores.group_count,
            model_labeled_mask_count=self._count_model_labeled_masks(),
            steps=first_fold.steps,
            batch_size=first_fold.batch_size,
            grid=first_fold.grid,
            validation_scores=self.full.validation_scores,
            class_scores=compute_class_scores(
                self.full.architecture.target, self.full.per_image_results, self.full.test
            ),
            confusion_matrices=self._compute_confusion_matrices(),
            roc_curves=self._compute_roc_curves(),
            shares={
                percent: scores.compute_contrast(get_ratio_arm_name(percent), margin, comparison_count)
                for percent in sorted(self.settings.shares)
                if get_ratio_arm_name(percent) in self._compared_arms
            },
            real_sizes={
                frame_count: result.compute_scores().compute_contrast(TREATMENT_ARM, margin, comparison_count)
                for frame_count, result in sorted(self.subsampled.items())
                if TREATMENT_ARM in result.arms
            },
            subgroups={
                variable: self._compute_subgroup_contrasts(subgroups, comparison_count)
                for variable, subgroups in self._subgroups.items()
            },
        )

    @cached_property
    def _scores(self) -> JackknifeScores:
        return self.full.compute_scores()

    @property
    def _treatment_arm(self) -> str:
        """It is fixed in advance, since under cross-validation the validation frames are also test frames."""
        return SELF_TRAINING_TREATMENT_ARM if SELF_TRAINING_TREATMENT_ARM in self.full.arms else TREATMENT_ARM

    @cached_property
    def _baseline_arm(self) -> str:
        validation_scores = self.full.average_validation_scores(self.full.folds)
        return self._scores.select_baseline_arm(self._treatment_arm, validation_scores)

    @property
    def _has_separate_main_verdict(self) -> bool:
        """Whether the main verdict is about another pair of arms than real_plus_synthetic and real_strong."""
        is_default_pair = (self._treatment_arm, self._baseline_arm) == (TREATMENT_ARM, BASELINE_ARM)
        return self._treatment_arm in self.full.arms and not is_default_pair

    def _evaluate_positive_control(self, gain: Estimate | None) -> PositiveControl | None:
        if CONTROL_ARM not in self.full.arms:
            return None
        cost = self._scores.estimate_gain(BASELINE_ARM, self._scores.primary_metric, reference_arm=CONTROL_ARM)
        return evaluate_positive_control(cost, gain, self.full.folds[0].image_counts["train"], self.settings.seeds)

    @property
    def _compared_arms(self) -> list[str]:
        return [arm for arm in self.full.arms if arm != BASELINE_ARM]

    @cached_property
    def _subgroups(self) -> dict[str, Subgroups]:
        if TREATMENT_ARM not in self.full.arms:
            return {}
        by_variable = {variable: find_subgroups(self.full.test, variable) for variable in self.settings.by}
        return {variable: subgroups for variable, subgroups in by_variable.items() if subgroups}

    def _compute_subgroup_contrasts(self, subgroups: Subgroups, comparison_count: int) -> dict[str, Contrast]:
        contrasts = {}
        for level, is_member in subgroups.items():
            scores = self.full.compute_subgroup_scores(is_member)
            contrasts[level] = scores.compute_contrast(TREATMENT_ARM, self.settings.margin, comparison_count)
        return contrasts

    def _count_model_labeled_masks(self) -> int:
        """Count the test masks that are scored on. A detector uses a mask only if the frame has no box."""
        test = self.full.test
        task = self.full.architecture.target.task
        if task == "detection":
            test = test.select([not boxes for boxes in read_boxes(test)])
        return test.count_model_labeled() if task in ("segmentation", "detection") else 0

    def _compute_validation_curve(self, arm: str) -> Curve:
        errors = _average_curves([history.scores for history in self.full.folds[0].histories[arm]])
        return [(step, 1 - error) for step, error in errors]

    def _compute_loss_curve(self, arm: str) -> Curve:
        return _average_curves([history.losses[LOSS_NAME] for history in self.full.folds[0].histories[arm]])

    def _compute_confusion_matrices(self) -> dict[str, list[list[float]]]:
        target = self.full.architecture.target
        if target.task != "classification":
            return {}
        labels = self.full.test.get_label_matrix(target.classes)
        mean_matrices = {}
        for arm, results_by_seed in self.full.per_image_results.items():
            matrices = [compute_confusion_matrix(results, labels, target.single_label) for results in results_by_seed]
            mean_matrices[arm] = np.mean(matrices, 0).tolist()
        return mean_matrices

    def _compute_roc_curves(self) -> dict[str, list[float]]:
        target = self.full.architecture.target
        if target.task != "classification":
            return {}
        labels = self.full.test.get_label_matrix(target.classes)
        mean_curves = {}
        for arm, results_by_seed in self.full.per_image_results.items():
            curves = [compute_mean_roc_curve(results, labels, target.positive_class) for results in results_by_seed]
            mean_curves[arm] = np.mean(curves, 0).tolist()
        return mean_curves


def _average_curves(curves: Sequence[Curve]) -> Curve:
    return [(round(step), value) for step, value in np.mean(curves, 0).tolist()]
