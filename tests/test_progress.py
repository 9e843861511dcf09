import logging

import pytest

from endosynth.progress import Listener, default_listener, format_count, listening

logger = logging.getLogger("endosynth.example")


class RecordingListener(Listener):
    def __init__(self):
        self.messages = []

    def show_message(self, message):
        self.messages.append(message)


def test_listening_forwards_only_records_logged_within_block():
    listener = RecordingListener()
    with listening(listener):
        logger.debug("hidden")
        logger.info("%d frames", 3)
    logger.warning("too late")
    assert listener.messages == ["3 frames"]


def test_default_listener_prints_to_standard_error(capsys):
    with default_listener():
        logger.info("Reading frames")
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.strip() == "Reading frames"


def test_default_listener_keeps_active_listener(capsys):
    with listening(Listener()), default_listener():
        logger.warning("Reading frames")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("count", "expected"), [(0, "0 files"), (1, "1 file"), (1200, "1,200 files")])
def test_format_count_pluralizes_noun(count, expected):
    assert format_count(count, "file") == expected
