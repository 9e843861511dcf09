"""The results of a served study: exclusions, the organizer's page, the download, and the report of a linked run."""

import csv
import io
import json
import shutil

import pytest

from endosynth import InputError
from endosynth.readers import analyze, create

pytestmark = pytest.mark.slow

GRID = {"design": "grid", "per_class": 9}
ESCAPED_NOTES = {
    "=1+1": "'=1+1",
    " @SUM(A1)": "'@SUM(A1)",
    "a;-2\n+3": "a;'-2\n'+3",
    '<script>alert("é")</script>, {{ 7 * 7 }}': '<script>alert("é")</script>, {{ 7 * 7 }}',
    "'); DROP TABLE answers; x": "'); DROP TABLE answers; x",
}


@pytest.fixture
def mixed_study(create_study, serve_study):
    """A grid study with two unfinished readers, one who fails the attention check, and one who is always correct."""
    served = serve_study(create_study(**GRID))
    served.enroll_reader()
    served.answer_screens(served.enroll_reader(), stop=1)
    served.answer_screens(served.enroll_reader(), lambda item: "real")
    served.answer_screens(served.enroll_reader())
    return served


@pytest.fixture
def linked_study(tmp_path, phantom, synthetic, serve_study):
    """A study with one finished reader, created from the run directory next to it."""
    shutil.copytree(phantom.root, tmp_path / "original/run/data")
    shutil.copytree(synthetic, tmp_path / "original/run/synthetic")
    served = serve_study(create(tmp_path / "original/run", tmp_path / "original/study", per_class=3).path)
    served.answer_screens(served.enroll_reader())
    return served


def post_decision(served, reader, kind, reason="Dr Example asked"):
    form = {"reader": reader, "kind": kind, "reason": reason}
    return served.client.post(served.secrets.organizer_path, data=form, follow_redirects=False)


def test_analyze_explains_why_no_reader_is_included(create_study, serve_study):
    served = serve_study(create_study(**GRID))
    served.answer_screens(served.enroll_reader(), stop=1)
    served.answer_screens(served.enroll_reader(), lambda item: "real")
    with pytest.raises(InputError, match=r"failed attention check: 1, unfinished: 1.*--include-unfinished"):
        analyze(served.directory)


def test_analyze_excludes_unfinished_and_inattentive_readers(mixed_study):
    results = analyze(mixed_study.directory)
    assert (results.confusion, results.left_out) == ([[9, 0], [0, 9]], {"failed attention check": 1, "unfinished": 2})


def test_analyze_includes_unfinished_readers_on_request(mixed_study):
    results = analyze(mixed_study.directory, include_unfinished=True)
    assert (results.answers, results.caveats[-1]) == (27, "Unfinished readers who are included: 1.")


def test_download_reproduces_results(mixed_study, tmp_path):
    (tmp_path / "download.csv").write_bytes(mixed_study.download_answers())
    expected = analyze(mixed_study.directory)
    actual = analyze(tmp_path / "download.csv")
    assert (actual.confusion, actual.headline) == (expected.confusion, expected.headline)


def test_organizer_decisions_are_counted_without_their_reasons(mixed_study):
    post_decision(mixed_study, 3, "attention check waived")
    post_decision(mixed_study, 4, "excluded")
    results = analyze(mixed_study.directory)
    assert [reader.name for reader in results.by_reader] == ["reader-003"]
    report = (mixed_study.directory / "results/report.html").read_text()
    assert "decision): 1 reader" in report
    assert "readmitted after a failed attention check: 1" in report
    assert "Example" not in report


def test_readmission_after_exclusion_does_not_waive_attention_check(mixed_study):
    for reader in (3, 4):
        post_decision(mixed_study, reader, "excluded")
        post_decision(mixed_study, reader, "readmitted")
    assert [reader.name for reader in analyze(mixed_study.directory).by_reader] == ["reader-004"]


@pytest.mark.parametrize("decision", [(1, "excluded", " "), (2, "excluded", "duplicate"), (1, "undone", "duplicate")])
def test_invalid_decision_is_rejected(create_study, serve_study, decision):
    served = serve_study(create_study())
    served.enroll_reader()
    assert post_decision(served, *decision).status_code == 422


