"""Whether images match their masks, boxes and labels, according to linear probes fitted on real training frames."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from endosynth.auditing.box_agreement import PatchBoxes, fit_box_probe
from endosynth.auditing.mask_agreement import PatchMasks, calibrate_mask_threshold, fit_mask_probe, predict_responses
from endosynth.auditing.realism.metrics import MIN_IMAGE_COUNT
from endosynth.data.boxes import has_box_annotation, list_box_classes, read_boxes
from endosynth.data.dataset import Dataset
from endosynth.downstream.triplets import build_part_matrix
from endosynth.pretrained.feature_cache import CachedFeatures
from endosynth.schema import FrozenModel

type AnnotationKind = Literal["mask", "box", "label", "triplet"]

_MAX_THRESHOLDS = {"box": 0.2, "label": 0.2, "triplet": 0.3}
_VALIDATION_QUANTILE = 0.05
_MAX_MASK_FRAMES = 600  # for fitting and calibrating the mask probe; their tokens take 120 MB
_CONSTANT_LOGIT = 10  # the bias of a class that is always present; its negative is that of an absent class
_LABEL_PROBE_L2_PENALTY = 100

_LABEL_SMOOTHING = 1e-6
_NO_LABEL_SMOOTHING = 0.2  # lets an image without labels agree with a prediction of no class

_MIN_SHUFFLED_PAIRS = 1000
_MIN_REAL_ADVANTAGE = 0.1  # below this, the probe cannot tell true annotations from shuffled ones


class ConsistencySummary(FrozenModel):
    threshold: float  # a lower agreement is a label mismatch
    real_median: float  # of real frames that the probe was not fitted on
    real_images: int
    images: int
    median: float
    flagged: int
    shuffled: bool  # whether the annotations match their images hardly better than they match other images


class ConsistencyCheck(NamedTuple):
    agreement: np.ndarray  # (images) in 0..1, or NaN for an image without this kind of annotation
    summary: ConsistencySummary


class EmbeddedDataset(NamedTuple):
    dataset: Dataset
    features: CachedFeatures  # DINOv2 tokens, including the patch tokens if masks or boxes are checked


class _Scores(NamedTuple):
    paired: np.ndarray  # the agreement of each annotated image with its own annotation
    shuffled: np.ndarray  # a sample of agreements with the annotations of random images


def can_check_masks(images: Dataset, real: Dataset) -> bool:
    return bool(images.info.mask_classes) and len(real.info.mask_classes) > 1


def can_check_boxes(images: Dataset, real: Dataset) -> bool:
    """The boxes of an image with a mask are those of the mask, which has its own check."""
    return not can_check_masks(images, real) and any(read_boxes(images)) and any(read_boxes(real))


def can_check_labels(images: Dataset, real: Dataset) -> bool:
    return len(real.info.classes) > 1 and bool(images.get_label_matrix(real.info.classes).any())


def check_label_consistency(
    generated: EmbeddedDataset, real: EmbeddedDataset, rng: np.random.Generator
) -> dict[AnnotationKind, ConsistencyCheck]:
    """Check each kind of annotation that the generated images and the real training and validation frames have."""
    checks: dict[AnnotationKind, ConsistencyCheck | None] = {}
    if can_check_masks(generated.dataset, real.dataset):
        checks["mask"] = _check_masks(generated, real, rng)
    if can_check_boxes(generated.dataset, real.dataset):
        checks["box"] = _check_boxes(generated, real, rng)
    if can_check_labels(generated.dataset, real.dataset):
        kind: AnnotationKind = "triplet" if "triplets" in real.dataset.list_tasks() else "label"
        checks[kind] = _check_labels(kind, generated, real, rng)
    return {kind: check for kind, check in checks.items() if check is not None}


def _check_masks(
    generated: EmbeddedDataset, real: EmbeddedDataset, rng: np.random.Generator
) -> ConsistencyCheck | None:
    """Fit and calibrate the probe by cross-validation, because a small validation split has too few lesions."""
    class_count = len(real.dataset.info.mask_classes)
    candidates = np.flatnonzero(real.dataset.table["split"].isin(["train", "val"]))
    candidates = candidates[real.dataset.select(candidates).has_mask()]
    real_indices = np.sort(rng.permutation(candidates)[:_MAX_MASK_FRAMES])
    frames = real.dataset.select(real_indices)
    real_masks = PatchMasks.from_dataset(frames, class_count)
    is_annotated = generated.dataset.has_mask()
    if len(set(frames.get_groups()[real_masks.has_foreground])) < 2 or not is_annotated.any():
        return None

    tokens = torch.cat([chunk[:, 1:] for chunk in real.features.select(real_indices).iterate_chunks()])
    weights, real_responses = fit_mask_probe(tokens, real_masks, frames.get_groups())
    real_scores = _score_pairs(
        lambda order: real_masks.select(order).compute_agreement(real_responses), len(frames), rng
    )
    threshold = calibrate_mask_threshold(real_scores.paired[real_masks.has_foreground])

    masks = PatchMasks.from_dataset(generated.dataset.select(is_annotated), class_count)
    responses = predict_responses(generated.features.select(np.flatnonzero(is_annotated)), weights)
    scores = _score_pairs(lambda order: masks.select(order).compute_agreement(responses), len(responses), rng)
    agreement = np.full(len(is_annotated), np.nan)
    agreement[is_annotated] = scores.paired
    return ConsistencyCheck(agreement, _summarize_scores(scores, real_scores, threshold))


def _check_boxes(
    generated: EmbeddedDataset, real: EmbeddedDataset, rng: np.random.Generator
) -> ConsistencyCheck | None:
    classes = list_box_classes(real.dataset)
    splits = real.dataset.table["split"].to_numpy()
    train_indices = np.flatnonzero(has_box_annotation(real.dataset) & (splits == "train"))
    train_boxes = PatchBoxes.from_dataset(real.dataset.select(train_indices), classes)
    is_validation = _has_boxes(real.dataset) & (splits == "val")
    if not (len(train_boxes.edges) and is_validation.any()):
        return None
    weights = fit_box_probe(real.features.select(train_indices), train_boxes, len(classes), rng)
    if weights is None:
        return None

    def score_boxes(images: EmbeddedDataset, is_selected: np.ndarray) -> _Scores:
        boxes = PatchBoxes.from_dataset(images.dataset.select(is_selected), classes)
        responses = predict_responses(images.features.select(np.flatnonzero(is_selected)), weights)
        return _score_pairs(lambda order: boxes.compute_agreement(responses[order]), len(responses), rng)

    has_boxes = _has_boxes(generated.dataset)
    scores = score_boxes(generated, has_boxes)
    real_scores = score_boxes(real, is_validation)
    agreement = np.full(len(has_boxes), np.nan)
    agreement[has_boxes] = scores.paired
    return ConsistencyCheck(agreement, _summarize_scores(scores, real_scores, _calibrate_threshold("box", real_scores)))


def _has_boxes(dataset: Dataset) -> np.ndarray:
    return np.array([bool(boxes) for boxes in read_boxes(dataset)], dtype=bool)


def _calibrate_threshold(kind: AnnotationKind, real_scores: _Scores) -> float:
    """A mismatch must be low in absolute terms and below 95% of the validation frames, so that hard images are kept."""
    return min(_MAX_THRESHOLDS[kind], float(np.quantile(real_scores.paired, _VALIDATION_QUANTILE)))


def _check_labels(
    kind: AnnotationKind, generated: EmbeddedDataset, real: EmbeddedDataset, rng: np.random.Generator
) -> ConsistencyCheck | None:
    splits = real.dataset.table["split"].to_numpy()
    is_training = splits == "train"
    is_validation = splits == "val"
    if not (is_training.any() and is_validation.any()):
        return None
    real_inputs = real.features.pooled_tokens
    real_targets = _load_label_targets(kind, real.dataset, real.dataset)
    weights = _fit_label_probes(real_inputs[is_training], real_targets[is_training])

    def score_labels(inputs: torch.Tensor, targets: np.ndarray) -> _Scores:
        probabilities = (inputs @ weights[:-1] + weights[-1]).sigmoid().numpy()
        return _score_pairs(lambda order: _compute_soft_dice(probabilities, targets[order]), len(targets), rng)

    scores = score_labels(generated.features.pooled_tokens, _load_label_targets(kind, generated.dataset, real.dataset))
    real_scores = score_labels(real_inputs[is_validation], real_targets[is_validation])
    threshold = _calibrate_threshold(kind, real_scores)
    return ConsistencyCheck(scores.paired, _summarize_scores(scores, real_scores, threshold))


def _score_pairs(
    compute_agreement: Callable[[np.ndarray], np.ndarray], count: int, rng: np.random.Generator
) -> _Scores:
    """`compute_agreement(order)` scores each of `count` images against the annotation at its position in `order`."""
    shuffle_count = math.ceil(_MIN_SHUFFLED_PAIRS / count)
    shuffled = [compute_agreement(rng.permutation(count)) for _ in range(shuffle_count)]
    return _Scores(compute_agreement(np.arange(count)), np.concatenate(shuffled))


def _summarize_scores(scores: _Scores, real_scores: _Scores, threshold: float) -> ConsistencySummary:
    # The advantage is the mean agreement with the true annotations minus that with shuffled ones.
    real_advantage = real_scores.paired.mean() - real_scores.shuffled.mean()
    advantage = scores.paired.mean() - scores.shuffled.mean()
    is_testable = real_advantage > _MIN_REAL_ADVANTAGE and len(scores.paired) >= 2 * MIN_IMAGE_COUNT
    is_low = scores.paired.mean() < real_scores.paired.mean() - real_advantage / 2
    has_small_advantage = advantage < real_advantage / 3
    return ConsistencySummary(
        threshold=threshold,
        real_median=float(np.median(real_scores.paired)),
        real_images=len(real_scores.paired),
        images=len(scores.paired),
        median=float(np.median(scores.paired)),
        flagged=int((scores.paired < threshold).sum()),
        shuffled=bool(is_testable and is_low and has_small_advantage),
    )


def _load_label_targets(kind: AnnotationKind, dataset: Dataset, real: Dataset) -> np.ndarray:
    """Return the labels of `dataset` as boolean (images, classes), in terms of the classes of `real`."""
    labels = dataset.get_label_matrix(real.info.classes)
    if kind == "triplet":  # most triplets are too rare to learn, but their instruments, verbs and targets are not
        return labels @ build_part_matrix(real.info.classes) > 0
    return labels


def _fit_label_probes(inputs: torch.Tensor, targets: np.ndarray) -> torch.Tensor:
    """Fit one logistic regression per class. Return the weights (width + 1, classes), whose last row is the bias."""
    columns = []
    for labels in targets.T:
        if labels.all() or not labels.any():
            bias = _CONSTANT_LOGIT if labels.any() else -_CONSTANT_LOGIT
            columns.append(np.append(np.zeros(inputs.shape[1]), bias))
            continue
        probe = LogisticRegression(alpha=_LABEL_PROBE_L2_PENALTY, max_iter=500, tol=1e-3, class_weight="balanced")
        probe.fit(inputs.numpy(), labels)
        columns.append(np.append(probe.coef_[0], probe.intercept_))
    return torch.from_numpy(np.stack(columns, 1)).float()


def _compute_soft_dice(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the soft Dice of each row of `probabilities` and `targets` (images, classes)."""
    target_sums = targets.sum(1)
    smoothing = np.where(target_sums > 0, _LABEL_SMOOTHING, _NO_LABEL_SMOOTHING)
    return (2 * (probabilities * targets).sum(1) + smoothing) / (probabilities.sum(1) + target_sums + smoothing)
