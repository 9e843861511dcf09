"""Inputs that are ambiguous, and the options that decide them."""

import json
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import endosynth
from endosynth import cli
from endosynth.errors import InputError
from endosynth.io.file_tree import FileTree
from endosynth.preparation.opening import open_real_dataset
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.options import ReadOptions
from endosynth.preparation.sources.registry import read_sources

SURNAMES = ("Berg", "Costa", "Dubois", "Eriksen")
SURNAME_FILES = dict.fromkeys((f"{name}/1.png" for name in SURNAMES), b"")
MASK = np.pad(np.full((24, 32), 255, np.uint8), ((12, 12), (16, 16)))


def get_groups(source):
    return [record.group for record in source.records]


@pytest.mark.parametrize(
    "directories",
    [
        SURNAMES,
        ("1", "2", "3", "4", "5"),
        ("A", "B", "C", "D"),
        ("Berg/first", "Berg/second", "Costa/first"),
        ("Berg/video1", "Berg/video2", "Costa/video3"),
    ],
)
def test_unknown_directory_names_require_layout(read_files, directories):
    with pytest.raises(InputError, match="--layout patient-directories"):
        read_files({f"{directory}/1.png": b"" for directory in directories})


def test_unknown_directory_names_with_masks_require_layout(read_files):
    contents = {f"{name}/{kind}/1.png": MASK for name in SURNAMES[:2] for kind in ("images", "masks")}
    with pytest.raises(InputError, match="--layout center-directories"):
        read_files(contents)


@pytest.mark.parametrize(
    "directories",
    [
        ["esophagitis", "normal-cecum", "normal-z-line", "polyps", "ulcerative-colitis"],
        ["0", "1", "2", "3"],
        [f"{split}/{name}" for split in ("test", "train") for name in ("alpha", "beta", "delta", "gamma")],
    ],
    ids=["clinical terms", "grades", "repeated in each split"],
)
def test_plain_class_directories_need_no_option(read_files, directories):
    source = read_files({f"{directory}/1.png": b"" for directory in directories})
    assert [record.labels for record in source.records] == [(name.rpartition("/")[2],) for name in directories]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("class-directories", (("Berg",), "", "")),
        ("patient-directories", ((), "Berg", "")),
        ("center-directories", ((), "", "Berg")),
        ("images", ((), "", "")),
    ],
)
def test_layout_decides_meaning_of_directories(read_files, layout, expected):
    record = read_files(SURNAME_FILES, layout=layout).records[0]
    assert (record.labels, record.group, record.center) == expected


def test_directory_with_record_number_is_group(read_files):
    source = read_files({"Berg_Ada_19700102/1.png": b"", "Costa_Rui_19810304/1.png": b""})
    assert [(record.group, record.labels) for record in source.records] == [
        ("Berg_Ada_19700102", ()),
        ("Costa_Rui_19810304", ()),
    ]


def test_separate_exports_with_unknown_names_require_layout(read_files):
    contents = SURNAME_FILES | {f"{name}/obj.names": "polyp" for name in SURNAMES}
    with pytest.raises(InputError, match="could be patients or centers"):
        read_files(contents | {f"{name}/1.txt": "0 .5 .5 .5 .5" for name in SURNAMES})


def test_lenient_reading_ignores_unknown_directory_names(read_files):
    assert [record.labels for record in read_files(SURNAME_FILES, strict=False).records] == [()] * 4


@pytest.mark.parametrize(("layout", "message"), [("coco", "does not have the layout coco"), ("x", "Use one of: .*voc")])
def test_layout_rejects_wrong_name(read_files, layout, message):
    with pytest.raises(InputError, match=message):
        read_files({"1.png": b""}, layout=layout)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a7.json", '{"regions": []}'),
        ("boxes/a7.txt", "10 10 20 20"),
        ("contours/a7.npy", b""),
        ("export.json", json.dumps([{"data": {"image": "/upload/a7.png"}}])),
    ],
)
def test_unread_annotation_file_requires_layout(read_files, name, content):
    with pytest.raises(InputError, match=f"{name} appears to annotate the images.*--layout images"):
        read_files({"a7.png": None, name: content})
    assert read_files({}, layout="images").notes == [f"Files such as {name} were not read."]


def test_unrelated_text_files_are_ignored(read_files):
    assert len(read_files({"1.png": None, "about.json": '{"version": "1"}', "README.txt": "1.png"}).records) == 1


def make_table_input(heading, values):
    """Return eight patients with two frames each. `values` is a format string of the patient number."""
    rows = [f"{index}.png,{values.format(index // 2)},arm {index % 2}" for index in range(16)]
    return {f"{index}.png": b"" for index in range(16)} | {"labels.csv": "\n".join([f"file,{heading},arm", *rows])}


@pytest.mark.parametrize("heading", ["participant_id", "Paciente", "患者ID"])
def test_known_patient_heading_is_read(read_files, heading):
    source = read_files(make_table_input(heading, "{}"))
    assert (source.grouping, len(set(get_groups(source)))) == ("patient", 8)


