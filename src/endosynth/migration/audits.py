"""Format version 1 to 2: `audit.json`, the verdicts in `images.csv`, and the stored pages in `pages/`."""

from typing import Any

from endosynth.migration.downstream import migrate_comparison
from endosynth.migration.keys import rename_keys

_VERDICTS = {"off-label": "label-mismatch"}
_AUDIT_KEYS = {"unsearched": "unsearched_training_frames", "masks_by_judge": "masks_from_evaluator_features"}
_COPY_CHECK_KEYS = {
    "unseen_images": "validation_images",
    "unseen_median": "validation_median_similarity",
    "unseen_highest": "validation_max_similarity",
    "median": "median_similarity",
    "highest": "max_similarity",
}
_CLOSENESS_KEYS = {
    "unseen_groups": "validation_groups",
    "nearer_training": "training_neighbor_fraction",
    "expected": "expected_fraction",
}
_ENCODER_SPECS = {"timm/local-dir:FOLDER": "timm/local-dir:DIRECTORY"}
_GENERATION_MODES = {"draw": "sample", "repaint": "inpaint", "derive": "transform"}

# Version 1 did not store the realism and privacy verdicts. A migrated audit keeps the ones that its report displayed,
# so these are the thresholds of version 1 and must not follow later changes in `auditing.results`.
_V1_KID_MARGIN = 25
_V1_MAX_DETECTOR_AUC = 0.75
_V1_MAX_FAULTY_FRACTION = 0.1


def migrate_image_verdict(verdict: str) -> str:
    """Migrate one lowercase value of the `verdict` column of `images.csv`."""
    return _VERDICTS.get(verdict, verdict)


def migrate_audit(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of `audit.json`. Malformed content is returned unchanged, for validation to reject."""
    try:
        audit = rename_keys(content, _AUDIT_KEYS)
        audit["verdicts"] = rename_keys(audit["verdicts"], _VERDICTS)
        audit["copies"] = rename_keys(audit["copies"], _COPY_CHECK_KEYS)
        audit["adherence"] = [rename_keys(entry, {"judge": "evaluator"}) for entry in audit["adherence"]]
        if audit["closeness"]:
            audit["closeness"] = rename_keys(audit["closeness"], _CLOSENESS_KEYS)
        audit.setdefault("kid_margin", _V1_KID_MARGIN)
        audit.setdefault("set_defects", _restore_set_defects(audit))
        audit.setdefault("realism_verdict", _restore_realism_verdict(audit))
        audit.setdefault("privacy_verdict", _restore_privacy_verdict(audit))
    except (AttributeError, KeyError, TypeError):
        return content
    return audit | {"format_version": 2}


def migrate_audit_job(job: dict[str, Any]) -> dict[str, Any]:
    """Migrate the job file of an audit directory, in which a placeholder stands for a local model's path."""
    if "encoders" not in job:
        return job
    return job | {"encoders": [_ENCODER_SPECS.get(spec, spec) for spec in job["encoders"]]}


def migrate_report_page(page: dict[str, Any]) -> dict[str, Any]:
    """Migrate `pages/report.json`. The content of version 1 is not redacted: the caller must redact it."""
    content = dict(page["content"], command=page["command"])
    if content.get("audit"):
        content["audit"] = migrate_audit(content["audit"])
    if content.get("results"):
        content["results"] = migrate_comparison(content["results"])
    if content.get("generator"):
        generator = rename_keys(content["generator"], {"way": "mode"})
        generator["mode"] = _GENERATION_MODES.get(generator["mode"], generator["mode"])
        content["generator"] = generator
    return {"content": content, "galleries": page["sheets"]}


def migrate_private_page(page: dict[str, Any]) -> dict[str, Any]:
    """Migrate `pages/private.json`, of which version 2 keeps only the galleries."""
    galleries = rename_keys(page["sheets"], {"off_label": "label_mismatch"})
    if "pairs" in galleries:
        galleries["pairs"] = [pair | {"caption": _migrate_caption(pair["caption"])} for pair in galleries["pairs"]]
    return {"galleries": galleries}


def _migrate_caption(caption: str) -> str:
    """Migrate the caption of a nearest pair: "VERDICT · likeness 0.21 · FILE NAMES"."""
    verdict, _, remainder = caption.partition(" · likeness ")
    return f"{migrate_image_verdict(verdict)} · similarity {remainder}" if remainder else caption


def _restore_set_defects(audit: dict[str, Any]) -> list[str]:
    defects = []
    if sum(audit["faults"]["counts"].values()) > _V1_MAX_FAULTY_FRACTION * audit["images"]:
        defects.append("faulty-images")
    if audit["faults"]["cast"]:
        defects.append("color-cast")
    return defects + [f"shuffled-{kind}s" for kind, summary in audit["consistency"].items() if summary["shuffled"]]


def _restore_realism_verdict(audit: dict[str, Any]) -> str:
    if audit["realism"] is None:
        return "too-few-images"
    if not audit["passed"]:
        return "biased-by-copies"
    if audit["with_real_pixels"]:
        return "biased-by-real-pixels"
    if audit["set_defects"]:
        return "defective"
    kid = audit["realism"]["scores"]["kid"]
    baseline = audit["realism"]["floor"]["kid"]
    is_detected = audit["detector"] and audit["detector"]["auc"]["low"] > _V1_MAX_DETECTOR_AUC
    if kid["low"] > baseline["high"] or is_detected:
        return "distinguishable"
    return "inconclusive" if kid["high"] - baseline["low"] > _V1_KID_MARGIN else "realistic"


def _restore_privacy_verdict(audit: dict[str, Any]) -> str:
    if audit["verdicts"]["copy"]:
        return "copies-found"
    if audit["unsearched_training_frames"]:
        return "training-frames-missing"
    if audit["with_real_pixels"]:
        return "contains-real-pixels"
    if audit["closeness"] and audit["closeness"]["closer"]:
        return "closer-to-training"
    return "no-copies-found"
