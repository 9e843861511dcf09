"""The `export-arms` command: each arm's training set and the test frames, for training in another tool."""

import shutil
from pathlib import Path

from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.splits import select_half, select_scored_frames
from endosynth.downstream.evaluation.scoring import PredictionScorer
from endosynth.downstream.settings import BASELINE_ARM, CONTROL_ARM, TREATMENT_ARM, CompareSettings
from endosynth.downstream.tasks import Task
from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.io.output_directory import lock_output_directory, record_inputs
from endosynth.io.run_directory import RunDirectory
from endosynth.progress import format_count, track
from endosynth.report.result import Result, command
from endosynth.sharing.arm_layouts import (
    ArmData,
    Cases,
    name_generated_cases,
    name_real_cases,
    write_nnunet_arm,
    write_yolo_arm,
)
from endosynth.study.compare import open_usable_images
from endosynth.study.evaluate import create_dataset_task, open_prepared_dataset
from endosynth.study.planning.plan import Plan

NOTICE_FILE = "PATIENT_DATA.md"
_FIRST_DATASET_ID = 501  # nnU-Net's own datasets have lower IDs
_NOTICE = """\
# Patient data: do not share

This directory contains real frames. Store it under the rules that apply to the original data. The same holds for the
models that are trained on it, and for their predictions.

Train every arm with the same settings, the same number of optimizer steps and at least three seeds. Predict the test
frames into `PREDICTIONS/ARM/SEED/`, keeping their names, and run
`endosynth evaluate PREDICTIONS --real DATA --out DIR`.
"""


class ExportedArms(Result):
    format: str
    task: str
    directories: dict[str, str]  # by arm, relative to the output directory
    training_image_counts: dict[str, int]  # by arm
    test_frame_count: int

    def __str__(self) -> str:
        return (
            f"Exported {format_count(len(self.directories), 'arm')} for {self.task}, with "
            f"{format_count(self.test_frame_count, 'test frame')}. The directory is patient data: do not share it."
        )


@command
def export_arms(
    data: str | Path,
    synthetic: str | Path,
    out: str | Path,
    *,
    format: str = "nnunet",
    task: str | None = None,
    audit: str | Path | None = None,
) -> ExportedArms:
    """Write the training sets of real_half, real_strong, real_plus_synthetic and synthetic_only for another tool.

    Each has the real validation frames, and the test frames without annotations. The output is patient data. The
    generated images must pass the leakage checks of `compare`. `evaluate` scores the predictions.

    Args:
        data: A prepared dataset.
        synthetic: Generated images with the annotations that the task needs.
        out: The output directory.
        format: "nnunet" for masks, or "yolo" for masks, boxes or one label per image.
        task: "segmentation", "detection" or "classification". The default is the dataset's first task.
        audit: The output directory of `audit` for these images. Only the images that passed it are exported.
    """
    real = open_prepared_dataset(Path(data))
    exported_task = create_dataset_task(real, task)
    _check_format(format, exported_task)
    output_directory = Path(out)
    task_name = exported_task.target.task
    with lock_output_directory(output_directory, "export-arms", {"format": format, "task": task_name}):
        cache = RunDirectory(RunDirectory(output_directory).cache)
        plan = Plan(compare=CompareSettings(task=task_name))
        images = open_usable_images(Path(synthetic), real, Path(audit) if audit else None, plan, cache)
        images = exported_task.select_usable(images)
        if not len(images):
            raise InputError(f"None of the images in {synthetic} is usable for {task_name}. See the audit's report.")
        record_inputs(output_directory, {"real": real.compute_digest(), "images": images.compute_digest()})
        write_file(output_directory / NOTICE_FILE, _NOTICE)
        arms = _select_arm_data(real, images, exported_task)
        directories = {
            arm: f"Dataset{dataset_id}_{arm}" if format == "nnunet" else arm
            for dataset_id, arm in enumerate(arms, _FIRST_DATASET_ID)
        }
        write_arm = write_nnunet_arm if format == "nnunet" else write_yolo_arm
        for arm in track(list(arms), "Exporting arms"):
            write_arm(output_directory / directories[arm], arms[arm], exported_task)
        shutil.rmtree(cache.root, ignore_errors=True)
    return ExportedArms(
        format=format,
        task=task_name,
        directories=directories,
        training_image_counts={arm: sum(len(cases.ids) for cases in arms[arm].train) for arm in arms},
        test_frame_count=len(arms[BASELINE_ARM].test.ids),
    )


def _check_format(format: str, task: Task) -> None:
    if format not in ("nnunet", "yolo"):
        raise InputError(f"There is no format {format!r}. Set --format to nnunet or yolo.")
    if format == "nnunet" and not task.uses_masks:
        raise InputError(f"nnU-Net only segments, but the task is {task.target.task}. Set --format yolo.")
    if not task.localizes_objects and not task.target.single_label:
        raise InputError("YOLO requires exactly one class per image. Read the data with `load_dataset` instead.")


def _select_arm_data(real: Dataset, images: Dataset, task: Task) -> dict[str, ArmData]:
    train = name_real_cases(task.select_usable(real.split("train")))
    half_indices = select_half(train.frames, seed=0)
    half = Cases(train.frames.select(half_indices), [train.ids[index] for index in half_indices])
    generated = name_generated_cases(images)
    validation = real.split("val")
    validation = task.select_usable(select_scored_frames(validation) if task.localizes_objects else validation)
    validation_cases = name_real_cases(validation)
    test_cases = name_real_cases(PredictionScorer(task, real).test)
    return {
        BASELINE_ARM: ArmData([train], validation_cases, test_cases),
        TREATMENT_ARM: ArmData([train, generated], validation_cases, test_cases),
        "synthetic_only": ArmData([generated], validation_cases, test_cases),
        CONTROL_ARM: ArmData([half], validation_cases, test_cases),
    }
