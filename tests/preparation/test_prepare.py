import inspect
import json
import shutil
import subprocess
import sys
import time

import cv2
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from endosynth.cli import build_app
from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.preparation.prepare import prepare
from endosynth.preparation.settings import PrepareSettings


def get_column_by_source(dataset, column):
    return dict(zip(dataset.table["source"], dataset.table[column], strict=True))


def read_all_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def sources_with_copies(tmp_path, factory):
    """Two input directories. The second has resized and padded copies of three frames of the first."""
    first = factory.write_patients(tmp_path / "first")
    second = factory.write_patients(tmp_path / "second", 6, first=50)
    for patient in (0, 2, 4):
        resized = cv2.resize(factory.make_tissue([patient, 0]), (120, 90))
        padded = np.pad(resized, ((9, 9), (20, 4), (0, 0)))
        factory.save_file(second / f"healthy/patient_{50 + patient}/renamed.jpg", padded)
    return first, second


@pytest.mark.slow
def test_prepare_command_prints_json_and_splits_by_patient(tmp_path, factory):
    directory = factory.write_patients(tmp_path / "in", 20)
    invocation = CliRunner().invoke(build_app(), ["prepare", str(directory), "--out", str(tmp_path / "out"), "--json"])
    result = json.loads(invocation.stdout)
    assert [split["labels"]["polyp"] for split in result["splits"].values()] == [14, 2, 4]
    table = Dataset.open(tmp_path / "out").table
    patients = table["source"].str.extract(r"(patient_\d+)")[0]
    assert (table.groupby(patients)["split"].nunique() == 1).all()
    assert not table[["file_name", "group"]].stack().str.contains("patient").any()


def test_prepare_has_keyword_for_each_setting():
    parameters = inspect.signature(prepare).parameters
    defaults = {name: parameters[name].default for name in PrepareSettings.model_fields}
    assert defaults == PrepareSettings().model_dump()


def test_prepare_reuses_finished_output(tmp_path, factory):
    directory = factory.write_patients(tmp_path / "in")
    first_result = prepare(directory, directory / "out")
    modification_time = (directory / "out/metadata.csv").stat().st_mtime_ns
    assert prepare(directory, directory / "out") == first_result
    assert (directory / "out/metadata.csv").stat().st_mtime_ns == modification_time


def test_prepare_rejects_changed_data_and_keeps_output(tmp_path, factory):
    directory = factory.write_patients(tmp_path / "in")
    prepare(directory, directory / "out")
    factory.save_file(directory / "polyp/patient_1/0.png", factory.make_tissue(99))
    with pytest.raises(InputError, match="differences: data"):
        prepare(directory, directory / "out")
    assert Dataset.open(directory / "out").compute_digest()


@pytest.mark.slow
def test_prepare_writes_identical_output_after_kill(tmp_path, factory):
    directory = factory.write_patients(tmp_path / "in", 30)
    output_directory = tmp_path / "killed"
    code = "import sys, endosynth; endosynth.prepare(*sys.argv[1:])"
    process = subprocess.Popen([sys.executable, "-c", code, directory, output_directory])
    while process.poll() is None and not (output_directory / "images/000003.png").exists():
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert not (output_directory / "dataset.json").exists()
    restarted = prepare(directory, output_directory)
    uninterrupted = prepare(directory, tmp_path / "uninterrupted")
    assert read_all_files(restarted.path) == read_all_files(uninterrupted.path)


@pytest.mark.slow
def test_prepare_preserves_prepared_dataset(phantom, prepare_dataset):
    result, dataset = prepare_dataset(phantom.root)
    columns = ["label", "text", "group", "split", "origin", "source"]
    assert dataset.table[columns].equals(phantom.table[columns])
    assert (dataset.read_image(5) == phantom.read_image(5)).all()
    assert (dataset.read_mask(5) == phantom.read_mask(5)).all()
    assert dataset.get_fingerprints() == phantom.get_fingerprints()
    assert dataset.info.phantom
    assert result.grouping == "patient"


