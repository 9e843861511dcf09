import numpy as np
import pytest

from endosynth.downstream.comparison.positive_control import evaluate_positive_control
from endosynth.downstream.comparison.splits import select_half
from endosynth.downstream.comparison.statistics import JackknifeScores
from endosynth.report.text.comparison import describe_positive_control
from endosynth.stats.estimate import Estimate

COST = Estimate(value=0.02, low=0.01, high=0.04)
UNCERTAIN_COST = Estimate(value=0.01, low=-0.01, high=0.03)


def test_gain_equal_to_halving_cost_is_worth_doubling_the_frames():
    control = evaluate_positive_control(COST, Estimate(value=0.02, low=-0.01, high=0.05), 100, seed_count=3)
    assert dict(control.equivalent_frames) == pytest.approx({"value": 100, "low": -50, "high": 700})


@pytest.mark.parametrize(("cost", "seed_count"), [(UNCERTAIN_COST, 3), (COST, 2)])
def test_undetectable_halving_cost_is_reported_as_insensitive(cost, seed_count):
    control = evaluate_positive_control(cost, COST, 100, seed_count)
    assert control.equivalent_frames is None
    text = describe_positive_control({"positive_control": control.model_dump(), "verdict": "no gain"})
    assert "could not have been expected to show a gain" in text


def test_select_half_keeps_classes_and_varies_with_seed(phantom):
    train = phantom.split("train")
    halves = [train.select(select_half(train, seed)) for seed in range(2)]
    assert set(halves[0].table["file_name"]) != set(halves[1].table["file_name"])
    for half in halves:
        assert len(half) == len(train) // 2
        assert set(half.table["label"]) == {"polyp", "healthy"}
        assert half.table["group"].nunique() < 0.75 * train.table["group"].nunique()


@pytest.mark.parametrize(
    ("test_scores", "best_on_validation", "expected_arm"),
    [
        ({"real_none": 0.5, "real_strong": 0.6, "real_plus_pseudo": 0.65}, "real_plus_pseudo", "real_plus_pseudo"),
        ({"real_none": 0.5, "real_strong": 0.6}, "real_none", "real_none"),
        ({"real_none": 0.5, "real_strong": 0.8}, "real_none", "real_strong"),
        ({"real_half": 0.9, "real_strong": 0.6}, "real_half", "real_strong"),
    ],
)
def test_baseline_is_best_real_arm_unless_another_is_unbeaten(test_scores, best_on_validation, expected_arm):
    test_scores = test_scores | {"real_plus_synthetic": 0.7}
    rng = np.random.default_rng(0)
    values = {arm: {"dice": rng.normal(score, 1e-3, (3, 11))} for arm, score in test_scores.items()}
    validation_scores = dict.fromkeys(test_scores, 0.5) | {best_on_validation: 0.9}
    scores = JackknifeScores(values, frame_count=10, group_count=10)
    assert scores.select_baseline_arm("real_plus_synthetic", validation_scores) == expected_arm
