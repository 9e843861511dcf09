"""The `readers analyze` command: computes results and reports from a study or from a table of answers."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from endosynth.data.dataset import Dataset, is_dataset
from endosynth.errors import InputError
from endosynth.io.atomic import get_relative_path, write_file
from endosynth.io.output_directory import lock_output_directory
from endosynth.io.records import read_json, write_record
from endosynth.io.run_directory import RESULTS_FILE, RunDirectory
from endosynth.readers.analysis.answer_file import read_answer_file
from endosynth.readers.analysis.methods import describe_methods, list_study_caveats
from endosynth.readers.analysis.progress import ReaderProgress
from endosynth.readers.analysis.responses import load_responses, select_included_answers
from endosynth.readers.analysis.results import ReaderResults
from endosynth.readers.analysis.scoring import DEFAULT_MARGIN, score_answers
from endosynth.readers.design import ReaderStudy, get_image_path
from endosynth.report.publication.writer import write_report
from endosynth.report.reader_pages import MAX_DISPLAYED_IMAGES, render_private_page, render_shareable_page
from endosynth.report.rendering import encode_data_uri
from endosynth.report.result import PRIVATE_PAGE, REPORT_PAGE, command
from endosynth.report.study_page import refresh_report

logger = logging.getLogger(__name__)


@command
def analyze(
    source: Path | str,
    out: Path | str | None = None,
    *,
    margin: float = DEFAULT_MARGIN,
    include_unfinished: bool = False,
) -> ReaderResults:
    """Analyze the answers of a reader study. If the study was created from a run, also update that run's report.

    Args:
        source: A study directory, or a table with the columns reader, image, truth and answer.
        out: The directory for `results.json`, `report.html` and `private.html`. For a study, the default is its
            `results` subdirectory; for a table, the default is to write nothing.
        margin: The equivalence margin. Images count as indistinguishable if the balanced accuracy is shown to be
            within `margin` of 0.5.
        include_unfinished: Also count readers who have not answered every screen.
    """
    source = Path(source)
    if not 0 < margin < 0.5:
        raise InputError(f"--margin {margin} is not between 0 and 0.5. For ±10 points around chance, pass 0.1.")
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass a study directory, or a CSV file of answers.")

    output_directory = Path(out) if out else None
    study = ReaderStudy.open(source) if source.is_dir() else None
    if study:
        answers, readers = load_responses(source, study)
        results = score_study(source, study, answers, readers, margin=margin, include_unfinished=include_unfinished)
        output_directory = output_directory or source / "results"
    else:
        results = _score_answer_file(source, margin=margin, include_unfinished=include_unfinished)

    if output_directory:
        _write_results(output_directory, source, results)
    if study and study.run:
        run = RunDirectory((source / study.run.directory).resolve())
        try:
            _add_to_run_report(run, study.run.synthetic_digest, results)
        except (InputError, OSError) as error:  # the analysis is valid without its run
            logger.warning(f"The results could not be added to the report of {run.root}: {error}")
    return results


def score_study(
    directory: Path,
    study: ReaderStudy,
    answers: pd.DataFrame,
    readers: list[ReaderProgress],
    *,
    margin: float = DEFAULT_MARGIN,
    include_unfinished: bool = False,
) -> ReaderResults:
    """Score the output of `load_responses`. Raises `InputError` if no reader is included."""
    included, exclusion_counts = select_included_answers(
        answers, directory, enrolled_readers=readers, include_unfinished=include_unfinished
    )
    results = score_answers(included, exclusion_counts, margin=margin, phantom=study.phantom)
    included_names = set(included["reader"])
    included_readers = [reader for reader in readers if reader.name in included_names]
    caveats = [
        *results.caveats,
        *list_study_caveats(study, answers[answers["reader"].isin(included_names)], included_readers),
        *_list_unfinished_caveats(included),
    ]
    return results.model_copy(update={"caveats": caveats, "methods": describe_methods(study, included_readers)})


def _score_answer_file(path: Path, *, margin: float, include_unfinished: bool) -> ReaderResults:
    answers = read_answer_file(path)
    is_blank = answers["answer"] == ""
    included, exclusion_counts = select_included_answers(
        answers[~is_blank], path, include_unfinished=include_unfinished
    )
    results = score_answers(included, exclusion_counts, margin=margin)
    caveats = list(results.caveats)
    marked_count = (answers["reader"].isin(included["reader"]) & ~is_blank).sum() - len(included)
    if marked_count:
        caveats.append(f"Individual answers excluded by the left_out column: {marked_count}.")
    if is_blank.any():
        caveats.append(f"Rows excluded because they have no answer: {is_blank.sum()}.")
    return results.model_copy(update={"caveats": [*caveats, *_list_unfinished_caveats(included)]})


def load_detected_images(study_directory: Path, results: ReaderResults) -> dict[str, str]:
    """Return a data URI by image ID. Missing files are skipped, because users may delete a finished study's images."""
    image_uris = {}
    for detected in results.caught[:MAX_DISPLAYED_IMAGES]:
        path = get_image_path(study_directory, detected.image)
        if path.exists():
            image_uris[detected.image] = encode_data_uri("image/png", path.read_bytes())
    return image_uris


def _write_results(output_directory: Path, source: Path, results: ReaderResults) -> None:
    # The job names only the source, so that a later analysis with more answers can replace this one.
    job = {"source": get_relative_path(source, output_directory)}
    with lock_output_directory(output_directory, "readers analyze", job):
        write_record(output_directory / RESULTS_FILE, results)
        write_report(output_directory, lambda: render_shareable_page(results.shareable()))
        image_uris = load_detected_images(source, results) if source.is_dir() else {}
        write_file(output_directory / PRIVATE_PAGE, render_private_page(results.model_dump(mode="json"), image_uris))
    results.set_output_directory(output_directory)
    logger.info(
        f"The tables are in {output_directory / REPORT_PAGE}. Individual readers and notes are in {PRIVATE_PAGE}."
    )


def _list_unfinished_caveats(included: pd.DataFrame) -> Iterator[str]:
    unfinished_count = included.loc[included["left_out"] != "", "reader"].nunique()
    if unfinished_count:
        yield f"Unfinished readers who are included: {unfinished_count}."


def _add_to_run_report(run: RunDirectory, synthetic_digest: str, results: ReaderResults) -> None:
    if not is_dataset(run.synthetic) or Dataset.open(run.synthetic).compute_digest() != synthetic_digest:
        logger.warning(f"{run.root} has moved or contains other images, so its report does not include these results.")
        return
    if run.readers_file.exists():
        read_json(run.readers_file)  # raises instead of overwriting a newer format version
    write_file(run.readers_file, json.dumps(results.shareable(), indent=2) + "\n")
    if (run.root / REPORT_PAGE).exists():  # an unfinished run reads the file when it writes its report
        refresh_report(run.root)
        logger.info(f"The results were added to {run.root / REPORT_PAGE}.")
