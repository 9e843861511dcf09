import inspect

import pytest

import endosynth
from endosynth import InputError
from endosynth.downstream.settings import CompareSettings
from endosynth.io.run_directory import RunDirectory
from endosynth.study.planning.overrides import load_overrides, parse_duration
from endosynth.study.planning.saved_plan import load_or_create_plans


@pytest.fixture
def write_config(tmp_path):
    def write_text(text):
        path = tmp_path / "config.toml"
        path.write_text(text)
        return path

    return write_text


@pytest.mark.parametrize(("text", "seconds"), [("45m", 2700), ("1h30m", 5400), ("90 s", 90), ("1.5 Hours", 5400)])
def test_parse_duration_returns_seconds(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("toml", "options", "message"),
    [
        ("", {"budget": "45"}, "with a unit"),
        ("", {"budget": "0m"}, "budget_seconds"),
        ("", {"generator": "dalle"}, "Choose from: cascade"),
        ("[compare]\nstep = 3", {}, r"compare\.step"),
        ("[compare]\nseeds = 0", {}, r"compare\.seeds"),
        ("[compare]\nsteps = 1_000_000_000", {}, r"compare\.steps"),
        ("[generator]\nscene = {steps = 1_000_000_000}", {}, r"scene\.steps"),
        ("[generator]\nscene = {batch = 1_000_000_000}", {}, r"scene\.batch"),
        ("[compare", {}, "not valid TOML"),
        ("format_version = 3", {}, "Upgrade"),
    ],
)
def test_load_overrides_names_invalid_setting(write_config, toml, options, message):
    with pytest.raises(InputError, match=message):
        load_overrides(write_config(toml), **options)


def test_load_overrides_prefers_options_to_file(write_config):
    config = write_config("seed = 1\n[compare]\nseeds = 2\nsteps = 3")
    plan = load_overrides(config, seed=4, sections={"compare": {"seeds": 5, "steps": None}}).plans[0]
    assert (plan.seed, plan.compare.seeds, plan.compare.steps) == (4, 5, 3)


def test_with_defaults_keeps_explicit_values():
    plan = load_overrides(budget=60).with_defaults({"budget_seconds": 900, "seed": 7}).plans[0]
    assert (plan.budget_seconds, plan.seed) == (60, 7)


@pytest.mark.parametrize(
    ("toml", "generator"),
    [
        ('format_version = 1\n[generator]\nname = "pggan"\npreset = "tiny"\nwidest = 24', None),
        ('[[generator]]\nname = "pggan"\nwidest = 24\n[[generator]]\nname = "dcgan"', None),
        ("[generator]\nwidest = 24", "pggan:tiny"),
    ],
)
def test_load_overrides_migrates_version_1_keys(write_config, toml, generator):
    plan = load_overrides(write_config(toml), generator=generator, allow_several=True).plans[0]
    assert plan.generator.max_width == 24
    assert plan.format_version == 2


def test_compare_has_a_keyword_for_every_setting():
    assert set(CompareSettings.model_fields) <= set(inspect.signature(endosynth.compare).parameters)


def test_saved_plan_accepts_values_that_validation_converts(write_config, tmp_path):
    overrides = load_overrides(
        write_config('seed = "3"\n[compare]\nsteps = "7"'), sections={"compare": {"mixes": (5,)}}
    )
    (plan,) = load_or_create_plans(RunDirectory(tmp_path), overrides, lambda: overrides.plans)
    assert (plan.seed, plan.compare.steps, plan.compare.mixes) == (3, 7, (5,))


def test_config_dictionary_equals_config_file(write_config):
    path = write_config("format_version = 2\nseed = 4\n[generator.scene]\nsteps = 7")
    assert load_overrides({"seed": 4, "generator": {"scene": {"steps": 7}}}) == load_overrides(path)


@pytest.mark.parametrize("config", [{"sead": 4}, {"seed": object()}, {"generator": 3}])
def test_invalid_config_dictionary_is_rejected(config):
    with pytest.raises(InputError, match="`config`"):
        load_overrides(config)
