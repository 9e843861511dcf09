"""One comparison with synthetic ratios, a smaller training set, subgroups and a grid search."""

import pytest

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.splits import subsample_train_split

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("analyses") / "out"


@pytest.fixture(scope="module", autouse=True)
def result(two_center_phantom, finished_run, output_directory):
    real = two_center_phantom.copy_to(output_directory.parent / "data")
    images = Dataset.open(finished_run / "synthetic").copy_to(output_directory.parent / "images")
    # `real_sizes` retrains the generator with the recorded settings, so make those as cheap as possible.
    generator_settings = dict(images.info.made_by.settings)
    for stage in ("scene", "renderer"):
        generator_settings[stage] = generator_settings[stage] | {"steps": 1}
    provenance = images.info.made_by.model_copy(update={"count": 6, "settings": generator_settings})
    Dataset.create(images.root, images.info.model_copy(update={"made_by": provenance}), images.table)
    return endosynth.compare(
        real.root,
        images.root,
        output_directory,
        shares=[5, 25],
        real_sizes=[12],
        by=["centre", "lesion_size", "Ward of Mercy"],
        batches=[2, 4],
        seeds=2,
        model="probe",
        size=56,
        views=1,
        steps=4,
        reviews=1,
        arms=("real_strong", "real_plus_synthetic"),
    )


def test_result_has_every_requested_contrast(result):
    assert list(result.shares) == [5, 25]
    assert list(result.real_sizes) == [12]


def test_grid_search_selects_best_batch_size(result):
    assert len(result.grid) == 2
    assert result.batch_size == max(result.grid, key=lambda point: point.validation_score).batch_size


def test_secondary_verdict_count_includes_every_contrast(result):
    assert result.secondary_verdict_count == 3 + sum(map(len, result.subgroups.values()))


def test_refitted_generator_sees_only_subsampled_frames(two_center_phantom, output_directory):
    refitted = Dataset.open(output_directory / "refits" / "fold-1-real-12" / "synthetic")
    train = subsample_train_split(two_center_phantom, 12, 0).split("train")
    assert set(refitted.info.trained_on) == set(train.get_fingerprints())


def test_report_has_section_for_each_analysis(output_directory):
    report = (output_directory / "report.html").read_text()
    assert "How much synthetic data?" in report
    assert "Gain by subgroup: Center" in report


def test_subgroup_names_appear_only_in_private_page(output_directory):
    report = (output_directory / "report.html").read_text()
    assert "Clinic" not in report
    assert "Mercy" not in report
    assert "North Clinic" in (output_directory / "private.html").read_text()
