import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from statsmodels.stats.inter_rater import fleiss_kappa as reference_kappa

from endosynth.stats.agreement import compute_fleiss_kappa, compute_intraclass_correlations
from endosynth.stats.hypothesis_tests import (
    apply_holm_correction,
    run_gee_test,
    run_kruskal_wallis_test,
    run_wilcoxon_test,
)
from endosynth.stats.proportions import estimate_proportion
from endosynth.stats.reader_precision import compute_expected_precision, compute_required_readers, estimate_crossed_mean

rating_tables = arrays(
    int, st.tuples(st.integers(1, 8), st.integers(1, 5)), elements=st.integers(0, 2), fill=st.nothing()
)


def count_categories(table):
    return np.stack([(table == category).sum(axis=1) for category in np.unique(table)], axis=1)


def test_kappa_matches_fleiss_1971(real_data):
    table = pd.read_csv(real_data / "answers" / "fleiss1971_diagnoses.csv").to_numpy()
    assert compute_fleiss_kappa(count_categories(table)).value == pytest.approx(0.4302445, abs=1e-7)


def test_icc_matches_shrout_fleiss_1979(real_data):
    correlations = compute_intraclass_correlations(
        pd.read_csv(real_data / "answers" / "shrout_fleiss1979.csv").to_numpy(float)
    )
    expected = {"1,1": 0.1657, "2,1": 0.2898, "3,1": 0.7148, "1,k": 0.4428, "2,k": 0.6201, "3,k": 0.9093}
    assert {name: round(correlation.value, 4) for name, correlation in correlations.items()} == expected


def test_icc_interval_coverage():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(300):
        scores = rng.normal(0, 1, (30, 1)) + rng.normal(0, 0.5, (1, 8)) + rng.normal(0, 1, (30, 8))
        correlations = compute_intraclass_correlations(scores)
        covered.append(
            [
                correlations[name].low < truth < correlations[name].high
                for name, truth in [("2,1", 1 / 2.25), ("3,1", 0.5)]
            ]
        )
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.035)


def test_kappa_interval_coverage():
    rng = np.random.default_rng(0)
    real_counts = rng.binomial(10, rng.beta(1, 1, (400, 60)))  # a beta-binomial's kappa is 1 / (a + b + 1)
    result = [compute_fleiss_kappa(np.stack([study, 10 - study], axis=1)) for study in real_counts]
    assert np.mean([kappa.low < 1 / 3 < kappa.high for kappa in result]) == pytest.approx(0.95, abs=0.035)


@given(rating_tables)
def test_agreement_matches_reference_or_is_none(table):
    kappa = compute_fleiss_kappa(count_categories(table))
    if min(table.shape) < 2 or np.ptp(table) == 0:
        assert kappa is None
    else:
        assert kappa.value == pytest.approx(reference_kappa(count_categories(table)))
        assert kappa.low <= kappa.value <= kappa.high
    for correlation in compute_intraclass_correlations(table.astype(float)).values():
        assert correlation.low <= correlation.value <= correlation.high <= 1 + 1e-9


@given(st.integers(0, 500), st.integers(1, 500))
def test_wilson_interval_matches_scipy(correct_counts, error_count):
    result = estimate_proportion(correct_counts, correct_counts + error_count)
    assert (result.low, result.high) == pytest.approx(
        stats.binomtest(correct_counts, correct_counts + error_count).proportion_ci(method="wilson")
    )


def test_crossed_interval_covers_where_wilson_does_not():
    rng = np.random.default_rng(0)
    reader_ids, image_ids = np.indices((10, 60)).reshape(2, -1)
    covered = []
    for _ in range(300):
        is_correct = rng.normal(0, 0.3, 10)[reader_ids] + rng.normal(0, 0.5, 60)[image_ids] + rng.normal(size=600) > 0
        intervals = (
            estimate_crossed_mean(is_correct.astype(float), reader_ids, image_ids, image_ids % 2).compute_interval(),
            estimate_proportion(is_correct.sum(), 600),
        )
        covered.append([interval.low < 0.5 < interval.high for interval in intervals])
    crossed_coverage, wilson_coverage = np.mean(covered, axis=0)
    assert crossed_coverage == pytest.approx(0.95, abs=0.035)
    assert wilson_coverage < 0.75


@given(st.floats(0.03, 0.25), st.integers(10, 1000))
def test_required_reader_count_is_minimal(precision, image_count):
    reader_count = compute_required_readers(precision, image_count, 300)
    assert (compute_expected_precision(reader_count or 300, image_count) <= precision) == (reader_count is not None)
    assert reader_count in (None, 2) or compute_expected_precision(reader_count - 1, image_count) > precision


def test_wilcoxon_matches_exact_p_value():
    assert run_wilcoxon_test(np.arange(1.0, 7), np.zeros(6)).p == pytest.approx(2 / 2**6)


def test_kruskal_wallis_matches_known_statistic():
    assert run_kruskal_wallis_test([np.array([1, 2, 3]), np.array([4, 5, 6])]).statistic == pytest.approx(27 / 7)


def test_holm_correction_matches_known_values():
    assert apply_holm_correction([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])


def test_rank_tests_return_none_without_variation():
    assert run_wilcoxon_test(np.ones(4), np.ones(4)) is run_kruskal_wallis_test([np.ones(3), np.ones(3)]) is None


def test_gee_matches_sandwich_estimator():
    correct_counts = np.array([[10, 14, 12, 8], [15, 17, 12, 16]])  # of 20, for two groups of four readers
    correct = (np.arange(20) < correct_counts.reshape(-1, 1)).ravel()
    rate = correct_counts.mean(axis=1) / 20
    variance = (((correct_counts - 20 * rate[:, None]) ** 2).sum(axis=1) / (80 * rate * (1 - rate)) ** 2).sum() * 8 / 6
    wald = np.diff(np.log(rate / (1 - rate)))[0] ** 2 / variance
    result = run_gee_test(correct, np.repeat([0, 1], 80), np.repeat(np.arange(8), 20))
    assert (result.statistic, result.p) == pytest.approx((wald, stats.f.sf(wald, 1, 6)), rel=1e-5)
