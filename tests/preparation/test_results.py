import tarfile
from pathlib import Path

from endosynth.io.records import FORMAT_VERSION, read_record
from endosynth.preparation.results import PreparationSummary

RELEASE_ARCHIVE = Path(__file__).parents[1] / "stored" / "0.1.0.tar.xz"


def test_preparation_summary_migrates_version_1(tmp_path):
    with tarfile.open(RELEASE_ARCHIVE) as archive:
        member = next(member for member in archive if member.name.endswith("/prepare.json"))
        (tmp_path / "prepare.json").write_bytes(archive.extractfile(member).read())
    summary = read_record(tmp_path / "prepare.json", PreparationSummary)
    assert summary.format_version == FORMAT_VERSION
    assert summary.input_frame_count == 40
    assert summary.largest_group_size == 2
    assert summary.lesion_size_histograms["val"] == (0, 0, 0, 1, 1, 0, 0)
    assert not summary.shortcut_check.predicts_label
