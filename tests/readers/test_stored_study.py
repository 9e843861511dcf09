"""A study that version 0.1.0 stored gives the same results, and supports the newer features."""

import json
import tarfile
from pathlib import Path

import pytest

from endosynth.readers import analyze

ARCHIVE_PATH = Path(__file__).parents[1] / "stored" / "0.1.0.tar.xz"

pytestmark = pytest.mark.slow


@pytest.fixture
def stored_study(tmp_path):
    with tarfile.open(ARCHIVE_PATH) as archive:
        members = [member for member in archive if {"readers", "expected.json"} & set(Path(member.name).parts)]
        archive.extractall(tmp_path, members, filter="data")
    return tmp_path / "readers"


def round_floats(text):
    return json.loads(text, parse_float=lambda number: round(float(number), 9))


def test_stored_study_has_same_statistics(stored_study):
    expected = round_floats((stored_study / "results/results.json").read_text("utf-8"))
    actual = round_floats(analyze(stored_study, include_unfinished=True).model_dump_json())
    keys = expected.keys() - {"format_version", "caveats", "untested"}  # the wording has changed
    assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}


def test_analyze_does_not_modify_stored_database(stored_study):
    expected = (stored_study / "answers.sqlite").read_bytes()
    analyze(stored_study)
    assert (stored_study / "answers.sqlite").read_bytes() == expected


def test_stored_answer_can_be_undone(stored_study, serve_study):
    link = json.loads((stored_study.parent / "expected.json").read_text())["unfinished_link"]
    served = serve_study(stored_study)
    assert served.client.post(f"{link}/undo", json={"screen": 1, "revision": 0}).json()["screen"] == 1


def test_organizer_page_shows_stored_readers_without_times(stored_study, serve_study):
    assert serve_study(stored_study).get_organizer_page().count("Started: not recorded") == 2
