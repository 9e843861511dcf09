import pytest
from openpyxl import Workbook

from endosynth.errors import InputError

COMMAS = 'file,label,prompt,patient,centre,split\na.png,polyp,"small, flat",7,Tromsø,train\nb.png,normal,,8,Oslo,test\n'
SEMICOLONS = (
    "file;label;prompt;patient;centre;split\na.png;polyp;small, flat;7;Tromsø;train\nb.png;normal;;8;Oslo;test\n"
)
TABLE_VARIANTS = {
    "commas": COMMAS,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "byte-order mark and CRLF": "\ufeff" + COMMAS.replace("\n", "\r\n"),
    "title rows": "Study export, March;;;;;\nImages;;;;;\n;;;;;\n" + SEMICOLONS,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "blank rows": COMMAS.replace("\n", "\n,,,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in COMMAS.splitlines()),
    "padded cells": SEMICOLONS.replace(";", " ; "),
    "synonyms and case": COMMAS.replace("file,label,prompt,patient", "File Name,CLASS,Text,Patient_ID")
    .replace("a.png", "A.PNG")
    .replace("train", "Training"),
    "Windows paths": COMMAS.replace("a.png", "C:\\study\\images\\a.png").replace("b.png", "b"),
    "numeric IDs": COMMAS.replace(",7,", ",007,").replace(",8,", ",8.0,"),
}
PATIENT_TABLE = "file,patient\na.png,7\nb.png,8\n"


def create_workbook(*sheets):
    """Return a workbook with one sheet for each list of rows."""
    workbook = Workbook()
    workbook.remove(workbook.active)
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def read_with_table(tmp_path, factory):
    """A function that saves `labels.csv` next to `images/a.png` and `images/b.png`, and returns the source dataset."""
    for index, stem in enumerate(["a", "b"]):
        factory.save_file(tmp_path / f"images/{stem}.png", factory.make_tissue(index))

    def save_and_read(content):
        factory.save_file(tmp_path / "labels.csv", content)
        return factory.read_source(tmp_path)

    return save_and_read


@pytest.mark.parametrize("content", TABLE_VARIANTS.values(), ids=TABLE_VARIANTS)
def test_table_accepts_formatting_variants(read_with_table, content):
    source = read_with_table(content)
    actual = [
        (record.name, record.labels, record.texts, record.group, record.center, record.split)
        for record in source.records
    ]
    assert actual == [
        ("images/a.png", ("polyp",), ("small, flat",), "7", "Tromsø", "train"),
        ("images/b.png", ("normal",), (), "8", "Oslo", "test"),
    ]
    assert (source.grouping, source.problems) == ("patient", [])


def test_table_combines_rows_of_one_file(read_with_table):
    source = read_with_table("Prompt;Filename\r\nOne, two.;a.png\r\nThree.;a.png\r\n")
    assert [record.texts for record in source.records] == [("One, two.", "Three.")]


def test_table_excludes_unlisted_files(read_with_table):
    assert read_with_table("file\na.png\n").excluded == [("images/b.png", "not in the table")]


def test_table_ignores_missing_value_markers(read_with_table):
    source = read_with_table("file,label,prompt,split,NHS number\na.png,NA,#N/A,NaN,7\nb.png,-,x,,8\nb.png,,y,,\n")
    assert [(record.labels, record.texts, record.split, record.group) for record in source.records] == [
        ((), (), "", "7"),
        (("-",), ("x", "y"), "", "8"),
    ]


def test_table_normalizes_numeric_labels(read_with_table):
    records = read_with_table("file,label\na.png,1.0\nb.png,1\n").records
    assert [record.labels for record in records] == [("1",), ("1",)]


def test_table_mask_column_pairs_files_of_any_name(tmp_path, factory, read_with_table):
    factory.save_file(tmp_path / "contours/x.png", factory.make_disc())
    (record,) = read_with_table("image,mask\na.png,contours/x.png\n").records
    assert (record.mask_reader((48, 64)) == factory.make_disc(value=1)).all()


def test_table_file_name_gives_split(tmp_path, factory):
    for split, image_name in [("test", "a.png"), ("train", "b.png")]:
        factory.save_file(tmp_path / image_name, factory.make_tissue(0))
        factory.save_file(tmp_path / f"{split}_labels.csv", f"file,label\n{image_name},polyp\n")
    assert [record.split for record in factory.read_source(tmp_path).records] == ["test", "train"]


@pytest.mark.parametrize(
    ("rows", "group_ids", "grouping"),
    [
        (["7,1", "7,2", "8,1"], [0, 0, 1], "patient"),
        (["unknown,1", "unknown,1", "unknown,2"], [0, 0, 1], "video"),
        (["7,1", "unknown,1", "1,2"], [0, 0, 1], "video"),
    ],
)
def test_table_groups_unknown_patient_by_video(tmp_path, factory, find_frame_groups, rows, group_ids, grouping):
    lines = ["file,patient,video"]
    for index, row in enumerate(rows):
        factory.save_file(tmp_path / f"{index}.png", factory.make_tissue(index))
        lines.append(f"{index}.png,{row}")
    factory.save_file(tmp_path / "t.csv", "\n".join(lines))
    assert find_frame_groups(tmp_path) == (group_ids, grouping)


def test_table_video_column_does_not_split_patient_directory(tmp_path, factory, find_frame_groups):
    for index, patient in enumerate([7, 7, 8]):
        factory.save_file(tmp_path / f"patient_{patient}/{index}.png", factory.make_tissue(index))
    factory.save_file(tmp_path / "t.csv", "file,video\n0.png,1\n1.png,2\n2.png,3\n")
    assert find_frame_groups(tmp_path) == ([0, 0, 1], "patient")


@pytest.fixture
def video_table(tmp_path, factory):
    for index in range(3):
        factory.write_video(tmp_path / f"in/videos/{index}.mp4", [factory.make_tissue(index)])
    return factory.save_file(tmp_path / "in/patients.csv", "Video,Patient\n0.mp4,7\n1.mp4,8\n2,7\n")


def test_table_groups_video_files_by_patient(video_table, find_frame_groups):
    assert find_frame_groups(video_table) == ([0, 1, 0], "patient")


def test_prepare_rejects_table_together_with_its_videos(video_table, prepare_dataset):
    with pytest.raises(InputError, match=r"0\.mp4 is in two inputs"):
        prepare_dataset([video_table.parent / "videos", video_table])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\nzzz.png,x\n", "line 2: there is no image 'zzz.png'"),
        ("file,split\na.png,holdout\n", "line 2: the split 'holdout' is unknown"),
        ("file,patient\na.png,1.2E+11\n", "Format the column as text"),
        ("file,patient\na.png,1\na.png,2\n", "more than one patient"),
        ("file,patient,video\na.png,7,1\nb.png,,2\n", "b.png has a blank patient"),  # a merged cell
    ],
)
def test_table_reports_invalid_row(read_with_table, content, message):
    assert message in read_with_table(content).problems[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COMMAS.encode("cp1252"), "not UTF-8"),
        (COMMAS.encode("utf-16"), "not UTF-8"),
        ("", "no header row"),
        ("a.png,7\nb.png,8\n", "no header row"),
        ("file,label,class\na.png,x,y\n", "two columns for the label"),
        ("file,prompt\na.png,small, flat\n", "line 2, has more cells"),
        ('file,label\na.png,"polyp\nb.png,normal\n', "stray quotation mark"),
        ("file,patient_study_ref\na.png,7\n", "may identify patients"),
        ("file,Hospital No.\na.png,7\n", "may identify patients"),
        ("file,patient\na.png,\nb.png,\n", "blank or contains only formula errors"),
    ],
)
def test_table_rejects_ambiguous_content(read_with_table, content, message):
    with pytest.raises(InputError, match=message):
        read_with_table(content)


