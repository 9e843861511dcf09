"""The size of a comparison that would settle an inconclusive verdict."""

import math

import numpy as np
from scipy.special import stdtrit

from endosynth.schema import FrozenModel
from endosynth.stats.jackknife import MIN_GROUP_COUNT, MIN_SEED_COUNT, estimate_variance_components

_POWER = 0.8


class ComparisonSize(FrozenModel):
    test_groups: int
    seeds: int


def estimate_required_size(differences: np.ndarray, group_count: int, margin: float) -> ComparisonSize | None:
    """Estimate the test groups and seeds that give a verdict with 80% power, if the true gain is the observed one.

    `differences` (seeds, 1 + blocks) are paired differences with their jackknife replicates. Returns None if both the
    gain and `margin` are 0, which no sample size settles.
    """
    seed_count = len(differences)
    gain = float(differences[:, 0].mean())
    # A verdict needs an interval that excludes 0 or excludes the margin, whichever is further from the gain.
    distance = max(abs(gain), margin - gain)
    if distance <= 0:
        return None
    group_component, *seed_components = estimate_variance_components(differences)
    seed_variance = sum(component.variance for component in seed_components)
    degrees_of_freedom = max(group_count, MIN_GROUP_COUNT) - 1
    significance_quantile = stdtrit(degrees_of_freedom, 0.975)  # two-sided, at the 5% level
    power_quantile = stdtrit(degrees_of_freedom, _POWER)
    max_variance = (distance / (significance_quantile + power_quantile)) ** 2
    # Seeds are cheaper than patients, so seeds may contribute at most a quarter of the variance.
    required_seeds = max(seed_count, MIN_SEED_COUNT, math.ceil(seed_count * seed_variance / (max_variance / 4)))
    max_group_variance = max_variance - seed_variance * seed_count / required_seeds
    required_groups = math.ceil(group_count * group_component.variance / max_group_variance)
    return ComparisonSize(test_groups=max(group_count, MIN_GROUP_COUNT, required_groups), seeds=required_seeds)
