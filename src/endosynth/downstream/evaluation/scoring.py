"""Conversion of prediction files to the per-image results from which a comparison computes its statistics."""

import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.splits import select_scored_frames
from endosynth.downstream.evaluation.discovery import PredictionFiles
from endosynth.downstream.evaluation.prediction_files import TABLE_FILE, get_case_ids, get_probability_column
from endosynth.downstream.settings import TaskName
from endosynth.downstream.tasks import SegmentationTask, Task
from endosynth.errors import InputError
from endosynth.io.spreadsheets import unescape_formula

DEFAULT_SCORE_THRESHOLD = 0.25  # Ultralytics' default
_MAX_DETECTIONS = 100  # per image, as in COCO
_BOX_VALUE_COUNT = 6  # the class ID, the center, the size and the score
_SUBPIXEL_BITS = 4


def infer_task(files: PredictionFiles, real: Dataset) -> TaskName:
    """Return the task that the kind of prediction files implies."""
    if files.select(".png"):
        return "segmentation"
    if texts := files.select(".txt").values():
        has_polygon = any(len(line.split()) > _BOX_VALUE_COUNT for text in texts for line in text.splitlines())
        return "segmentation" if has_polygon else "detection"
    if TABLE_FILE in files.contents:
        return "triplets" if "triplets" in real.list_tasks() else "classification"
    raise InputError(f"{files.path} has no predictions. Add PNG masks, YOLO text files or {TABLE_FILE}.")