def test_unreadable_workbook_is_ignored_if_saved_as_csv(tmp_path, factory, read_with_table):
    factory.save_file(tmp_path / "labels.xlsx", b"PK")
    assert read_with_table(COMMAS).grouping == "patient"


@pytest.mark.parametrize(
    ("name", "message"), [("patients.xlsx", "cannot be read as a workbook"), ("older.xls", "may contain labels")]
)
def test_unreadable_workbook_is_rejected_next_to_other_table(tmp_path, factory, read_with_table, name, message):
    factory.save_file(tmp_path / name, b"PK")
    with pytest.raises(InputError, match=f"{name} {message}"):
        read_with_table(COMMAS)


def save_patient_workbook(directory, patient_of_b):
    rows = [["Patient ID", "File", "Notes"], [patient_of_b, "b.png", "follow-up"], ["007", "a.png"]]
    create_workbook(rows).save(directory / "labels.xlsx")


def test_workbook_with_equivalent_csv_is_accepted(tmp_path, read_with_table):
    save_patient_workbook(tmp_path, 8.0)
    assert [record.group for record in read_with_table(PATIENT_TABLE).records] == ["7", "8"]


@pytest.mark.parametrize(
    ("patient_of_b", "content"), [(7, PATIENT_TABLE), (7, "Notes on the study\n"), (8.0, "Notes on the study\n")]
)
def test_workbook_with_different_csv_is_rejected(tmp_path, read_with_table, patient_of_b, content):
    save_patient_workbook(tmp_path, patient_of_b)
    with pytest.raises(InputError, match=r"labels\.csv and labels\.xlsx contain different image metadata"):
        read_with_table(content)


