import time
from dataclasses import replace

import pytest

from endosynth import InputError
from endosynth.downstream.settings import CompareSettings
from endosynth.generators.base import StageCost
from endosynth.study.planning.comparison import plan_comparison
from endosynth.study.planning.comparison_costs import ComparisonCosts, SyntheticSetSpec
from endosynth.study.planning.generator_costs import GeneratorCosts
from endosynth.study.planning.overrides import PlanOverrides, load_overrides, parse_duration
from endosynth.study.planning.plan import Plan
from endosynth.study.planning.planner import plan_study
from endosynth.study.planning.starter_weights import allows_starter_weights

GENERATOR_COSTS = GeneratorCosts(
    stages={
        "scene": StageCost(seconds_per_step=0.2, time_fraction=0.45),
        "renderer": StageCost(seconds_per_step=0.25, time_fraction=0.55),
    },
    load_seconds=0.01,
    sample_seconds=0.05,
    embed_seconds=0.1,
    match_seconds=0.03,
)
COMPARISON_COSTS = ComparisonCosts(view_seconds=0.05, step_seconds=0.02, score_seconds=0.005)


@pytest.fixture
def create_plan(phantom, monkeypatch):
    """Plan with fixed costs in place of measurements, so that the tests do not depend on timing."""
    monkeypatch.setattr(GeneratorCosts, "measure", lambda *_: GENERATOR_COSTS)
    monkeypatch.setattr(GeneratorCosts, "with_audit_costs", lambda *_: GENERATOR_COSTS)
    monkeypatch.setattr(ComparisonCosts, "measure", lambda *_: COMPARISON_COSTS)
    return lambda **values: plan_study(phantom, PlanOverrides.from_values(values), time.perf_counter())[0]


@pytest.mark.parametrize("minutes", [10, 45, 600])
def test_plan_fills_budget(create_plan, phantom, minutes):
    plan = create_plan(budget_seconds=minutes * 60)
    image_count = plan.images.count
    total_seconds = (
        GENERATOR_COSTS.estimate_training_seconds(phantom, plan.generator.get_stage_steps())
        + GENERATOR_COSTS.estimate_generation_seconds(image_count)
        + GENERATOR_COSTS.estimate_audit_seconds(phantom, image_count)
        + COMPARISON_COSTS.estimate_seconds(phantom, SyntheticSetSpec(image_count), plan.compare)
    )
    assert 0.9 < total_seconds / plan.budget_seconds < 1
    assert plan.generator.size == 96


def test_plan_lowers_steps_to_allow_for_hyperparameter_trials(create_plan):
    untuned = create_plan(compare={"model": "probe", "views": 2, "mixes": [50]})
    tuned = create_plan(compare={"model": "probe", "views": 2, "mixes": [25, 50, 75]})
    assert tuned.compare.steps == pytest.approx(untuned.compare.steps * 35 / 47, rel=0.05)  # 2 more runs for 6 arms


def test_plan_raises_image_count_for_hard_example_mining(create_plan):
    assert create_plan(budget_seconds=36_000, compare={"hardest": 25}).images.count == 4 * create_plan().images.count


def test_plan_drops_weak_arms_if_probe_exceeds_budget(plan_default_comparison):
    plan = plan_default_comparison(0.5)
    assert plan.model == "probe"
    assert {"real_half", "real_strong", "real_plus_synthetic"} <= set(plan.arms)
    assert "real_none" not in plan.arms


def test_plan_raises_probe_views_with_budget(create_plan):
    short_plan = create_plan(budget_seconds=600, compare={"model": "probe"})
    long_plan = create_plan(budget_seconds=7200, compare={"model": "probe"})
    assert 300 <= short_plan.compare.least_views < long_plan.compare.least_views == 2560


def test_plan_limits_probe_views_by_cache_size(create_plan):
    assert create_plan(budget_seconds=7200, compare={"model": "probe", "size": 448}).compare.least_views == 1280


