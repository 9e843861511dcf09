import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import endosynth
from endosynth.data.dataset import IGNORE_INDEX, write_png
from endosynth.downstream.evaluation.discovery import PredictionFiles, find_predictions
from endosynth.downstream.evaluation.prediction_files import get_case_ids
from endosynth.downstream.evaluation.scoring import PredictionScorer
from endosynth.errors import InputError
from endosynth.sharing.arm_layouts import ArmData, name_real_cases, write_yolo_arm
from endosynth.sharing.nnunet import NnunetLabelWriter
from endosynth.study.evaluate import create_dataset_task

REPRODUCED_KEYS = {"arms", "differences", "verdicts", "verdict", "gain", "baseline_arm", "required_size"}
REPRODUCED_KEYS |= {"validation_scores", "class_scores", "confusion_matrices", "secondary_verdict_count"}


def write_masks(directory, test, transform=lambda mask: mask):
    for index, case_id in enumerate(get_case_ids(test)):
        write_png(directory / f"{case_id}.png", transform(test.read_mask(index)))


def score_files(real, task, contents):
    scorer = PredictionScorer(create_dataset_task(real, task), real)
    results = scorer.compute_per_image_results(PredictionFiles(Path("seed"), contents))
    return scorer.task.create_scorer(results, scorer.test)(np.ones(len(scorer.test), bool))


@pytest.fixture(scope="module")
def nnunet_export(phantom, generated, tmp_path_factory):
    return endosynth.export_arms(phantom.root, generated.root, tmp_path_factory.mktemp("nnunet"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["segmentation", "classification", "detection"])
def test_evaluate_reproduces_comparison(compare_tiny, phantom, tmp_path, task):
    comparison = compare_tiny(task)
    evaluation = endosynth.evaluate(comparison, phantom.root, tmp_path)
    assert comparison.gain.low < comparison.gain.high
    assert evaluation.model_dump(include=REPRODUCED_KEYS) == comparison.model_dump(include=REPRODUCED_KEYS)
    assert (tmp_path / "tables" / "test-scores.tex").exists()
    assert "AdamW" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_evaluate_uses_best_test_baseline_without_validation_scores(phantom, tmp_path):
    transforms = {"real_strong": np.zeros_like, "real_light": np.copy, "real_plus_synthetic": np.copy}
    for arm, transform in transforms.items():
        write_masks(tmp_path / "predictions" / arm, phantom.split("test"), transform)
    evaluation = endosynth.evaluate(tmp_path / "predictions", phantom.root, tmp_path / "out", by=["class"])
    assert evaluation.baseline_arm == "real_light"
    assert evaluation.gain.value == 0
    assert evaluation.arms["real_light"]["dice"].value == 1


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["real_plus_synthetic/0"], "no predictions of real_strong"),
        (["real_strong/0", "mine/0"], "mine, which is not an arm"),
        (["real_strong/0", "real_strong/1", "real_plus_synthetic/0"], "different numbers of seeds"),
    ],
)
def test_find_predictions_rejects_invalid_layout(tmp_path, directories, message):
    for directory in directories:
        (tmp_path / directory).mkdir(parents=True)
    with pytest.raises(InputError, match=message):
        find_predictions([tmp_path])


@pytest.mark.parametrize(
    ("transform", "message"), [(lambda mask: mask[1:], "keep their size"), (lambda mask: mask + 2, "class IDs")]
)
def test_scorer_rejects_invalid_masks(phantom, tmp_path, transform, message):
    write_masks(tmp_path, phantom.split("test"), transform)
    with pytest.raises(InputError, match=message):
        score_files(phantom, "segmentation", PredictionFiles.read(tmp_path).contents)


def test_scorer_rejects_missing_mask(phantom, tmp_path):
    write_masks(tmp_path, phantom.split("test"))
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(InputError, match="lacks 1 of"):
        score_files(phantom, "segmentation", PredictionFiles.read(tmp_path).contents)


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"0 0.5 0.5 0.2 0.2", "save_conf"), (b"3 0.5 0.5 0.2 0.2 1", "class ID 3"), (b"0 50 50 20 20 1", "not pixels")],
)
def test_scorer_rejects_invalid_boxes(phantom, line, message):
    with pytest.raises(InputError, match=message):
        score_files(phantom, "detection", {f"{get_case_ids(phantom.split('test'))[0]}.txt": line})


@pytest.mark.parametrize(("task", "metric"), [("segmentation", "dice"), ("detection", "map50")])
def test_yolo_labels_score_perfectly_as_predictions(phantom, tmp_path, task, metric):
    test = name_real_cases(phantom.split("test"))
    write_yolo_arm(tmp_path, ArmData([], test, test), create_dataset_task(phantom, task))
    paths = (tmp_path / "labels" / "val").iterdir()
    contents = {path.name: path.read_bytes().replace(b"\n", b" 0.9\n") for path in paths}
    assert score_files(phantom, task, contents)[metric] == pytest.approx(1, abs=0.005)


def test_yolo_classification_has_one_directory_per_class(phantom, tmp_path):
    test = name_real_cases(phantom.split("test"))
    write_yolo_arm(tmp_path, ArmData([], test, test), create_dataset_task(phantom, "classification"))
    polyp_ids = get_case_ids(test.frames.select(test.frames.table["label"] == "polyp"))
    assert sorted(path.stem for path in (tmp_path / "val" / "001_polyp").iterdir()) == sorted(polyp_ids)


def test_nnunet_ignore_label_follows_last_class(tmp_path):
    writer = NnunetLabelWriter(tmp_path, ("other", "ignore"))
    writer.write_mask("case", np.array([[0, 1, IGNORE_INDEX]], np.uint8))
    writer.write_description("")
    assert np.array(Image.open(tmp_path / "labelsTr" / "case.png")).tolist() == [[0, 1, 2]]
    assert json.loads((tmp_path / "dataset.json").read_text())["labels"] == {
        "background": 0,
        "ignore 1": 1,
        "ignore": 2,
    }


@pytest.mark.slow
def test_export_arms_keeps_held_out_frames_out_of_training(nnunet_export, phantom, generated):
    directory = Path(nnunet_export) / nnunet_export.directories["real_plus_synthetic"]
    split = json.loads((directory / "splits_final.json").read_text())[0]
    generated_ids = [f"synthetic_{index:06d}" for index in range(len(generated))]
    assert split["train"] == get_case_ids(phantom.split("train")) + generated_ids
    assert split["val"] == get_case_ids(phantom.split("val"))
    assert {path.stem for path in (directory / "labelsTr").iterdir()} == {*split["train"], *split["val"]}
    test_names = {f"{case_id}_0000.png" for case_id in get_case_ids(phantom.split("test"))}
    assert {path.name for path in (directory / "imagesTs").iterdir()} == test_names


@pytest.mark.slow
def test_export_arms_is_marked_as_patient_data(nnunet_export):
    assert "do not share" in (Path(nnunet_export) / "PATIENT_DATA.md").read_text()


@pytest.mark.slow
def test_export_arms_rejects_copies_of_test_frames(phantom, generated, tmp_path):
    shutil.copytree(generated.root, tmp_path / "images")
    write_png(tmp_path / "images" / generated.table["file_name"][0], phantom.split("test").read_image(0))
    with pytest.raises(InputError, match="test"):
        endosynth.export_arms(phantom.root, tmp_path / "images", tmp_path / "out")
