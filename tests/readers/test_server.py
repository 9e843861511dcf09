"""Access control, blinding of responses, validation and durability of the server."""

import asyncio
import runpy
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from endosynth import InputError
from endosynth.readers import analyze, serve
from endosynth.readers.design import ReaderStudy
from endosynth.readers.server.app import open_application

# Instead of listening, the server renders the organizer's page, which computes all statistics.
IMPORT_CHECK_SCRIPT = """
import sys, uvicorn
from fastapi.testclient import TestClient
from endosynth.cli import build_app

pages = []
uvicorn.Server.run = lambda server, _: pages.append(TestClient(server.config.app).get(sys.argv[2]).text)
for command in (["serve", "--port", "0"], ["analyze"]):
    build_app()(["readers", *command, sys.argv[1]], standalone_mode=False)
assert "All 6 answers" in pages[0]
assert "torch" not in sys.modules
"""


def test_unauthorized_paths_return_identical_not_found_page(create_study, serve_study):
    served = serve_study(create_study())
    finished_link = served.enroll_reader()
    served.answer_screens(finished_link)
    link = served.enroll_reader()
    invitation = served.secrets.invitation
    wrong_secrets = (link.removeprefix("/read/"), invitation, "é", "")
    paths = [f"/organiser/{secret}{suffix}" for secret in wrong_secrets for suffix in ("", "/answers.csv")]
    paths += [f"/read/{token}{suffix}" for token in (invitation, "1") for suffix in ("", "/state", "/image/0/0")]
    paths += ["/", "/docs", "/openapi.json", "/study.json", "/answers.sqlite", "/images/image-0001.png", "/join/wrong"]
    paths += ["/assets/..%2Fdesign.py", f"{link}/image/2/0", f"{link}/image/0/1", f"{finished_link}/image/5/0"]
    responses = [served.client.get(path) for path in paths]
    responses += [served.client.post(path, json={}) for path in ("/join/wrong", f"/organiser/{invitation}")]
    assert {response.status_code for response in responses} == {404}
    assert len({response.text for response in responses}) == 1


def test_reader_pages_contain_no_private_values(create_study, serve_study):
    served = serve_study(create_study(notes=True))
    other_link = served.enroll_reader()
    served.answer_screens(other_link, note="a private note")
    pages = "".join(served.client.get(path).text for path in (served.secrets.invitation_path, served.enroll_reader()))
    for private_value in ("image-0", "diffusion", "phantom", "a private note", served.secrets.organizer, other_link):
        assert private_value not in pages


def test_responses_differ_only_in_pixels(create_study, serve_study):
    served = serve_study(create_study(design="three-way", per_class=4))
    image_metadata = set()
    transcripts = set()
    for _ in range(3):
        link = served.enroll_reader()
        transcript = []
        for screen in range(12):
            image = served.client.get(f"{link}/image/{screen}/0")
            response = served.client.post(f"{link}/answer", json={"screen": screen, "answers": ["real"]})
            image_metadata.add(repr((image.headers.raw, len(image.content))))
            transcript.append((response.headers.raw, response.text))
        transcripts.add(repr(transcript))
    assert len(image_metadata) == len(transcripts) == 1


def test_each_reader_sees_every_image_in_different_order(create_study, serve_study):
    served = serve_study(create_study(design="three-way", per_class=4))
    first, second = (served.answer_screens(served.enroll_reader()) for _ in range(2))
    assert first != second
    assert set(first) == set(second) == set(served.study.items)


@pytest.mark.parametrize("design", ["binary", "grid"])
def test_screen_position_does_not_predict_class(create_study, design):
    study = ReaderStudy.open(create_study(design=design, per_class=9, attention_check=False))
    rng = np.random.default_rng(0)
    real_ids = [item.id for item in study.items if item.truth == "real"]
    is_real = np.array([np.isin(study.sample_screens(rng), real_ids).ravel() for _ in range(2000)])
    assert is_real.mean(axis=0) == pytest.approx(0.5, abs=0.04)
    assert (is_real[:, 1:] == is_real[:, :-1]).mean() == pytest.approx(8 / 17, abs=0.01)  # as in a random permutation


