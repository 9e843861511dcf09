"""Which images `readers create` samples, and which options it rejects."""

import shutil
from collections import Counter

import pytest

from endosynth import InputError, generate
from endosynth.data.dataset import Dataset
from endosynth.data.leakage import compute_perceptual_hashes
from endosynth.data.provenance import TrainingDataRecord
from endosynth.io.records import write_record
from endosynth.readers import create
from endosynth.readers.design import ReaderStudy


def list_sources(directory, truth):
    return [item.source for item in ReaderStudy.open(directory).items if item.truth == truth]


def record_other_copy(train, val, *, public):
    """Return a training record of these frames under other fingerprints, as if they had been encoded differently."""
    hashes = [{f"copy-{value}": value for value in compute_perceptual_hashes(frames)} for frames in (train, val)]
    return TrainingDataRecord(train=hashes[0], val=hashes[1], public=public)


def test_create_samples_balanced_classes_from_validation_split(tmp_path, phantom, synthetic, write_generated_set):
    sets = [synthetic, write_generated_set(tmp_path / "other", "gan")]
    created = create(phantom.root, tmp_path / "study", synthetic=sets)
    assert (created.images, created.generators) == ({"real": 12, "synthetic": 12}, {"diffusion": 6, "gan": 6})
    assert set(list_sources(created.path, "real")) == set(phantom.split("val").table["file_name"])


def test_create_suggests_larger_studies(tmp_path, phantom, synthetic):
    created = create(phantom.root, tmp_path / "study", synthetic=synthetic)
    assert created.required_size.readers is None
    assert created.alternatives[0].readers > created.alternatives[1].readers
    assert f"at most {len(phantom.split('val'))} images per class" in str(created)


def test_create_spreads_real_images_over_patients(create_study):
    study = ReaderStudy.open(create_study(per_class=9, use_test=True))
    assert len({item.patient for item in study.items if item.truth == "real"}) == 9


def test_create_matches_labels_between_classes(create_study, phantom, synthetic):
    directory = create_study(per_class=9, use_test=True)
    real_labels = phantom.table.set_index("file_name")["label"][list_sources(directory, "real")]
    generated_labels = Dataset.open(synthetic).table.set_index("file_name")["label"]
    assert Counter(generated_labels[list_sources(directory, "synthetic")]) == Counter(real_labels)


def test_create_excludes_patients_seen_by_generator(tmp_path, phantom, write_generated_set):
    val = phantom.split("val")
    generated = write_generated_set(
        tmp_path / "generated", trained_on=val.get_fingerprints()[:1], origin="edited", source=val.table["source"][4]
    )
    directory = create(phantom.root, tmp_path / "study", synthetic=generated).path
    assert set(list_sources(directory, "real")) == set(val.table["file_name"][8:])


@pytest.mark.slow
def test_create_uses_all_frames_that_starter_did_not_see(tmp_path, phantom, write_generated_set):
    frames = phantom.split("train", "val")
    first_frames = frames.select(~frames.table["group"].duplicated())  # one frame identifies its whole patient
    record = record_other_copy(first_frames.select(range(15)), first_frames.select(range(15, 20)), public=True)
    generated = write_generated_set(tmp_path / "generated", trained_on=(), lineage=[record])
    study = ReaderStudy.open(create(phantom.root, tmp_path / "study", synthetic=generated).path)
    assert {item.patient for item in study.items if item.truth == "real"} == set(first_frames.table["group"][20:])


@pytest.mark.slow
def test_create_uses_test_split_of_starter_training_set(tmp_path, phantom, write_generated_set):
    record = record_other_copy(phantom.split("train"), phantom.split("val"), public=True)
    generated = write_generated_set(tmp_path / "generated", trained_on=(), lineage=[record])
    directory = create(phantom.root, tmp_path / "study", synthetic=generated).path
    assert set(list_sources(directory, "real")) == set(phantom.split("test").table["file_name"])
    assert ReaderStudy.open(directory).uses_test


def test_create_requires_unseen_for_generator_of_other_private_data(tmp_path, phantom, write_generated_set):
    record = record_other_copy(phantom.select([0]), phantom.select([1]), public=False)
    generated = write_generated_set(tmp_path / "generated", trained_on=(), lineage=[record])
    with pytest.raises(InputError, match="--unseen"):
        create(phantom.root, tmp_path / "study", synthetic=generated)


