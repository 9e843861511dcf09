from itertools import product

import pytest

from endosynth.downstream.comparison.arms import ARMS, list_trials, select_arms
from endosynth.downstream.settings import TREATMENT_ARM, CompareSettings

ONE_CATEGORY = {"edited": 5}
TWO_CATEGORIES = {"edited": 5, "synthetic": 15}


def test_ratio_arms_are_relative_to_real_frame_count():
    arms = select_arms(CompareSettings(shares=(50, 2)), real_count=200, synthetic_count=100)
    assert arms["real_plus_2_percent"].max_synthetic_count == 4
    assert arms["real_plus_50_percent"].max_synthetic_count == 100


@pytest.mark.parametrize(
    ("mixes", "generated_counts", "expected_count"),
    [
        ((50,), ONE_CATEGORY, 1),
        ((50,), TWO_CATEGORIES, 1),
        ((50, 25), ONE_CATEGORY, 2),
        ((50, 25), TWO_CATEGORIES, 6),
        ((25, 50, 75), ONE_CATEGORY, 3),
        ((25, 50, 75), TWO_CATEGORIES, 9),
    ],
)
def test_all_arms_get_equally_many_distinct_trials(mixes, generated_counts, expected_count):
    trials_by_arm = {arm: list_trials(arm, CompareSettings(mixes=mixes), 10, generated_counts) for arm in ARMS}
    for trials in trials_by_arm.values():
        assert len(set(map(repr, trials))) == expected_count
        assert trials[0].learning_rate_scale == 1
    assert all(sum(trial.mix.values()) == 100 for trial in trials_by_arm[TREATMENT_ARM])


@pytest.mark.parametrize(
    ("arm", "real_count", "expected_mix"),
    [
        (TREATMENT_ARM, 25, {"real": 50, "edited": 10, "synthetic": 40}),
        (TREATMENT_ARM, 100, {}),
        ("synthetic_only", 25, {}),
    ],
)
def test_default_mix_keeps_at_least_half_of_samples_real(arm, real_count, expected_mix):
    trials = list_trials(arm, CompareSettings(), real_count, {"edited": 20, "synthetic": 80})
    assert [trial.mix for trial in trials] == [expected_mix]


def test_self_training_arms_need_unlabeled_frames():
    added_arms = select_arms(CompareSettings(), 10, 10, 10).keys() - select_arms(CompareSettings(), 10, 10, 0).keys()
    assert added_arms == {"real_plus_pseudo", "real_plus_synthetic_plus_pseudo"}


def test_treatment_arm_tries_every_mix_with_every_schedule():
    settings = CompareSettings(mixes=(25, 50), schedules=("throughout", "first"))
    trials = list_trials(TREATMENT_ARM, settings, 10, ONE_CATEGORY)
    assert {(trial.mix["edited"], trial.schedule) for trial in trials} == set(product((25, 50), settings.schedules))
