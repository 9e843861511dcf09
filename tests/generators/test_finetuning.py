"""Fine-tuning, lineage and bundled models, with a tiny model substituted for the starter."""

import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from tiny_plans import TINY_COMPARISON
from typer.testing import CliRunner

import endosynth
from endosynth.cli import build_app
from endosynth.data.dataset import Dataset
from endosynth.data.leakage import check_declared_leakage
from endosynth.data.provenance import Credit
from endosynth.generators.saved_model import Model, read_model_card
from endosynth.generators.starters import STARTERS, Starter
from endosynth.preparation.opening import open_images
from endosynth.study.refitting import RefitSpec
from endosynth.training import loop
from endosynth.training.checkpoints import TrainingState

pytestmark = pytest.mark.slow

SHIP_SCRIPT = Path(__file__).parents[2] / "recipes" / "ship.py"
CREDIT = Credit(source="Polyps <of> Oslo (2020)", terms="Research only.")


@pytest.fixture(scope="module", autouse=True)
def disable_validation(no_validation):
    """Previews and scores would take most of the time, and are not under test here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("endosynth.study.train.create_validation_callbacks", lambda *_: no_validation)
        yield


def write_patient_subset(phantom, directory):
    """Write a few phantom images without prompts, marked as real patient data."""
    subset = phantom.select(phantom.table.groupby(["split", "label"]).cumcount() < 3)
    info = phantom.info.model_copy(update={"phantom": False})
    return Dataset(subset.root, info, subset.table.assign(text="")).copy_to(directory)


def run_cli(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def parent_data(phantom, tmp_path_factory):
    return write_patient_subset(phantom, tmp_path_factory.mktemp("parent_data"))


@pytest.fixture(scope="module")
def child_data(unseen_phantom, tmp_path_factory):
    return write_patient_subset(unseen_phantom, tmp_path_factory.mktemp("child_data"))


@pytest.fixture(scope="module")
def parent(parent_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    endosynth.train(parent_data.root, directory, credit=CREDIT.source, terms=CREDIT.terms, generator="cascade:tiny")
    return directory


@pytest.fixture(scope="module")
def starter(parent, tmp_path_factory):
    """The public copy of `parent`, installed as the bundled model."""
    directory = tmp_path_factory.mktemp("bundled")
    runpy.run_path(str(SHIP_SCRIPT))["write_public_copy"](parent, directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(STARTERS, "starter", Starter(directory))
        yield directory


@pytest.fixture(scope="module")
def steps_config(parent, tmp_path_factory):
    """A plan that sets only the step count of each stage."""
    path = tmp_path_factory.mktemp("plan") / "steps.toml"
    stages = read_model_card(parent).settings.get_stage_steps()
    path.write_text("".join(f"generator.{stage}.steps = 3\n" for stage in stages))
    return path


@pytest.fixture(scope="module")
def child(starter, child_data, steps_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("child")
    options = ["--out", directory, "--from", "starter", "--config", steps_config, "--credit", "Our ward"]
    assert run_cli("train", child_data.root, *options).exit_code == 0
    return directory


@pytest.fixture(scope="module")
def child_images(child, tmp_path_factory):
    return Dataset.open(endosynth.generate(child, 2, tmp_path_factory.mktemp("images")).path)


@pytest.fixture(scope="module")
def leaky_data(child_data, parent_data, write_dataset, tmp_path_factory):
    """`child_data`, plus a training and a validation image of the parent as test images: resized JPEGs, renamed."""
    samples = [
        (child_data.read_image(index), child_data.read_mask(index), dict(child_data.table.iloc[index]))
        for index in range(len(child_data))
    ]
    for split in ("train", "val"):
        image = cv2.resize(parent_data.split(split).read_image(0), None, fx=0.8, fy=0.8, interpolation=cv2.INTER_AREA)
        image = cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1], cv2.IMREAD_COLOR)
        row = {"split": "test", "origin": "real", "label": "polyp", "source": f"renamed-{split}.jpg"}
        samples.append((image, np.zeros(image.shape[:2], np.uint8), row))
    return write_dataset(tmp_path_factory.mktemp("leaky"), child_data, samples)


def test_finetuning_inherits_settings_except_steps(child, parent):
    settings = Model.load(child).card.settings
    assert settings.get_finetuning_defaults() == read_model_card(parent).settings.get_finetuning_defaults()
    assert set(settings.get_stage_steps().values()) == {3}


def test_finetuning_records_parent_and_lineage(child, parent, starter):
    card = read_model_card(child)
    assert card.parent == read_model_card("starter").compute_digest(starter)
    assert card.lineage[0].train == read_model_card(parent).lineage[0].train
    assert set(card.lineage[1].train) == set(card.trained_on)


def test_finetuning_resumes_from_any_directory_only_with_same_parent(
    child, starter, child_data, steps_config, tmp_path, monkeypatch
):
    save_checkpoint = TrainingState.save
    output_directory = tmp_path / "out"
    parent_directory = shutil.copytree(starter, tmp_path / "run" / "model")
    monkeypatch.chdir(tmp_path)

    def save_and_interrupt(state, path):
        save_checkpoint(state, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(loop.fit.__kwdefaults__, "save_every_seconds", 0)
        patch.setattr(TrainingState, "save", save_and_interrupt)
        endosynth.train(child_data.root, output_directory, start_from="run", config=steps_config)
    monkeypatch.chdir(output_directory)
    with pytest.raises(endosynth.InputError, match=r"generator\.start_from"):
        endosynth.train(child_data.root, output_directory, start_from=child)
    shutil.copytree(child, parent_directory, dirs_exist_ok=True)
    with pytest.raises(endosynth.InputError, match="differences: parent"):
        endosynth.train(child_data.root, output_directory)
    shutil.copytree(starter, parent_directory, dirs_exist_ok=True)
    endosynth.train(child_data.root, output_directory)
    assert (output_directory / "weights.safetensors").read_bytes() == (child / "weights.safetensors").read_bytes()


def test_train_rejects_unusable_parent_before_planning(starter, parent, child_data, tmp_path, monkeypatch):
    endosynth.train(child_data.root, tmp_path / "starter", generator="pseudosynthetic:tiny")
    monkeypatch.chdir(tmp_path)
    options_by_message = {
        "is a cascade model": {"start_from": parent, "generator": "dcgan"},
        "model.json is missing": {"start_from": tmp_path / "missing"},
        "no trainable parameters": {"start_from": Path("starter")},
        "Write ./starter for the directory": {"start_from": "starter"},
    }
    for message, options in options_by_message.items():
        with pytest.raises(endosynth.InputError, match=message):
            endosynth.train(child_data.root, tmp_path / "out", **options)
        assert not (tmp_path / "out" / "study.toml").exists()


def test_leakage_check_finds_reencoded_images_of_ancestor(child_images, child_data, leaky_data):
    check_declared_leakage(child_images, child_data)
    with pytest.raises(endosynth.InputError, match=r"has seen 2 of the test frames, such as renamed-train\.jpg"):
        check_declared_leakage(child_images, leaky_data)


def test_refit_rejects_test_images_seen_by_ancestor(child_images, leaky_data, tmp_path):
    with pytest.raises(endosynth.InputError, match="has seen 2 of the test frames"):
        RefitSpec.from_dataset(child_images).refit(leaky_data, tmp_path / "fold")


def test_audit_rejects_test_images_seen_by_ancestor(child_images, leaky_data, tmp_path):
    with pytest.raises(endosynth.InputError, match="has seen 2 of the test frames"):
        endosynth.audit(child_images.root, leaky_data.root, tmp_path / "audit")


def test_refit_spec_accepts_new_location_of_moved_parent(starter, child_images, tmp_path):
    moved_parent = str(shutil.copytree(starter, tmp_path / "moved"))
    provenance = child_images.info.made_by
    settings = provenance.settings | {"start_from": str(tmp_path / "deleted")}
    info = child_images.info.model_copy(update={"made_by": provenance.model_copy(update={"settings": settings})})
    images = replace(child_images, info=info)
    with pytest.raises(endosynth.InputError, match="deleted"):
        RefitSpec.from_dataset(images)
    assert RefitSpec.from_dataset(images, moved_parent).ancestors == RefitSpec.from_dataset(child_images).ancestors


def test_run_rejects_real_sizes_if_parent_saw_whole_dataset(starter, parent_data, tmp_path):
    (tmp_path / "plan.toml").write_text("compare = {real_sizes = [4]}")
    with pytest.raises(endosynth.InputError, match="frames that this comparison may hold out"):
        endosynth.run(parent_data.root, tmp_path / "run", start_from="starter", config=tmp_path / "plan.toml")


def test_run_rejects_parent_that_saw_test_split_before_training(starter, parent_data, tmp_path):
    swapped_splits = parent_data.table["split"].map({"train": "test", "test": "train", "val": "val"})
    dataset = replace(parent_data, table=parent_data.table.assign(split=swapped_splits)).copy_to(tmp_path / "data")
    with pytest.raises(endosynth.InputError, match=r"The model starter, .* has seen \d+ of the test frames"):
        endosynth.run(dataset.root, tmp_path / "run", start_from="starter")
    assert not (tmp_path / "run" / "study.toml").exists()


def test_trained_on_excludes_public_ancestor_data(child_images, child_data):
    assert set(child_images.info.trained_on) == set(child_data.split("train").get_fingerprints())


def test_trained_on_includes_private_ancestor_data(parent, parent_data, child_data, steps_config, tmp_path):
    endosynth.train(child_data.root, tmp_path / "model", start_from=parent, config=steps_config)
    images = Dataset.open(endosynth.generate(tmp_path / "model", 1, tmp_path / "images").path)
    expected = {*child_data.split("train").get_fingerprints(), *parent_data.split("train").get_fingerprints()}
    assert set(images.info.trained_on) == expected


def test_generate_defaults_to_starter_and_prints_credit_once(starter, tmp_path):
    assert run_cli("generate", "-n", 3, "--out", tmp_path / "cli").output.count(str(CREDIT)) == 1
    images = Dataset.open(tmp_path / "cli")
    result = endosynth.generate(n=3, out=tmp_path / "python")
    assert images.compute_digest() == Dataset.open(result.path).compute_digest()
    assert result.has_masks
    assert result.credits == [str(CREDIT)]
    assert images.info.made_by.data is None


def test_edit_requires_prepared_dataset(starter, tmp_path):
    with pytest.raises(endosynth.InputError, match="is not a prepared dataset"):
        endosynth.generate(n=1, out=tmp_path / "edited", edit=tmp_path / "missing")


def test_refit_spec_rejects_images_edited_by_bundled_model(starter, child_data, tmp_path):
    assert endosynth.generate(n=1, out=tmp_path, edit=child_data.root).origin == "edited"
    with pytest.raises(endosynth.InputError, match="Generate without --edit"):
        RefitSpec.from_dataset(Dataset.open(tmp_path))


def test_compare_reuses_bundled_model_images_only_for_unseen_folds(starter, child_data, parent_data, tmp_path):
    images = endosynth.generate(n=4, out=tmp_path / "images").path
    options = TINY_COMPARISON | {"folds": 2}
    result = endosynth.compare(child_data.root, images, tmp_path / "out", **options)
    assert result.folds == 2
    assert "real_plus_synthetic" in result.arms
    assert not list((tmp_path / "out").rglob("model.json"))
    with pytest.raises(endosynth.InputError, match="frames that this comparison may hold out"):
        endosynth.compare(parent_data.root, images, tmp_path / "leaky", **options)


def test_open_images_merges_lineages_of_several_models(starter, child, child_images, child_data, tmp_path):
    endosynth.generate(starter, 2, tmp_path / "images" / "bundled")
    endosynth.generate(child, 2, tmp_path / "images" / "fine-tuned")
    for _ in range(2):  # the second call must ignore the output of the first, which is inside the input directory
        images = open_images(tmp_path / "images", tmp_path / "images" / "opened", child_data.info)
        assert len(images) == 4
        assert images.has_mask().all()
    assert images.info.lineage == child_images.info.lineage
    assert set(images.info.trained_on) >= set(child_images.info.trained_on)


def test_public_copy_has_no_file_names_or_paths(starter, parent_data):
    card_text = (starter / "model.json").read_text()
    private_strings = [*parent_data.table["file_name"], *parent_data.table["source"], "/"]
    assert [text for text in private_strings if text in card_text] == []


def test_public_copy_has_float16_weights_but_no_real_masks(starter, parent):
    def collect_lesion_masks(model):
        label_maps = map(model.condition_bank.get_label_map, range(len(model.card.labels)))
        return {label_map.tobytes() for label_map in label_maps if (label_map == 1).any()}

    public_model = Model.load(starter)
    private_model = Model.load(parent)
    real_masks = collect_lesion_masks(private_model)
    perturbed_masks = collect_lesion_masks(public_model)
    assert len(perturbed_masks) == len(real_masks) > 0
    assert not real_masks & perturbed_masks
    rounded_parameters = [parameter.half().float() for parameter in private_model.generator.parameters()]
    assert all(map(torch.equal, public_model.generator.parameters(), rounded_parameters))


def test_starter_with_label_generates_only_that_class(starter, tmp_path, monkeypatch):
    monkeypatch.setitem(STARTERS, "starter:polyps", Starter(starter, label="polyp"))
    images = Dataset.open(endosynth.generate("starter:polyps", 4, tmp_path / "polyps").path)
    assert images.info.classes == ()
    assert set(images.table["label"]) == set(images.table["text"]) == {""}
    assert all(images.read_mask(index).any() for index in range(4))
    with pytest.raises(endosynth.InputError, match=r"Available labels: polyp\."):
        endosynth.generate("starter:polyps", 1, tmp_path / "healthy", label="healthy")
