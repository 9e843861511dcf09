from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from endosynth.data.leakage import hash_frames
from endosynth.downstream.comparison import final_fit
from endosynth.downstream.detection.task import get_score_threshold
from endosynth.downstream.inference.predictor import Predictor, find_predictor_directories
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.study.planning.comparison_costs import ComparisonCosts, SyntheticSetSpec
from endosynth.training import loop

OPTIONS = {"arms": ("real_strong", "real_plus_synthetic"), "seeds": 1, "final_fit": True}


def spy_on(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.slow
def test_final_fit_trains_best_arm_on_train_and_validation_frames(compare_tiny, phantom):
    with spy_on(DownstreamTrainer, "create_training_task") as create_task:
        comparison = compare_tiny("segmentation", **OPTIONS)
    sources = [source for source in create_task.call_args.args[1] if source.dataset.root == phantom.root]
    names = [name for source in sources for name in source.dataset.table["file_name"][source.indices.tolist()]]
    assert sorted(names) == sorted(phantom.split("train", "val").table["file_name"])
    (directory,) = find_predictor_directories(Path(comparison))
    card = Predictor.load(directory).card
    assert card.is_final
    assert card.arm == max(comparison.validation_scores, key=comparison.validation_scores.get)
    assert card.get_frame_hashes() == hash_frames(phantom.split("train", "val"))


@pytest.mark.slow
def test_final_fit_resumes_from_checkpoint(compare_tiny, tmp_path):
    with patch.object(final_fit, "hash_frames", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        compare_tiny("detection", tmp_path, **OPTIONS)
    with spy_on(loop.StepRunner, "run_step") as run_step:
        compare_tiny("detection", tmp_path, **OPTIONS)
    run_step.assert_not_called()
    assert get_score_threshold(Predictor.load(tmp_path / "final" / "detection").network) > 0


@pytest.mark.slow
def test_final_fit_retrains_teacher_of_self_training_arm(compare_tiny, phantom):
    table = phantom.table.copy()
    table.loc[table.index[table["split"] == "train"][:8], "label"] = ""
    scores = {"real_strong": 0.1, "real_plus_pseudo": 0.9}
    with (
        patch.object(final_fit.CrossValidationResult, "average_validation_scores", return_value=scores),
        spy_on(final_fit, "fit") as fit,
    ):
        comparison = compare_tiny(
            "classification", real=replace(phantom, table=table), **OPTIONS | {"arms": tuple(scores)}
        )
    assert comparison.final["classification"].arm == "real_plus_pseudo"
    assert [call.kwargs["checkpoint"].name.partition("-")[0] for call in fit.call_args_list] == list(scores)


def test_costs_include_final_fit(phantom):
    costs = ComparisonCosts(view_seconds=0, step_seconds=0.5, score_seconds=0)
    without_fit, with_fit = (
        costs.estimate_seconds(phantom, SyntheticSetSpec(10), CompareSettings(steps=100, final_fit=is_enabled))
        for is_enabled in (False, True)
    )
    assert with_fit - without_fit == pytest.approx(50)


def test_run_ends_with_final_fit(finished_run):
    assert find_predictor_directories(finished_run) == [finished_run / "comparison" / "final" / "segmentation"]
