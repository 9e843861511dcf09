"""The hypothesis tests that reader studies report. Each test returns None if the data are insufficient for it."""

__lazy_modules__ = [
    "statsmodels.genmod.families",
    "statsmodels.genmod.generalized_estimating_equations",
    "statsmodels.stats.multitest",
]

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_estimating_equations import GEE
from statsmodels.stats.multitest import multipletests


class HypothesisTestResult(NamedTuple):
    statistic: float
    df: int | None
    p: float


def run_chi_square_test(table: np.ndarray) -> HypothesisTestResult | None:
    """Run Pearson's test of independence on a contingency table, with Yates' correction if it is 2 × 2."""
    table = table[table.sum(axis=1) > 0][:, table.sum(axis=0) > 0]
    if min(table.shape) < 2:
        return None
    result = stats.chi2_contingency(table, correction=True)
    return HypothesisTestResult(statistic=float(result.statistic), df=int(result.dof), p=float(result.pvalue))


def run_wilcoxon_test(first: np.ndarray, second: np.ndarray) -> HypothesisTestResult | None:
    """Run the Wilcoxon signed-rank test on paired scores."""
    differences = np.round(first - second, 12)  # floating-point error must not break ties
    if len(differences) < 2 or not differences.any():
        return None
    result = stats.wilcoxon(differences)
    return HypothesisTestResult(statistic=float(result.statistic), df=None, p=float(result.pvalue))


def run_kruskal_wallis_test(samples: Sequence[np.ndarray]) -> HypothesisTestResult | None:
    """Run the Kruskal-Wallis test on the nonempty `samples`."""
    samples = [sample for sample in samples if len(sample)]
    if len(samples) < 2 or max(map(len, samples)) < 2 or np.ptp(np.concatenate(samples)) == 0:
        return None
    result = stats.kruskal(*samples)
    return HypothesisTestResult(statistic=float(result.statistic), df=len(samples) - 1, p=float(result.pvalue))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the Holm-adjusted p-values, in the order of `p_values`."""
    if not len(p_values):
        return []
    return multipletests(p_values, method="holm")[1].tolist()


def run_gee_test(correct: np.ndarray, levels: np.ndarray, readers: np.ndarray) -> HypothesisTestResult | None:
    """Test whether the odds of a correct response differ between `levels`, with a logistic GEE clustered on readers.

    Each array has one entry per response. The sandwich variance is biased low with few readers, so it is inflated and
    the Wald statistic is compared with an F distribution.
    """
    level_ids = np.unique(levels, return_inverse=True)[1]
    reader_ids = np.unique(readers, return_inverse=True)[1]
    level_count = len(np.unique(level_ids))
    reader_count = len(np.unique(reader_ids))
    if level_count < 2 or reader_count <= level_count:
        return None
    for level_id in range(level_count):
        in_level = level_ids == level_id
        # An accuracy of 0 or 1 has infinite log odds, and a single reader has no between-reader variance.
        if correct[in_level].mean() in (0, 1) or len(np.unique(reader_ids[in_level])) < 2:
            return None
    design_matrix = np.eye(level_count)[level_ids]
    design_matrix[:, 0] = 1  # the intercept; level 0 is the reference
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # zero variance is handled below
        fit = GEE(correct.astype(float), design_matrix, groups=reader_ids, family=Binomial()).fit()
    effects = fit.params[1:]
    covariance = fit.cov_params()[1:, 1:] * reader_count / (reader_count - level_count)
    if not np.isfinite(covariance).all() or np.linalg.eigvalsh(covariance).min() < 1e-10:
        return None
    df = level_count - 1
    statistic = float(effects @ np.linalg.solve(covariance, effects)) / df
    p_value = float(stats.f.sf(statistic, df, reader_count - level_count))
    return HypothesisTestResult(statistic=statistic, df=df, p=p_value)
