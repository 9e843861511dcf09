"""The wording of the realism and privacy verdicts of an audit."""

from typing import NamedTuple

from endosynth.report.text.formatting import JsonObject, format_estimate


class Conclusion(NamedTuple):
    """The answer to one of the study's questions, as the cards at the top of a report display it."""

    question: str
    status: str  # a CSS class: "good", "bad", "unsure", or empty if the question was not tested
    headline: str
    detail: str


_REALISM_QUESTION = "Are they realistic?"
_PRIVACY_QUESTION = "Do they expose a patient?"

_BIAS_HEADLINES = {
    "biased-by-copies": "Inconclusive: copies bias the score.",
    "biased-by-real-pixels": "Inconclusive: real pixels bias the score.",
}
_DEFECT_SENTENCES = {
    "color-cast": "The set has a color cast.",
    "shuffled-masks": "Their masks match them no better than shuffled masks do.",
    "shuffled-boxes": "Their boxes match them no better than shuffled boxes do.",
    "shuffled-labels": "Their labels match them no better than shuffled labels do.",
    "shuffled-triplets": "Their triplets match them no better than shuffled triplets do.",
}


def describe_realism(audit: JsonObject) -> Conclusion:
    """Put the `realism_verdict` of an audit into words."""
    verdict = audit["realism_verdict"]
    if verdict == "too-few-images":
        return Conclusion(_REALISM_QUESTION, "unsure", "Too few images to score.", "Each set needs at least five.")

    kid = format_estimate(audit["realism"]["scores"]["kid"], "z.1f")
    baseline_kid = format_estimate(audit["realism"]["floor"]["kid"], "z.1f")
    detail = (
        f"Their distance from the test frames (KID) is {kid}. "
        f"The baseline, from an equal number of real frames, is {baseline_kid}. Lower is better."
    )
    if verdict in _BIAS_HEADLINES:
        return Conclusion(_REALISM_QUESTION, "unsure", _BIAS_HEADLINES[verdict], detail)
    if verdict == "defective":
        headline, *other_defects = (_describe_defect(defect, audit) for defect in audit["set_defects"])
        return Conclusion(_REALISM_QUESTION, "bad", headline, " ".join([*other_defects, detail]))

    if audit["detector"]:
        auc = format_estimate(audit["detector"]["auc"], ".2f")
        detail += f" A classifier separates them from real frames with an AUC of {auc}."
    status, headline = {
        "distinguishable": ("unsure", "They differ measurably from real frames."),
        "inconclusive": ("unsure", "Inconclusive: the confidence intervals are too wide."),
        "realistic": ("good", f"Their KID is within {audit['kid_margin']:g} of the real baseline."),
    }[verdict]
    return Conclusion(_REALISM_QUESTION, status, headline, detail)


def describe_privacy(audit: JsonObject) -> Conclusion:
    """Put the `privacy_verdict` of an audit into words."""
    status = "unsure"
    match audit["privacy_verdict"]:
        case "copies-found":
            copy_count = audit["verdicts"]["copy"]
            status = "bad"
            headline = f"Yes: {copy_count:,} of them {'copies' if copy_count == 1 else 'copy'} a real frame."
            detail = "The audit failed. An export excludes the copies."
        case "training-frames-missing":
            headline = "Inconclusive: training frames are missing."
            detail = (
                f"Their generator was trained on {audit['unsearched_training_frames']:,} other frames. "
                "Audit the images against those frames."
            )
        case "contains-real-pixels":
            headline = f"{audit['with_real_pixels']:,} contain real pixels by design."
            detail = "None is an undeclared copy. They may be used for training, but not shared."
        case "closer-to-training":
            headline = "No copy was found, but the set shows memorization."
            detail = "As a set, they are closer to the training frames than to the validation frames."
        case "no-copies-found":
            status = "good"
            headline = "No copy was found."
            detail = "This is evidence, not a guarantee."
        case verdict:
            raise ValueError(f"Unknown privacy_verdict {verdict!r}.")
    scope = f"Each of {audit['images']:,} images was checked against {audit['copies']['real_images']:,} real frames."
    return Conclusion(_PRIVACY_QUESTION, status, headline, f"{scope} {detail}")


def _describe_defect(defect: str, audit: JsonObject) -> str:
    if defect != "faulty-images":
        return _DEFECT_SENTENCES[defect]
    counts = audit["faults"]["counts"]
    fault_names = ", ".join(name for name, count in counts.items() if count)
    return f"{sum(counts.values()):,} of them are faulty: {fault_names}."