@pytest.mark.slow
def test_prepare_recreates_cutouts_from_new_train_split(tmp_path, factory, prepare_dataset):
    for patient in range(8):
        factory.save_file(tmp_path / f"in/patient_{patient}/images/0.png", factory.make_tissue(patient))
        factory.save_file(tmp_path / f"in/patient_{patient}/masks/0.png", factory.make_disc())
    result, first_dataset = prepare_dataset(tmp_path / "in", cutouts=True, folds=2, clean=False)
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, result.path.name)
    _, second_dataset = prepare_dataset(archive, folds=2, fold=2, seed=1)
    real = second_dataset.select(second_dataset.table["origin"] == "real")
    cutouts = second_dataset.select(second_dataset.table["origin"] == "pseudosynthetic")
    assert list(real.table["fold"]) == list(first_dataset.table["fold"][:8])
    assert list(cutouts.table["source"]) == list(real.split("train").table["file_name"])
    assert set(cutouts.table["split"]) == {"train"}
    expected_image = real.split("train").read_image(0) * (factory.make_disc() > 0)[..., None]
    assert (cutouts.read_image(0) == expected_image).all()


@pytest.mark.slow
def test_prepare_groups_adjacent_frames_with_unrelated_names(tmp_path, factory, prepare_dataset):
    file_numbers = iter(np.random.default_rng(0).permutation(40))
    scene_by_file = {}
    for scene_id in range(8):
        scene = factory.make_tissue(scene_id, 160, 120)
        for step in range(5):
            file_name = f"{next(file_numbers)}.jpg"
            scene_by_file[file_name] = scene_id
            factory.save_file(tmp_path / "in" / file_name, scene[2 * step : 2 * step + 100, 3 * step : 3 * step + 130])
    result, dataset = prepare_dataset(tmp_path / "in")
    assert (dataset.table.groupby(dataset.table["source"].map(scene_by_file))["group"].nunique() == 1).all()
    assert result.grouping == "inferred"
    assert "A patient may still be in more than one split" in (result.path / "report.html").read_text()


@pytest.mark.slow
def test_prepare_keeps_cross_source_duplicates_in_training(sources_with_copies, prepare_dataset):
    result, dataset = prepare_dataset(sources_with_copies)
    assert result.cross_source_duplicate_count == 3
    assert result.center_count == 2
    assert result.groups == 13
    split_by_source = get_column_by_source(dataset, "split")
    assert {split for source, split in split_by_source.items() if "renamed" in source} == {"train"}


@pytest.mark.slow
@pytest.mark.parametrize("option", ["test", "hold_out"])
def test_prepare_excludes_frames_that_overlap_test_data(sources_with_copies, factory, prepare_dataset, option):
    first, second = sources_with_copies
    factory.save_file(second / "polyp/patient_7/later.png", factory.make_tissue(777))  # patient 7 is also in `first`
    if option == "test":
        result, dataset = prepare_dataset(first, test=second)
    else:
        result, dataset = prepare_dataset([first, second], hold_out="Second")
    assert list(dataset.split("test").table["centre"]) == ["second"] * 16
    exclusions = pd.read_csv(result.path / "left_out.csv")
    assert set(exclusions["source"].str.extract(r"patient_(\d+)")[0]) == {"0", "2", "4", "7"}
    assert result.test_overlap_count == 8
    assert len(dataset) == 28
    assert len(list((result.path / "images").iterdir())) == 28


@pytest.mark.slow
def test_prepare_uses_val_list_as_test_split(tmp_path, factory, prepare_dataset):
    for index in range(10):
        factory.save_file(tmp_path / f"in/images/n{index}.jpg", factory.make_tissue(index))
    factory.save_file(tmp_path / "in/Data-split/train.txt", "".join(f"n{index}\n" for index in range(7)))
    factory.save_file(tmp_path / "in/Data-split/val.txt", "n7\nn8\nn9\n")
    result, dataset = prepare_dataset(tmp_path / "in")
    assert list(dataset.split("test").table["source"]) == [f"images/n{index}.jpg" for index in (7, 8, 9)]
    assert result.splits["val"].images == 1


def test_prepare_excludes_low_quality_frames_only_from_training(tmp_path, factory, prepare_dataset):
    for split, first_patient in (("train", 0), ("test", 20)):
        factory.write_patients(tmp_path / "in" / split, 4, first_patient)
        dark_frame = factory.make_tissue(first_patient) // 10
        factory.save_file(tmp_path / f"in/{split}/polyp/patient_{first_patient + 1}/dark.png", dark_frame)
    factory.write_patients(tmp_path / "in/val", 2, 40)
    result, dataset = prepare_dataset(tmp_path / "in")
    assert result.left_out == {"dark": 1}
    assert result.splits["test"].poor_quality == 1
    assert get_column_by_source(dataset, "quality")["test/polyp/patient_21/dark.png"] == "dark"


