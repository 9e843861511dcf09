"""Lookup of the audit of a generated dataset, running a new audit if there is none."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from endosynth.auditing.audit import audit, compute_real_digest
from endosynth.auditing.results import AUDIT_FILE, Audit
from endosynth.auditing.verdicts import IMAGES_FILE, ImageVerdict, read_image_verdicts
from endosynth.data.dataset import Dataset, is_dataset
from endosynth.data.provenance import GenerateProvenance
from endosynth.errors import InputError
from endosynth.io.atomic import hash_bytes
from endosynth.io.file_tree import FileTree
from endosynth.io.records import read_record
from endosynth.io.run_directory import RunDirectory
from endosynth.io.spreadsheets import read_sheet
from endosynth.migration.exports import serialize_v1_verdicts
from endosynth.preparation.opening import open_real_dataset

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditedDataset:
    dataset: Dataset  # the images as they were audited: cleaned, and with any watermark removed
    verdicts: list[ImageVerdict]  # one per row of `dataset`
    audit: Audit
    audit_directory: Path

    def compute_verdicts_digest(self) -> str:
        return hash_bytes(json.dumps([asdict(verdict) for verdict in self.verdicts]).encode())

    def migrate_v1_job(self, job: dict[str, Any]) -> dict[str, Any]:
        """Convert the "verdicts" digest of a version 1 export job, provided that the verdicts have not changed."""
        sheet = read_sheet(self.audit_directory / IMAGES_FILE, lambda name: name == "verdict")
        if sheet is None:
            return job
        v1_text = serialize_v1_verdicts(sheet.header, [cells for _, cells in sheet.rows])
        if job.get("verdicts") != hash_bytes(v1_text.encode()):
            return job
        return job | {"verdicts": self.compute_verdicts_digest()}


def find_or_run_audit(
    images_path: Path, *, real_path: Path | None, audit_directory: Path | None, temporary_directory: Path, seed: int
) -> AuditedDataset:
    """Return the images with their audit.

    If neither `real_path` nor `audit_directory` is given, the sibling directories of `images_path` are searched first.
    If there is no audit yet, one is written to `audit_directory`, or else to `temporary_directory`.
    """
    if is_dataset(images_path):
        digest = Dataset.open(images_path).compute_digest()
    else:
        digest = FileTree.scan_generated(images_path).compute_digest()
    if not real_path and not audit_directory:
        audited = _find_sibling_audit(images_path, digest)
        if audited:
            logger.info("Using the audit in %s", audited.audit_directory)
            return audited

    audit_directory = audit_directory or temporary_directory
    if not (audit_directory / AUDIT_FILE).exists():
        audit(images_path, real_path or _find_training_data(images_path), audit_directory, seed=seed)
    elif real_path:
        _check_real_data_matches(audit_directory, real_path, temporary_directory)
    audited = _load_matching_audit(audit_directory, images_path, digest)
    if audited is None:
        raise InputError(
            f"{audit_directory} is the audit of other images, or the images have changed since. "
            f"Audit {images_path} again."
        )
    return audited


def _find_sibling_audit(images_path: Path, digest: str) -> AuditedDataset | None:
    matches = []
    for audit_file in sorted(images_path.resolve().parent.glob(f"*/{AUDIT_FILE}")):
        with suppress(InputError, OSError):  # an unrelated file with the same name
            audited = _load_matching_audit(audit_file.parent, images_path, digest)
            if audited:
                matches.append(audited)
    if len({audited.audit.digests["real"] for audited in matches}) > 1:
        raise InputError(f"{images_path} has audits against different real data. Select one with --audit.")
    return matches[0] if matches else None


def _find_training_data(images_path: Path) -> Path:
    """Return the real dataset that `generate` recorded as the training data of the generator."""
    provenance = Dataset.open(images_path).info.made_by if is_dataset(images_path) else None
    if isinstance(provenance, GenerateProvenance) and provenance.data and is_dataset(images_path / provenance.data):
        return images_path / provenance.data
    raise InputError(
        f"{images_path} has not been audited. Pass the real images that its generator was trained on with --real, or "
        "the directory of its audit with --audit."
    )


def _check_real_data_matches(audit_directory: Path, real_path: Path, temporary_directory: Path) -> None:
    result = read_record(audit_directory / AUDIT_FILE, Audit)
    real = open_real_dataset(real_path, RunDirectory(temporary_directory).data, result.options.seed)
    if result.digests["real"] != compute_real_digest(real):
        raise InputError(
            f"{audit_directory} is an audit against other real data than {real_path}. "
            "Pass a new directory to --audit, or omit --real."
        )


def _load_matching_audit(audit_directory: Path, images_path: Path, digest: str) -> AuditedDataset | None:
    """Return None unless the audit is of the images at `images_path`, whose current digest is `digest`."""
    result = read_record(audit_directory / AUDIT_FILE, Audit)
    converted_path = RunDirectory(audit_directory).synthetic
    if is_dataset(converted_path):  # the audit had to convert its input, and kept the converted copy
        dataset = Dataset.open(converted_path)
        if dataset.info.made_by.input_digest != digest or dataset.compute_digest() != result.digests["images"]:
            return None
    elif is_dataset(images_path) and result.digests["images"] == digest:
        dataset = Dataset.open(images_path)
    else:
        return None
    return AuditedDataset(
        dataset=dataset,
        verdicts=read_image_verdicts(audit_directory, dataset),
        audit=result,
        audit_directory=audit_directory,
    )
