"""The files that each release wrote still open and mean the same, and its unfinished runs resume."""

import csv
import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import endosynth
from endosynth.data.dataset import Dataset, DatasetInfo
from endosynth.io.records import migrate_content, read_record
from endosynth.readers.server.app import open_application
from endosynth.study.stages import StudyResult
from endosynth.training import loop
from endosynth.training.device import Device

RELEASE_ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
UNFINISHED_ARCHIVE = Path(__file__).parent / "unfinished" / "0.1.0.tar.xz"


@pytest.fixture(autouse=True)
def disable_autocast(monkeypatch):
    """The archives were written in float32."""
    monkeypatch.setattr(Device, "autocast", lambda _: nullcontext())


def unpack_archive(archive_path, directory):
    shutil.unpack_archive(archive_path, directory, filter="data")
    return directory


@pytest.fixture(params=RELEASE_ARCHIVES, ids=lambda path: path.name)
def release(request, tmp_path):
    return unpack_archive(request.param, tmp_path / "release")


@pytest.fixture
def unfinished_runs(tmp_path):
    return unpack_archive(UNFINISHED_ARCHIVE, tmp_path / "unfinished")


def read_json(path):
    return json.loads(path.read_bytes())


def read_pixels(directory):
    return np.stack([np.asarray(Image.open(path), int) for path in sorted(directory.rglob("*.png"))])


def assert_superset(actual, expected, location="", tolerance=1e-6):
    """Compare JSON values, allowing `actual` to have additional keys and another `format_version`."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"format_version"}:
            assert key in actual, f"{location}.{key}"
            assert_superset(actual[key], expected[key], f"{location}.{key}", tolerance)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_superset(actual_item, expected_item, f"{location}[{index}]", tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance), location
    else:
        assert actual == expected, location


def spy_on_training_steps():
    return patch.object(loop.StepRunner, "run_step", autospec=True, side_effect=loop.StepRunner.run_step)


def test_current_release_is_archived():
    assert f"{endosynth.__version__}.tar.xz" in [path.name for path in RELEASE_ARCHIVES]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["data", "synthetic"])
def test_dataset_keeps_rows_and_pixels(release, name):
    directory = release / "run" / name
    dataset = Dataset.open(directory)
    with (directory / "metadata.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert_superset(dataset.table.to_dict("records"), rows)
    stored_info = migrate_content(read_json(directory / "dataset.json"), DatasetInfo.migrate_v1)
    assert_superset(dataset.info.model_dump(mode="json"), stored_info)
    for index, row in enumerate(rows):
        assert np.array_equal(dataset.read_image(index), Image.open(directory / row["file_name"]))
        assert np.array_equal(dataset.read_mask(index), Image.open(directory / row["mask_file_name"]))


@pytest.mark.slow
def test_generator_reproduces_images(release, tmp_path):
    stored = release / "run" / "synthetic"
    regenerated = tmp_path / "regenerated"
    endosynth.generate(release / "run" / "model", len(Dataset.open(stored)), regenerated, seed=0)
    assert np.array_equal(read_pixels(regenerated / "masks"), read_pixels(stored / "masks"))
    # Rounding differs between CPUs.
    assert np.abs(read_pixels(regenerated / "images") - read_pixels(stored / "images")).mean() < 0.2


@pytest.mark.slow
def test_segmenter_reproduces_masks(release, tmp_path):
    endosynth.predict(release / "run", release / "run" / "synthetic" / "images", tmp_path / "predictions")
    stored_masks = read_pixels(release / "predictions" / "masks") > 0
    masks = read_pixels(tmp_path / "predictions" / "masks") > 0
    assert (stored_masks & masks).sum() > 0.97 * (stored_masks | masks).sum()


@pytest.mark.slow
def test_finished_predictions_are_accepted_on_repeat(release):
    result = endosynth.predict(release / "run", release / "run" / "synthetic" / "images", release / "predictions")
    assert result.frames == read_json(release / "predictions" / "predictions.json")["frames"]


@pytest.mark.slow
def test_finished_run_returns_results_without_training(release):
    run = release / "run"
    stored_results = read_json(run / "results.json")
    (run / "report.html").unlink()
    with spy_on_training_steps() as run_step:
        result = endosynth.run(run / "data", run)
    run_step.assert_not_called()
    assert_superset(result.model_dump(mode="json"), migrate_content(stored_results, StudyResult.migrate_v1))
    assert_superset(result.model_dump(mode="json")["arms"], stored_results["arms"])
    assert stored_results["verdict"] in (run / "report.html").read_text(encoding="utf-8").lower()


@pytest.mark.slow
def test_run_results_file_opens(release):
    path = release / "run" / "results.json"
    assert read_record(path, StudyResult).verdict == read_json(path)["verdict"]


@pytest.mark.slow
def test_reader_study_keeps_answers_and_accepts_more(release):
    directory = release / "readers"
    expected = read_json(release / "expected.json")
    assert endosynth.readers.analyze(directory, include_unfinished=True).confusion == expected["confusion"]
    link = expected["unfinished_link"]
    with open_application(directory) as app, TestClient(app) as client:
        assert client.get(f"{link}/state").json()["screen"] == 2
        assert client.get(f"{link}/image/2/0").status_code == 200
        assert client.post(f"{link}/answer", json={"screen": 2, "answers": ["real"], "confidence": 3}).is_success
    confusion = endosynth.readers.analyze(directory, include_unfinished=True).confusion
    assert np.sum(confusion) == np.sum(expected["confusion"]) + 1


@pytest.mark.slow
def test_run_interrupted_during_training_resumes_from_checkpoint(unfinished_runs):
    run = unfinished_runs / "training"
    expected = read_json(unfinished_runs / "expected.json")["training"]
    with spy_on_training_steps() as run_step:
        result = endosynth.run(run / "data", run).model_dump(mode="json")
    assert run_step.call_args_list[0].args[1:3] == (11, 60)  # the checkpoint is at step 10 of 60
    assert_superset(result["training"]["scene"]["losses"], expected["training"]["scene"]["losses"], tolerance=1e-3)
    assert (run / "report.html").exists()


@pytest.mark.slow
def test_run_interrupted_during_comparison_resumes_from_checkpoint(unfinished_runs):
    run = unfinished_runs / "comparison"
    expected = read_json(unfinished_runs / "expected.json")["comparison"]
    with spy_on_training_steps() as run_step:
        result = endosynth.run(run / "data", run).model_dump(mode="json")
    # Of four training runs of 30 steps, the first is finished and the second has a checkpoint at step 10.
    assert run_step.call_count == 20 + 2 * 30
    assert_superset(result["loss_curves"], expected["losses"], tolerance=1e-2)
    assert_superset(result["arms"], expected["arms"], tolerance=1e-2)
    assert (run / "report.html").exists()