def test_plan_caches_no_more_views_than_training_samples(create_plan):
    plan = create_plan(budget_seconds=36_000, compare={"model": "probe", "steps": 150, "batch": 16})
    assert (plan.images.count, plan.compare.views, plan.compare.least_views) == (750, 3, 1280)


def test_plan_keeps_explicit_view_count(create_plan):
    assert create_plan(compare={"model": "probe", "views": 3}).compare.get_view_count(20) == 3


def test_plan_keeps_explicit_settings(create_plan):
    plan = create_plan(generator={"scene": {"steps": 7}}, images={"count": 11}, compare={"steps": 13})
    assert (plan.generator.scene.steps, plan.images.count, plan.compare.steps) == (7, 11, 13)
    assert plan.generator.renderer.steps > create_plan().generator.renderer.steps


@pytest.mark.parametrize(("values", "expected_model"), [({}, "dinov2-middle"), ({"learning_rate": 1e-5}, "dinov2")])
def test_plan_finetunes_if_a_setting_requires_it(create_plan, monkeypatch, values, expected_model):
    finetuning_costs = ComparisonCosts(view_seconds=0, step_seconds=2, score_seconds=0.1)

    def measure_costs(real, architecture, settings):
        return COMPARISON_COSTS if architecture.uses_frozen_features else finetuning_costs

    monkeypatch.setattr(ComparisonCosts, "measure", measure_costs)
    assert create_plan(budget_seconds=9000, compare=values).compare.model == expected_model


@pytest.fixture
def plan_default_comparison(phantom, monkeypatch):
    """Return a function from a budget in minutes to the planned settings, with costs like those of two CPU cores."""
    step_seconds = {"probe": 0.02, "multilayer": 0.05, "dinov2-middle": 0.17, "dinov2": 0.8}

    def measure_costs(real, architecture, settings):
        return ComparisonCosts(0.04, step_seconds[architecture.name], 0.005, architecture.uses_frozen_features)

    monkeypatch.setattr(ComparisonCosts, "measure", measure_costs)
    return lambda minutes: plan_comparison(phantom, SyntheticSetSpec(750), CompareSettings(), 60 * minutes, 0).settings


@pytest.mark.parametrize(
    ("minutes", "expected_model"), [(2, "probe"), (4, "multilayer"), (25, "dinov2-middle"), (300, "dinov2")]
)
def test_plan_selects_best_model_that_budget_allows(plan_default_comparison, minutes, expected_model):
    assert plan_default_comparison(minutes).model == expected_model


def test_plan_drops_tuning_and_weak_arms_before_model(plan_default_comparison):
    short_plan = plan_default_comparison(4)
    long_plan = plan_default_comparison(90)
    assert (short_plan.model, short_plan.schedules) == ("multilayer", ("throughout",))
    assert "real_half" in short_plan.arms
    assert "real_none" in set(long_plan.arms) - set(short_plan.arms)
    assert len(long_plan.mixes) == len(long_plan.schedules) == 2


def test_plan_drops_seeds_before_pretrained_segmenter(phantom, monkeypatch):
    step_seconds = {"multilayer": 0.1, "dinov2-middle": 0.4, "dinov2": 2}  # as on one slow CPU core

    def measure_costs(real, architecture, settings):
        caches_features = architecture.uses_frozen_features
        return ComparisonCosts(0.06, step_seconds[architecture.name], 0.04, caches_features, unlabeled_count=200)

    monkeypatch.setattr(ComparisonCosts, "measure", measure_costs)
    synthetic = SyntheticSetSpec(750, allows_starter_weights=True)
    settings = plan_comparison(phantom, synthetic, CompareSettings(final_fit=True), 27 * 60, 0).settings
    assert (settings.model, settings.starter_weights, settings.seeds) == ("dinov2-middle", True, 3)
    assert "synthetic_only" not in settings.arms
    fixed_seeds = plan_comparison(phantom, synthetic, CompareSettings(seeds=4), 27 * 60, 0).settings
    assert (fixed_seeds.seeds, fixed_seeds.arms) == (4, settings.arms)
    assert plan_comparison(phantom, synthetic, CompareSettings(seeds=7), 270 * 60, 0).settings.seeds == 7


