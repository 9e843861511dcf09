"""An arm's training set in the layout of nnU-Net or of Ultralytics YOLO. It has real frames: it is patient data."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from endosynth.data.dataset import Dataset, write_png
from endosynth.downstream.detection.task import DetectionTask
from endosynth.downstream.evaluation.prediction_files import format_yolo_box, get_case_ids
from endosynth.downstream.tasks import Task
from endosynth.io.atomic import write_file
from endosynth.sharing.nnunet import NnunetLabelWriter, get_nnunet_image_path
from endosynth.sharing.polygons import trace_polygons

_NOTICE = "PATIENT DATA: contains real frames. Do not share."
_MAX_CLASS_NAME_LENGTH = 60


class Cases(NamedTuple):
    """Images, and the file stem of each."""

    frames: Dataset
    ids: Sequence[str]


class ArmData(NamedTuple):
    train: Sequence[Cases]
    validation: Cases
    test: Cases  # exported without annotations


def name_real_cases(frames: Dataset) -> Cases:
    return Cases(frames, get_case_ids(frames))


def name_generated_cases(images: Dataset) -> Cases:
    return Cases(images, [f"synthetic_{index:06d}" for index in range(len(images))])


def write_nnunet_arm(directory: Path, arm: ArmData, task: Task) -> None:
    """nnU-Net takes its validation cases from `imagesTr`, so `splits_final.json` keeps them out of training."""
    labels = NnunetLabelWriter(directory, task.target.classes)
    for cases in (*arm.train, arm.validation):
        for index, case_id in enumerate(cases.ids):
            _write_image(directory / get_nnunet_image_path(case_id), cases.frames, index)
            labels.write_mask(case_id, cases.frames.read_mask(index))
    for index, case_id in enumerate(arm.test.ids):
        _write_image(directory / get_nnunet_image_path(case_id, is_test=True), arm.test.frames, index)
    split = {"train": [case_id for cases in arm.train for case_id in cases.ids], "val": list(arm.validation.ids)}
    write_file(directory / "splits_final.json", json.dumps([split] * 5))  # five identical folds, one per seed
    labels.write_description(_NOTICE)


def write_yolo_arm(directory: Path, arm: ArmData, task: Task) -> None:
    splits = [*(("train", cases) for cases in arm.train), ("val", arm.validation)]
    for index, case_id in enumerate(arm.test.ids):
        _write_image(directory / "images" / "test" / f"{case_id}.png", arm.test.frames, index)
    if not task.localizes_objects:
        _write_class_directories(directory, splits, task.target.classes)
        return
    for split, cases in splits:
        for index, (case_id, text) in enumerate(zip(cases.ids, _format_labels(cases.frames, task), strict=True)):
            _write_image(directory / "images" / split / f"{case_id}.png", cases.frames, index)
            write_file(directory / "labels" / split / f"{case_id}.txt", text)
    names = task.target.classes[1:] if task.uses_masks else task.target.classes
    config = {"train": "images/train", "val": "images/val", "names": dict(enumerate(names))}
    write_file(directory / "data.yaml", f"# {_NOTICE}\n{yaml.safe_dump(config, sort_keys=False, allow_unicode=True)}")


def _write_class_directories(directory: Path, splits: Sequence[tuple[str, Cases]], classes: Sequence[str]) -> None:
    """Ultralytics numbers the classes by directory name, so each name starts with its class ID."""
    names = [re.sub(r"\W", "_", f"{index:03d}_{name}")[:_MAX_CLASS_NAME_LENGTH] for index, name in enumerate(classes)]
    for split, cases in splits:
        for name in names:
            (directory / split / name).mkdir(parents=True, exist_ok=True)
        for index, class_id in enumerate(cases.frames.get_label_matrix(classes).argmax(1)):
            _write_image(directory / split / names[class_id] / f"{cases.ids[index]}.png", cases.frames, index)


def _format_labels(frames: Dataset, task: Task) -> Iterator[str]:
    """Yield the text of each frame's label file."""
    if isinstance(task, DetectionTask):
        for boxes in task.get_ground_truth(frames):
            yield "".join(format_yolo_box(box[4], box[:4]) for box in boxes.tolist())
        return
    for index in range(len(frames)):
        mask = frames.read_mask(index)
        lines = []
        for class_id, vertices, _ in trace_polygons(mask):
            fractions = (vertices / np.array(mask.shape[::-1])).ravel()
            lines.append(" ".join([str(class_id - 1), *(f"{fraction:.6f}" for fraction in fractions)]) + "\n")
        yield "".join(lines)


def _write_image(path: Path, frames: Dataset, index: int) -> None:
    if not path.exists():
        write_png(path, frames.read_image(index))