def test_prepare_rejects_filter_that_removes_whole_class(tmp_path, factory, prepare_dataset):
    directory = factory.write_patients(tmp_path / "in")
    for patient in range(20, 26):
        factory.save_file(directory / f"dyed/patient_{patient}/0.png", factory.make_tissue(patient)[..., ::-1])
    with pytest.raises(InputError, match="no training frame of the class dyed"):
        prepare_dataset(directory)


def test_prepare_excludes_file_outside_class_directories(tmp_path, factory, prepare_dataset):
    directory = factory.write_patients(tmp_path / "in")
    factory.save_file(directory / "unlabeled.png", factory.make_tissue(99))
    result, _ = prepare_dataset(directory)
    assert result.left_out == {"no label": 1}


@pytest.mark.slow
def test_shortcut_check_detects_border_that_predicts_label(tmp_path, factory, prepare_dataset):
    for patient in range(40):
        label = "polyp" if patient % 2 else "healthy"
        border_width = 30 if label == "polyp" else 0
        image = np.pad(factory.make_tissue(patient), ((0, 0), (border_width, 0), (0, 0)))
        factory.save_file(tmp_path / f"in/{label}/patient_{patient}/0.png", image)
    result, _ = prepare_dataset(tmp_path / "in")
    check = result.shortcut_check
    assert check.before.value == 1
    assert check.after.low <= check.chance == 0.5
    assert json.loads((result.path / "prepare.json").read_text())["shortcut_check"]["predicts_label"] is False


@pytest.fixture
def sensitive_output(tmp_path, factory, prepare_dataset):
    """The output directory of data with names, HTML and a spreadsheet formula in its paths."""
    directory = factory.write_patients(tmp_path / "Smith clinic")
    (directory / "polyp").rename(directory / "<b>polyp")
    factory.save_file(directory / "=HYPERLINK(Jones).png", b"broken")
    result, _ = prepare_dataset(directory, skip_bad=True)
    return result.path


def test_shareable_report_has_no_frames_or_names(sensitive_output):
    page = (sensitive_output / "report.html").read_text()
    assert not any(text in page for text in ("image/jpeg", "patient_", "Smith", "Jones", "polyp", "healthy"))
    assert "<td>Class 2</td>" in page


def test_private_report_has_frames_and_escaped_names(sensitive_output):
    page = (sensitive_output / "private.html").read_text()
    assert "Class 1 is “&lt;b&gt;polyp”" in page
    assert "<b>" not in page
    assert "image/jpeg" in page
    assert "patient_" in page


def test_exclusion_list_escapes_formulas(sensitive_output):
    assert pd.read_csv(sensitive_output / "left_out.csv")["source"][0].startswith("'=HYPERLINK")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fold": 2}, "--folds"), ({"hold_out": "x"}, "has: in"), ({"folds": 6}, "too few groups")],
)
def test_prepare_rejects_invalid_options(tmp_path, factory, prepare_dataset, options, message):
    with pytest.raises(InputError, match=message):
        prepare_dataset(factory.write_patients(tmp_path / "in"), **options)


def test_prepare_rejects_unknown_keyword(tmp_path):
    with pytest.raises(TypeError, match="color"):
        prepare(tmp_path / "in", tmp_path / "out", color=1)


@pytest.mark.slow
def test_prepare_keeps_fingerprints_at_any_size(tmp_path, factory, prepare_dataset):
    directory = factory.write_patients(tmp_path / "in")
    _, large = prepare_dataset(directory)
    _, small = prepare_dataset(directory, size=32)
    _, prepared_twice = prepare_dataset(small.root)
    assert large.get_fingerprints() == small.get_fingerprints() == prepared_twice.get_fingerprints()
    assert len(set(large.get_fingerprints())) == len(large)
    assert large.compute_digest() != small.compute_digest()


@pytest.mark.slow
def test_prepare_resizes_prepared_frames_only_on_request(tmp_path, factory, prepare_dataset):
    for index in range(3):
        factory.save_file(tmp_path / f"in/{index}.png", factory.make_tissue(index, 640, 480))
    _, large = prepare_dataset(tmp_path / "in", size=640, split=False, clean=False)
    _, unchanged = prepare_dataset(large.root, split=False)
    _, resized = prepare_dataset(large.root, split=False, size=64)
    assert unchanged.read_image(0).shape[1] == 640
    assert resized.read_image(0).shape[1] == 64