@pytest.mark.parametrize(
    ("overrides", "expected_status"),
    [
        ({"screen": 1}, 409),
        ({"screen": 10**30}, 409),
        ({"answers": []}, 422),
        ({"answers": ["pseudosynthetic"]}, 422),
        ({"confidence": 6}, 422),
        ({"confidence": None}, 422),
        ({"ratings": {"texture": 1}}, 422),
        ({"note": "not part of this study"}, 422),
        ({"note": "x" * 20_000}, 413),
    ],
)
def test_invalid_answer_is_rejected(create_study, serve_study, overrides, expected_status):
    served = serve_study(create_study(confidence=True))
    link = served.enroll_reader()
    answer = {"screen": 0, "answers": ["real"], "confidence": 3} | overrides
    assert served.client.post(f"{link}/answer", json=answer).status_code == expected_status
    assert served.get_state(link)["screen"] == 0


def test_malformed_json_is_rejected(create_study, serve_study):
    served = serve_study(create_study())
    assert served.client.post(f"{served.enroll_reader()}/answer", content=b"\xff{").status_code == 422


def test_enrollment_requires_consent_and_listed_values(create_study, serve_study):
    served = serve_study(create_study())
    enrollment = {"consent": True, "role": "Nurse", "experience": "Over 10 years"}
    for overrides in ({"consent": False}, {"role": "free text"}, {"name": "free text"}, {"token": "short"}):
        assert served.client.post(served.secrets.invitation_path, json=enrollment | overrides).status_code == 422
    assert "0 started" in served.get_organizer_page()


def test_analyze_reports_damaged_database(create_study):
    directory = create_study()
    with open_application(directory):
        pass
    content = (directory / "answers.sqlite").read_bytes()
    (directory / "answers.sqlite").write_bytes(content[:4096].ljust(len(content), b"\xff"))
    with pytest.raises(InputError, match=r"answers\.sqlite is damaged"):
        analyze(directory)


def test_study_rejects_second_server(create_study, serve_study):
    served = serve_study(create_study())
    with pytest.raises(InputError, match="already being served"):
        serve_study(served.directory)


def test_analyze_rejects_newer_database(create_study):
    directory = create_study()
    with closing(sqlite3.connect(directory / "answers.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="format version 3"):
        analyze(directory)


def test_server_rejects_newer_secrets_file(create_study, serve_study):
    directory = create_study()
    (directory / "secrets.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"secrets\.json has format version 99"):
        serve_study(directory)


def test_serve_rejects_running_event_loop(tmp_path):
    async def run_notebook_cell():
        serve(tmp_path)

    # Playwright may have left an event loop running in this thread.
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="in a terminal"):
        pool.submit(asyncio.run, run_notebook_cell()).result()


@pytest.mark.slow
def test_confirmed_answers_survive_sigkill(create_study):
    directory = create_study(per_class=12, notes=True)
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "readers_load.py"))
    result = benchmark["measure_load"](directory, reader_count=200, answers_per_reader=3, pause=0)
    assert result["confirmed"] >= 600
    assert (result["lost_after_kill"], result["stored_twice"]) == (0, 0)
    assert analyze(directory, include_unfinished=True).answers >= result["confirmed"]


def test_full_disk_confirms_no_answer(create_study, serve_study, limit_file_size):
    served = serve_study(create_study())
    link = served.enroll_reader()
    served.answer_screens(link, stop=2)
    with limit_file_size(0):
        response = served.client.post(f"{link}/answer", json={"screen": 2, "answers": ["real"]})
    assert response.status_code == 503
    assert len(served.answer_screens(link)) == 4


@pytest.mark.slow
def test_serve_and_analyze_do_not_import_torch(tmp_path, create_study, serve_study):
    served = serve_study(create_study())
    served.answer_screens(served.enroll_reader())
    directory = shutil.copytree(served.directory, tmp_path / "copy")
    subprocess.run([sys.executable, "-c", IMPORT_CHECK_SCRIPT, directory, served.secrets.organizer_path], check=True)
