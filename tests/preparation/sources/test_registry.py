import pytest

import endosynth
from endosynth.preparation.sources.records import SourceDataset, SourceRecord
from endosynth.preparation.sources.registry import unregister_layout


def read_recorder_export(tree):
    records = [
        SourceRecord.from_file(tree, file, group=match[1], labels=(match[2],))
        for file, match in tree.match_paths(r"exam_(\d+)/([a-z]+)_\d+\.png")
    ]
    return SourceDataset("Recorder", records, grouping="case") if records else None


@pytest.fixture
def register():
    """A version of `register_layout` whose effect ends with the test."""
    readers = []

    def register_for_test(reader):
        readers.append(endosynth.register_layout(reader))

    yield register_for_test
    for reader in readers:
        unregister_layout(reader)


@pytest.fixture
def recorder_export(tmp_path, factory):
    for exam in range(6):
        label = "ulcer" if exam % 2 else "normal"
        factory.save_file(tmp_path / f"in/exam_{exam}/{label}_1.png", factory.make_tissue(exam))
    return tmp_path / "in"


def test_prepare_uses_registered_layout(register, recorder_export, prepare_dataset):
    register(read_recorder_export)
    result, _ = prepare_dataset(recorder_export, split=False)
    assert (result.classes, result.grouping, result.groups) == (("normal", "ulcer"), "case", 6)


def test_registered_layout_passes_other_inputs_to_builtin_layouts(register, tmp_path, factory):
    register(read_recorder_export)
    assert factory.read_source(factory.write_patients(tmp_path, count=2)).layout == "folders"


def test_registered_layout_precedes_builtin_layouts(register, tmp_path, factory):
    factory.save_file(tmp_path / "images/1.png", factory.make_tissue(0))
    factory.save_file(tmp_path / "labels/1.txt", "0 .5 .5 .5 .5")
    assert factory.read_source(tmp_path).layout == "YOLO"
    register(lambda tree: SourceDataset("Custom", [SourceRecord.from_file(tree, file) for file in tree.images]))
    assert factory.read_source(tmp_path).layout == "Custom"


def test_registered_layout_does_not_override_prepared_dataset(register, recorder_export, prepare_dataset, factory):
    result, _ = prepare_dataset(recorder_export, split=False)
    register(lambda tree: SourceDataset("Custom", [SourceRecord.from_file(tree, file) for file in tree.images]))
    assert factory.read_source(result.path).layout == "endosynth"


def test_unregister_layout_restores_default(recorder_export, factory):
    unregister_layout(endosynth.register_layout(read_recorder_export))
    assert factory.read_source(recorder_export).layout == "folders"


def test_register_layout_rejects_non_callable():
    with pytest.raises(TypeError, match="must be a function"):
        endosynth.register_layout("Recorder")


def test_read_sources_rejects_invalid_reader_result(register, recorder_export, factory):
    register(lambda tree: list(tree.images))
    with pytest.raises(TypeError, match="must return a SourceDataset or None"):
        factory.read_source(recorder_export)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "record_count", "grouping", "group_count"),
    [
        ("glenda", 373, "case", 102),
        ("cholect50", 1128, "video", 5),
        ("medvqa-gi", 2000, "none", 0),
        ("cp-child-b", 1500, "none", 0),
    ],
)
def test_read_sources_recognizes_public_dataset(real_data, factory, name, record_count, grouping, group_count):
    source = factory.read_source(real_data / name)
    assert (len(source.records), source.grouping, source.problems) == (record_count, grouping, [])
    assert len({record.group for record in source.records} - {""}) == group_count
