"""Detection as a `Task`: its targets are padded boxes, and its logits are the dense maps of `dense_maps`."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from endosynth.data.dataset import Dataset
from endosynth.downstream.detection.dense_maps import BOX_CHANNEL_COUNT, compute_detection_loss, decode_detections
from endosynth.downstream.detection.ground_truth import has_ground_truth, pad_ground_truth, read_ground_truth
from endosynth.downstream.detection.metrics import DetectionMatches
from endosynth.downstream.tasks import Scorer, TargetSpec, Task
from endosynth.errors import InputError

# Per-image results are detections with one more column, because each fold's detector has its own score threshold.
_THRESHOLD_COLUMN = 6
_THRESHOLD_BUFFER = "score_threshold"


class DetectionTask(Task):
    localizes_objects = True

    def __init__(self, target: TargetSpec) -> None:
        super().__init__(target)
        self._ground_truth_cache: dict[tuple[Path, tuple[str, ...]], list[np.ndarray]] = {}

    @property
    def output_count(self) -> int:
        return BOX_CHANNEL_COUNT + len(self.target.classes)

    def compute_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return compute_detection_loss(logits, targets)

    def compute_probabilities(self, logits: torch.Tensor) -> np.ndarray:
        """Return the detections of `decode_detections`, whose last column is a probability."""
        return decode_detections(logits)

    def select_usable(self, dataset: Dataset) -> Dataset:
        if not len(dataset):
            return dataset
        is_usable = has_ground_truth(dataset, self.target.classes)
        if not is_usable.any():
            raise InputError(
                f"A detector needs boxes or masks, but the images in {dataset.root} have none. Add COCO, YOLO or "
                "Pascal VOC annotations, or choose another --task."
            )
        if not dataset.info.mask_classes:
            self.get_ground_truth(dataset)  # raises for unknown classes, before any training
        return dataset.select(is_usable)

    def describe_missing_data(self, dataset: Dataset) -> str | None:
        return None if any(map(len, self.get_ground_truth(dataset))) else "no box"

    def get_ground_truth(self, dataset: Dataset) -> list[np.ndarray]:
        key = (dataset.root, tuple(dataset.table["file_name"]))
        if key not in self._ground_truth_cache:
            self._ground_truth_cache[key] = read_ground_truth(dataset, self.target.classes)
        return self._ground_truth_cache[key]

    def load_targets(self, dataset: Dataset) -> torch.Tensor:
        return pad_ground_truth(self.get_ground_truth(dataset))

    def match_detections(self, per_image_results: np.ndarray, dataset: Dataset) -> DetectionMatches:
        ground_truth = self.get_ground_truth(dataset)
        return DetectionMatches.from_detections(per_image_results, ground_truth, len(self.target.classes))

    def compute_per_image_results(self, logits: torch.Tensor, dataset: Dataset) -> np.ndarray:
        return np.pad(decode_detections(logits), ((0, 0), (0, 0), (0, 1)))

    def create_scorer(self, per_image_results: np.ndarray, dataset: Dataset) -> Scorer:
        matches = self.match_detections(per_image_results, dataset)
        score_thresholds = per_image_results[:, 0, _THRESHOLD_COLUMN]
        return lambda is_selected: matches.compute_metrics(is_selected, score_thresholds)

    def count_outcomes(self, per_image_results: np.ndarray, dataset: Dataset) -> dict[str, np.ndarray]:
        """Return each image's numbers of objects, true positives and false alarms, at the score threshold."""
        matches = self.match_detections(per_image_results, dataset)
        true_positives, false_alarms = matches.count_reported(per_image_results[:, 0, _THRESHOLD_COLUMN])
        return {"objects": matches.object_counts.sum(1), "true_positives": true_positives, "false_alarms": false_alarms}

    def compute_validation_score(self, validation_results: np.ndarray, dataset: Dataset) -> float:
        matches = self.match_detections(validation_results, dataset)
        return matches.compute_metrics(np.ones(len(dataset), bool), np.zeros(len(dataset)))["map50"]

    def calibrate_threshold(self, network: nn.Module, validation_results: np.ndarray, validation: Dataset) -> None:
        """Store in `network` the score threshold with the best F1 score on the validation frames."""
        threshold = self.match_detections(validation_results, validation).select_score_threshold()
        set_score_threshold(network, threshold)

    def record_threshold(self, network: nn.Module, per_image_results: np.ndarray) -> None:
        per_image_results[..., _THRESHOLD_COLUMN] = get_score_threshold(network)


def add_score_threshold(network: nn.Module) -> None:
    """Add the threshold as a buffer, so that it is saved with the weights of any detector."""
    network.register_buffer(_THRESHOLD_BUFFER, torch.zeros(()))


def get_score_threshold(network: nn.Module) -> float:
    """Return the lowest score at which a trained detector reports an object."""
    return float(network.get_buffer(_THRESHOLD_BUFFER))


def set_score_threshold(network: nn.Module, threshold: float) -> None:
    network.get_buffer(_THRESHOLD_BUFFER).fill_(threshold)


def get_recorded_threshold(per_image_results: np.ndarray) -> float:
    """Return the score threshold of the detector that produced `per_image_results`."""
    return float(per_image_results[0, 0, _THRESHOLD_COLUMN])
