"""Cross-validation over centers, reuse of real-only arms, and validation of options."""

import pytest
from tiny_plans import TINY_COMPARISON

import endosynth
from endosynth.downstream.comparison.compare import compare_arms
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.training.trainer import DownstreamTrainer

TINY_OPTIONS = TINY_COMPARISON | {"steps": 4}


@pytest.mark.slow
def test_center_folds_are_refitted_without_test_center_and_pooled(two_center_phantom, unseen_phantom, tmp_path):
    training_centers = []

    def refit_generator(fold, split_name):
        training_centers.append(set(fold.split("train", "val").table["centre"]))
        return unseen_phantom.select(range(8))

    settings = CompareSettings(**TINY_OPTIONS, centres=True)
    result = compare_arms(two_center_phantom, unseen_phantom, settings, 0, tmp_path, refit_generator)
    assert training_centers == [{"South Clinic"}, {"North Clinic"}]
    assert result.folds == 2
    assert result.image_counts["test"] == 120
    assert result.test_group_count == 30
    assert [contrast.test_frame_count for contrast in result.subgroups["centre"].values()] == [60, 60]


@pytest.mark.slow
def test_comparisons_reuse_real_arms_from_shared_directory(phantom, unseen_phantom, tmp_path, monkeypatch):
    real = phantom.select(range(0, 120, 4))
    settings = CompareSettings(**TINY_OPTIONS)
    original_fit = DownstreamTrainer.fit
    fit_count = 0

    def fit_and_count(*args, **kwargs):
        nonlocal fit_count
        fit_count += 1
        return original_fit(*args, **kwargs)

    def run_comparison(name, indices, shared_directory):
        images = unseen_phantom.select(indices)
        return compare_arms(real, images, settings, 0, tmp_path / name, shared_directory=shared_directory)

    monkeypatch.setattr(DownstreamTrainer, "fit", fit_and_count)
    run_comparison("first", [0, 1], tmp_path / "shared")
    second_result = run_comparison("second", [2, 3], tmp_path / "shared")
    assert fit_count == 3
    assert second_result == run_comparison("unshared", [2, 3], None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3}, "does not record how"),
        ({"shares": [50]}, "requires 4. synthetic images"),
        ({"by": ["sex"]}, "Choose from: lesion_size, class"),
        ({"folds": 2, "centres": True}, "either"),
        ({"arms": ["real_none"]}, "must include real_strong"),
    ],
)
@pytest.mark.slow
def test_compare_rejects_invalid_options_before_training(
    phantom, unseen_phantom, write_dataset, tmp_path, options, message
):
    sample = (unseen_phantom.read_image(0), unseen_phantom.read_mask(0), {})
    images = write_dataset(tmp_path / "images", unseen_phantom, [sample])
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.compare(phantom.root, images.root, tmp_path / "out", **TINY_OPTIONS | options)
    assert not (tmp_path / "out" / "jobs").exists()


def test_compare_requires_audit_for_hard_example_mining(phantom, unseen_phantom, tmp_path):
    with pytest.raises(endosynth.InputError, match="--audit"):
        endosynth.compare(phantom.root, unseen_phantom.root, tmp_path / "out", hardest=50)
    assert not (tmp_path / "out").exists()
