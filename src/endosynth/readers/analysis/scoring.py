"""Computing all statistics of a reader study from its table of answers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from endosynth.progress import format_count
from endosynth.readers.analysis.confidence import compute_roc_curve, score_by_confidence
from endosynth.readers.analysis.hypothesis_tests import MAX_TESTED_LEVELS, run_hypothesis_tests
from endosynth.readers.analysis.primary_endpoint import compute_primary_endpoint, count_constant_readers
from endosynth.readers.analysis.ratings import compare_ratings, has_invalid_ratings, summarize_ratings
from endosynth.readers.analysis.reading_time import summarize_reading_times
from endosynth.readers.analysis.results import (
    AnswerScores,
    ClassScores,
    DetectedImage,
    GeneratorScores,
    GroupScores,
    ReaderResults,
)
from endosynth.readers.design import CLASSES, EXPERIENCE_LEVELS, MAX_RATING
from endosynth.stats.agreement import compute_fleiss_kappa, compute_intraclass_correlations
from endosynth.stats.proportions import binarize_confusion_matrix, compute_confusion_matrix, estimate_proportion

DEFAULT_MARGIN = 0.1
_SMALL_SAMPLE_SIZE = 5  # fewer readers or patients than this get a caveat


def score_answers(
    answers: pd.DataFrame, exclusion_counts: dict[str, int], *, margin: float = DEFAULT_MARGIN, phantom: bool = False
) -> ReaderResults:
    classes = _list_classes(answers)
    real_rows = answers[answers["truth"] == "real"]
    generated_rows = answers[answers["truth"] != "real"]
    by_generator = [
        GeneratorScores(
            **_compute_rates(name, rows, classes),
            headline=compute_primary_endpoint(pd.concat([real_rows, rows]), margin),
        )
        for name, rows in _group_rows(generated_rows, "generator")
    ]
    by_group = [
        GroupScores(**_compute_rates(name, rows, classes), **_compute_agreement(rows))
        for name, rows in _group_rows(answers, "group")
    ]
    tests, untested = run_hypothesis_tests(answers)
    results = ReaderResults(
        **_compute_rates("all", answers, classes),
        **_compute_agreement(answers),
        classes=classes,
        phantom=phantom,
        headline=compute_primary_endpoint(answers, margin),
        by_reader=_score_by_column(answers, "reader", classes),
        by_group=by_group,
        by_generator=by_generator,
        by_site=_score_by_column(answers, "site", classes),
        tests=tests,
        untested=untested,
        ratings=summarize_ratings(answers),
        rating_tests=compare_ratings(answers),
        by_confidence=score_by_confidence(answers),
        roc=compute_roc_curve(answers),
        reading_times=summarize_reading_times(answers),
        caught=_list_detected_images(generated_rows),
        left_out=exclusion_counts,
        caveats=[],
    )
    return results.model_copy(update={"caveats": list(_list_caveats(answers, results))})


def _list_classes(answers: pd.DataFrame) -> list[str]:
    """Return the classes that occur as ground truth or answer: always "real" and at least one other."""
    observed_classes = {*answers["truth"], *answers["answer"]}
    generated_classes = (observed_classes - {"real"}) or {"synthetic"}
    return [name for name in CLASSES if name == "real" or name in generated_classes]


def _group_rows(answers: pd.DataFrame, column: str) -> list[tuple[str, pd.DataFrame]]:
    """Return the rows of each non-empty value: experience levels in ascending order, other values alphabetically."""
    ranks = {level: rank for rank, level in enumerate(EXPERIENCE_LEVELS)}
    groups = [(str(name), rows) for name, rows in answers.groupby(column) if name]
    return sorted(groups, key=lambda group: ranks.get(group[0], len(ranks)))


def _score_by_column(answers: pd.DataFrame, column: str, classes: Sequence[str]) -> list[AnswerScores]:
    return [AnswerScores(**_compute_rates(name, rows, classes)) for name, rows in _group_rows(answers, column)]


def _compute_rates(name: str, rows: pd.DataFrame, classes: Sequence[str]) -> dict[str, Any]:
    """Return the fields of `AnswerScores`."""
    class_index = pd.Index(classes)
    true_ids = class_index.get_indexer(rows["truth"])
    answer_ids = class_index.get_indexer(rows["answer"])
    confusion = compute_confusion_matrix(true_ids, answer_ids, len(classes))
    binary_confusion = binarize_confusion_matrix(confusion).tolist()
    (true_positives, false_negatives), (false_positives, true_negatives) = binary_confusion
    correct_counts = np.diag(confusion).tolist()
    true_counts = confusion.sum(axis=1).tolist()
    answer_counts = confusion.sum(axis=0).tolist()
    # With images of only one class, precision is 0 or 1 regardless of the readers.
    has_precision = np.count_nonzero(true_counts) > 1
    per_class = [
        ClassScores(
            name=class_name,
            answers=true_counts[index],
            sensitivity=estimate_proportion(correct_counts[index], true_counts[index]),
            precision=estimate_proportion(correct_counts[index], answer_counts[index]) if has_precision else None,
        )
        for index, class_name in enumerate(classes)
    ]
    return {
        "name": name,
        "readers": rows["reader"].nunique(),
        "images": rows["image"].nunique(),
        "answers": len(rows),
        "correct": sum(correct_counts),
        "accuracy": estimate_proportion(sum(correct_counts), len(rows)),
        "sensitivity": estimate_proportion(true_positives, true_positives + false_negatives),
        "specificity": estimate_proportion(true_negatives, true_negatives + false_positives),
        "precision": per_class[0].precision,
        "false_positive_rate": estimate_proportion(false_positives, true_negatives + false_positives),
        "confusion": confusion.tolist(),
        "real_or_not": binary_confusion,
        "per_class": per_class,
    }


def _compute_agreement(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the fields that `GroupScores` adds to `AnswerScores`."""
    answer_counts = rows.groupby(["image", "answer"]).size().unstack(fill_value=0).to_numpy()
    table = _build_complete_table(rows)
    return {
        "fleiss_kappa": compute_fleiss_kappa(answer_counts),
        "icc": compute_intraclass_correlations(table),
        "icc_images": table.shape[0],
        "icc_readers": table.shape[1],
    }


