import os

import pytest

from endosynth.errors import InputError
from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.options import ReadOptions
from endosynth.preparation.sources.registry import read_sources


@pytest.fixture
def interpret_directories(tmp_path, factory):
    """A function that puts an image in each given directory, and returns the (group, class) of each."""

    def interpret(directories, **options):
        for directory in directories:
            factory.save_file(tmp_path / directory / "1.png", b"")  # listing does not decode images
        (source,) = read_sources(FileTree.scan(tmp_path), ReadOptions(**options))
        results = {record.path.parent: (record.group, "".join(record.labels)) for record in source.records}
        return [results[tmp_path / directory] for directory in directories]

    return interpret


@pytest.mark.parametrize(
    "template", ["patient_{}_2", "patient_{}b", "Case {} (follow-up)", "P0{}_visit2", "sub-{}_ses-2"]
)
def test_visit_suffix_joins_patient_group(interpret_directories, template):
    later_visits = [template.format(patient) for patient in (1, 2, 3)]
    first_visits = [template.partition("{}")[0] + str(patient) for patient in (1, 2, 3)]
    assert interpret_directories(first_visits + later_visits) == [(name, "") for name in first_visits] * 2


@pytest.mark.parametrize(
    "names", [["p16_negative", "p16_positive"], ["pT1a", "pT2", "pT3"], ["P0_none", "P1_uncertain", "P2_bleeding"]]
)
def test_biomarker_or_stage_name_is_class(interpret_directories, names):
    assert interpret_directories(names) == [("", name) for name in names]


@pytest.mark.parametrize(
    ("directory", "group", "label", "patient_folders"),
    [
        ("{date}/patient_{n}", "patient_{n}", "", False),
        ("{date}/P{n}", "P{n}", "", False),
        ("{date}/{record}", "{record}", "", False),
        ("{date}/Surname {n}", "Surname {n}", "", True),
        ("{record}/{date}", "{record}", "", False),
        ("{record}/{date}", "{record}", "", True),
        ("{n}/{date}", "{n}", "", True),
        ("{record}/p{visit}", "{record}", "", False),
        ("{record}/ID{n}{visit}", "{record}", "", False),
        ("case{n}/p{visit}", "case{n}", "", False),
        ("Exam{visit}_Patient{n}", "Patient{n}", "", False),
        ("{grade}/P{n}", "P{n}", "{grade}", False),
        ("pT{visit}/patient_{n}", "patient_{n}", "pT{visit}", False),
        ("P{visit}_bleeding/patient_{n}", "patient_{n}", "P{visit}_bleeding", False),
        ("{label}/P{n}/V{visit}", "P{n}", "{label}", False),
        ("{label}/patient_{n}/visit {visit}", "patient_{n}", "{label}", False),
        ("{label}/202{visit}/P{n}", "P{n}", "{label}", False),
    ],
)
@pytest.mark.parametrize("patient_count", [8, 12])
def test_patient_is_one_group_at_any_depth(
    interpret_directories, patient_count, directory, group, label, patient_folders
):
    visits = [
        {
            "n": patient,
            "visit": visit,
            "record": 7000 + patient,
            "date": f"2021-0{visit}-{patient:02d}",
            "grade": patient % 2,
            "label": "polyp" if patient % 2 else "normal",
        }
        for patient in range(1, 1 + patient_count)
        for visit in (1, 2, 3)
    ]
    results = interpret_directories([directory.format(**visit) for visit in visits], patient_folders=patient_folders)
    assert results == [(group.format(**visit), label.format(**visit)) for visit in visits]


def test_nested_numbered_directories_are_rejected_as_ambiguous(interpret_directories):
    with pytest.raises(InputError, match="could be classes, patients or centers"):
        interpret_directories([f"{index % 3}/{100 + index}" for index in range(12)])


def test_path_gives_split_class_and_patient(tmp_path, factory):
    for name in ["Train/Polyp/Patient 07/1.png", "Train/normal/p8/1.png", "validation/polyp/p9/1.png"]:
        factory.save_file(tmp_path / "wrapper" / name, factory.make_tissue(0))
    source = factory.read_source(tmp_path)
    assert [(record.split, record.labels, record.group) for record in source.records] == [
        ("train", ("Polyp",), "Patient 07"),
        ("train", ("normal",), "p8"),
        ("val", ("Polyp",), "p9"),
    ]
    assert source.grouping == "patient"


@pytest.mark.slow
def test_many_named_directories_require_patient_folders_option(tmp_path, factory, prepare_dataset):
    for index in range(31):
        factory.save_file(tmp_path / f"in/Surname {index}/1.png", factory.make_tissue(index))
    with pytest.raises(InputError, match="--patient-folders"):
        prepare_dataset(tmp_path / "in")
    result, _ = prepare_dataset(tmp_path / "in", patient_folders=True)
    assert (result.grouping, result.groups, result.classes) == ("patient", 31, ())


@pytest.mark.parametrize("visit_template", ["visit {visit}", "2021-03-{patient}{visit}"])
def test_patient_folders_option_skips_visit_directories(interpret_directories, visit_template):
    directories = [
        f"Surname {patient}/" + visit_template.format(patient=patient, visit=visit)
        for patient in range(3)
        for visit in (1, 2)
    ]
    expected = [(directory.partition("/")[0], "") for directory in directories]
    assert interpret_directories(directories, patient_folders=True) == expected


def test_mixed_group_types_give_weakest_grouping(tmp_path, factory, find_frame_groups):
    for index, directory in enumerate(["clip_1", "patient_7_visit_1", "patient_7_visit_2"]):
        factory.save_file(tmp_path / directory / "1.png", factory.make_tissue(index))
    assert find_frame_groups(tmp_path) == ([0, 1, 1], "video")


@pytest.mark.slow
def test_inputs_named_like_patients_are_groups(tmp_path, factory, prepare_dataset):
    directories = [tmp_path / f"patient_{patient}" for patient in range(6)]
    for patient, directory in enumerate(directories):
        for frame in range(2):
            factory.save_file(directory / f"{frame}.png", factory.make_tissue([patient, frame]))
    result, _ = prepare_dataset(directories)
    assert (result.grouping, result.groups) == ("patient", 6)
    assert result.center_count < 2


@pytest.mark.slow
def test_inputs_named_like_splits_are_splits(tmp_path, factory, prepare_dataset):
    names = ["a/train", "a/test", "b/train", "b/test"]
    inputs = [factory.write_patients(tmp_path / name, count=4, first=10 * index) for index, name in enumerate(names)]
    _, dataset = prepare_dataset(inputs)
    assert list(dataset.split("test").table["centre"]) == ["test"] * 8 + ["test-2"] * 8


@pytest.mark.slow
def test_undecodable_class_name_gets_replacement_character(tmp_path, factory, prepare_dataset):
    directory = factory.write_patients(tmp_path / "in")
    (directory / "polyp").rename(directory / os.fsdecode(b"l\xe9sion"))
    result, _ = prepare_dataset(directory)
    assert result.classes == ("healthy", "l\ufffdsion")
