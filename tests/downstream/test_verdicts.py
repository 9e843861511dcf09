"""Whole comparisons whose correct verdict is known, and the checks that precede them."""

import json

import numpy as np
import pytest

import endosynth
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.downstream.comparison.compare import check_comparison, compare_arms
from endosynth.downstream.settings import CompareSettings

PRIMARY_ARMS = ("real_strong", "real_plus_synthetic")
SETTINGS = CompareSettings(size=56, views=2, steps=80, arms=(*PRIMARY_ARMS, "synthetic_only"), reviews=2, seeds=3)
SYNTHETIC_COLUMNS = {"origin": "synthetic", "split": "train", "source": ""}


@pytest.fixture(scope="module")
def classification_phantom(phantom, read_samples, write_dataset, tmp_path_factory):
    """The phantom without masks, and with half of its patients in the test split."""
    patient_number = phantom.table["group"].str[-3:].astype(int)
    split = np.select([patient_number < 12, patient_number < 15], ["train", "val"], "test")
    return write_dataset(tmp_path_factory.mktemp("classes"), phantom, read_samples(phantom, split=split), masks=False)


@pytest.fixture
def synthetic_samples(unseen_phantom, read_samples):
    return read_samples(unseen_phantom, range(4), **SYNTHETIC_COLUMNS)


@pytest.mark.slow
def test_verdict_is_helps_if_only_added_images_have_lesions(
    phantom, unseen_phantom, read_samples, write_dataset, tmp_path
):
    patient_number = phantom.table["group"].str[-3:].astype(int)
    split = np.select([patient_number < 10, patient_number < 13], ["train", "val"], "test")
    healthy_train_indices = np.flatnonzero((split == "train") & (phantom.table["label"] == "healthy"))[:2]
    indices = [*healthy_train_indices, *np.flatnonzero(split != "train")]
    real = write_dataset(tmp_path / "real", phantom, read_samples(phantom, indices, split=split))
    added = write_dataset(tmp_path / "added", phantom, read_samples(unseen_phantom, **SYNTHETIC_COLUMNS))

    result = endosynth.compare(
        real.root, added.root, tmp_path / "out", model="probe", size=70, views=2, steps=80, arms=PRIMARY_ARMS, seeds=3
    )

    stored = json.loads((tmp_path / "out" / "results.json").read_text())
    assert result.verdict == stored["verdict"] == "helps"
    assert list(stored["arms"]) == list(PRIMARY_ARMS)
    assert set(stored["arms"]["real_strong"]["dice"]) == {"value", "low", "high"}
    assert 85 <= stored["image_counts"]["synthetic"] <= 90  # a few images resemble a test frame by chance
    report = (tmp_path / "out" / "report.html").read_text()
    assert "Yes, they help." in report
    assert "image/jpeg" not in report  # unaudited images stay private


@pytest.mark.slow
def test_verdict_is_hurts_for_swapped_labels(
    classification_phantom, unseen_phantom, read_samples, write_dataset, tmp_path
):
    swapped_labels = unseen_phantom.table["label"].map({"polyp": "healthy", "healthy": "polyp"})
    samples = read_samples(unseen_phantom, label=swapped_labels, **SYNTHETIC_COLUMNS)
    mislabeled = write_dataset(tmp_path / "mislabeled", unseen_phantom, samples, masks=False)
    result = compare_arms(classification_phantom, mislabeled, SETTINGS, 0, tmp_path / "out")
    assert result.verdict == "hurts"
    assert result.arms["synthetic_only"]["auc"].high < 0.5 < result.arms["real_strong"]["auc"].low


@pytest.mark.slow
@pytest.mark.parametrize(("margin", "expected"), [(0.3, "no gain"), (0.001, "inconclusive")])
def test_verdict_for_one_added_image_depends_on_margin(
    classification_phantom, unseen_phantom, synthetic_samples, write_dataset, tmp_path, margin, expected
):
    one_image = write_dataset(tmp_path / "one", unseen_phantom, synthetic_samples[:1], masks=False)
    settings = SETTINGS.model_copy(update={"margin": margin, "arms": PRIMARY_ARMS, "steps": 30})
    assert compare_arms(classification_phantom, one_image, settings, 0, tmp_path / "out").verdict == expected


@pytest.mark.slow
def test_comparison_without_synthetic_images_runs_only_real_arms(classification_phantom, tmp_path):
    no_images = classification_phantom.select(np.zeros(len(classification_phantom), bool))
    settings = CompareSettings(size=56, views=1, steps=3, seeds=1)
    result = compare_arms(classification_phantom, no_images, settings, 0, tmp_path)
    assert list(result.arms) == ["real_half", "real_none", "real_classic", "real_light", "real_strong"]
    assert result.verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leak", "message"),
    [("training", "has seen 1 of the test"), ("parent", "made from test frames"), ("copy", "copy test frames")],
)
def test_compare_rejects_test_leakage(phantom, synthetic_samples, write_dataset, tmp_path, leak, message):
    test = phantom.split("test")
    _, _, first_row = synthetic_samples[0]
    if leak == "parent":
        first_row.update(origin="edited", source=test.table["source"][0])
    if leak == "copy":
        synthetic_samples[0] = (test.read_image(0)[:, ::-1], test.read_mask(0)[:, ::-1], first_row)
    images = write_dataset(tmp_path / "images", phantom, synthetic_samples)
    if leak == "training":
        info = images.info.model_copy(update={"trained_on": (test.get_fingerprints()[0],)})
        Dataset.create(images.root, info, images.table)
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.compare(phantom.root, images.root, tmp_path / "out")
    assert not (tmp_path / "out" / "jobs").exists()


@pytest.mark.slow
def test_compare_rejects_test_copies_that_the_audit_excluded(
    phantom, synthetic_samples, write_dataset, tmp_path, monkeypatch
):
    test = phantom.split("test")
    _, _, first_row = synthetic_samples[0]
    synthetic_samples[0] = (test.read_image(0), test.read_mask(0), first_row)
    images = write_dataset(tmp_path / "images", phantom, synthetic_samples)
    monkeypatch.setattr("endosynth.study.compare.select_audited_images", lambda images, *_: images.select([1, 2, 3]))
    with pytest.raises(endosynth.InputError, match="copy test frames"):
        endosynth.compare(phantom.root, images.root, tmp_path / "out", audit=tmp_path)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_check_comparison_rejects_single_class_split(classification_phantom, split):
    table = classification_phantom.table
    real = classification_phantom.select((table["split"] != split) | (table["label"] == "polyp"))
    with pytest.raises(endosynth.InputError, match=f"{split} split .* only one class"):
        check_comparison(real, 1, SETTINGS, 0)


def test_check_comparison_rejects_unannotated_split(phantom, read_samples, write_dataset, tmp_path):
    samples = read_samples(phantom)
    for _, mask, row in samples:
        if row["split"] == "val":
            mask[:] = IGNORE_INDEX
    with pytest.raises(endosynth.InputError, match=r"val split .* no annotated frame"):
        check_comparison(write_dataset(tmp_path, phantom, samples), 1, SETTINGS, 0)
