"""The means of confidence and quality ratings, and tests of the ratings between real and generated images."""

import numpy as np
import pandas as pd
from scipy import stats

from endosynth.readers.analysis.primary_endpoint import estimate_balanced_mean
from endosynth.readers.analysis.responses import RATING_PREFIX, is_grid_table
from endosynth.readers.analysis.results import RatingSummary, RatingTest
from endosynth.readers.design import MAX_RATING
from endosynth.stats.estimate import Estimate
from endosynth.stats.hypothesis_tests import apply_holm_correction

WHOLE_GRID = "whole grid"


def select_rated_rows(answers: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows with a value in `column`, as the numeric column "rating". One invalid value gives no rows."""
    if column not in answers or not _is_valid_rating(answers[column]):
        return answers.iloc[:0].assign(rating=0.0)
    rows = answers[answers[column] != ""]
    return rows.assign(rating=rows[column].astype(float))


def has_invalid_ratings(answers: pd.DataFrame) -> bool:
    return not all(_is_valid_rating(answers[column]) for column in _list_rating_columns(answers))


def summarize_ratings(answers: pd.DataFrame) -> list[RatingSummary]:
    summaries = []
    for column in _list_rating_columns(answers):
        rated_rows = select_rated_rows(answers, column)
        if column == "confidence" and is_grid_table(answers):
            rated_rows = _select_one_row_per_grid(rated_rows)
        for truth, rows in rated_rows.groupby("truth"):
            # The estimator needs values in [0, 1], so the ratings are rescaled and the interval is mapped back.
            mean = estimate_balanced_mean(rows, (rows["rating"] - 1) / (MAX_RATING - 1))
            if mean:
                limits = {key: 1 + (MAX_RATING - 1) * fraction for key, fraction in mean.compute_interval()}
                name = column.removeprefix(RATING_PREFIX)
                summaries.append(RatingSummary(name=name, truth=truth, answers=len(rows), mean=Estimate(**limits)))
    return summaries


def compare_ratings(answers: pd.DataFrame) -> tuple[RatingTest, ...]:
    """Test each quality rating between the real class and each generated class, with Holm's correction."""
    tests = []
    for column in answers.columns[answers.columns.str.startswith(RATING_PREFIX)]:
        rows = select_rated_rows(answers, column)
        for generated_class in sorted(set(rows["truth"]) - {"real"}):
            result = estimate_rating_difference(rows[rows["truth"].isin(["real", generated_class])])
            if result:
                difference, p_value = result
                name = column.removeprefix(RATING_PREFIX)
                tests.append({"name": name, "against": generated_class, "difference": difference, "p": p_value})
    corrected_p_values = apply_holm_correction([test["p"] for test in tests])
    return tuple(RatingTest(**test, p_holm=p_holm) for test, p_holm in zip(tests, corrected_p_values, strict=True))


def estimate_rating_difference(rows: pd.DataFrame) -> tuple[Estimate, float] | None:
    """Return the mean "rating" of the real rows minus that of the other rows, and its two-sided p-value.

    Returns None if a class has fewer than two images, or if no rating differs from the mean of its class.
    """
    is_real = rows["truth"] == "real"
    residuals = rows["rating"] - rows["rating"].groupby(is_real).transform("mean")
    residual_std = residuals.std(ddof=0)
    if is_real.nunique() < 2 or residual_std < 1e-9:
        return None
    # The difference is twice the balanced mean of the signed ratings. Scaling the residuals to the mean and variance
    # of a fair coin lets the estimator for proportions compute their effective sample size.
    signed_residuals = residuals.where(is_real, -residuals)
    mean = estimate_balanced_mean(rows, 0.5 + 0.5 * signed_residuals / residual_std)
    if mean is None:
        return None
    difference = float(rows.loc[is_real, "rating"].mean() - rows.loc[~is_real, "rating"].mean())
    standard_error = float(2 * residual_std / np.sqrt(mean.effective_size))
    half_width = float(stats.t.ppf(0.975, mean.df)) * standard_error
    estimate = Estimate(
        value=difference,
        low=max(difference - half_width, 1 - MAX_RATING),
        high=min(difference + half_width, MAX_RATING - 1),
    )
    return estimate, float(2 * stats.t.sf(abs(difference) / standard_error, mean.df))


def _select_one_row_per_grid(rows: pd.DataFrame) -> pd.DataFrame:
    """Each reader sees different grids, so every grid is its own "image"."""
    grids = rows.drop_duplicates(["reader", "screen"])
    return grids.assign(truth=WHOLE_GRID, image=grids["reader"] + "/" + grids["screen"], patient="")


def _list_rating_columns(answers: pd.DataFrame) -> list[str]:
    return [column for column in answers if column == "confidence" or column.startswith(RATING_PREFIX)]


def _is_valid_rating(cells: pd.Series) -> bool:
    return bool(pd.to_numeric(cells[cells != ""], errors="coerce").between(1, MAX_RATING).all())
