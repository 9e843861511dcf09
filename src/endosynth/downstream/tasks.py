"""The loss, predictions and metrics of each task: segmentation, classification and triplet recognition.

Detection is in `detection.task`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from typing import ClassVar

import cv2
import numpy as np
import torch
from torch.nn import functional as F

from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.downstream import metrics
from endosynth.downstream.detection.ground_truth import list_detection_classes
from endosynth.downstream.lesion_metrics import compute_lesion_results, summarize_lesion_results
from endosynth.downstream.settings import TaskName
from endosynth.downstream.triplets import COMPONENTS, decompose_triplets
from endosynth.errors import InputError
from endosynth.io.names import is_negative_label
from endosynth.schema import FrozenModel

# Maps a boolean selection of images to metrics by name. The primary metric, which decides verdicts, comes first.
type Scorer = Callable[[np.ndarray], dict[str, float]]


class TargetSpec(FrozenModel):
    """What a model predicts."""

    task: TaskName
    classes: tuple[str, ...]  # mask classes with the background first, box classes, or labels
    single_label: bool = False  # each image has exactly one class
    positive_class: int | None = None  # binary classification: the class that precision and recall refer to


class Task(ABC):
    uses_masks: ClassVar[bool] = False
    localizes_objects: ClassVar[bool] = False  # the targets are masks or boxes, which follow geometric transforms

    def __init__(self, target: TargetSpec) -> None:
        self.target = target

    @property
    def output_count(self) -> int:
        """The size of the second dimension of a network's logits."""
        return len(self.target.classes)

    @abstractmethod
    def compute_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def compute_probabilities(self, logits: torch.Tensor) -> np.ndarray:
        """Return probabilities with the classes along the second axis."""

    @abstractmethod
    def select_usable(self, dataset: Dataset) -> Dataset:
        """Return the images that have the annotation which this task requires."""

    @abstractmethod
    def create_scorer(self, per_image_results: np.ndarray, dataset: Dataset) -> Scorer:
        """Return a function that scores any subset of `dataset`, as the jackknife requires."""

    @abstractmethod
    def describe_missing_data(self, dataset: Dataset) -> str | None:
        """Return why a model cannot be trained or scored on this real dataset, or None if it can."""

    def balance_weights(self, weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Rescale the sampling weights (n) of images with `labels` (n, classes), so that classes are equally likely."""
        return weights

    def compute_per_image_results(self, logits: torch.Tensor, dataset: Dataset) -> np.ndarray:
        """Reduce the logits to one row per image, which holds everything that a scorer needs."""
        return self.compute_probabilities(logits)

    def compute_validation_results(self, logits: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
        """Reduce the logits to one row per image, for `compute_validation_score`."""
        return self.compute_probabilities(logits)

    def compute_validation_score(self, validation_results: np.ndarray, dataset: Dataset) -> float:
        """Return the primary metric, by which checkpoints are selected."""
        scores = self.create_scorer(validation_results, dataset)(np.ones(len(dataset), bool))
        return next(iter(scores.values()))


class SegmentationTask(Task):
    uses_masks = True
    localizes_objects = True

    def compute_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return cross-entropy plus soft Dice loss. Dice is per image, so small lesions count as much as large ones."""
        logits = F.interpolate(logits.float(), targets.shape[-2:], mode="bilinear").contiguous()
        one_hot = self._encode_one_hot(targets).float()
        log_probabilities = logits.log_softmax(1)
        probabilities = log_probabilities.exp() * (targets != IGNORE_INDEX)[:, None]
        smoothing = targets[0].numel() / 1000  # 0.1% of the pixels of one image
        intersection = (probabilities * one_hot)[:, 1:].sum((2, 3))
        total_area = (probabilities + one_hot)[:, 1:].sum((2, 3))
        dice = (2 * intersection + smoothing) / (total_area + smoothing)
        cross_entropy = -(log_probabilities * one_hot).sum(1).mean()
        return cross_entropy + 1 - dice.mean()

    def compute_probabilities(self, logits: torch.Tensor) -> np.ndarray:
        return logits.softmax(1).numpy()

    def select_usable(self, dataset: Dataset) -> Dataset:
        if len(dataset) and not dataset.info.mask_classes:
            raise InputError(
                "A segmenter needs masks, but the synthetic images have none. Add a `masks` directory, or create masks "
                "with `endosynth annotate IMAGES --synthetic --like DATA --out DIR`."
            )
        return dataset.select(dataset.has_mask())

    def describe_missing_data(self, dataset: Dataset) -> str | None:
        return None if dataset.has_mask().any() else "no annotated frame"

    def compute_per_image_results(self, logits: torch.Tensor, dataset: Dataset) -> np.ndarray:
        """Return each image's MASK_METRICS followed by its `LesionResults`, at the resolution of its stored mask."""
        results = []
        for index, probabilities in zip(range(len(dataset)), self.compute_probabilities(logits), strict=True):
            ground_truth = dataset.read_mask(index)
            results.append(self.score_mask(probabilities_to_mask(probabilities, ground_truth.shape), ground_truth))
        return np.array(results)

    def score_mask(self, predicted: np.ndarray, ground_truth: np.ndarray) -> list[float]:
        mask_metrics = metrics.compute_mask_metrics(predicted, ground_truth, self.output_count)
        return [*mask_metrics, *compute_lesion_results(predicted, ground_truth, self.output_count)]

    def create_scorer(self, per_image_results: np.ndarray, dataset: Dataset) -> Scorer:
        def score_subset(is_selected: np.ndarray) -> dict[str, float]:
            mask_metrics, lesion_results = np.hsplit(per_image_results[is_selected], [len(metrics.MASK_METRICS)])
            scores = dict(zip(metrics.MASK_METRICS, mask_metrics.mean(0).tolist(), strict=True))
            if lesion_results.size:  # jobs of format version 1 stored no lesion results
                scores |= summarize_lesion_results(lesion_results)
            return scores

        return score_subset

    def compute_validation_results(self, logits: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
        """Return each image's Dice score at the resolution of `targets`, which avoids reading the stored masks."""
        batch_probabilities = self.compute_probabilities(logits)
        masks = [probabilities_to_mask(probabilities, targets.shape[1:]) for probabilities in batch_probabilities]
        class_ids = torch.from_numpy(np.stack(masks)).masked_fill(targets == IGNORE_INDEX, 0)
        predicted = self._encode_one_hot(class_ids)[:, 1:]
        ground_truth = self._encode_one_hot(targets)[:, 1:]
        dice = 2 * (predicted & ground_truth).sum((2, 3)) / (predicted.sum((2, 3)) + ground_truth.sum((2, 3)))
        # A class that is absent from both masks has a Dice of NaN. An image with only such classes scores 1.
        return dice.nanmean(1).nan_to_num(1).numpy()

    def compute_validation_score(self, validation_results: np.ndarray, dataset: Dataset) -> float:
        return float(validation_results.mean())

    def _encode_one_hot(self, class_ids: torch.Tensor) -> torch.Tensor:
        """Convert class IDs (n, h, w) to booleans (n, classes, h, w). Ignored pixels are False in every class."""
        return torch.stack([class_ids == class_id for class_id in range(self.output_count)], 1)


class ClassificationTask(Task):
    # Most labels of a multi-label image are absent. Starting from that prior saves about 100 steps.
    _MULTI_LABEL_BIAS = -2.5

    def compute_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.target.single_label:
            return F.cross_entropy(logits.float(), targets)
        return F.binary_cross_entropy_with_logits(logits.float() + self._MULTI_LABEL_BIAS, targets)

    def compute_probabilities(self, logits: torch.Tensor) -> np.ndarray:
        return self.activate_logits(logits.double()).numpy()

    def activate_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the probabilities (n, classes) as a tensor."""
        logits = logits[:, : len(self.target.classes)]
        return logits.softmax(1) if self.target.single_label else (logits + self._MULTI_LABEL_BIAS).sigmoid()

    def select_usable(self, dataset: Dataset) -> Dataset:
        is_labeled = dataset.get_label_matrix(self.target.classes).any(1)
        if len(dataset) and not is_labeled.any():
            raise InputError(f"The images in {dataset.root} have no labels. Put them in one directory per class.")
        # In multi-label data, an image without labels is a valid negative example.
        return dataset.select(is_labeled) if self.target.single_label else dataset

    def describe_missing_data(self, dataset: Dataset) -> str | None:
        labels = dataset.get_label_matrix(self.target.classes)
        distinct_label_sets = np.unique(labels[labels.any(1)], axis=0)
        return "only one class" if len(distinct_label_sets) < 2 else None

    def balance_weights(self, weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Without balancing, a class-balanced synthetic dataset would win the comparison for that reason alone.
        has_no_label = (labels.sum(1, keepdim=True) == 0).float()
        membership = torch.cat([labels, has_no_label], 1)
        class_weights = (weights @ membership).clamp_min(1e-9)
        return weights * (membership / class_weights).amax(1)

    def create_scorer(self, per_image_results: np.ndarray, dataset: Dataset) -> Scorer:
        labels = dataset.get_label_matrix(self.target.classes)

        def score_subset(is_selected: np.ndarray) -> dict[str, float]:
            return metrics.compute_classification_metrics(
                per_image_results[is_selected],
                labels[is_selected],
                self.target.single_label,
                self.target.positive_class,
            )

        return score_subset


class TripletTask(ClassificationTask):
    """The logits are those of the triplets, followed by those of the instruments, the verbs and the targets."""

    _PREDICTED_COMPONENTS = ("ivt", "i", "v", "t")

    @cached_property
    def _memberships(self) -> dict[str, np.ndarray]:
        return {component: decompose_triplets(self.target.classes, component)[1] for component in COMPONENTS}

    @property
    def head_sizes(self) -> list[int]:
        """The numbers of triplets, instruments, verbs and targets."""
        return [self._memberships[component].shape[1] for component in self._PREDICTED_COMPONENTS]

    @property
    def output_count(self) -> int:
        return sum(self.head_sizes)

    def compute_loss(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the sum of the binary cross-entropies of the four heads."""
        losses = []
        for component, head_logits in zip(self._PREDICTED_COMPONENTS, logits.split(self.head_sizes, 1), strict=True):
            head_targets = (targets.float() @ targets.new_tensor(self._memberships[component]) > 0).float()
            losses.append(super().compute_loss(head_logits, head_targets))
        return torch.stack(losses).sum()

    def balance_weights(self, weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Balancing a hundred triplets would spend most steps on the few frames of the rarest ones.
        return weights

    def create_scorer(self, per_image_results: np.ndarray, dataset: Dataset) -> Scorer:
        labels = dataset.get_label_matrix(self.target.classes)
        videos = dataset.table["group"].to_numpy()

        @cache  # jackknife subsets consist of whole videos, so most calls repeat
        def score_video(component: str, indices: tuple[int, ...]) -> np.ndarray:
            return metrics.compute_component_average_precisions(
                per_image_results[list(indices)], labels[list(indices)], self._memberships[component]
            )

        def score_subset(is_selected: np.ndarray) -> dict[str, float]:
            indices_by_video = [
                tuple(np.flatnonzero(is_selected & (videos == video))) for video in np.unique(videos[is_selected])
            ]
            scores = {}
            for component in COMPONENTS:
                average_precisions = np.stack([score_video(component, indices) for indices in indices_by_video])
                scores[f"ap_{component}"] = metrics.compute_videowise_mean(average_precisions)
            return scores

        return score_subset


_TASK_CLASSES: dict[TaskName, Callable[[TargetSpec], Task]] = {
    "segmentation": SegmentationTask,
    "classification": ClassificationTask,
    "triplets": TripletTask,
}


def create_task(target: TargetSpec) -> Task:
    if target.task == "detection":
        from endosynth.downstream.detection.task import DetectionTask  # imported here to avoid a circular import

        return DetectionTask(target)
    return _TASK_CLASSES[target.task](target)


def infer_target(real: Dataset, task: TaskName) -> TargetSpec:
    """Infer the prediction target of `task` from the train and validation splits of `real`."""
    if task == "segmentation":
        return TargetSpec(task=task, classes=real.info.mask_classes)
    if task == "detection":
        return TargetSpec(task=task, classes=list_detection_classes(real))
    classes = real.info.classes
    labels = real.split("train", "val").get_label_matrix()
    single_label = task == "classification" and bool((labels.sum(1) <= 1).all())
    positive_class = None
    if single_label and len(classes) == 2:
        # Prefer the class whose name is not negative (such as `normal`), then the rarer class, then the second.
        positive_class = min((1, 0), key=lambda index: (is_negative_label(classes[index]), labels[:, index].sum()))
    return TargetSpec(task=task, classes=classes, single_label=single_label, positive_class=positive_class)


def probabilities_to_mask(probabilities: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize probabilities (classes, h, w) to `shape` (height, width), and return their argmax as a uint8 mask."""
    size = tuple(shape[::-1])
    mask = np.zeros(shape, np.uint8)
    max_probability = cv2.resize(probabilities[0], size)
    for class_id in range(1, len(probabilities)):
        probability = cv2.resize(probabilities[class_id], size)
        mask[probability > max_probability] = class_id
        max_probability = np.maximum(max_probability, probability)
    return mask
