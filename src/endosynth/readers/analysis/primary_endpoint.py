"""The primary endpoint of a reader study: the balanced accuracy of telling real from generated images."""

import numpy as np
import pandas as pd

from endosynth.readers.analysis.results import PrimaryEndpoint, ReaderVerdict
from endosynth.stats.reader_precision import CrossedMean, estimate_crossed_mean

CHANCE_ACCURACY = 0.5
SIGNIFICANCE_LEVEL = 0.05
_MIN_CONSTANT_ANSWERS = 10  # a reader who guesses gives this many equal answers with probability 0.002


def compute_primary_endpoint(answers: pd.DataFrame, margin: float) -> PrimaryEndpoint:
    """Compare real with synthetic images. Pseudosynthetic images are used only if there are no synthetic ones."""
    generated_class, rows = select_primary_rows(answers)
    is_called_real = rows["answer"] == "real"
    is_correct = is_called_real == (rows["truth"] == "real")
    accuracy = estimate_balanced_mean(rows, is_correct) if rows["truth"].nunique() == 2 else None
    reader_count = rows["reader"].nunique()

    p_different = None
    p_equivalent = None
    if accuracy is not None:
        p_different = accuracy.compute_difference_p_value(CHANCE_ACCURACY)
        # Equivalence needs at least two readers whose answers vary.
        if reader_count - count_constant_readers(rows) > 1 and is_called_real.nunique() > 1:
            p_equivalent = accuracy.compute_equivalence_p_value(CHANCE_ACCURACY, margin)
    return PrimaryEndpoint(
        verdict=_decide_verdict(p_different, p_equivalent),
        against=generated_class,
        balanced_accuracy=accuracy.compute_interval() if accuracy else None,
        margin=margin,
        p_different=p_different,
        p_equivalent=p_equivalent,
        readers=reader_count,
        images=rows["image"].nunique(),
    )


def select_primary_rows(answers: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Return the class that the primary endpoint compares with the real class, and the rows of these two classes."""
    generated_classes = set(answers["truth"]) - {"real"}
    generated_class = "pseudosynthetic" if generated_classes == {"pseudosynthetic"} else "synthetic"
    return generated_class, answers[answers["truth"].isin(["real", generated_class])]


def count_constant_readers(answers: pd.DataFrame) -> int:
    """Count the readers who called every image real, or none, in at least `_MIN_CONSTANT_ANSWERS` answers.

    Their balanced accuracy is always exactly 0.5.
    """
    calls_by_reader = (answers["answer"] == "real").groupby(answers["reader"])
    is_constant = calls_by_reader.nunique() == 1
    has_enough_answers = calls_by_reader.size() >= _MIN_CONSTANT_ANSWERS
    return int((is_constant & has_enough_answers).sum())


def estimate_balanced_mean(rows: pd.DataFrame, values: pd.Series, *, by_class: bool = True) -> CrossedMean | None:
    """Estimate the mean of `values`, weighting the classes equally, or all rows equally if `by_class` is false.

    The variance is clustered on readers and on either images or patients, whichever gives the wider interval.
    """
    patient_keys = "patient " + rows["patient"]
    image_keys = "image " + rows["image"]
    patients = patient_keys.where(rows["patient"] != "", image_keys)  # an image without a patient is its own cluster
    reader_ids, _ = pd.factorize(rows["reader"])
    class_ids = pd.factorize(rows["truth"])[0] if by_class else np.zeros(len(rows), int)
    estimates = [
        estimate_crossed_mean(values.to_numpy(float), reader_ids, pd.factorize(clusters)[0], class_ids)
        for clusters in (rows["image"], patients)
    ]
    return max(filter(None, estimates), key=_get_interval_width, default=None)


def _get_interval_width(mean: CrossedMean) -> float:
    interval = mean.compute_interval()
    return interval.high - interval.low


def _decide_verdict(p_different: float | None, p_equivalent: float | None) -> ReaderVerdict:
    is_different = p_different is not None and p_different < SIGNIFICANCE_LEVEL
    is_equivalent = p_equivalent is not None and p_equivalent < SIGNIFICANCE_LEVEL
    if is_different:
        return "barely distinguishable" if is_equivalent else "distinguishable"
    return "indistinguishable" if is_equivalent else "inconclusive"
