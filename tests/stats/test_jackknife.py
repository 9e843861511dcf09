import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import (
    compute_t_interval,
    decide_verdict,
    estimate_jackknife_variance,
    estimate_over_groups_and_seeds,
    make_jackknife_masks,
)

GAIN_BOUNDS = (-1, 1)
MARGIN = 0.02
SEED_COUNT = 5


def simulate_null_studies(group_count, seed_std, interaction_std, arm_count=1, study_count=2000):
    """Yield gains of shape (arms, seeds, 1 + blocks) for studies with no true gain and 1 to 11 frames per group."""
    rng = np.random.default_rng(0)
    group_ids = np.repeat(np.arange(group_count), rng.integers(1, 12, group_count))
    subsets = np.vstack([np.ones(len(group_ids)), make_jackknife_masks(group_ids, 100)])
    frame_weights = subsets.T / subsets.sum(1)
    for _ in range(study_count):
        group_effects = rng.normal(0, 0.05, (arm_count, 1, group_count))
        interactions = rng.normal(0, interaction_std, (arm_count, SEED_COUNT, group_count))
        seed_effects = rng.normal(0, seed_std, (arm_count, SEED_COUNT, 1))
        frame_noise = rng.normal(0, 0.05, (arm_count, SEED_COUNT, len(group_ids)))
        yield ((group_effects + interactions)[..., group_ids] + seed_effects + frame_noise) @ frame_weights


@given(st.lists(st.integers(0, 12), min_size=1), st.integers(2, 20))
def test_jackknife_masks_exclude_each_group_exactly_once(groups, max_blocks):
    keep_masks = make_jackknife_masks(groups, max_blocks)
    groups = np.array(groups)
    assert ((~keep_masks).sum(0) == 1).all()
    assert all(not set(groups[keep_mask]) & set(groups[~keep_mask]) for keep_mask in keep_masks)


def test_jackknife_interval_equals_t_interval_for_single_frame_groups():
    values = np.random.default_rng(0).normal(size=15)
    replicates = np.array([values[keep_mask].mean() for keep_mask in make_jackknife_masks(np.arange(15), 100)])
    estimate = compute_t_interval(values.mean(), [estimate_jackknife_variance(replicates)])
    assert (estimate.low, estimate.high) == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


@pytest.mark.parametrize(
    ("low", "high", "group_count", "seed_count", "expected"),
    [
        (0.001, 0.05, 30, 3, "helps"),
        (-0.05, -0.001, 30, 3, "hurts"),
        (-0.03, 0.019, 30, 3, "no gain"),
        (-0.001, 0.021, 30, 3, "inconclusive"),
        pytest.param(-0.002, 0.002, 5, 3, "inconclusive", id="too few groups"),
        pytest.param(0.1, 0.3, 50, 2, "inconclusive", id="too few seeds"),
    ],
)
def test_decide_verdict_classifies_interval(low, high, group_count, seed_count, expected):
    gain = Estimate(value=(low + high) / 2, low=low, high=high)
    assert decide_verdict(gain, MARGIN, group_count, seed_count) == expected


@pytest.mark.parametrize(("group_count", "block_count", "expected"), [(12, 5, "inconclusive"), (400, 100, "no gain")])
def test_zero_variance_excludes_gain_only_with_many_groups(group_count, block_count, expected):
    gain = estimate_over_groups_and_seeds(np.zeros((3, 1 + block_count)), group_count, GAIN_BOUNDS)
    assert decide_verdict(gain, MARGIN, group_count, seed_count=3) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group_count", "seed_std", "interaction_std"), [(40, 0.0, 0.0), (40, 0.005, 0.03), (120, 0.002, 0.05)]
)
def test_verdicts_have_nominal_coverage_and_power(group_count, seed_std, interaction_std):
    studies = [arms[0] for arms in simulate_null_studies(group_count, seed_std, interaction_std)]
    standard_error = np.std([scores[:, 0].mean() for scores in studies])

    def decide_verdicts(true_gain):
        gains = [estimate_over_groups_and_seeds(scores + true_gain, group_count, GAIN_BOUNDS) for scores in studies]
        return np.array([decide_verdict(gain, MARGIN, group_count, SEED_COUNT) for gain in gains])

    null_verdicts = decide_verdicts(0)
    assert 0.93 <= np.mean(~np.isin(null_verdicts, ("helps", "hurts"))) <= 0.97
    assert np.mean(null_verdicts == "helps") <= 0.05
    assert np.mean(decide_verdicts(3 * standard_error) == "helps") >= 0.8


@pytest.mark.slow
def test_bonferroni_correction_controls_familywise_error():
    def compute_false_positive_rate(secondary_comparison_count):
        has_false_positive = []
        for primary, *secondaries in simulate_null_studies(30, 0.005, 0.05, arm_count=8, study_count=600):
            gains = [estimate_over_groups_and_seeds(primary, 30, GAIN_BOUNDS)]
            for scores in secondaries:
                gains.append(estimate_over_groups_and_seeds(scores, 30, GAIN_BOUNDS, secondary_comparison_count))
            has_false_positive.append(any(gain.low > 0 for gain in gains))
        return np.mean(has_false_positive)

    assert compute_false_positive_rate(2 * 7) <= 0.05 < compute_false_positive_rate(1)