@pytest.mark.slow
def test_plan_gives_comparison_more_time_when_fine_tuning_a_starter(create_plan):
    fine_tuned = create_plan(generator={"start_from": "starter"}, compare={"model": "multilayer"})
    from_scratch = create_plan(compare={"model": "multilayer"})
    assert fine_tuned.images.count == 750
    assert fine_tuned.compare.steps > 2 * from_scratch.compare.steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "compare", "expected"),
    [
        ("starter", {}, True),
        ("", {}, False),
        ("starter:0.1", {}, False),
        ("starter", {"starter_weights": False}, False),
        ("starter", {"shares": [10]}, False),
        ("starter", {"model": "probe"}, False),
    ],
)
def test_plan_uses_starter_weights_when_fine_tuning_starter(create_plan, parent, compare, expected):
    plan = create_plan(generator={"start_from": parent}, compare={"model": "dinov2-middle"} | compare)
    assert (plan.compare.starter_weights, plan.compare.real_step_ratio) == (expected, 4 if expected else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compare", "expected"),
    [
        ({"model": "multilayer", "task": "classification"}, (True, 1)),
        ({"model": "multilayer", "task": "segmentation"}, (False, 1)),
        ({"model": ["probe", "dinov2-middle"]}, (True, 4)),
        ({"task": "classification", "starter_weights": True}, (True, 1)),
    ],
)
def test_starter_weights_and_step_ratio_follow_models(create_plan, compare, expected):
    plan = create_plan(generator={"start_from": "starter:gi"}, compare=compare)
    assert (plan.compare.starter_weights, plan.compare.real_step_ratio) == expected


def test_cost_estimate_uses_pretrained_costs_only_with_generated_images(phantom):
    costs = ComparisonCosts(view_seconds=0, step_seconds=1, score_seconds=0)
    pretrained_costs = replace(costs, pretrained=replace(costs, step_seconds=3))
    settings = CompareSettings(arms=("real_strong", "real_plus_synthetic"), steps=10, seeds=2)
    arguments = (phantom, SyntheticSetSpec(10), settings)
    assert pretrained_costs.estimate_seconds(*arguments) - costs.estimate_seconds(*arguments) == 2 * 10 * (3 - 1)


def test_plan_accounts_for_longer_real_only_arms(create_plan):
    equal = create_plan(compare={"model": "probe", "views": 2})
    longer = create_plan(compare={"model": "probe", "views": 2, "real_step_ratio": 2})
    assert longer.compare.steps == pytest.approx(equal.compare.steps * 36 / 62, rel=0.05)  # 26 of 36 runs double


def test_plan_omits_starter_weights_for_many_frames(phantom):
    many_frames = phantom.select([*range(len(phantom))] * 4)
    plans = [Plan.validate_input({"generator": {"name": "cascade", "start_from": "starter"}}, "The plan")]
    assert allows_starter_weights(phantom, plans)
    assert not allows_starter_weights(many_frames, plans)


def test_plan_rejects_small_budget_and_suggests_sufficient_one(create_plan):
    with pytest.raises(InputError, match="no time to train") as error:
        create_plan(budget_seconds=30)
    suggested_budget = str(error.value).split("--budget ")[1].split()[0]
    assert create_plan(budget_seconds=parse_duration(suggested_budget))


def test_plan_round_trips_through_toml_with_bom_and_crlf(create_plan, tmp_path):
    plan = create_plan()
    (tmp_path / "study.toml").write_text(plan.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert load_overrides(tmp_path / "study.toml").plans == (plan,)
