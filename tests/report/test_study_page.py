"""The optional sections of a comparison's pages, rendered from a result that has all of them."""

import pytest

from endosynth.downstream.comparison.results import Comparison
from endosynth.downstream.settings import CompareSettings
from endosynth.report.content import ReportContent
from endosynth.report.study_page import write_pages

pytestmark = pytest.mark.slow

ARMS = ("real_strong", "real_plus_synthetic")
METRIC = "balanced_accuracy"
ESTIMATE = {"value": 0.5, "low": 0.4, "high": 0.6}
CONTRAST = {
    "baseline": ESTIMATE,
    "with_synthetic": ESTIMATE,
    "gain": ESTIMATE,
    "verdict": "helps",
    "test_frame_count": 9,
}
CLASSES = ["Okafor", "Smith"]
DATA = {
    "task": "classification",
    "classes": CLASSES,
    "mask_classes": [],
    "grouping": "inferred",
    "phantom": False,
    "images": {"train": 20, "val": 5, "test": 9},
    "groups": {"train": 10, "val": 3, "test": 5},
}
TRIALS = [
    {"learning_rate_scale": 2, "validation_score": 0.5, "selected": False},
    {"mix": {"real": 50, "synthetic": 50}, "validation_score": 0.6, "selected": True},
]
MODEL_RESULT = {
    "architecture": {
        "name": "probe",
        "encoder": "vit",
        "shape": (56, 56),
        "head": "linear",
        "target": {"task": "classification", "classes": CLASSES, "single_label": True, "positive_class": 1},
    },
    "verdict": "helps",
    "gain": ESTIMATE,
    "metric": METRIC,
    "arms": {key: {METRIC: ESTIMATE} for key in ARMS},
    "differences": {"real_plus_synthetic": {METRIC: ESTIMATE}},
    "verdicts": {"real_plus_synthetic": "helps"},
    "image_counts": DATA["images"] | {"synthetic": 20, "candidates": 40},
    "grid": [{"steps": 10, "batch_size": 4, "validation_score": 0.5}],
    "tuning": dict.fromkeys(ARMS, TRIALS),
    "validation_scores": dict.fromkeys(ARMS, 0.5),
    "validation_curves": {key: [(1, 0.5)] for key in ARMS},
    "loss_curves": {key: [(1, 0.5)] for key in ARMS},
    "confusion_matrices": {key: [[3, 1], [2, 3]] for key in ARMS},
    "roc_curves": dict.fromkeys(ARMS, [0.5] * 101),
    "shares": {50: CONTRAST},
    "real_sizes": {10: CONTRAST},
    "subgroups": {"surgeon": {"Roe": CONTRAST}},
}


def test_write_pages_renders_every_comparison_section_and_redacts_names(tmp_path):
    comparison = Comparison(
        **MODEL_RESULT,
        model="probe",
        other_models={"other": MODEL_RESULT},
        folds=2,
        secondary_verdict_count=3,
        best={"classification": {"model": "other", "arm": "real_strong", "validation_score": 0.5}},
    )
    settings = CompareSettings().model_dump() | {"hardest": 50}
    results = comparison.model_dump() | {"settings": settings, "seed": 0, "device": "CPU"}
    write_pages(tmp_path, ReportContent(command="compare", data=DATA, results=results, plan=""), {}, {})

    report = (tmp_path / "report.html").read_text()
    headings = (
        "How much synthetic",
        "Gain by subgroup: Column 1",
        "ROC",
        "Grid search",
        "Hyperparameter",
        "Every model",
    )
    assert all(heading in report for heading in headings)
    for name in (*CLASSES, "surgeon", "Roe"):
        assert name in (tmp_path / "private.html").read_text()
        assert name not in (tmp_path / "pages/report.json").read_text()
