"""The comparison that release 0.1.0 stored keeps its meaning."""

import json
import re
import shutil
from pathlib import Path

import pytest

from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.compare import compare_arms
from endosynth.downstream.comparison.results import Comparison
from endosynth.downstream.inference.predict import Predictions
from endosynth.downstream.inference.predictor import Predictor
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.io.records import read_record
from endosynth.migration.downstream import TENSOR_RENAMES, migrate_comparison


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "0.1.0.tar.xz", directory, filter="data")
    return directory


def test_version_1_jobs_give_stored_scores_without_training(release_directory, monkeypatch):
    run = release_directory / "run"
    stored = json.loads((run / "comparison" / "results.json").read_bytes())
    monkeypatch.setattr(DownstreamTrainer, "fit", lambda *_, **__: pytest.fail("A finished job was trained again."))
    settings = CompareSettings(**stored["settings"])
    result = compare_arms(Dataset.open(run / "data"), Dataset.open(run / "synthetic"), settings, 0, run / "comparison")
    for arm, estimates in stored["arms"].items():
        for metric, estimate in estimates.items():
            assert result.arms[arm][metric].model_dump() == pytest.approx(estimate)
    assert result.validation_scores == pytest.approx(stored["validation"])


def test_version_1_predictor_loads(release_directory):
    predictor = Predictor.load(release_directory / "run" / "comparison" / "best" / "segmentation")
    assert predictor.card.validation_score == pytest.approx(0.8002, abs=1e-4)


def test_version_1_predictions_load(release_directory):
    predictions = read_record(release_directory / "predictions" / "predictions.json", Predictions)
    assert predictions.targets[0].classes == ("background", "polyp")


def test_migrate_comparison_renames_nested_keys():
    estimate = {"value": 0.5, "low": 0.4, "high": 0.6}
    contrast = {"without": estimate, "added": estimate, "gain": estimate, "verdict": "helps", "test_frames": 7}
    model_result = {
        "grid": [{"steps": 10, "batch": 4, "validation": 0.5}],
        "tuning": {"real_strong": [{"rate": 3.0, "mix": {}, "validation": 0.5, "chosen": True}]},
        "shares": {"5": contrast},
        "real_sizes": {"12": contrast},
        "subgroups": {"without": {"added": contrast}},  # user-defined names are not keys to rename
    }
    best = {"segmentation": {"model": "probe", "arm": "real_strong", "validation": 0.5}}
    content = model_result | {"other_models": {"unet": model_result}, "side_verdicts": 3, "best": best}
    comparison = Comparison.model_validate(migrate_comparison(content))
    assert comparison.secondary_verdict_count == 3
    assert comparison.other_models["unet"].tuning["real_strong"][0].learning_rate_scale == 3
    assert comparison.subgroups["without"]["added"].test_frame_count == 7


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("best.head.unfold.weight", "best.head.subpixel.weight"),
        ("read.0.bias", "projection.0.bias"),
        ("network.decide.weight", "network.classifier.weight"),
        ("whole.encoder.model.conv1.weight", "model.encoder.model.conv1.weight"),
        ("verbs.own.weight", "verbs.query_key_value.weight"),
        ("layers.7.feed.0.1.running_mean", "layers.7.feed_forward.0.1.running_mean"),
        ("body.blocks.0.read.0.weight", "body.blocks.0.read.0.weight"),
    ],
)
def test_tensor_renames_match_only_downstream_keys(key, expected):
    for pattern, replacement in TENSOR_RENAMES:
        key = re.sub(pattern, replacement, key)
    assert key == expected
