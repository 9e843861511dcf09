"""Coverage, false positive rate and power of the comparison interval, in simulated studies with clustered frames."""

from typing import NamedTuple

import numpy as np

from endosynth.stats.jackknife import estimate_over_groups_and_seeds, make_jackknife_masks

STUDY_COUNT = 4000
GROUP_STD = 0.05
INTERACTION_STD = 0.03  # seed by group
FRAME_STD = 0.05


class Scenario(NamedTuple):
    seed_count: int
    group_count: int
    seed_fraction: float  # the fraction of the variance of the gain that is due to the main effect of the seed


SCENARIOS = [
    Scenario(seed_count=5, group_count=120, seed_fraction=0.1),
    Scenario(seed_count=5, group_count=40, seed_fraction=0.25),
    Scenario(seed_count=5, group_count=20, seed_fraction=0.1),
    Scenario(seed_count=5, group_count=10, seed_fraction=0.1),
    Scenario(seed_count=5, group_count=40, seed_fraction=0.9),
    Scenario(seed_count=3, group_count=120, seed_fraction=0.1),
    Scenario(seed_count=3, group_count=40, seed_fraction=0.9),
]


def simulate_null_scores(scenario: Scenario) -> np.ndarray:
    """Return gains of shape (studies, seeds, 1 + blocks), with a true gain of 0."""
    seed_count, group_count, seed_fraction = scenario
    rng = np.random.default_rng(0)
    group_sizes = rng.integers(1, 12, group_count)
    subsets = np.vstack([np.ones(group_count), make_jackknife_masks(np.arange(group_count), 100)]) * group_sizes
    group_effects = rng.normal(0, GROUP_STD, (STUDY_COUNT, 1, group_count))
    residual_std = np.sqrt(INTERACTION_STD**2 + FRAME_STD**2 / group_sizes)
    residuals = rng.normal(0, residual_std, (STUDY_COUNT, seed_count, group_count))
    scores = (group_effects + residuals) @ (subsets.T / subsets.sum(1))
    seed_variance = seed_count * scores[..., 0].mean(1).var() * seed_fraction / (1 - seed_fraction)
    return scores + rng.normal(0, np.sqrt(seed_variance), (STUDY_COUNT, seed_count, 1))


def evaluate_scenario(scenario: Scenario) -> str:
    """Return a row of the Markdown table."""
    estimates = [
        estimate_over_groups_and_seeds(scores, scenario.group_count, bounds=(-1, 1))
        for scores in simulate_null_scores(scenario)
    ]
    values, lows, highs = np.transpose([(estimate.value, estimate.low, estimate.high) for estimate in estimates])
    coverage = np.mean((lows <= 0) & (highs >= 0))
    false_positive_rate = np.mean(lows > 0)
    power = np.mean(lows + 3 * values.std() > 0)
    return (
        f"| {scenario.seed_count} | {scenario.group_count} | {scenario.seed_fraction:.0%} "
        f"| {coverage:.1%} | {false_positive_rate:.1%} | {power:.1%} |"
    )


if __name__ == "__main__":
    print("| Seeds | Test groups | Variance from seeds | Coverage | False `helps` | Power at 3 standard errors |")
    for scenario in SCENARIOS:
        print(evaluate_scenario(scenario))
