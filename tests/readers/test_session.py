"""Retries, undo and time limits, as the server sees them."""

import time

import pytest

from endosynth.readers import analyze


@pytest.fixture
def open_session(create_study, serve_study):
    """A function that enrolls a reader, and returns the served study and a function that posts to the reader's link."""

    def enroll_reader(**options):
        served = serve_study(create_study(**options))
        served.link = served.enroll_reader()
        return served, lambda action, **body: served.client.post(f"{served.link}/{action}", json=body)

    return enroll_reader


def test_repeated_answer_is_stored_once(open_session):
    _, post = open_session()
    assert [post("answer", screen=0, answers=["real"], seconds=seconds).json()["screen"] for seconds in (1, 2)] == [
        1,
        1,
    ]


def test_conflicting_answer_is_rejected_and_shown_to_organizer(open_session):
    served, post = open_session()
    post("answer", screen=0, answers=["real"])
    assert post("answer", screen=0, answers=["synthetic"]).status_code == 409
    assert "second tab or device: 1" in served.get_organizer_page()


def test_undo_is_limited_to_one_answer(open_session):
    served, post = open_session()
    served.answer_screens(served.link, stop=3)
    assert post("undo", screen=2, revision=0).json()["screen"] == 2
    assert post("undo", screen=1, revision=1).status_code == 409


def test_repeated_undo_is_idempotent(open_session):
    served, post = open_session()
    served.answer_screens(served.link, stop=3)
    assert [post("undo", screen=2, revision=0).json()["screen"] for _ in range(2)] == [2, 2]


def test_delayed_answer_does_not_reverse_undo(open_session):
    served, post = open_session()
    post("answer", screen=0, answers=["real"], revision=0)
    post("undo", screen=0, revision=0)
    assert post("answer", screen=0, answers=["real"], revision=0).status_code == 409
    assert served.get_state(served.link)["screen"] == 0


def test_delayed_undo_does_not_withdraw_corrected_answer(open_session):
    served, post = open_session()
    post("answer", screen=0, answers=["real"], revision=0)
    post("undo", screen=0, revision=0)
    post("answer", screen=0, answers=["synthetic"], revision=1)
    assert post("undo", screen=0, revision=0).status_code == 409
    assert served.get_state(served.link)["screen"] == 1


def test_undo_corrects_failed_attention_check(open_session):
    served, post = open_session(attention_check=True)
    for screen in range(8):
        (item,) = served.get_items(served.link, screen)
        if item.is_attention_check:
            state = post("answer", screen=screen, answers=["real" if item.truth != "real" else "synthetic"]).json()
            post("undo", screen=screen, revision=state["revision"])
        post("answer", screen=screen, answers=[item.truth])
    assert analyze(served.directory).correct == 6


def test_time_limit_runs_out_after_confirmed_display(open_session, monkeypatch):
    served, post = open_session(time_limit=5)
    for now, expected_seconds, expected_status in [(100, 5, 200), (103, 2, 200), (106, 0, 404)]:
        monkeypatch.setattr(time, "time", lambda now=now: now)
        assert post("reveal", screen=0).json()["seconds_left"] == expected_seconds
        post("displayed", screen=0)
        assert served.client.get(f"{served.link}/image/0/0").status_code == expected_status


def test_answer_to_undisplayed_timed_screen_is_excluded(open_session):
    served, post = open_session(time_limit=5)
    for screen in range(6):
        post("reveal", screen=screen)
        post("answer", screen=screen, answers=["real"], displayed=screen != 2)
    results = analyze(served.directory)
    assert results.answers == 5
    assert "Timed screens excluded because their display was not confirmed: 1." in results.caveats