@pytest.fixture
def study_workbook(tmp_path, factory):
    """An unsaved workbook whose last sheet is about two images in `tmp_path`."""
    for index, stem in enumerate(["a", "12"]):
        factory.save_file(tmp_path / f"{stem}.png", factory.make_tissue(index))
    rows = [
        ["March"],
        [],
        ["File", "Patient ID", "Prompt"],
        ["a.png", 120000000007, 'small; "flat",\nred', None, "check this"],
        [],
        [12, 8.0, "NA"],
    ]
    return create_workbook([["Notes on the study"]], [], rows)


@pytest.mark.parametrize("input_name", ["", "study.xlsx"])
def test_workbook_is_read_from_sheet_with_file_column(tmp_path, factory, study_workbook, input_name):
    study_workbook.save(tmp_path / "study.xlsx")
    records = factory.read_source(tmp_path / input_name).records
    assert [(record.name, record.group, record.texts) for record in records] == [
        ("12.png", "8", ()),
        ("a.png", "120000000007", ('small; "flat", red',)),
    ]


def test_workbook_reports_merged_patient_cells(tmp_path, factory, study_workbook):
    study_workbook.worksheets[-1].merge_cells("B4:B6")
    study_workbook.save(tmp_path / "study.xlsx")
    assert "12.png has a blank patient" in factory.read_source(tmp_path / "study.xlsx").problems[0]


def test_workbook_with_two_candidate_sheets_is_rejected(tmp_path, factory, study_workbook):
    study_workbook.copy_worksheet(study_workbook.worksheets[-1])
    study_workbook.save(tmp_path / "study.xlsx")
    with pytest.raises(InputError, match="2 sheets"):
        factory.read_source(tmp_path / "study.xlsx")


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([[["file", "patient"], ["a.png", "#REF!"]]], "blank or contains only formula errors"),
        ([[["file", "patient"], ["a.png", "=B9"]]], "blank or contains only formula errors"),
        ([[["file", "label"], ["a.png", "polyp"]], [["Bild", "patient"], ["a.png", 7]]], "Another sheet"),
    ],
)
def test_workbook_that_would_lose_patient_ids_is_rejected(tmp_path, factory, sheets, message):
    factory.save_file(tmp_path / "a.png", factory.make_tissue(0))
    create_workbook(*sheets).save(tmp_path / "study.xlsx")
    with pytest.raises(InputError, match=message):
        factory.read_source(tmp_path)
