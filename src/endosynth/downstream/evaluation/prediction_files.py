"""One model's test predictions as files that are named by case ID.

Masks are `CASE.png` with class IDs, as nnU-Net writes them. Boxes and polygons are `CASE.txt`, as Ultralytics writes
them. Class probabilities are the rows of `predictions.csv`.
"""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
import pandas as pd
import torch

from endosynth.data.dataset import Dataset
from endosynth.downstream.tasks import Task, probabilities_to_mask
from endosynth.io.atomic import atomic_write
from endosynth.io.spreadsheets import escape_formula
from endosynth.schema import FrozenModel

PREDICTIONS_DIRECTORY = "predictions"  # in a comparison's directory: ARM/seed-N.zip
TABLE_FILE = "predictions.csv"
VALIDATION_FILE = "validation.json"


class ValidationRecord(FrozenModel):
    """The optional `validation.json` beside a model's predictions: what was determined on the validation split."""

    score: float | None = None  # the primary metric
    threshold: float | None = None  # a detector's score threshold


def get_case_ids(frames: Dataset) -> list[str]:
    """Return the name under which each frame of a prepared dataset is exported, and its prediction is expected."""
    paths = [PurePosixPath(name.removeprefix("images/")).with_suffix("") for name in frames.table["file_name"]]
    return ["_".join(path.parts) for path in paths]


def get_probability_column(class_name: str) -> str:
    return escape_formula(f"probability of {class_name}")


def encode_masks(task: Task, logits: torch.Tensor, frames: Dataset) -> Iterator[bytes]:
    """Yield a segmenter's masks for `frames` as PNG files, at the resolution at which they are scored."""
    for index, probabilities in enumerate(task.compute_probabilities(logits)):
        mask = probabilities_to_mask(probabilities, frames.read_mask(index).shape)
        yield cv2.imencode(".png", mask)[1].tobytes()


def format_yolo_box(class_id: float, edges: Sequence[float], score: float | None = None) -> str:
    """Format a line of the class ID, the center, the size and the score. `edges` are left, top, right and bottom."""
    left, top, right, bottom = edges
    values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, *([] if score is None else [score])]
    return " ".join([str(int(class_id)), *map(str, values)]) + "\n"


def format_results(task: Task, per_image_results: np.ndarray, test: Dataset) -> dict[str, str]:
    """Return the prediction files of a detector or a classifier, by name."""
    case_ids = get_case_ids(test)
    if task.target.task == "detection":
        return {
            f"{case_id}.txt": "".join(format_yolo_box(row[4], row[:4], row[5]) for row in rows if row[5] > 0)
            for case_id, rows in zip(case_ids, per_image_results.tolist(), strict=True)
        }
    table = pd.DataFrame(per_image_results, columns=list(map(get_probability_column, task.target.classes)))
    table.insert(0, "file_name", [escape_formula(f"{case_id}.png") for case_id in case_ids])
    return {TABLE_FILE: table.to_csv(index=False, lineterminator="\n")}


def write_archive(path: Path, files: Mapping[str, bytes | str]) -> None:
    """Write a zip archive whose bytes depend only on `files`."""
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def read_archive(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {entry.filename: archive.read(entry) for entry in archive.infolist() if not entry.is_dir()}
