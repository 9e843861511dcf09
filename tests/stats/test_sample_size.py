import numpy as np
import pytest

from endosynth.stats.jackknife import decide_verdict, estimate_over_groups_and_seeds
from endosynth.stats.sample_size import estimate_required_size


def simulate_differences(rng, group_count, seed_count, seed_std):
    values = 0.015 + rng.normal(0, 0.06, group_count) + rng.normal(0, seed_std, (seed_count, 1))
    totals = values.sum(1, keepdims=True)
    return np.hstack([totals / group_count, (totals - values) / (group_count - 1)])


@pytest.mark.parametrize("seed_std", [0, 0.01])
def test_required_size_gives_about_80_percent_power(seed_std):
    rng = np.random.default_rng(0)
    pilots = [simulate_differences(rng, 30, 5, seed_std) for _ in range(21)]
    sizes = [estimate_required_size(pilot - pilot[:, 0].mean() + 0.015, 30, 0.02) for pilot in pilots]
    group_count = int(np.median([size.test_groups for size in sizes]))
    seed_count = int(np.median([size.seeds for size in sizes]))
    verdicts = []
    for _ in range(150):
        differences = simulate_differences(rng, group_count, seed_count, seed_std)
        gain = estimate_over_groups_and_seeds(differences, group_count, (-1, 1))
        verdicts.append(decide_verdict(gain, 0.02, group_count, seed_count))
    assert verdicts.count("helps") / 150 == pytest.approx(0.8, abs=0.12)
    assert (seed_count > 5) == (seed_std > 0)


def test_required_size_is_none_without_gain_and_margin():
    assert estimate_required_size(np.zeros((3, 11)), 10, margin=0) is None