@pytest.mark.parametrize(
    ("heading", "values"),
    [("Record ID", "{}"), ("ID", "{}"), ("Name", "Ada {}"), ("Group", "{}"), ("Hasta", "H-10{}"), ("Potilas", "{}")],
)
def test_identifier_column_requires_group_column(read_files, heading, values):
    with pytest.raises(InputError, match=f'--group-column "{heading}"'):
        read_files(make_table_input(heading, values))
    assert len(set(get_groups(read_files({}, group_column=heading.lower())))) == 8
    assert set(get_groups(read_files({}, group_column="none"))) == {""}


@pytest.mark.parametrize(("heading", "values"), [("size_mm", "{}"), ("quality", "good")])
def test_measurement_column_needs_no_option(read_files, heading, values):
    assert read_files(make_table_input(heading, values)).grouping == "none"


def test_row_number_column_needs_no_option(read_files):
    assert read_files({"a.png": b"", "b.png": b"", "labels.csv": "id,file\n1,a.png\n2,b.png\n"}).grouping == "none"


def test_group_column_replaces_recognized_column(read_files):
    table = "file,patient,family\na.png,1,7\nb.png,2,7\n"
    assert get_groups(read_files({"a.png": b"", "b.png": b"", "t.csv": table}, group_column="family")) == ["7", "7"]


def test_prepare_rejects_missing_group_column(tmp_path, factory, prepare_dataset):
    with pytest.raises(InputError, match="No table of the data has the column Record"):
        prepare_dataset(factory.write_patients(tmp_path / "in", count=1), group_column="Record")


@pytest.mark.parametrize(
    ("template", "first_group"),
    [
        ("v0{video}_00{frame}75", "v01"),
        ("{video}_14{frame}", "1"),
        ("0531325b64674a4{video}_{frame}", "0531325b64674a41"),
        ("clinic-patient{video}-view{frame}", "patient1"),
        ("op{video}_frame{frame}_jpg.rf.0a{frame}", "op1"),
        ("op{video}_{frame}_0000", "op1"),
    ],
)
def test_file_name_id_gives_group(read_files, template, first_group):
    stems = [template.format(video=video, frame=frame) for video in (1, 2, 3) for frame in (1, 2)]
    groups = get_groups(read_files({f"{stem}.jpg": b"" for stem in stems}))
    assert groups[:2] == [first_group] * 2
    assert len(set(groups)) == 3


@pytest.mark.parametrize("template", ["frame_{a}{b}", "EndoCV2021_{a}{b}", "batch{a}_{b}", "case_{a}{b}", "C{a}_x_{b}"])
def test_file_name_without_video_id_gives_no_group(read_files, template):
    source = read_files({template.format(a=a, b=b) + ".jpg": b"" for a in (1, 2) for b in (1, 2)})
    assert set(get_groups(source)) == {""}


def test_group_pattern_none_disables_file_name_groups(read_files):
    source = read_files(dict.fromkeys(["1_1.jpg", "1_2.jpg", "2_1.jpg"], b""), group_pattern="none")
    assert set(get_groups(source)) == {""}


def test_group_pattern_decides_directory_names(read_files):
    source = read_files({f"polyp/{name}": b"" for name in SURNAME_FILES}, group_pattern="polyp/([^/]+)/")
    assert [(record.group, record.labels) for record in source.records] == [(name, ()) for name in SURNAMES]


def test_group_pattern_reports_unmatched_file(read_files):
    source = read_files({"ab-1.png": b"", "2.png": b""}, group_pattern="^[a-z]+")
    assert get_groups(source) == ["ab"]
    assert "2.png does not match --group-pattern" in source.problems[0]


@pytest.fixture
def color_masks():
    """One frame whose JPEG mask has a red and a green lesion."""
    mask = np.zeros((48, 64, 3), np.uint8)
    mask[8:40, :24] = (255, 0, 0)
    mask[8:40, 40:] = (0, 255, 0)
    return {"images/a.jpg": None, "masks/a.jpg": mask}


def get_lesion_ids(source):
    return source.records[0].mask_reader((48, 64))[24, [10, 52]].tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "adenoma 255 0 0\nhyperplastic 0 255 0\n"),
        ("classes.txt", "#000000 background\n#FF0000 adenoma\n#00ff00 hyperplastic\n"),
        ("classes.txt", "1 adenoma (255, 0, 0)\n2 hyperplastic (0, 255, 0)\n"),
        ("class_dict.csv", 'Legend,,,\n"adenoma","255","0","0"\n"hyperplastic","0","255","0"\n'),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\nadenoma,255,0,0\nhyperplastic,0,255,0\n"),
    ],
)
def test_class_list_names_mask_colors(read_files, color_masks, name, content):
    source = read_files(color_masks | {name: content})
    assert (source.mask_classes, get_lesion_ids(source)) == (("background", "adenoma", "hyperplastic"), [1, 2])


def test_class_list_without_colors_is_rejected_for_color_masks(read_files, color_masks):
    with pytest.raises(InputError, match="--class-map 00ff00=NAME"):
        read_files(color_masks | {"classes.txt": "adenoma\nhyperplastic\n"})


