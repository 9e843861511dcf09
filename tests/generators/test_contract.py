"""The behavior that every registered generator must have, tested with its tiny preset."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.generators.generation.generate import generate_dataset
from endosynth.generators.generation.request import GenerationRequest
from endosynth.generators.registry import GENERATOR_SPECS, parse_generator_settings
from endosynth.imaging.watermark.metadata import SOURCE_TYPES, read_source_metadata
from endosynth.io.tensors import load_tensors
from endosynth.study.compatibility import check_required_inputs
from endosynth.study.train import train_generator
from endosynth.training import loop
from endosynth.training.checkpoints import TrainingState
from endosynth.training.device import get_device

all_generators = pytest.mark.parametrize("name", GENERATOR_SPECS)

IMAGE_COUNT = 4
NOT_FINETUNABLE = {"pseudosynthetic", "copy-paste", "pggan"}
# Tensors that are refitted to the new data when fine-tuning.
DATA_STATISTICS = ("color_whitening", "label_classifier", "scene.mean", "scene.variance")


class SimulatedCrashError(Exception):
    pass


@pytest.fixture(scope="module")
def dataset(phantom):
    """Six images of each class in each split, which is enough for a few steps."""
    return phantom.select(phantom.table.groupby(["split", "label"]).cumcount() < 6)


@pytest.fixture(scope="module")
def get_model(dataset, get_tiny_settings, tmp_path_factory):
    @cache
    def train_model(name):
        settings = parse_generator_settings(get_tiny_settings(name))
        return train_generator(dataset, settings, 0, tmp_path_factory.mktemp(name))

    return train_model


@pytest.fixture(scope="module")
def get_images(get_model, tmp_path_factory):
    @cache
    def generate_images(name, **options):
        directory = tmp_path_factory.mktemp("images")
        return Dataset.open(endosynth.generate(get_model(name).directory, IMAGE_COUNT, directory, **options).path)

    return generate_images


def compute_max_difference(first, second):
    """Return the largest difference between corresponding pixels, in gray levels."""
    pairs = [(first.read_image(index), second.read_image(index)) for index in range(IMAGE_COUNT)]
    return max(np.abs(a.astype(int) - b).max() if a.shape == b.shape else 255 for a, b in pairs)


def get_rounding_tolerance():
    return 8 if get_device().bfloat16 else 2


def read_weight_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.safetensors")}


@pytest.mark.slow
@all_generators
def test_training_resumes_exactly_and_ignores_test_labels(name, get_model, dataset, tmp_path, monkeypatch):
    expected = get_model(name)
    save_checkpoint = TrainingState.save

    def save_and_crash(state, path):
        save_checkpoint(state, path)
        if state.step == 2:
            raise SimulatedCrashError

    monkeypatch.setitem(loop.fit.__kwdefaults__, "save_every_seconds", 0)
    monkeypatch.setattr(TrainingState, "save", save_and_crash)
    labels = dataset.table["label"].mask(dataset.table["split"] == "test", "")
    relabeled = replace(dataset, table=dataset.table.assign(label=labels))
    resumed = None
    crash_count = 0
    while resumed is None and crash_count < 10:
        try:
            resumed = train_generator(relabeled, expected.card.settings, 0, tmp_path)
        except SimulatedCrashError:
            crash_count += 1
    assert crash_count == sum(history.steps >= 2 for history in expected.card.history.values())
    assert resumed.card.history == expected.card.history
    assert read_weight_files(tmp_path) == read_weight_files(expected.directory)


@pytest.mark.slow
@all_generators
def test_finetuning_starts_from_parent_weights_or_is_rejected(
    name, get_model, dataset, no_validation, tmp_path, monkeypatch
):
    """With the optimizer disabled, other data and another seed must leave every learned tensor unchanged."""
    parent = get_model(name)
    settings = parent.card.settings.model_copy(update={"start_from": str(parent.directory)})
    subset = dataset.select(dataset.table.groupby(["split", "label"]).cumcount() < 2)
    monkeypatch.setattr(loop.StepRunner, "run_step", lambda *_: {"loss": torch.zeros(())})
    monkeypatch.setattr("endosynth.study.train.create_validation_callbacks", lambda *_: no_validation)
    if name in NOT_FINETUNABLE:
        with pytest.raises(endosynth.InputError, match=rf"{name} cannot start from .*\. \w+ .*\. Remove --from"):
            train_generator(subset, settings, 1, tmp_path)
        return
    train_generator(subset, settings, 1, tmp_path)
    tensors = load_tensors(tmp_path / "weights.safetensors")
    parent_tensors = load_tensors(parent.directory / "weights.safetensors")
    learned_keys = [
        key
        for key in parent_tensors
        if key.startswith("generator.") and not any(statistic in key for statistic in DATA_STATISTICS)
    ]
    assert learned_keys
    assert [key for key in learned_keys if not torch.equal(tensors[key], parent_tensors[key])] == []


@pytest.mark.slow
@all_generators
def test_images_do_not_depend_on_batch_size(name, get_images):
    assert compute_max_difference(get_images(name), get_images(name, batch=3)) <= get_rounding_tolerance()
    assert get_images(name).table.equals(get_images(name, batch=3).table)


@pytest.mark.slow
@all_generators
def test_images_depend_on_seed(name, get_images):
    assert compute_max_difference(get_images(name), get_images(name, seed=1)) > get_rounding_tolerance()


@pytest.mark.slow
@all_generators
def test_trained_model_generates_same_images_as_reloaded_model(name, get_model, get_images, tmp_path):
    images = generate_dataset(get_model(name), GenerationRequest(count=IMAGE_COUNT), tmp_path)
    assert images.compute_digest() == get_images(name).compute_digest()


@pytest.mark.slow
@all_generators
def test_output_matches_declared_capabilities(name, get_model, get_images, dataset):
    capabilities = get_model(name).capabilities
    images = get_images(name)
    assert set(images.table["origin"]) == {capabilities.origin}
    assert read_source_metadata(images.root / "images/000000.png").source_type == SOURCE_TYPES[capabilities.origin]
    assert bool(images.info.mask_classes) == capabilities.generates_masks
    if capabilities.generates_masks:
        assert all(images.read_mask(i).shape == images.read_image(i).shape[:2] for i in range(IMAGE_COUNT))
    assert all(images.get_values("label")) == ("labels" in capabilities.controls)
    sources_by_image = images.get_values("source")
    assert all(sources_by_image) if capabilities.origin != "synthetic" else not any(sources_by_image)
    train_split = dataset.split("train")
    assert {source for sources in sources_by_image for source in sources} <= set(train_split.table["source"])
    assert set(images.info.trained_on) == set(train_split.get_fingerprints())


@pytest.mark.slow
@all_generators
def test_each_control_has_effect_or_is_rejected(name, get_model, get_images, dataset):
    mask_path = dataset.root / dataset.table["mask_file_name"][dataset.table["label"] == "polyp"].iat[0]
    options_by_control = {
        "labels": {"label": "polyp"},
        "prompts": {"prompt": "rendered colon with a flat polyp"},
        "masks": {"mask": mask_path},
        "guidance": {"guidance": 30.0},
        "steps": {"steps": 7},
    }
    for control, options in options_by_control.items():
        if control not in get_model(name).capabilities.controls:
            with pytest.raises(endosynth.InputError, match=f"does not support {control}"):
                get_images(name, **options)
        elif control == "labels":
            assert all("polyp" in labels for labels in get_images(name, **options).get_values("label"))
        else:
            assert compute_max_difference(get_images(name), get_images(name, **options)) > 0, control


@pytest.mark.slow
@all_generators
def test_editing_works_or_is_rejected(name, get_model, get_images, dataset):
    if "inpaint" in get_model(name).capabilities.methods:
        assert set(get_images(name, edit=dataset.root).table["origin"]) == {"edited"}
    else:
        with pytest.raises(endosynth.InputError, match="cannot inpaint"):
            get_images(name, edit=dataset.root)


@pytest.mark.parametrize("name", [name for name, spec in GENERATOR_SPECS.items() if spec.capabilities.required_inputs])
def test_data_without_required_inputs_is_rejected(name, dataset):
    info = dataset.info.model_copy(update={"classes": (), "mask_classes": ()})
    table = dataset.table[["file_name", "group", "split"]].assign(label="", text="")
    with pytest.raises(endosynth.InputError):
        check_required_inputs(parse_generator_settings({"name": name}), Dataset(dataset.root, info, table))


@pytest.mark.slow
def test_models_generate_same_images_in_new_process(get_model, get_images, tmp_path):
    jobs = {str(get_model(name).directory): str(tmp_path / name) for name in GENERATOR_SPECS}
    script = f"import endosynth\nfor model, out in {jobs}.items(): endosynth.generate(model, {IMAGE_COUNT}, out)"
    subprocess.run([sys.executable, "-c", script], check=True)
    digests = {name: Dataset.open(tmp_path / name).compute_digest() for name in GENERATOR_SPECS}
    assert digests == {name: get_images(name).compute_digest() for name in GENERATOR_SPECS}
