import pytest

from endosynth import InputError
from endosynth.data.dataset import DatasetInfo
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.migration.keys import rename_keys
from endosynth.schema import FrozenModel


class ExampleRecord(FrozenModel):
    format_version: int = FORMAT_VERSION
    max_count: int

    @classmethod
    def migrate_v1(cls, content):
        return rename_keys(content, {"most": "max_count"})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record.json"


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 99, "new": 1}', "Upgrade"), ("{", "not valid JSON"), ('{"color": 1}', "color")],
)
def test_read_record_reports_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_record(path, DatasetInfo)


@pytest.mark.parametrize("text", ['{"format_version": 1, "most": 3}', '{"most": 3}'])
def test_read_record_migrates_version_1_in_memory(path, text):
    path.write_text(text)
    assert read_record(path, ExampleRecord) == ExampleRecord(max_count=3)
    assert path.read_text() == text


def test_read_record_does_not_migrate_current_version(path):
    path.write_text('{"format_version": 2, "most": 3}')
    with pytest.raises(InputError, match="most: Unknown key"):
        read_record(path, ExampleRecord)


def test_write_record_does_not_overwrite_newer_version(path):
    path.write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        write_record(path, ExampleRecord(max_count=3))
    assert path.read_text() == '{"format_version": 99}'
