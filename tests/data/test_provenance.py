import pytest

from endosynth import InputError
from endosynth.data.dataset import DatasetInfo
from endosynth.data.provenance import (
    AnnotateProvenance,
    ExportProvenance,
    GenerateProvenance,
    GeneratorInfo,
    ImportProvenance,
    PhantomProvenance,
    PrepareProvenance,
    UnknownProvenance,
)
from endosynth.io.records import parse_record, read_record, write_record

IMPORT_SETTINGS = {"input_digest": "0a1b", "like": None, "size": 256, "clean": True}


def parse_version_1(made_by):
    return parse_record({"format_version": 1, "made_by": made_by}, DatasetInfo, "dataset.json").made_by


@pytest.mark.parametrize(
    "made_by",
    [
        PrepareProvenance(data=("0a1b",), annotate=AnnotateProvenance(trained_on=("a",))),
        PhantomProvenance(patients=3),
        GenerateProvenance(generator="cascade", settings={"name": "cascade"}),
        ImportProvenance(like={"classes": ("polyp",), "mask_classes": ()}),
        ExportProvenance(generator="cascade"),
        UnknownProvenance(command="other tool", version=3),
    ],
    ids=lambda made_by: made_by.command,
)
def test_provenance_round_trips_through_json(tmp_path, made_by):
    write_record(tmp_path / "dataset.json", DatasetInfo(made_by=made_by))
    assert read_record(tmp_path / "dataset.json", DatasetInfo).made_by == made_by


def test_provenance_rejects_unknown_key_of_known_command():
    with pytest.raises(InputError, match="sise"):
        DatasetInfo.validate_input({"made_by": {"command": "prepare", "sise": 64}}, "dataset.json")


def test_provenance_migrates_version_1_generation():
    made_by = parse_version_1({"command": "generate", "shipped": True, "hosts": "0a1b", "settings": {}})
    assert made_by == GenerateProvenance(is_bundled=True, input_frames_digest="0a1b")


def test_provenance_migrates_version_1_import_of_generated_images():
    source_keys = {"generator": "cascade", "count": 12, "shipped": False, "annotate": {"trained_on": ["a"]}}
    made_by = parse_version_1(source_keys | {"command": "open images", "images": "0a1b", "size": 256})
    assert made_by.input_digest == "0a1b"
    assert made_by.get_generator().name == "cascade"
    assert made_by.get_annotator_fingerprints() == ("a",)


def test_import_provenance_keeps_generator_of_single_source():
    source = GenerateProvenance(generator="cascade", settings={"size": 64}, weights="ff", seed=5)
    made_by = ImportProvenance.from_sources([source], is_single_source=True, **IMPORT_SETTINGS)
    assert made_by.get_generator() == GeneratorInfo("cascade", {"size": 64}, "ff", 5)


def test_import_provenance_merges_annotator_fingerprints_of_several_sources():
    sources = [
        GenerateProvenance(generator="cascade", annotate=AnnotateProvenance(trained_on=(fingerprint,)))
        for fingerprint in ("b", "a")
    ]
    made_by = ImportProvenance.from_sources(sources, is_single_source=False, **IMPORT_SETTINGS)
    assert made_by.get_generator() is None
    assert made_by.get_annotator_fingerprints() == ("a", "b")