def _build_complete_table(rows: pd.DataFrame) -> np.ndarray:
    """Return an (images, readers) table of "called real" without missing values, as the ICC requires.

    It keeps the readers who saw every image or the images that every reader saw, whichever leaves more answers.
    """
    complete_readers = rows[rows.groupby("reader")["image"].transform("size") == rows["image"].nunique()]
    complete_images = rows[rows.groupby("image")["reader"].transform("size") == rows["reader"].nunique()]
    candidates = [
        subset
        for subset in (complete_readers, complete_images)
        if subset["reader"].nunique() > 1 and subset["image"].nunique() > 1
    ]
    if not candidates:
        return np.empty((0, 0))
    answers = max(candidates, key=len).pivot(index="image", columns="reader", values="answer")
    return (answers == "real").to_numpy(float)


def _list_detected_images(generated_rows: pd.DataFrame) -> list[DetectedImage]:
    """Return the generated images that most readers did not call real, the highest detection rate first."""
    detection_rates = (generated_rows["answer"] != "real").groupby(generated_rows["image"]).transform("mean")
    images = [
        DetectedImage(
            image=image_id,
            truth=rows["truth"].iat[0],
            generator=rows["generator"].iat[0],
            caught=int((rows["answer"] != "real").sum()),
            readers=len(rows),
            notes=[note for note in rows["note"] if note],
        )
        for image_id, rows in _group_rows(generated_rows[detection_rates > 0.5], "image")
    ]
    return sorted(images, key=lambda image: (-image.caught / image.readers, -image.readers))


def _list_caveats(answers: pd.DataFrame, results: ReaderResults) -> Iterator[str]:
    if results.phantom:
        yield "The real class is a rendered phantom, so these results do not apply to recorded frames."
    for reason, count in results.left_out.items():
        yield f"Excluded ({reason}): {format_count(count, 'reader')}."
    if results.headline.balanced_accuracy is None:
        yield "There is no balanced accuracy: it needs answers on at least two real and two generated images."
    if results.readers == 1:
        yield "With one reader, the results apply only to that reader, and agreement cannot be measured."
    elif results.readers < _SMALL_SAMPLE_SIZE:
        yield f"With only {results.readers} readers, the variation between readers is poorly estimated."
    yield from _list_agreement_caveats(answers, results)
    patient_count = len(set(answers.loc[answers["truth"] == "real", "patient"]) - {""})
    if 0 < patient_count < _SMALL_SAMPLE_SIZE:
        yield f"The real images come from few patients or videos ({patient_count}), and others may look different."
    for column in ("group", "generator", "site"):
        if len(set(answers[column]) - {""}) > MAX_TESTED_LEVELS:
            yield f"The column `{column}` has over {MAX_TESTED_LEVELS} values, so no test compares them."
    if has_invalid_ratings(answers):
        yield f"Confidence or rating columns with values outside 1 to {MAX_RATING} are not summarized."


def _list_agreement_caveats(answers: pd.DataFrame, results: ReaderResults) -> Iterator[str]:
    if answers["answer"].nunique() == 1:
        yield f"Every answer is “{answers['answer'].iat[0]}”, so agreement and equivalence cannot be measured."
        return
    if results.readers > 1 and results.fleiss_kappa is None:
        yield "There is no kappa: it needs two images that each have two readers, and answers that vary."
    constant_count = count_constant_readers(answers)
    if constant_count:
        yield f"Readers who called every image real, or none: {constant_count}. They bias the accuracy toward 50%."
    if results.fleiss_kappa is not None and not results.icc:
        yield "There is no ICC: it needs readers who all saw the same images, and images that differ in their answers."
