"""Confidence intervals from the delete-a-group jackknife (Kott, 2001), and verdicts on differences between arms.

The sampling unit is a group of frames, such as a patient. Unlike the bootstrap, the jackknife never repeats an image,
so it is also valid for distances between sets, which repeated images would inflate.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from endosynth.stats.estimate import Estimate

Verdict = Literal["helps", "hurts", "no gain", "inconclusive"]

MIN_GROUP_COUNT = 10  # for "no gain": fewer groups can agree by chance and make the interval too narrow
MIN_SEED_COUNT = 3


class VarianceComponent(NamedTuple):
    """One independent source of uncertainty in an estimate."""

    variance: float
    degrees_of_freedom: int


def make_jackknife_masks(groups: Sequence[object] | np.ndarray, max_blocks: int) -> np.ndarray:
    """Return boolean keep-masks of shape (block_count, n), given the group of each of n samples.

    Groups are assigned round-robin to at most `max_blocks` blocks. Row i is False for the samples in block i.
    """
    group_ids = np.unique(np.asarray(groups), return_inverse=True)[1]
    block_count = min(max_blocks, int(group_ids.max()) + 1)
    return group_ids % block_count != np.arange(block_count)[:, None]


def estimate_jackknife_variance(replicates: np.ndarray) -> VarianceComponent:
    """Return the variance of a statistic. `replicates[i]` is its value with block i excluded."""
    degrees_of_freedom = len(replicates) - 1
    return VarianceComponent(float(np.var(replicates) * degrees_of_freedom), degrees_of_freedom)


def estimate_variance_of_mean(values: np.ndarray) -> VarianceComponent:
    """Return the squared standard error of the mean of independent `values`."""
    return VarianceComponent(float(np.var(values, ddof=1) / len(values)), len(values) - 1)


def compute_t_interval(
    value: float,
    components: Sequence[VarianceComponent],
    bounds: tuple[float, float] = (-math.inf, math.inf),
    comparison_count: int = 1,
) -> Estimate:
    """Return a t interval around `value`, with Welch-Satterthwaite degrees of freedom, clipped to `bounds`.

    The error rate is 0.05 / `comparison_count` (Bonferroni correction).
    """
    total_variance = sum(component.variance for component in components)
    half_width = 0.0
    if total_variance > 0:
        degrees_of_freedom = 1 / sum((variance / total_variance) ** 2 / df for variance, df in components if variance)
        quantile = float(stdtrit(degrees_of_freedom, 1 - 0.025 / comparison_count))
        half_width = quantile * math.sqrt(total_variance)
    return _clip_interval(value, half_width, bounds)


def widen_degenerate_interval(estimate: Estimate, group_count: int, bounds: tuple[float, float]) -> Estimate:
    """Widen a zero-width interval of a bounded score, and return any other interval unchanged.

    If all groups have the same score, a fraction of the population may still differ without having been sampled. The
    new half-width is the exact one-sided 95% upper limit of that fraction.
    """
    if estimate.high - estimate.low > 1e-9:
        return estimate
    return _clip_interval(estimate.value, 1 - 0.05 ** (1 / group_count), bounds)


def estimate_over_groups_and_seeds(
    scores: np.ndarray, group_count: int, bounds: tuple[float, float] = (0, 1), comparison_count: int = 1
) -> Estimate:
    """Return the mean score, with an interval that covers variation between test groups and between training seeds.

    `scores` has shape (seeds, 1 + blocks). Column 0 is the score on the full test set, and the other columns are its
    jackknife replicates. For a paired comparison, pass the difference between the scores of two arms. The interval is
    Bonferroni-corrected for `comparison_count` simultaneous intervals.
    """
    components = estimate_variance_components(scores)
    estimate = compute_t_interval(float(scores[:, 0].mean()), components, bounds, comparison_count)
    return widen_degenerate_interval(estimate, group_count, bounds)


def estimate_variance_components(scores: np.ndarray) -> list[VarianceComponent]:
    """Return the variance of the mean of `scores` (seeds, 1 + blocks) due to groups and, if seeds > 1, to seeds."""
    seed_count = len(scores)
    full_scores = scores[:, 0]
    replicates = scores[:, 1:]
    components = [estimate_jackknife_variance(replicates.mean(0))]
    if seed_count > 1:
        # The seed-by-group interaction is part of both components. Count it once, as in a two-way analysis of
        # variance (Obuchowski and Rockette, 1995).
        residuals = replicates - replicates.mean(0)
        residual_variance = sum(estimate_jackknife_variance(row).variance for row in residuals)
        interaction_variance = residual_variance / (seed_count * (seed_count - 1))
        seed_variance = estimate_variance_of_mean(full_scores).variance - interaction_variance
        components.append(VarianceComponent(max(0.0, seed_variance), seed_count - 1))
    return components


def decide_verdict(gain: Estimate, margin: float, group_count: int, seed_count: int) -> Verdict:
    """Classify a paired difference. "no gain" means that its interval includes 0 and excludes a gain of `margin`."""
    if seed_count < MIN_SEED_COUNT:
        return "inconclusive"
    if gain.low > 0:
        return "helps"
    if gain.high < 0:
        return "hurts"
    if gain.high < margin and group_count >= MIN_GROUP_COUNT:
        return "no gain"
    return "inconclusive"


def _clip_interval(value: float, half_width: float, bounds: tuple[float, float]) -> Estimate:
    lower_bound, upper_bound = bounds
    return Estimate(value=value, low=max(lower_bound, value - half_width), high=min(upper_bound, value + half_width))
