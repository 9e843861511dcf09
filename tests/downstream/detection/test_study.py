import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from tiny_plans import write_tiny_plan

import endosynth
from endosynth.downstream.detection.ground_truth import read_ground_truth
from endosynth.downstream.detection.metrics import compute_ious
from endosynth.downstream.detection.task import get_score_threshold
from endosynth.downstream.inference.predictor import Predictor
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import CompareSettings
from endosynth.errors import InputError
from endosynth.io.run_directory import RunDirectory

pytestmark = pytest.mark.slow

RUN_PLAN = {
    "generator": {
        "size": 64,
        "scene": {"steps": 40, "batch": 8, "widths": [32, 32, 48], "sampling_steps": 4},
        "renderer": {"steps": 2, "batch": 2, "widths": [32, 32, 32]},
    },
    "images": {"count": 12},
}


@pytest.fixture(scope="module")
def comparison(box_phantom, tmp_path_factory):
    options = {"model": "multilayer", "size": 84, "steps": 100, "batch": 8, "views": 1, "least_views": 1, "reviews": 1}
    directory = tmp_path_factory.mktemp("detection") / "comparison"
    return endosynth.compare(box_phantom.root, None, directory, arms=["real_strong"], seeds=1, **options)


def test_compare_trains_a_detector_on_boxes_by_default(comparison):
    scores = comparison.arms["real_strong"]
    assert list(scores) == ["map50", "map50_95", "sensitivity", "false_alarms_per_frame"]
    assert scores["map50"].value > 0.3
    assert comparison.class_scores[0].arms["real_strong"].value == pytest.approx(scores["map50"].value)


def test_compare_stores_the_validation_threshold_with_the_detector(comparison):
    detector = Predictor.load(Path(comparison) / "best" / "detection")
    assert 0 < get_score_threshold(detector.network) < 1


def test_compare_names_box_classes_only_on_the_private_page(comparison):
    assert "snare" in (Path(comparison) / "private.html").read_text()
    assert "snare" not in (Path(comparison) / "report.html").read_text()


def test_predict_writes_boxes_in_input_pixels(comparison, box_phantom, tmp_path):
    train = box_phantom.split("train")
    frames = train.select(train.table["label"] == "polyp").select(range(8))
    (tmp_path / "frames").mkdir()
    for index, name in enumerate(frames.table["file_name"]):
        (tmp_path / "frames" / f"{index}.png").write_bytes((frames.root / name).read_bytes())

    endosynth.predict(comparison, tmp_path / "frames", tmp_path / "predictions")

    rows = pd.read_csv(tmp_path / "predictions" / "boxes.csv")
    assert set(rows["label"]) == {"polyp"}
    detected_count = 0
    for index, boxes in enumerate(read_ground_truth(frames, ["polyp"])):
        height, width = frames.read_image(index).shape[:2]
        edges = rows[rows["file_name"] == f"{index}.png"][["left", "top", "right", "bottom"]].to_numpy()
        detected_count += (compute_ious(edges / [width, height, width, height], boxes) > 0.5).any()
    assert detected_count >= 3


def test_dinov2_detector_maps_rectangular_images_to_dense_maps(phantom):
    architecture = Architecture.from_model_name("dinov2", phantom, CompareSettings(task="detection"))
    network = architecture.model_copy(update={"shape": (56, 70)}).build_network(pretrained=False)
    assert network(torch.rand(2, 3, 56, 70)).shape == (2, 6, 8, 10)


def test_run_compares_detectors_on_generated_boxes(box_phantom, tmp_path):
    config = write_tiny_plan(tmp_path / "study.toml", **RUN_PLAN)
    endosynth.run(box_phantom.root, tmp_path / "run", config=config)
    results = json.loads(RunDirectory(RunDirectory(tmp_path / "run").comparison).results_file.read_text())
    assert results["metric"] == "map50"
    assert results["image_counts"]["candidates"] > 0
    assert "real_plus_synthetic" in results["class_scores"][0]["differences"]


def test_run_rejects_a_generator_without_boxes(box_phantom, tmp_path):
    with pytest.raises(InputError, match="no boxes"):
        endosynth.run(box_phantom.root, tmp_path / "run", generator="dcgan")
