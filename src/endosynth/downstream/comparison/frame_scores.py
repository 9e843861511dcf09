"""The table of per-frame test results. It contains file names, so it is patient data."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.statistics import CrossValidationResult
from endosynth.downstream.detection.task import DetectionTask
from endosynth.downstream.tasks import ClassificationTask, Task, create_task
from endosynth.io.atomic import write_file
from endosynth.io.spreadsheets import escape_formula

FRAME_SCORES_FILE = "per_frame_scores.csv"


def write_frame_scores(output_directory: Path, results_by_model: Mapping[str, CrossValidationResult]) -> None:
    """Write one row for each model, arm, seed and test frame."""
    tables = []
    for model, result in results_by_model.items():
        task = create_task(result.architecture.target)
        frames = result.test.table[["file_name", "source", "group", "label"]].map(escape_formula)
        for arm, results_by_seed in result.per_image_results.items():
            for seed_index, per_image_results in enumerate(results_by_seed):
                job = pd.DataFrame({"model": escape_formula(model), "arm": arm, "seed": seed_index}, frames.index)
                scores = _tabulate_results(task, per_image_results, result.test)
                tables.append(pd.concat([job, frames, scores], axis=1))
    content = pd.concat(tables).to_csv(index=False, lineterminator="\n", float_format="%.9g")
    write_file(output_directory / FRAME_SCORES_FILE, content)


def _tabulate_results(task: Task, per_image_results: np.ndarray, test: Dataset) -> pd.DataFrame:
    """Return each frame's metrics or, where they are undefined for one frame, its probabilities or box counts."""
    if isinstance(task, DetectionTask):
        return pd.DataFrame(task.count_outcomes(per_image_results, test))
    if isinstance(task, ClassificationTask):
        columns = [escape_formula(f"probability of {name}") for name in task.target.classes]
        return pd.DataFrame(per_image_results, columns=columns)
    scorer = task.create_scorer(per_image_results, test)
    indices = np.arange(len(test))
    return pd.DataFrame([scorer(indices == index) for index in indices])
