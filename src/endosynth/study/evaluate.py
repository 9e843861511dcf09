"""The `evaluate` command: a comparison's intervals and verdict for predictions that were made elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from endosynth.data.dataset import Dataset, DataSummary, is_dataset
from endosynth.downstream.comparison.experiment import FoldResult
from endosynth.downstream.comparison.frame_scores import write_frame_scores
from endosynth.downstream.comparison.results import Comparison
from endosynth.downstream.comparison.statistics import CrossValidationResult, ModelEvaluation
from endosynth.downstream.comparison.subgroups import find_subgroups
from endosynth.downstream.evaluation.discovery import RATIO_ARM_PATTERN, PredictionFiles, find_predictions
from endosynth.downstream.evaluation.prediction_files import get_case_ids
from endosynth.downstream.evaluation.scoring import PredictionScorer, infer_task
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import BASELINE_ARM, TREATMENT_ARM, CompareSettings
from endosynth.downstream.tasks import Task, create_task, infer_target
from endosynth.errors import InputError
from endosynth.io.atomic import hash_bytes
from endosynth.io.output_directory import lock_output_directory
from endosynth.io.records import FORMAT_VERSION, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.preparation.opening import open_real_dataset
from endosynth.progress import track
from endosynth.report.evaluation_page import EXTERNAL_MODEL, render_evaluation_page, write_evaluation_pages
from endosynth.report.result import Result, command
from endosynth.report.text.comparison import describe_usefulness


class Evaluation(Comparison, Result):
    """The contents of an evaluation's `results.json`: the keys of a comparison, with none about training filled in."""

    format_version: int = FORMAT_VERSION
    data: DataSummary
    settings: CompareSettings  # only `task`, `arms`, `seeds`, `shares`, `margin` and `by` apply

    def __str__(self) -> str:
        conclusion = describe_usefulness(self.model_dump(), self.data.model_dump())
        return f"{conclusion.question} {conclusion.headline}\n  {conclusion.detail}"

    def _render_page(self) -> str:
        return render_evaluation_page(self.model_dump())


@dataclass(frozen=True)
class _ExternalResult(CrossValidationResult):
    reported_validation_scores: dict[str, float]  # by arm; empty unless every model has one

    def average_validation_scores(self, folds: Sequence[FoldResult]) -> dict[str, float]:
        """Without validation scores, the best baseline on the test split is selected, which understates the gain."""
        if self.reported_validation_scores:
            return self.reported_validation_scores
        all_frames = np.ones(len(self.test), bool)
        return {
            arm: fmean(next(iter(scorer(all_frames).values())) for scorer in scorers)
            for arm, scorers in self._scorers.items()
        }


@command
def evaluate(
    predictions: str | Path | Sequence[str | Path],
    real: str | Path,
    out: str | Path,
    *,
    task: str | None = None,
    margin: float = CompareSettings().margin,
    by: Sequence[str] | None = None,
) -> Evaluation:
    """Score test predictions from any tool, with the paired intervals and the verdict of `compare`.

    Writes `results.json`, `report.html` with its tables and figures, and `per_frame_scores.csv`.

    Args:
        predictions: Directories that are named after arms, such as "real_strong" and "real_plus_synthetic", or their
            parent, or the output directory of `compare`. An arm has a subdirectory or a zip archive for each seed,
            with PNG masks, YOLO text files or `predictions.csv`.
        real: The prepared dataset whose test split was predicted.
        out: The output directory.
        task: "segmentation", "classification", "triplets" or "detection". By default, the files determine it.
        margin: The smallest gain that matters. The verdict "no gain" needs the 95% CI to end below it.
        by: Subgroups for which to report the gain: "lesion_size", "class", "centre" or metadata columns.
    """
    paths = [predictions] if isinstance(predictions, str | Path) else predictions
    paths_by_arm = find_predictions([Path(path) for path in paths])
    output_directory = Path(out)
    dataset = open_prepared_dataset(Path(real))
    task_name = task or infer_task(PredictionFiles.read(paths_by_arm[BASELINE_ARM][0]), dataset)
    scorer = PredictionScorer(create_dataset_task(dataset, task_name), dataset)
    settings = _create_settings(paths_by_arm, {"task": task_name, "margin": margin, "by": by or ()})
    _check_test_split(scorer, settings)
    result = _score_predictions(paths_by_arm, scorer)
    report = _create_report(result, settings, dataset)
    per_image_results = np.array(list(result.per_image_results.values()))
    job = {
        "predictions": hash_bytes(per_image_results.tobytes()),
        "real": scorer.test.compute_digest(),
        "settings": settings.model_dump(include={"task", "arms", "margin", "by"}),
    }
    with lock_output_directory(output_directory, "evaluate", job):
        write_frame_scores(output_directory, {EXTERNAL_MODEL: result})
        write_evaluation_pages(output_directory, report.model_dump())
        write_record(RunDirectory(output_directory).results_file, report)
    return report


