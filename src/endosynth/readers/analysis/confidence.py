"""Accuracy by confidence level, and the ROC curve that the confidence levels define."""

import numpy as np
import pandas as pd

from endosynth.readers.analysis.primary_endpoint import estimate_balanced_mean, select_primary_rows
from endosynth.readers.analysis.ratings import select_rated_rows
from endosynth.readers.analysis.responses import is_grid_table
from endosynth.readers.analysis.results import ConfidenceLevel, RocCurve


def score_by_confidence(answers: pd.DataFrame) -> tuple[ConfidenceLevel, ...]:
    """Return the accuracy at each level. In a grid study, each tile has the confidence level of its grid."""
    rated_rows = select_rated_rows(answers, "confidence")
    screen_column = "screen" if is_grid_table(answers) else "image"
    levels = []
    for confidence, rows in rated_rows.groupby(rated_rows["rating"].round()):
        accuracy = estimate_balanced_mean(rows, rows["truth"] == rows["answer"], by_class=False)
        levels.append(
            ConfidenceLevel(
                confidence=confidence,
                screens=len(rows.drop_duplicates(["reader", screen_column])),
                answers=len(rows),
                accuracy=accuracy.compute_interval() if accuracy else None,
            )
        )
    return tuple(levels)


def compute_roc_curve(answers: pd.DataFrame) -> RocCurve | None:
    """Return None without a confidence for each image, as in a grid, or with fewer than two images in a class."""
    if is_grid_table(answers):
        return None
    generated_class, rows = select_primary_rows(select_rated_rows(answers, "confidence"))
    is_real = (rows["truth"] == "real").to_numpy()
    if is_real.all() or not is_real.any():
        return None
    scores = np.where(rows["answer"] == "real", rows["rating"], -rows["rating"])
    thresholds, ranks = np.unique(-scores, return_inverse=True)  # rank 0 is the most confident "real"
    sensitivities = _compute_cumulative_fractions(ranks[is_real], len(thresholds))
    false_positive_rates = _compute_cumulative_fractions(ranks[~is_real], len(thresholds))

    # An answer's placement is the fraction of the other class that it is ordered correctly against; ties count half.
    real_placements = 1 - (false_positive_rates[ranks] + false_positive_rates[ranks + 1]) / 2
    generated_placements = (sensitivities[ranks] + sensitivities[ranks + 1]) / 2
    placements = np.where(is_real, real_placements, generated_placements)
    auc = placements[is_real].mean()
    # The AUC's variance is the sum of both classes' variances (DeLong et al., 1988). A balanced mean halves each
    # class's deviations, so they are doubled first.
    estimate = estimate_balanced_mean(rows, pd.Series(auc + 2 * (placements - auc)))
    if estimate is None:
        return None
    return RocCurve(
        against=generated_class,
        false_positive_rates=false_positive_rates.tolist(),
        sensitivities=sensitivities.tolist(),
        auc=estimate.compute_interval(),
    )


def _compute_cumulative_fractions(ranks: np.ndarray, rank_count: int) -> np.ndarray:
    """Return (rank_count + 1,): the fraction of `ranks` that are below each of 0 to `rank_count`."""
    return np.cumsum(np.bincount(ranks + 1, minlength=rank_count + 1)) / len(ranks)