@pytest.mark.slow
def test_create_shows_only_lesion_frames_with_bundled_starter(tmp_path, phantom):
    generate("starter", 8, tmp_path / "generated")
    directory = create(phantom.root, tmp_path / "study", synthetic=tmp_path / "generated").path
    assert set(phantom.table.set_index("file_name")["label"][list_sources(directory, "real")]) == {"polyp"}


@pytest.fixture
def edited_set(tmp_path, phantom, write_generated_set):
    """Images that are all edits of the first validation frame."""
    parent_name = phantom.split("val").table["source"][0]
    return write_generated_set(tmp_path / "generated", trained_on=(), origin="edited", source=parent_name)


def test_create_attributes_edited_images_to_parent_patient(tmp_path, phantom, edited_set):
    study = ReaderStudy.open(create(phantom.root, tmp_path / "study", synthetic=edited_set, unseen=True).path)
    parent_group = phantom.split("val").table["group"][0]
    assert all((item.patient == parent_group) == (item.truth == "synthetic") for item in study.items)


def test_create_counts_edited_images_in_privacy_notice(tmp_path, phantom, edited_set):
    directory = create(phantom.root, tmp_path / "study", synthetic=edited_set, unseen=True).path
    write_record(directory / "study.json", ReaderStudy.open(directory).model_copy(update={"phantom": False}))
    assert "sees 16 images of patients" in create(phantom.root, directory, synthetic=edited_set, unseen=True).notice


@pytest.mark.slow
def test_create_requires_unseen_without_training_record(tmp_path, phantom, synthetic):
    image_directory = shutil.copytree(synthetic / "images", tmp_path / "their-gan")
    with pytest.raises(InputError, match=r"their-gan.*never saw.*--unseen"):
        create(phantom.root, tmp_path / "study", synthetic=image_directory)
    created = create(phantom.root, tmp_path / "study", synthetic=image_directory, unseen=True)
    assert created.generators == {"their-gan": 12}


def test_create_uses_other_patients_for_pseudosynthetic_images(create_study, phantom):
    directory = create_study(design="three-way", per_class=6)
    assert set(ReaderStudy.open(directory).count_images_by_class().values()) == {6}
    assert set(list_sources(directory, "pseudosynthetic")) <= set(phantom.split("train").table["file_name"])


def test_seed_determines_images_but_not_links(tmp_path, phantom, synthetic):
    first, repeated, reseeded = (
        create(phantom.root, tmp_path / str(index), synthetic=synthetic, per_class=3, seed=seed).path
        for index, seed in enumerate([0, 0, 1])
    )
    assert ReaderStudy.open(first) == ReaderStudy.open(repeated) != ReaderStudy.open(reseeded)
    assert (first / "secrets.json").read_text() != (repeated / "secrets.json").read_text()


def test_repeated_create_keeps_links(create_study, phantom, synthetic):
    directory = create_study()
    expected = (directory / "secrets.json").read_text()
    create(phantom.root, directory, synthetic=synthetic, per_class=3)
    assert (directory / "secrets.json").read_text() == expected


def test_create_rejects_directory_of_other_design(create_study, phantom, synthetic):
    with pytest.raises(InputError, match="different job"):
        create(phantom.root, create_study(), synthetic=synthetic, per_class=3, notes=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_class": 13}, "needs 13 held-out real images, but has 12.*--use-test"),
        ({"per_class": 10**9}, "less than or equal to 1000"),
        ({"design": "grid", "per_class": 10}, "multiple of 9"),
        ({"design": "grid", "ratings": ["texture"]}, "Remove --rating"),
        ({"ratings": ["texture", "Texture"]}, "each --rating once"),
        ({"time_limit": 0}, "time_limit"),
        ({"site_column": "organ"}, "no column 'organ'"),
        ({"site_column": "group"}, "can identify a patient"),
        ({"precision": 5}, "pass 0.05"),
    ],
)
def test_create_rejects_invalid_options_before_writing(tmp_path, phantom, synthetic, options, message):
    with pytest.raises(InputError, match=message):
        create(phantom.root, tmp_path / "study", synthetic=synthetic, **options)
    assert not (tmp_path / "study").exists()
