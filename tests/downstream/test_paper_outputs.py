import json

import pandas as pd
import pytest


@pytest.fixture
def results(finished_run):
    return json.loads((finished_run / "results.json").read_text())


def test_per_frame_scores_average_to_reported_scores(finished_run, results):
    scores = pd.read_csv(finished_run / "comparison/per_frame_scores.csv")
    assert len(scores) == len(results["arms"]) * results["settings"]["seeds"] * results["image_counts"]["test"]
    for metric in ("dice", "hd95"):
        expected = {arm: estimates[metric]["value"] for arm, estimates in results["arms"].items()}
        assert scores.groupby("arm")[metric].mean().to_dict() == pytest.approx(expected, abs=1e-4)


def test_difference_table_has_intervals_for_every_metric(finished_run, results):
    table = pd.read_csv(finished_run / "tables/differences-from-strong-augmentation.csv", index_col=0)
    expected = results["differences"]["real_plus_synthetic"]["hd95"]
    row = table.loc["Real + synthetic, strong"]
    assert row["HD95, px (95% CI low)"] == pytest.approx(expected["low"], abs=0.051)
    assert row["HD95, px (95% CI high)"] == pytest.approx(expected["high"], abs=0.051)
    assert not table.isna().any(axis=None)
    assert not table.columns.str.contains("PSNR|SSIM").any()


def test_methods_describe_only_what_ran(finished_run):
    page = (finished_run / "report.html").read_text()
    assert "AdamW" in page
    assert "a peak learning rate of 0.003" in page
    assert "Strong augmentation was horizontal and vertical flips; rotation by up to ±180°" in page
    assert "Classic augmentation" not in page


def test_required_size_accompanies_only_inconclusive_verdict(finished_run, results):
    is_inconclusive = results["verdict"] == "inconclusive"
    assert (results["required_size"] is not None) == is_inconclusive
    assert ("would settle it" in (finished_run / "report.html").read_text()) == is_inconclusive