@pytest.mark.parametrize(
    ("class_map", "mask_classes", "lesion_ids"),
    [
        ({"red": "polyp", "#00ff00": "polyp"}, ("background", "polyp"), [1, 1]),
        ({"class_ff0000": "polyp", "00ff00": "background"}, ("background", "polyp"), [1, 0]),
        ({"green": "ignore"}, ("background", "class_ff0000"), [1, 255]),
    ],
)
def test_class_map_renames_mask_classes(read_files, color_masks, class_map, mask_classes, lesion_ids):
    source = read_files(color_masks, class_map=class_map)
    assert (source.mask_classes, get_lesion_ids(source)) == (mask_classes, lesion_ids)


def test_class_map_merges_labels_and_boxes(read_files):
    contents = {"images/a.jpg": b"", "labels/a.txt": "0 .5 .5 .5 .5\n2 .5 .5 1 1", "classes.txt": "Hook\nBag\nClip\n"}
    source = read_files(contents, class_map={"hook": "tool", "clip": "tool"})
    (record,) = source.records
    assert (source.box_classes, record.labels) == (("tool", "Bag"), ("tool",))
    assert [box.label for box in record.boxes] == ["tool", "tool"]


def test_class_map_excludes_frames_of_ignored_label(read_files):
    source = read_files({"polyp/1.png": b"", "other/1.png": b""}, class_map={"other": "ignore"})
    assert [record.name for record in source.records] == ["polyp/1.png"]


def test_class_map_rejects_unknown_class(read_files):
    with pytest.raises(InputError, match="'polip', but the data has: normal, polyp"):
        read_files({"polyp/1.png": b"", "normal/1.png": b""}, class_map={"polip": "lesion"})


def test_prepare_rejects_class_map_that_excludes_every_file(tmp_path, factory, prepare_dataset):
    with pytest.raises(InputError, match="Every file was excluded"):
        prepare_dataset(factory.write_patients(tmp_path / "in", count=2), class_map="polyp=ignore,healthy=ignore")


def test_open_real_dataset_refers_to_prepare_for_overrides(tmp_path, factory):
    for name in SURNAME_FILES:
        factory.save_file(tmp_path / "in" / name, b"")
    with pytest.raises(InputError, match="Run `endosynth prepare` with the option"):
        open_real_dataset(tmp_path / "in", tmp_path / "out", seed=0)


def test_settings_parse_text_options():
    settings = PrepareSettings(class_map="a=b, hook,dissect,liver = c", crop="1, 2,30,40")
    assert (settings.class_map, settings.crop) == ({"a": "b", "hook,dissect,liver": "c"}, (1, 2, 30, 40))


@pytest.mark.parametrize(
    "options",
    [{"class_map": "a"}, {"class_map": "a=b,a=c"}, {"crop": "1,2,3"}, {"crop": (9, 0, 9, 9)}, {"group_pattern": "("}],
)
def test_settings_reject_invalid_option(options):
    (name,) = options
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')}"):
        PrepareSettings.validate_input(options, "The configuration")


def test_job_omits_unset_overrides():
    job = PrepareSettings(layout="coco").to_job()
    assert job["layout"] == "coco"
    assert job.keys().isdisjoint({"crop", "class_map", "group_column", "group_pattern"})


@pytest.mark.parametrize("command", ["prepare", pytest.param("run", marks=pytest.mark.slow)])
def test_command_passes_overrides_to_function(monkeypatch, command):
    received = {}

    def record_options(*_, **options):
        received.update(options)
        raise InputError("stop")

    monkeypatch.setattr(endosynth, command, record_options)
    expected = {"layout": "voc", "group_column": "ID", "group_pattern": "a+", "class_map": "a=b", "crop": "0,0,9,9"}
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in expected.items()]
    CliRunner().invoke(cli.build_app(), [command, "data", "--out", "out", *arguments])
    assert {name: received[name] for name in expected} == expected


@pytest.mark.slow
def test_run_passes_overrides_to_prepare(tmp_path, factory):
    with pytest.raises(InputError, match="--class-map names the class 'x'"):
        endosynth.run(factory.write_patients(tmp_path / "in", count=2), tmp_path / "out", class_map="x=y")


def test_deeply_nested_directories_are_rejected(tmp_path, factory):
    factory.save_file(tmp_path / ("d/" * 70) / "1.png", b"")
    with pytest.raises(InputError, match="more than 64 levels deep"):
        read_sources(FileTree.scan(tmp_path), ReadOptions())


def test_deeply_nested_zip_is_rejected(tmp_path, prepare_dataset):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("d/" * 1500 + "1.png", b"")
    with pytest.raises(InputError, match="more than 64 levels deep"):
        prepare_dataset(tmp_path / "in.zip")


@pytest.mark.slow
def test_deeply_nested_plan_is_rejected(tmp_path, factory):
    config = factory.save_file(tmp_path / "study.toml", "seed = " + "[" * 2000)
    with pytest.raises(InputError, match="not valid TOML"):
        endosynth.run(tmp_path, tmp_path / "out", config=config)
