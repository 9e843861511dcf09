import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from endosynth.data.dataset import Dataset, DatasetInfo
from endosynth.errors import InputError
from endosynth.io.spreadsheets import ColumnMatcher, escape_formula, read_sheet, unescape_formula


@settings(max_examples=500)
@given(st.text("a1=+-@';\t\n \"", max_size=8))
def test_unescape_formula_inverts_escape_formula(cell):
    assert unescape_formula(escape_formula(cell)) == cell


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rng=st.randoms(use_true_random=True))
def test_read_sheet_round_trips_any_delimiter_and_quoting(tmp_path, rng):
    def make_cell():
        return "".join(rng.choices(["a", "é", "7", " ", ",", ";", "\t", "|", '"', "\n", "'", "="], k=4)).strip()

    rows = [[f"{index}.png", make_cell(), make_cell()] for index in range(3)]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=rng.choice(",;\t|"), quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    title_rows = [["Study 1"], []][: rng.randrange(3)]
    writer.writerows([*title_rows, ["file", "a", "b"], *rows])
    path = tmp_path / "a.csv"
    path.write_bytes(buffer.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"])))
    assert [cells for _, cells in read_sheet(path, lambda name: name == "file").rows] == rows


@pytest.mark.parametrize(
    ("heading", "ignore_parentheses", "expected"),
    [
        ("Patient_ID", False, "patient"),
        ("patient age", False, None),
        ("X min (px)", False, None),
        ("X min (px)", True, "left"),
        ("(patient)", True, "patient"),
    ],
)
def test_column_matcher_matches_entire_normalized_heading(heading, ignore_parentheses, expected):
    matcher = ColumnMatcher({"patient": "patient(id)?", "left": "left|xmin"}, ignore_parentheses=ignore_parentheses)
    assert matcher.match(heading) == expected


def test_column_matcher_from_names_accepts_synonyms():
    matcher = ColumnMatcher.from_names({"note": "note", "notes": "note", "left_out": "left_out"})
    assert [matcher.match(heading) for heading in ("Notes", "Left out", "n")] == ["note", "left_out", None]


def test_column_matcher_reads_sheet_only_with_key_role(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Title\nFile Name;Class\na.png;polyp\n")
    matcher = ColumnMatcher({"file": "file(name)?", "patient": "patient"})
    assert matcher.read_sheet(path, {"file"}).rows == [(3, ["a.png", "polyp"])]
    assert matcher.read_sheet(path, {"patient"}) is None


def test_dataset_table_escapes_formulas_losslessly(tmp_path):
    Dataset.create(tmp_path, DatasetInfo(), [{"file_name": "a.png", "label": "-1", "text": "=SUM(A1);@x"}])
    assert "a.png,-1,'=SUM(A1);'@x," in (tmp_path / "metadata.csv").read_text()
    assert Dataset.open(tmp_path).table["text"].tolist() == ["=SUM(A1);@x"]


def test_dataset_table_accepts_spreadsheet_export(tmp_path):
    Dataset.create(tmp_path, DatasetInfo(), [])
    (tmp_path / "metadata.csv").write_bytes(b"\xef\xbb\xbffile_name,origin,site\r\na.png,edited,antrum\r\n,,\r\n")
    assert Dataset.open(tmp_path).table[["origin", "site"]].to_numpy().tolist() == [["edited", "antrum"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name;origin\na.png;edited\n", "comma-separated"),
        ("file_name, origin\na.png,edited\n", "must start with a header such as file_name,"),
        ("file_name,origin\na.png,Edited\n", "origin 'Edited'"),
        ("file_name,origin\n,edited\n", "no file_name in row 1"),
    ],
)
def test_dataset_table_rejects_invalid_edits(tmp_path, text, message):
    Dataset.create(tmp_path, DatasetInfo(), [])
    (tmp_path / "metadata.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        Dataset.open(tmp_path)
