"""The AP50 of each class with its confidence interval, so that rare classes can be listed apart."""

from collections.abc import Mapping, Sequence

import numpy as np

from endosynth.data.dataset import Dataset
from endosynth.downstream.detection.task import DetectionTask
from endosynth.downstream.settings import BASELINE_ARM
from endosynth.downstream.tasks import TargetSpec
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import estimate_over_groups_and_seeds, make_jackknife_masks

_MAX_JACKKNIFE_BLOCKS = 100


class ClassScores(FrozenModel):
    """One class's AP50 on the test frames."""

    class_index: int  # into `architecture.target.classes`
    box_count: int
    group_count: int  # the test groups that contain the class
    arms: dict[str, Estimate]
    differences: dict[str, Estimate]  # paired, from real_strong


def compute_class_scores(
    target: TargetSpec, per_image_results: Mapping[str, Sequence[np.ndarray]], test: Dataset
) -> list[ClassScores]:
    """Score each class that occurs in `test`, from results by arm and then by seed. Other tasks have no such scores."""
    if target.task != "detection":
        return []
    task = DetectionTask(target)
    groups = test.table["group"].to_numpy()
    subsets = [np.ones(len(test), bool), *make_jackknife_masks(groups, _MAX_JACKKNIFE_BLOCKS)]

    def score_subsets(results: np.ndarray) -> list[np.ndarray]:
        matches = task.match_detections(results, test)
        return [matches.compute_average_precisions(subset)[:, 0] for subset in subsets]

    # By arm: (seeds, subsets, classes).
    values = {arm: np.array(list(map(score_subsets, results))) for arm, results in per_image_results.items()}
    object_counts = task.match_detections(per_image_results[BASELINE_ARM][0], test).object_counts
    class_scores = []
    for class_index in np.flatnonzero(object_counts.any(0)).tolist():
        counts = object_counts[:, class_index]
        group_count = len(set(groups[counts > 0]))
        scores = {arm: arm_values[..., class_index] for arm, arm_values in values.items()}
        baseline = scores[BASELINE_ARM]
        class_scores.append(
            ClassScores(
                class_index=class_index,
                box_count=int(counts.sum()),
                group_count=group_count,
                arms={arm: _estimate_score(scores[arm], group_count, 0) for arm in scores},
                differences={
                    arm: _estimate_score(scores[arm] - baseline, group_count, -1)
                    for arm in scores
                    if arm != BASELINE_ARM
                },
            )
        )
    return class_scores


def _estimate_score(scores: np.ndarray, group_count: int, lower_bound: float) -> Estimate:
    """A class that occurs in one jackknife block has no measurable variance, so its interval is the whole range."""
    if np.isnan(scores).any():
        return Estimate(value=float(scores[:, 0].mean()), low=lower_bound, high=1)
    return estimate_over_groups_and_seeds(scores, group_count, (lower_bound, 1))