def open_prepared_dataset(path: Path) -> Dataset:
    """Open real data whose splits are fixed, so that the export and the evaluation have the same test frames."""
    if not is_dataset(path):
        raise InputError(f"{path} is not a prepared dataset. Run `endosynth prepare` on it, and pass that output.")
    real = open_real_dataset(path, path, seed=0)
    if len(set(get_case_ids(real))) < len(real):
        raise InputError(f"{path} has frames whose file names differ only in their suffix. Prepare the data again.")
    return real


def create_dataset_task(real: Dataset, task: str | None) -> Task:
    """Return `task`, or by default the first task that the annotations of `real` support."""
    supported_tasks = real.list_tasks()
    for name in supported_tasks:
        if task in (name, None):
            return create_task(infer_target(real, name))
    supported = " or ".join(supported_tasks) or "no task"
    raise InputError(f"{real.root} has annotations for {supported}, but {task or 'one'} is required. Check --task.")


def _create_settings(paths_by_arm: Mapping[str, Sequence[Path]], options: Mapping[str, object]) -> CompareSettings:
    matches = {arm: RATIO_ARM_PATTERN.fullmatch(arm) for arm in paths_by_arm}
    values = {
        "model": EXTERNAL_MODEL,
        "arms": [arm for arm, match in matches.items() if not match],
        "shares": [int(match[1]) for match in matches.values() if match],
        "seeds": len(paths_by_arm[BASELINE_ARM]),
    }
    return CompareSettings.validate_input({**values, **options}, "The configuration")


def _check_test_split(scorer: PredictionScorer, settings: CompareSettings) -> None:
    problem = scorer.task.describe_missing_data(scorer.test)
    if problem or scorer.test.table["group"].nunique() < 2:
        problem = problem or "fewer than two groups"
        raise InputError(f"The test split of {scorer.real.root} has {problem}. Add data from other patients.")
    for variable in settings.by:
        if not find_subgroups(scorer.test, variable):
            raise InputError(f"--by {variable} has no value that occurs in two test groups. Use a coarser variable.")


def _score_predictions(paths_by_arm: Mapping[str, Sequence[Path]], scorer: PredictionScorer) -> _ExternalResult:
    results: dict[str, list[np.ndarray]] = {arm: [] for arm in paths_by_arm}
    validation_scores: dict[str, list[float]] = {arm: [] for arm in paths_by_arm}
    for arm, path in track([(arm, path) for arm, paths in paths_by_arm.items() for path in paths], "Scoring"):
        files = PredictionFiles.read(path)
        results[arm].append(scorer.compute_per_image_results(files))
        score = files.get_validation_record().score
        validation_scores[arm].append(np.nan if score is None else score)
    mean_scores = {arm: float(np.mean(scores)) for arm, scores in validation_scores.items()}
    fold = FoldResult(
        test=scorer.test,
        unlabeled=None,
        image_counts={"train": len(scorer.task.select_usable(scorer.real.split("train")))},
        group_counts={},
        steps=0,
        batch_size=0,
        grid=[],
        tuning={},
        histories={},
        per_image_results=results,
        predictor_directories=[],
    )
    architecture = Architecture(name=EXTERNAL_MODEL, encoder="", target=scorer.task.target, shape=(0, 0), head="linear")
    return _ExternalResult(architecture, [fold], {} if np.isnan(list(mean_scores.values())).any() else mean_scores)


def _create_report(result: _ExternalResult, settings: CompareSettings, real: Dataset) -> Evaluation:
    evaluation = ModelEvaluation(full=result, subsampled={}, settings=settings)
    secondary_verdict_count = evaluation.verdict_count
    if TREATMENT_ARM in result.arms:
        secondary_verdict_count -= 1  # the primary verdict
    scores = evaluation.compute_test_result(secondary_verdict_count, is_primary_model=True)
    scores = scores.model_copy(update={"validation_scores": result.reported_validation_scores})
    return Evaluation(
        **dict(scores),
        model=EXTERNAL_MODEL,
        secondary_verdict_count=secondary_verdict_count,
        data=real.summarize(),
        settings=settings,
    )
