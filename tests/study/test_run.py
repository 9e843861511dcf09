import json
import re
import shutil
import sys

import pandas as pd
import pytest

import endosynth
from endosynth.cli import main
from endosynth.data.dataset import Dataset, write_png
from endosynth.io.tensors import load_tensors

pytestmark = pytest.mark.slow


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "moved")


def write_raw_dataset(phantom, directory, indices):
    for index in indices:
        write_png(directory / "images" / f"{index}.png", phantom.read_image(index))
        write_png(directory / "masks" / f"{index}.png", phantom.read_mask(index) * 255)


def test_report_answers_all_four_questions(finished_run):
    page = (finished_run / "report.html").read_text()
    for question in ("Are they realistic?", "Do they expose a patient?", "Do they help?", "Can a clinician tell?"):
        assert question in page


def test_report_discloses_phantom_probe_and_credit(finished_run):
    page = (finished_run / "report.html").read_text()
    assert "Not real data" in page
    assert "frozen" in page
    assert "<li>A rendered &lt;colon&gt;.</li>" in page


def test_report_is_self_contained(finished_run):
    page = (finished_run / "report.html").read_text()
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="([^"]*)', page))


def test_report_omits_file_names_patients_and_paths(finished_run):
    page = (finished_run / "report.html").read_text()
    table = Dataset.open(finished_run / "data").table
    assert not any(name in page for name in [*table["source"], *table["group"], str(finished_run.parent)])


def test_comparison_uses_only_images_that_pass_audit(finished_run):
    verdicts = pd.read_csv(finished_run / "audit" / "images.csv")["verdict"]
    results = json.loads((finished_run / "results.json").read_text())
    assert 0 < results["image_counts"]["synthetic"] == (verdicts == "keep").sum() < len(verdicts)


def test_train_is_independent_of_test_split(finished_run, tmp_path):
    dataset = Dataset.open(shutil.copytree(finished_run / "data", tmp_path / "data"))
    for name in dataset.split("test").table["file_name"]:
        write_png(dataset.root / name, 255 - dataset.read_image(0))
    labels = dataset.table["label"].where(dataset.table["split"] != "test", "polyp")
    Dataset.create(dataset.root, dataset.info, dataset.table.assign(label=labels))

    result = endosynth.train(dataset.root, tmp_path / "model", config=finished_run / "study.toml")

    expected_history = json.loads((finished_run / "results.json").read_text())["training"]
    assert result.model_dump(mode="json")["history"] == expected_history
    weights = load_tensors(tmp_path / "model" / "weights.safetensors")
    expected_weights = load_tensors(finished_run / "model" / "weights.safetensors")
    assert all(weights[name].equal(tensor) for name, tensor in expected_weights.items())


def test_run_rejects_option_that_conflicts_with_saved_plan(run_copy, phantom):
    with pytest.raises(endosynth.InputError, match=r"seed \(saved: 0\)"):
        endosynth.run(phantom.root, run_copy, seed=1)


def test_run_applies_edited_plan_only_after_stage_is_deleted(run_copy, finished_run, phantom):
    plan_path = run_copy / "study.toml"
    plan_path.write_text(plan_path.read_text().replace("steps = 10\n", "steps = 11\n"))
    with pytest.raises(endosynth.InputError, match="comparison contains the output of a different job"):
        endosynth.run(phantom.root, run_copy)
    assert (run_copy / "results.json").read_bytes() == (finished_run / "results.json").read_bytes()

    shutil.rmtree(run_copy / "comparison")
    assert endosynth.run(phantom.root, run_copy).settings.steps == 11


@pytest.mark.parametrize(
    ("defect", "message"),
    [("empty", "no images"), ("missing mask", "8.png"), ("truncated image", "8.png"), ("one group", "group")],
)
def test_run_rejects_invalid_data_before_training(phantom, tmp_path, monkeypatch, capsys, defect, message):
    data = tmp_path / "data"
    data.mkdir()
    if defect == "one group":
        write_raw_dataset(phantom, data, [4, 5])
    elif defect != "empty":
        write_raw_dataset(phantom, data, range(0, 120, 4))
    if defect == "missing mask":
        (data / "masks" / "8.png").unlink()
    if defect == "truncated image":
        (data / "images" / "8.png").write_bytes((data / "images" / "8.png").read_bytes()[:200])

    monkeypatch.setattr(sys, "argv", ["endosynth", "run", str(data), "--out", str(tmp_path / "run")])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err.lower()
    assert not (tmp_path / "run" / "model").exists()
