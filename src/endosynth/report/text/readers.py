"""The wording of a reader study's verdict. `results` is a `ReaderResults` as a JSON object."""

from endosynth.report.text.conclusions import Conclusion
from endosynth.report.text.formatting import JsonObject, format_estimate

READER_QUESTION = "Can a clinician tell?"

_STATUS_AND_HEADLINE = {
    "distinguishable": ("bad", "Readers can tell."),
    "barely distinguishable": ("good", "Readers can barely tell."),
    "indistinguishable": ("good", "Readers cannot tell."),
    "inconclusive": ("unsure", "Too little evidence to say."),
}


def describe_reader_study(results: JsonObject) -> Conclusion:
    endpoint = results["headline"]
    status, headline = _STATUS_AND_HEADLINE[endpoint["verdict"]]
    accuracy = endpoint["balanced_accuracy"]
    if accuracy is None:
        detail = "A verdict needs at least two real and two generated images."
        return Conclusion(READER_QUESTION, status, headline, detail)

    subject = "One reader" if endpoint["readers"] == 1 else f"{endpoint['readers']} readers"
    sentences = [
        f"{subject} told real from {endpoint['against']} on {endpoint['images']} images with a balanced accuracy of "
        f"{accuracy['value']:.1%} (95% CI {accuracy['low']:.1%} to {accuracy['high']:.1%}); guessing gives 50%."
    ]
    margin = f"{100 * endpoint['margin']:g} points"
    if status == "good":
        sentences.append(f"An equivalence test puts it within {margin} of guessing.")
    elif status == "unsure":
        sentences.append(f"That shows neither a difference nor that readers are within {margin} of guessing.")
    elif accuracy["value"] < 0.5:
        sentences.append("They called generated images real more often than real ones, so the two do look different.")

    # The mean over generators can hide one whose images are easy to recognize.
    verdicts = {
        scores["name"]: scores["headline"]["verdict"]
        for scores in results["by_generator"]
        if scores["headline"]["against"] == endpoint["against"]
    }
    if len(set(verdicts.values())) > 1:
        listing = "; ".join(f"{name} is {verdict}" for name, verdict in verdicts.items())
        sentences.append(f"By generator: {listing}.")
    if status != "bad" and "distinguishable" in verdicts.values():
        status = "unsure"
        headline = "It depends on the generator."
    return Conclusion(READER_QUESTION, status, headline, " ".join(sentences))


def format_reader_summary(results: JsonObject) -> str:
    """Return the verdict, the main statistics and the caveats as lines of text."""
    conclusion = describe_reader_study(results)
    statistics = [
        ("Accuracy", results["accuracy"], ".1%"),
        ("Sensitivity", results["sensitivity"], ".1%"),
        ("Specificity", results["specificity"], ".1%"),
        ("Precision", results["precision"], ".1%"),
        ("False-positive rate", results["false_positive_rate"], ".1%"),
        ("Fleiss' kappa", results["fleiss_kappa"], ".2f"),
        ("ICC(2,1)", results["icc"].get("2,1"), ".2f"),
    ]
    lines = [
        f"{conclusion.headline} {conclusion.detail}",
        f"All {results['answers']} answers, with real as the positive class:",
    ]
    for name, estimate, format_spec in statistics:
        value = format_estimate(estimate, format_spec) if estimate else "not defined"
        lines.append(f"  {name:<20} {value}")
    return "\n".join(lines + results["caveats"])
