"""A study that mines hard examples and tunes the mix of real and generated images."""

import shutil

import pandas as pd
import pytest
from tiny_plans import write_tiny_plan

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.downstream.settings import TREATMENT_ARM
from endosynth.downstream.tasks import SegmentationTask
from endosynth.study.comparison_stage import select_audited_images
from endosynth.study.refitting import RefitSpec

pytestmark = pytest.mark.slow

PLAN = {
    "images": {"count": 12, "mode": "both"},
    "compare": {"steps": 4, "batch": 4, "hardest": 80, "mixes": [40, 70]},
}


def score_by_loss(task, logits, targets):
    return [1 / (1 + task.compute_loss(logits, targets).item())]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tuning") / "run"


@pytest.fixture(scope="module", autouse=True)
def result(few_frames, run_directory):
    plan_path = write_tiny_plan(run_directory.parent / "plan.toml", **PLAN)
    real = few_frames.copy_to(run_directory.parent / "data")
    with pytest.MonkeyPatch.context() as patch:
        # The label check would reject most images of such a small generator.
        patch.setattr("endosynth.auditing.audit.check_label_consistency", lambda *_: {})
        # Four steps detect no lesion, so all Dice scores would be equal.
        patch.setattr(SegmentationTask, "compute_validation_results", score_by_loss)
        return endosynth.run(real.root, run_directory, generator="cascade:tiny", config=plan_path)


@pytest.fixture
def images(run_directory):
    return Dataset.open(run_directory / "synthetic")


@pytest.fixture
def real(run_directory):
    return Dataset.open(run_directory / "data")


@pytest.fixture
def audit_copy(run_directory, tmp_path):
    return shutil.copytree(run_directory / "audit", tmp_path / "audit")


def test_mode_both_generates_half_synthetic_and_half_edited_images(images):
    assert images.table["origin"].value_counts().to_dict() == {"synthetic": 6, "edited": 6}


def test_refit_on_same_data_reproduces_images(images, real, tmp_path):
    assert RefitSpec.from_dataset(images).refit(real, tmp_path).compute_digest() == images.compute_digest()


def test_hard_examples_are_selected_from_audited_images(result, images, real, run_directory):
    assert result.image_counts["candidates"] == len(select_audited_images(images, real, run_directory / "audit"))
    assert result.image_counts["synthetic"] < result.image_counts["candidates"]


def test_baseline_tunes_learning_rate_and_treatment_tunes_mix(result):
    scales = [trial.learning_rate_scale for trial in result.tuning["real_strong"]]
    assert scales == [1, 0.69, 1.44, 0.48, 2.08, 0.33]
    assert result.tuning[TREATMENT_ARM][1].mix == {"real": 60, "edited": 40}


def test_each_arm_selects_trial_with_best_validation_score(result):
    for arm, trials in result.tuning.items():
        scores = [trial.validation_score for trial in trials]
        assert len(set(scores)) == 6
        assert [trial.validation_score for trial in trials if trial.selected] == [max(scores)]
        assert result.validation_scores[arm] == max(scores)  # the first seed repeats the selected trial


def test_trials_are_not_evaluated_on_test_split(run_directory):
    assert not list((run_directory / "comparison" / "jobs").rglob("grid-*.safetensors"))


@pytest.mark.parametrize("text", ["60% real, 40% synthetic", "the best of 6 mixes", "80% were sampled", "half of them"])
def test_report_describes_image_selection(run_directory, text):
    assert text in (run_directory / "report.html").read_text()


def test_audit_table_can_be_reordered_and_saved_in_another_locale(images, real, audit_copy):
    expected = select_audited_images(images, real, audit_copy)
    pd.read_csv(audit_copy / "images.csv")[::-1].to_csv(audit_copy / "images.csv", index=False, sep=";", decimal=",")
    assert select_audited_images(images, real, audit_copy).table.equals(expected.table)


def test_audit_table_with_missing_row_is_rejected(images, real, audit_copy):
    pd.read_csv(audit_copy / "images.csv")[1:].to_csv(audit_copy / "images.csv", index=False)
    with pytest.raises(endosynth.InputError, match="missing or repeated"):
        select_audited_images(images, real, audit_copy)
