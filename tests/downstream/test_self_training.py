"""The self-training arms and the positive control, in one comparison whose training jobs are recorded."""

import pytest
import torch

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.downstream.comparison.compare import compare_arms
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.report.content import ReportContent
from endosynth.report.study_page import write_pages
from endosynth.training.augmentation import STRONG
from endosynth.training.rng import create_rng

pytestmark = pytest.mark.slow

ARMS = ("real_half", "real_strong", "real_plus_pseudo", "real_plus_synthetic", "real_plus_synthetic_plus_pseudo")
SETTINGS = CompareSettings(size=56, views=1, steps=3, batch=4, reviews=1, seeds=2, arms=ARMS)


@pytest.fixture(scope="module")
def real(phantom, read_samples, write_dataset, tmp_path_factory):
    """30 frames, of which every other one has no mask."""
    samples = read_samples(phantom, range(0, 120, 4))
    for _, mask, _ in samples[::2]:
        mask[:] = IGNORE_INDEX
    return write_dataset(tmp_path_factory.mktemp("partly_labeled"), phantom, samples)


@pytest.fixture(scope="module")
def recorded_comparison(real, unseen_phantom, tmp_path_factory):
    """The result, and by arm a list of each seed's training sources, step count and network."""
    jobs = {}
    original_fit = DownstreamTrainer.fit

    def fit_and_record(trainer, sources, validation, steps, *args, description, **kwargs):
        network, history = original_fit(trainer, sources, validation, steps, *args, **kwargs)
        jobs.setdefault(description.split(", ")[1], []).append((sources, steps, network, trainer))
        return network, history

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(DownstreamTrainer, "fit", fit_and_record)
        result = compare_arms(real, unseen_phantom.select(range(4)), SETTINGS, 0, tmp_path_factory.mktemp("out"))
    return result, jobs


def test_all_arms_train_for_equal_steps(recorded_comparison):
    _, jobs = recorded_comparison
    assert {arm: [steps for _, steps, _, _ in runs] for arm, runs in jobs.items()} == {arm: [3, 3] for arm in ARMS}


def test_main_verdict_includes_self_training(recorded_comparison):
    result, _ = recorded_comparison
    assert result.treatment_arm == "real_plus_synthetic_plus_pseudo"
    scores = {arm: metrics["dice"].value for arm, metrics in result.arms.items()}
    assert result.gain.value == pytest.approx(scores[result.treatment_arm] - scores[result.baseline_arm])


def test_self_training_uses_only_unannotated_training_frames(recorded_comparison, real):
    _, jobs = recorded_comparison
    train = real.split("train")
    (_, unlabeled), *_ = jobs["real_plus_pseudo"][0]
    assert list(unlabeled.dataset.table["file_name"]) == list(train.table["file_name"][~train.has_mask()])


@pytest.mark.parametrize("teacher_arm", ["real_strong", "real_plus_synthetic"])
def test_pseudo_labels_come_from_teacher_with_same_seed(recorded_comparison, teacher_arm):
    _, jobs = recorded_comparison
    student_arm = "real_plus_pseudo" if teacher_arm == "real_strong" else "real_plus_synthetic_plus_pseudo"
    student_masks = []
    for (_, _, teacher, trainer), (sources, *_) in zip(jobs[teacher_arm], jobs[student_arm], strict=True):
        dataset = sources[1].dataset
        pseudo_labels = trainer.predict_pseudo_labels(teacher, trainer.create_source(dataset))
        expected = trainer.create_source(dataset, STRONG, create_rng(0, "views", "unlabelled"), pseudo_labels)
        student_masks.append(sources[1].batches.views[0].targets)
        assert student_masks[-1].equal(expected.batches.views[0].targets)
    assert not torch.equal(*student_masks)


def test_positive_control_trains_on_half_of_frames(recorded_comparison):
    result, jobs = recorded_comparison
    assert [len(sources[0].indices) for sources, *_ in jobs["real_half"]] == [result.image_counts["train"] // 2] * 2
    assert result.best["segmentation"].arm != "real_half"


@pytest.fixture(scope="module")
def report_page(recorded_comparison, real, tmp_path_factory):
    result, _ = recorded_comparison
    results = result.model_dump() | {"settings": SETTINGS.model_dump(), "seed": 0, "device": "cpu"}
    content = ReportContent(command="compare", data=real.summarize().model_dump(), results=results, plan="")
    output_directory = tmp_path_factory.mktemp("report")
    write_pages(output_directory, content, {}, {})
    return (output_directory / "report.html").read_text()


def test_methods_count_only_frames_that_were_used(report_page, real):
    train_count, val_count, test_count = (real.split(name).has_mask().sum() for name in ("train", "val", "test"))
    assert f"used {train_count} training and {val_count} validation frames" in report_page
    assert f"and {test_count} test frames" in report_page
    assert f"{len(real.split('train'))} training" not in report_page


def test_methods_omit_equivalent_frames_if_none_are_reported(report_page):
    assert "As a positive control" in report_page
    assert "equivalent number of real frames" not in report_page
