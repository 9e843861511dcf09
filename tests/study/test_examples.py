"""Each study in `examples/`, run with the tiny presets on a few phantom frames."""

import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from tiny_plans import TINY_COMPARISON

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.compare import resolve_architectures
from endosynth.generators.saved_model import read_model_card
from endosynth.study.planning.overrides import load_overrides
from endosynth.study.planning.plan import split_by_generator

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
TRIPLETS = np.array(["grasper,retract,liver", "hook,dissect,gallbladder", "grasper,retract,gallbladder"])
COMPARISON_OVERRIDES = TINY_COMPARISON | {"batch": 2, "folds": 1, "epochs": [], "batches": [], "shares": []}


def create_tiny_plan(config_path, compare_values):
    values = tomllib.loads(config_path.read_text())
    values["generator"] = [entry["generator"] | {"preset": "tiny", "size": 64} for entry in split_by_generator(values)]
    values["images"]["count"] = 6
    values["masks"] = values.get("masks", {}) | {"size": 128, "steps": 4}
    values["compare"] = values.get("compare", {}) | COMPARISON_OVERRIDES | compare_values
    return values


@pytest.fixture
def run_example(tmp_path):
    def run_tiny_version(example, dataset, compare=None, generator=None, **prepare_options):
        config_path = EXAMPLES_DIRECTORY / example / "study.toml"
        source = dataset.copy_to(tmp_path / "source").root
        prepared = endosynth.prepare(source, tmp_path / "data", **prepare_options).path
        for plan in load_overrides(config_path, allow_several=True).plans:
            if dataset.task:  # the full-size models must suit the data too
                assert resolve_architectures(Dataset.open(prepared), plan.compare)
        tiny_config = tmp_path / "tiny.toml"
        tiny_config.write_text(tomli_w.dumps(create_tiny_plan(config_path, compare or {})))
        return endosynth.run(prepared, tmp_path / "run", config=tiny_config, generator=generator)

    return run_tiny_version


def modify_dataset(dataset, info=None, **columns):
    return replace(dataset, info=dataset.info.model_copy(update=info or {}), table=dataset.table.assign(**columns))


def test_every_example_is_tested():
    source = Path(__file__).read_text()
    assert all(f'"{path.parent.name}"' in source for path in EXAMPLES_DIRECTORY.glob("*/study.toml"))


@pytest.mark.slow
def test_colonoscopy_example_gives_balanced_images_with_sam_masks(run_example, few_frames, tmp_path):
    result = run_example("colonoscopy-text-to-image", few_frames, {"model": ["resnet18", "probe"], "size": 64})
    images = Dataset.open(tmp_path / "run" / "synthetic")
    assert images.table["label"].value_counts().to_dict() == {"healthy": 3, "polyp": 3}
    assert images.info.made_by.annotate.shapes == "all"
    assert images.info.mask_classes
    assert set(result.best) == {"classification", "segmentation"}


@pytest.mark.slow
@pytest.mark.parametrize("cutouts", [False, True])
def test_laparoscopy_example_generates_every_triplet(run_example, few_frames, tmp_path, cutouts):
    labels = TRIPLETS[few_frames.table.groupby("split").cumcount() % 3]
    prompts = np.char.replace(labels, ",", " ")
    dataset = modify_dataset(few_frames, {"classes": tuple(sorted(TRIPLETS))}, label=labels, text=prompts)
    result = run_example("laparoscopy-text-to-image", dataset, generator="imagen" if cutouts else None, cutouts=cutouts)
    study_directory = tmp_path / "run"
    if not cutouts:
        assert set(result.generators) == {"imagen", "elucidated-imagen", "dalle2"}
        study_directory = study_directory / "generators" / "imagen"
    images = Dataset.open(study_directory / "synthetic")
    assert images.table["label"].value_counts().to_dict() == dict.fromkeys(TRIPLETS, 2)
    assert bool(read_model_card(study_directory).cutout_indices) == cutouts


@pytest.mark.slow
def test_endometriosis_example_runs_grid_search_per_generator(run_example, few_frames):
    ranking = run_example("endometriosis-dcgan", few_frames, {"epochs": [1], "batches": [4, 8]})
    assert {name: len(study.grid) for name, study in ranking.generators.items()} == {"dcgan": 2, "pseudosynthetic": 2}
    assert ranking.generators["pseudosynthetic"].plan.generator.recipe == "endometriosis"


@pytest.mark.slow
def test_gastroscopy_example_supports_reader_study_without_labels(run_example, few_frames, tmp_path):
    dataset = modify_dataset(few_frames, {"classes": (), "mask_classes": ()}, label="", text="", mask_file_name="")
    assert run_example("gastroscopy-pggan", dataset).audit.images == 6
    endosynth.readers.create(tmp_path / "run", tmp_path / "readers", per_class=2)


@pytest.mark.slow
def test_reader_study_example_generates_all_three_origins(run_example, few_frames, tmp_path):
    centers = np.where(few_frames.table["group"].factorize()[0] % 2, "C1", "C2")
    ranking = run_example("colonoscopy-reader-study", modify_dataset(few_frames, centre=centers))
    directories = [tmp_path / "run" / "generators" / name / "synthetic" for name in ranking.generators]
    origins = {Dataset.open(directory).table["origin"].iat[0] for directory in directories}
    assert origins == {"pseudosynthetic", "edited", "synthetic"}
    assert "C1" not in (tmp_path / "run" / "report.html").read_text().split("study.toml")[-1]
    endosynth.readers.create(
        tmp_path / "run" / "data", tmp_path / "readers", synthetic=directories, design="three-way", use_test=True
    )