@dataclass(frozen=True)
class PredictionScorer:
    task: Task
    real: Dataset

    @cached_property
    def test(self) -> Dataset:
        """The test frames that a comparison scores."""
        test = self.real.split("test")
        return self.task.select_usable(select_scored_frames(test) if self.task.localizes_objects else test)

    def compute_per_image_results(self, files: PredictionFiles) -> np.ndarray:
        if isinstance(self.task, SegmentationTask):
            return self._score_masks(self.task, files)
        if self.task.target.task == "detection":
            return self._read_detections(files)
        return self._read_probabilities(files)

    @cached_property
    def _case_ids(self) -> list[str]:
        return get_case_ids(self.test)

    def _score_masks(self, task: SegmentationTask, files: PredictionFiles) -> np.ndarray:
        masks = files.select(".png")
        polygons = {} if masks else self._select_text_files(files)
        if masks:
            self._check_completeness(masks, files.path)
        results = []
        for index, case_id in enumerate(self._case_ids):
            ground_truth = self.test.read_mask(index)
            if masks:
                predicted = self._decode_mask(masks[case_id], ground_truth.shape, files.path / f"{case_id}.png")
            else:
                path = files.path / f"{case_id}.txt"
                predicted = self._draw_polygons(polygons.get(case_id, b""), ground_truth.shape, path)
            results.append(task.score_mask(predicted, ground_truth))
        return np.array(results)

    def _decode_mask(self, content: bytes, shape: tuple[int, ...], path: Path) -> np.ndarray:
        try:
            with Image.open(io.BytesIO(content)) as image:
                if image.size != shape[::-1]:
                    raise InputError(
                        f"{path} is {image.width}×{image.height}, but its test frame is {shape[1]}×{shape[0]}. "
                        "Predict on the frames that `export-arms` wrote, and keep their size."
                    )
                mask = np.array(image if len(image.getbands()) == 1 else image.convert("L"))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read ({error}). Write the mask again.") from None
        class_count = len(self.task.target.classes)
        if class_count == 2 and np.isin(mask, (0, 255)).all():
            mask = mask > 0
        if mask.max() >= class_count:
            raise InputError(f"{path} has the value {mask.max()}. Write class IDs from 0 to {class_count - 1}.")
        return mask.astype(np.uint8)

    def _draw_polygons(self, content: bytes, shape: tuple[int, ...], path: Path) -> np.ndarray:
        """Sample the polygons at the pixel centers. `fillPoly` includes boundaries, so it draws at a larger scale."""
        scale = 4
        mask = np.zeros(np.multiply(shape, scale), np.uint8)
        for row in reversed(_parse_rows(content, len(self.task.target.classes) - 1, path)):  # the best comes first
            if len(row) <= _BOX_VALUE_COUNT:
                raise InputError(f"{path} has a line with fewer than three vertices. For boxes, set --task detection.")
            vertex_count = (len(row) - 1) // 2  # a score may follow the vertices
            vertices = row[1 : 1 + 2 * vertex_count].reshape(-1, 2) * mask.shape[::-1] - 0.5
            fixed_point = np.round(vertices * 2**_SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(mask, [fixed_point], int(row[0]) + 1, shift=_SUBPIXEL_BITS)
        return np.ascontiguousarray(mask[scale // 2 :: scale, scale // 2 :: scale])

    def _read_detections(self, files: PredictionFiles) -> np.ndarray:
        texts = self._select_text_files(files)
        results = np.zeros((len(self.test), _MAX_DETECTIONS, 7), np.float32)
        for index, case_id in enumerate(self._case_ids):
            path = files.path / f"{case_id}.txt"
            rows = _parse_rows(texts.get(case_id, b""), len(self.task.target.classes), path)
            if any(len(row) != _BOX_VALUE_COUNT for row in rows):
                raise InputError(f"{path} needs lines of `class x y width height score`. Predict with save_conf=True.")
            values = np.reshape(rows, (-1, _BOX_VALUE_COUNT))
            values = values[np.argsort(-values[:, 5], kind="stable")[:_MAX_DETECTIONS]]
            class_ids, centers, sizes, scores = np.hsplit(values, [1, 3, 5])
            results[index, : len(values), :6] = np.hstack([centers - sizes / 2, centers + sizes / 2, class_ids, scores])
        threshold = files.get_validation_record().threshold
        results[..., 6] = DEFAULT_SCORE_THRESHOLD if threshold is None else threshold
        return results

    def _select_text_files(self, files: PredictionFiles) -> Mapping[str, bytes]:
        """Ultralytics writes no file for a frame without objects, so only the names that are present are checked."""
        texts = files.select(".txt")
        if texts.keys().isdisjoint(self._case_ids):
            raise InputError(
                f"{files.path} has no prediction for any test frame, such as {self._case_ids[0]}. Keep the names "
                "that `export-arms` wrote. If the model found nothing, add an empty text file for one frame."
            )
        unknown_ids = texts.keys() - set(get_case_ids(self.real))
        if unknown_ids:
            raise InputError(f"{files.path} has {min(unknown_ids)}.txt, which is no frame of --real. Check both paths.")
        return texts

    def _read_probabilities(self, files: PredictionFiles) -> np.ndarray:
        path = files.path / TABLE_FILE
        columns = list(map(get_probability_column, self.task.target.classes))
        try:
            table = pd.read_csv(io.BytesIO(files.contents.get(TABLE_FILE, b"")), dtype=str, keep_default_na=False)
            probabilities = table[columns].to_numpy().astype(float)
            names = [PurePosixPath(unescape_formula(name)).name for name in table["file_name"]]
        except (ValueError, KeyError):
            expected = ", ".join(["file_name", *columns])
            raise InputError(f"{path} is missing or invalid. Write a table with the columns: {expected}.") from None
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise InputError(f"{path} has values outside 0..1. Write probabilities, not logits.")
        case_ids = set(self._case_ids)
        row_indices = {
            name if name in case_ids else PurePosixPath(name).stem: index for index, name in enumerate(names)
        }
        if len(row_indices) < len(names):
            raise InputError(f"{path} lists a frame twice. Write one table for each seed.")
        self._check_completeness(row_indices, path)
        return probabilities[[row_indices[case_id] for case_id in self._case_ids]]

    def _check_completeness(self, predicted_ids: Collection[str], path: Path) -> None:
        missing_ids = [case_id for case_id in self._case_ids if case_id not in predicted_ids]
        if missing_ids:
            raise InputError(
                f"{path} lacks {len(missing_ids):,} of {len(self._case_ids):,} test frames, such as {missing_ids[0]}. "
                "Predict every test frame, and keep the names that `export-arms` wrote."
            )


def _parse_rows(content: bytes, class_count: int, path: Path) -> list[np.ndarray]:
    """Parse the lines of a YOLO text file: a class ID followed by fractions."""
    try:
        rows = [np.array([float(value) for value in line.split()]) for line in content.splitlines() if line.strip()]
    except ValueError:
        raise InputError(f"{path} contains text other than numbers. Write it in YOLO's format.") from None
    for row in rows:
        if row[0] not in range(class_count):
            raise InputError(f"{path} has the class ID {row[0]:g}. Use 0 to {class_count - 1}, as in data.yaml.")
        if not (np.abs(row[1:] - 0.5) <= 1).all():  # a box may extend beyond the image
            raise InputError(f"{path} has values outside 0..1. Write fractions of the image size, not pixels.")
    return rows
