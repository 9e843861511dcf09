"""The realism and privacy verdicts, on variations of the audit that release 0.1.0 stored."""

import json
import tarfile
from pathlib import Path

import pytest

from endosynth.auditing.results import Audit, AuditMeasurements
from endosynth.io.records import parse_record
from endosynth.schema import deep_merge

ARCHIVE = Path(__file__).parents[1] / "stored" / "0.1.0.tar.xz"


def make_estimate(low, high):
    return {"value": (low + high) / 2, "low": low, "high": high}


REALISTIC = {
    "realism": {"scores": {"kid": make_estimate(0, 10)}, "floor": {"kid": make_estimate(-5, 5)}},
    "detector": {"auc": make_estimate(0.4, 0.9)},
    "consistency": {"mask": {"shuffled": False}, "label": {"shuffled": False}},
}
WITH_COPY = {"passed": False, "verdicts": {"copy": 1}}


@pytest.fixture(scope="module")
def realistic_v1():
    with tarfile.open(ARCHIVE) as archive:
        member = next(member for member in archive if member.name.endswith("run/audit/audit.json"))
        return deep_merge(json.load(archive.extractfile(member)), REALISTIC)


def decide_verdicts(content_v1):
    """Decide the verdicts from the measurements, and check that migration restores the same ones."""
    migrated = parse_record(content_v1, Audit, Path("audit.json"))
    measurements = AuditMeasurements(**{name: getattr(migrated, name) for name in AuditMeasurements.model_fields})
    decided = Audit.from_measurements(measurements)
    assert decided == migrated
    return decided


@pytest.mark.parametrize(
    ("changes", "verdict", "sentence"),
    [
        ({}, "realistic", "within 25 of the real baseline"),
        ({"realism": {"scores": {"kid": make_estimate(6, 10)}}}, "distinguishable", "differ measurably"),
        ({"detector": {"auc": make_estimate(0.8, 0.9)}}, "distinguishable", "AUC of 0.85"),
        ({"realism": {"scores": {"kid": make_estimate(0, 21)}}}, "inconclusive", "too wide"),
        ({"faults": {"cast": True}}, "defective", "color cast"),
        ({"faults": {"counts": {"blank": 1}}}, "defective", "2 of them are faulty: blank, noise"),
        ({"consistency": {"mask": {"shuffled": True}}}, "defective", "shuffled masks"),
        ({"with_real_pixels": 1}, "biased-by-real-pixels", "real pixels bias"),
        (WITH_COPY | {"with_real_pixels": 1}, "biased-by-copies", "copies bias"),
    ],
)
def test_decide_realism_follows_measurements(realistic_v1, changes, verdict, sentence):
    audit = decide_verdicts(deep_merge(realistic_v1, changes))
    assert audit.realism_verdict == verdict
    assert sentence in str(audit)


def test_decide_realism_needs_scores(realistic_v1):
    audit = decide_verdicts(realistic_v1 | {"realism": None})
    assert audit.realism_verdict == "too-few-images"
    assert "Too few images" in str(audit)


@pytest.mark.parametrize(
    ("changes", "verdict", "sentence"),
    [
        ({}, "no-copies-found", "No copy was found."),
        ({"closeness": {"closer": True}}, "closer-to-training", "memorization"),
        ({"with_real_pixels": 2, "closeness": {"closer": True}}, "contains-real-pixels", "2 contain real pixels"),
        ({"unsearched": 3, "with_real_pixels": 2}, "training-frames-missing", "3 other frames"),
        (WITH_COPY | {"unsearched": 3}, "copies-found", "1 of them copies a real frame"),
    ],
)
def test_decide_privacy_reports_most_serious_finding(realistic_v1, changes, verdict, sentence):
    audit = decide_verdicts(deep_merge(realistic_v1, changes))
    assert audit.privacy_verdict == verdict
    assert sentence in str(audit)
