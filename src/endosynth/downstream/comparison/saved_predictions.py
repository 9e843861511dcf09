"""A comparison's predictions on the test split, in the layout that `evaluate` reads. They are patient data."""

from pathlib import Path

from endosynth.downstream.comparison.statistics import CrossValidationResult
from endosynth.downstream.detection.task import get_recorded_threshold
from endosynth.downstream.evaluation.prediction_files import (
    PREDICTIONS_DIRECTORY,
    VALIDATION_FILE,
    ValidationRecord,
    format_results,
    read_archive,
    write_archive,
)
from endosynth.downstream.tasks import create_task
from endosynth.downstream.training.trainer import get_validation_score


def write_test_predictions(output_directory: Path, result: CrossValidationResult) -> None:
    """Write `predictions/ARM/seed-N.zip`, unless the test frames are those of several folds."""
    task = create_task(result.architecture.target)
    fold = result.folds[0]
    # Jobs of format version 1 kept no masks.
    lacks_masks = task.uses_masks and not all(path.exists() for paths in fold.mask_archives.values() for path in paths)
    if len(result.folds) > 1 or lacks_masks:
        return
    for arm, results_by_seed in fold.per_image_results.items():
        for seed_index, results in enumerate(results_by_seed):
            validation = ValidationRecord(
                score=get_validation_score(fold.histories[arm][seed_index]),
                threshold=get_recorded_threshold(results) if task.target.task == "detection" else None,
            )
            files: dict[str, bytes | str] = {VALIDATION_FILE: validation.model_dump_json()}
            if task.uses_masks:
                files |= read_archive(fold.mask_archives[arm][seed_index])
            else:
                files |= format_results(task, results, fold.test)
            write_archive(output_directory / PREDICTIONS_DIRECTORY / arm / f"seed-{seed_index}.zip", files)
