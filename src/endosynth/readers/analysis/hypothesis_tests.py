"""Hypothesis tests between reader groups, generators and anatomical sites."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from endosynth.readers.analysis.results import BETWEEN_GROUPS, HypothesisTest
from endosynth.stats.hypothesis_tests import (
    HypothesisTestResult,
    apply_holm_correction,
    run_chi_square_test,
    run_gee_test,
    run_kruskal_wallis_test,
    run_wilcoxon_test,
)

MAX_TESTED_LEVELS = 20  # a column with more distinct values is tabulated, but not tested


class _TestAttempt(NamedTuple):
    method: str
    description: str
    result: HypothesisTestResult | None  # None if there are too few readers or too little variation


def run_hypothesis_tests(answers: pd.DataFrame) -> tuple[list[HypothesisTest], list[str]]:
    """Return the tests that the answers allow, Holm-corrected within each method, and the names of the others."""
    answers = answers.assign(correct=answers["truth"] == answers["answer"])
    attempts = [*_compare_groups(answers), *_compare_generators(answers), *_run_gee_tests(answers)]
    tests = []
    for method in dict.fromkeys(attempt.method for attempt in attempts):
        results = {description: result for name, description, result in attempts if name == method and result}
        corrected_p_values = apply_holm_correction([result.p for result in results.values()])
        for (description, result), p_holm in zip(results.items(), corrected_p_values, strict=True):
            values = {"method": method, "compares": description, "p_holm": p_holm, **result._asdict()}
            tests.append(HypothesisTest.model_validate(values))
    untested = [f"{attempt.method}, {attempt.description}" for attempt in attempts if attempt.result is None]
    return tests, untested


def _select_testable_rows(answers: pd.DataFrame, column: str) -> pd.DataFrame | None:
    """Return the rows that have a value in `column`, or None if it has too few or too many levels."""
    rows = answers[answers[column] != ""]
    return rows if 2 <= rows[column].nunique() <= MAX_TESTED_LEVELS else None


def _iterate_metrics(answers: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each metric's name and rows. The mean of the `correct` column is the metric."""
    is_real = answers["truth"] == "real"
    yield "accuracy", answers
    yield "sensitivity", answers[is_real]
    yield "specificity", answers.assign(correct=answers["answer"] != "real")[~is_real]


def _compare_groups(answers: pd.DataFrame) -> Iterator[_TestAttempt]:
    rows = _select_testable_rows(answers, "group")
    if rows is None:
        return
    counts = pd.crosstab(rows["group"], rows["correct"]).to_numpy()
    yield _TestAttempt("chi-square", f"accuracy {BETWEEN_GROUPS}", run_chi_square_test(counts))
    for truth, class_rows in rows.groupby("truth"):
        counts = pd.crosstab(class_rows["group"], class_rows["answer"]).to_numpy()
        yield _TestAttempt("chi-square", f"answers to {truth} images {BETWEEN_GROUPS}", run_chi_square_test(counts))
    for metric, metric_rows in _iterate_metrics(rows):
        samples = [group.groupby("reader")["correct"].mean().to_numpy() for _, group in metric_rows.groupby("group")]
        yield _TestAttempt("Kruskal-Wallis", f"readers' {metric} {BETWEEN_GROUPS}", run_kruskal_wallis_test(samples))


def _compare_generators(answers: pd.DataFrame) -> Iterator[_TestAttempt]:
    rows = _select_testable_rows(answers[answers["truth"] != "real"], "generator")
    if rows is None:
        return
    recognition_rates = rows.groupby(["reader", "generator"])["correct"].mean().unstack()
    for first, second in combinations(recognition_rates.columns, 2):
        pairs = recognition_rates[[first, second]].dropna().to_numpy()
        result = run_wilcoxon_test(pairs[:, 0], pairs[:, 1])
        yield _TestAttempt("Wilcoxon", f"recognition of {first} against {second}", result)
    yield _TestAttempt("GEE", "recognition between generators", _fit_gee(rows, "generator"))


def _run_gee_tests(answers: pd.DataFrame) -> Iterator[_TestAttempt]:
    for column, comparison in (("group", BETWEEN_GROUPS), ("site", "between sites")):
        rows = _select_testable_rows(answers, column)
        if rows is None:
            continue
        for metric, metric_rows in _iterate_metrics(rows):
            yield _TestAttempt("GEE", f"{metric} {comparison}", _fit_gee(metric_rows, column))


def _fit_gee(rows: pd.DataFrame, column: str) -> HypothesisTestResult | None:
    level_ids, _ = pd.factorize(rows[column])
    reader_ids, _ = pd.factorize(rows["reader"])
    return run_gee_test(np.asarray(rows["correct"]), level_ids, reader_ids)