def test_report_states_design_and_roles(create_study, serve_study):
    served = serve_study(create_study(time_limit=5))
    for role in ("Surgeon", "Nurse", "Surgeon"):
        link = served.enroll_reader(role=role)
        for screen in range(6):
            served.client.post(f"{link}/reveal", json={"screen": screen})
            served.answer_screens(link, stop=screen + 1, displayed=True)
    analyze(served.directory)
    report = (served.directory / "results/report.html").read_text()
    height, width = served.study.image_shape
    for expected in ("Binary", f"{width} × {height} pixels", "5 s for each", "diffusion: 3", "Surgeon: 2; Nurse: 1"):
        assert expected in report


def test_report_omits_role_of_only_reader(mixed_study):
    assert analyze(mixed_study.directory).shareable()["methods"]["roles"] == {}


def test_grid_confidence_and_time_count_once_per_grid(create_study, serve_study):
    served = serve_study(create_study(**GRID, confidence=True))
    served.answer_screens(served.enroll_reader(), confidence=4, seconds=20)
    results = analyze(served.directory)
    assert [(rating.truth, rating.answers) for rating in results.ratings] == [("whole grid", 2)]
    assert [(level.confidence, level.screens) for level in results.by_confidence] == [(4, 2)]
    assert [(times.screens, times.median) for times in results.reading_times] == [(2, 20)]
    assert results.roc is None


def test_download_escapes_formulas(create_study, serve_study):
    served = serve_study(create_study(notes=True))
    for note in ESCAPED_NOTES:
        served.answer_screens(served.enroll_reader(), stop=1, note=note)
    rows = csv.DictReader(io.StringIO(served.download_answers().decode("utf-8-sig")))
    assert [row["note"] for row in rows] == list(ESCAPED_NOTES.values())


def test_download_has_no_group_or_file_names(mixed_study):
    assert b"phantom" not in mixed_study.download_answers()


def test_run_report_includes_results_without_identifiers(tmp_path, finished_run, serve_study):
    run = shutil.copytree(finished_run, tmp_path / "run")
    options = {"per_class": 6, "notes": True, "ratings": ["texture"], "site_column": "label", "use_test": True}
    served = serve_study(create(run, tmp_path / "study", **options).path)
    for experience, texture in [("Under 5 years", 2), ("Over 10 years", 5)] * 2:
        served.answer_screens(served.enroll_reader(experience), note="a private note", ratings={"texture": texture})
    analyze(served.directory)
    results_text = (run / "readers.json").read_text()
    page = (run / "report.html").read_text()
    assert json.loads(results_text)["correct"] == 48
    for expected in ("Readers can tell.", "All 48 answers", "Over 10 years", "from the test split too"):
        assert expected in page
    for private_value in ("private note", "reader-0", "image-0", "phantom_0", "phantom-0", str(tmp_path)):
        assert private_value not in results_text + page


def test_run_with_changed_images_gets_no_results(linked_study):
    run = linked_study.directory.parent / "run"
    shutil.copy(*sorted((run / "synthetic/images").iterdir())[:2])
    analyze(linked_study.directory)
    assert not (run / "readers.json").exists()


def test_analyze_tolerates_deleted_images(linked_study):
    for directory in (linked_study.directory, linked_study.directory.parent / "run/synthetic"):
        shutil.rmtree(directory / "images")
    assert len(analyze(linked_study.directory).caught) == 3


def test_analyze_does_not_overwrite_newer_readers_file(linked_study):
    path = linked_study.directory.parent / "run/readers.json"
    path.write_text('{"format_version": 99}')
    assert analyze(linked_study.directory).correct == 6
    assert path.read_text() == '{"format_version": 99}'


def test_moved_study_keeps_links_and_run(tmp_path, linked_study, serve_study):
    link = linked_study.enroll_reader()
    moved = serve_study(shutil.copytree(tmp_path / "original", tmp_path / "moved") / "study")
    moved.answer_screens(link)
    assert analyze(moved.directory).correct == 12
    assert list(tmp_path.glob("*/run/readers.json")) == [tmp_path / "moved/run/readers.json"]
