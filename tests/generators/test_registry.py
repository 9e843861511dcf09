"""The registry, and the registration of an external generator."""

import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.generators import PretrainedWeights
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.registry import (
    GENERATOR_SPECS,
    build_generator,
    describe_generator,
    list_pretrained_weights,
    parse_generator_settings,
)
from endosynth.generators.saved_model import Model
from endosynth.training import loop

COLORS = {"red": (200, 60, 60), "blue": (60, 60, 200)}


@pytest.fixture
def vae_spec():
    runpy.run_path(str(Path(__file__).with_name("example_vae.py")))
    yield GENERATOR_SPECS["vae"]
    GENERATOR_SPECS.pop("vae", None)


@pytest.mark.parametrize("name", GENERATOR_SPECS)
def test_spec_settings_are_valid_and_survive_json(name):
    spec = GENERATOR_SPECS[name]
    for overrides in (spec.gpu_settings, *spec.presets.values(), *({"size": size} for size in spec.sizes)):
        settings = parse_generator_settings({"name": name, **overrides})
        assert parse_generator_settings(json.loads(settings.model_dump_json())) == settings


@pytest.mark.slow
def test_listing_does_not_load_pytorch():
    script = (
        "import sys, endosynth, endosynth.generators.spec\n"
        "print([info.name for info in endosynth.generators().generators], 'torch' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert process.stdout.strip() == f"{list(GENERATOR_SPECS)} False"


def test_listing_includes_registered_generator(vae_spec):
    assert f"vae: {vae_spec.summary}" in str(endosynth.generators())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "cascade"}, "built-in"),
        ({"name": "vae:tiny"}, "Invalid generator name"),
        ({"default_settings": {"latent_size": 3}}, "latent_size"),
    ],
)
def test_register_generator_rejects_invalid_spec(vae_spec, changes, message):
    specs_before = dict(GENERATOR_SPECS)
    with pytest.raises(InputError, match=message):
        endosynth.register_generator(replace(vae_spec, **changes))
    assert specs_before == GENERATOR_SPECS


def test_list_pretrained_weights_accepts_function_of_settings(vae_spec):
    def list_weights(settings):
        yield PretrainedWeights("encoder", "math:sqrt", (settings.size,))

    endosynth.register_generator(replace(vae_spec, pretrained_weights=list_weights))
    (weights,) = list_pretrained_weights(parse_generator_settings({"name": "vae", "size": 49}))
    assert weights.load() == 7


def test_default_stage_costs_time_each_training_task(vae_spec, write_toy_dataset, monkeypatch):
    monkeypatch.setattr(loop, "measure_step_seconds", lambda task: 0.25)
    dataset = write_toy_dataset(COLORS)
    conditioning = ConditioningSpec.from_dataset(dataset, vae_spec.capabilities)
    generator = build_generator(parse_generator_settings({"name": "vae", "size": 32}), conditioning, seed=0)
    ((stage, cost),) = generator.measure_stage_costs(TrainingTensors.from_dataset(dataset, 32, conditioning)).items()
    assert (stage, cost.seconds_per_step, cost.time_fraction, cost.preview_count) == ("training", 0.25, 1, 1)


def test_default_fit_rejects_stage_without_settings(vae_spec, write_toy_dataset, fit_generator, monkeypatch):
    monkeypatch.setattr(vae_spec.generator_class, "create_training_tasks", lambda self, train_data: {"other": None})
    with pytest.raises(InputError, match="'other', which is not in VaeSettings"):
        fit_generator("vae", write_toy_dataset(COLORS), {}, "tiny")


@pytest.mark.slow
def test_registered_generator_learns_its_classes(vae_spec, write_toy_dataset, fit_generator, compute_color_error):
    generator, train_data, _ = fit_generator("vae", write_toy_dataset(COLORS), {"training": {"steps": 300}}, "tiny")
    rngs = [torch.Generator().manual_seed(seed) for seed in range(8)]
    images = generator.sample(train_data.sample_conditions(torch.arange(8), rngs[0]), rngs)
    assert compute_color_error(images, train_data.images[:8]).median() < 30


@pytest.mark.slow
def test_registered_generator_works_with_train_and_generate(vae_spec, phantom, tmp_path):
    endosynth.train(phantom.root, tmp_path / "model", generator="vae:tiny")
    assert (tmp_path / "model" / "previews" / "final.png").exists()
    images = Dataset.open(endosynth.generate(tmp_path / "model", 4, tmp_path / "images").path)
    assert images.table["label"].value_counts().to_dict() == {"healthy": 2, "polyp": 2}

    del GENERATOR_SPECS["vae"]
    with pytest.raises(InputError, match=r"no generator called 'vae'.*register_generator"):
        Model.load(tmp_path / "model")


@pytest.mark.parametrize("key", ["steps", "batch", "sampling_steps"])
def test_settings_reject_absurd_value(key):
    with pytest.raises(ValueError, match=rf"scene\.{key} is 1000000000, and must be at most"):
        parse_generator_settings({"scene": {key: 10**9}})


@pytest.mark.parametrize("name", ["pggan", "dcgan"])
@pytest.mark.parametrize("weight", [0, 3])
def test_description_names_feature_critic_only_if_used(name, weight):
    description = describe_generator(parse_generator_settings({"name": name, "feature_critic_weight": weight}))
    assert ("second critic" in description) == bool(weight)
