"""Reading the audit and the pages that release 0.1.0 stored."""

import json
import shutil
from pathlib import Path

import pytest

from endosynth.auditing.audit import audit_dataset
from endosynth.auditing.results import Audit
from endosynth.auditing.verdicts import read_image_verdicts
from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.io.records import read_record
from endosynth.report.study_page import read_galleries, render_stored_report

ARCHIVE = Path(__file__).parents[1] / "stored" / "0.1.0.tar.xz"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(ARCHIVE, directory, filter="data")
    (directory / "run" / "readers.json").unlink()
    return directory / "run"


def test_migrated_audit_has_verdicts(run):
    audit = read_record(run / "audit" / "audit.json", Audit).model_dump(mode="json")
    assert audit["verdicts"] == {"keep": 1, "derived": 0, "label-mismatch": 10, "faulty": 1, "copy": 0}
    assert (audit["realism_verdict"], audit["privacy_verdict"]) == ("defective", "no-copies-found")
    assert audit["set_defects"] == ["shuffled-masks", "shuffled-labels"]


def test_malformed_version_1_audit_is_input_error(run, tmp_path):
    content = json.loads((run / "audit" / "audit.json").read_text())
    (tmp_path / "audit.json").write_text(json.dumps(content | {"copies": 3}))
    with pytest.raises(InputError, match=r"audit\.json"):
        read_record(tmp_path / "audit.json", Audit)


def test_migrated_image_verdicts_use_label_mismatch(run):
    verdicts = read_image_verdicts(run / "audit", Dataset.open(run / "synthetic"))
    assert [image.verdict for image in verdicts].count("label-mismatch") == 10


def test_audit_dataset_reuses_version_1_audit_without_rewriting(run):
    path = run / "audit" / "audit.json"
    stored = path.read_bytes()
    output = audit_dataset(Dataset.open(run / "synthetic"), Dataset.open(run / "data"), run / "audit")
    assert output.result == read_record(path, Audit)
    assert path.read_bytes() == stored


@pytest.mark.parametrize("subdirectory", ["audit", pytest.param(".", marks=pytest.mark.slow)])
def test_migrated_report_is_redacted_and_uses_label_mismatch(run, subdirectory):
    report = render_stored_report(run / subdirectory)
    assert "<td>label-mismatch</td><td>10</td>" in report
    assert "<td>Class 2</td>" in report
    assert "off-label" not in report
    assert "polyp" not in report


def test_migrated_private_galleries_use_label_mismatch(run):
    _, galleries = read_galleries(run / "audit")
    assert len(galleries["label_mismatch"]) == 10
    assert galleries["pairs"][0]["caption"].startswith("label-mismatch · similarity 0.21")
