"""Whether each box shows its class, according to a linear classifier of the DINOv2 patch tokens inside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from endosynth.auditing.encoders import DINOV2_INPUT_SIZE
from endosynth.data.boxes import letterbox_boxes, read_boxes
from endosynth.data.dataset import Dataset
from endosynth.pretrained.dinov2 import DINOV2_PATCH_SIZE
from endosynth.pretrained.feature_cache import CachedFeatures

_GRID_SIZE = DINOV2_INPUT_SIZE // DINOV2_PATCH_SIZE
_SIGMAS_PER_BOX = 4.0  # a box's side length, in standard deviations of its pooling Gaussian
_MIN_SIGMA = 0.3  # in patches
_BACKGROUND_SAMPLES_PER_IMAGE = 4
_MAX_BACKGROUND_OVERLAP = 0.05  # the fraction of a background sample's weight that may lie in annotated boxes
_L2_PENALTY = 30.0
_ABSENT_CLASS_LOGIT = -20.0  # the bias of a class without training samples


@dataclass(frozen=True)
class PatchBoxes:
    """The boxes of a dataset, as weights on the grid of patch tokens."""

    image_indices: torch.Tensor  # (boxes,), ascending
    class_ids: torch.Tensor  # (boxes,); -1 for a class that the real data lacks
    edges: torch.Tensor  # (boxes, 4): left, top, right and bottom, in patches

    @classmethod
    def from_dataset(cls, dataset: Dataset, classes: Sequence[str]) -> Self:
        class_ids = {name: class_id for class_id, name in enumerate(classes)}
        rows = []
        for index, boxes in enumerate(read_boxes(dataset)):
            height, width = dataset.read_image(index).shape[:2]
            for label, *edges in letterbox_boxes(boxes, height, width, DINOV2_INPUT_SIZE):
                rows.append([index, class_ids.get(label, -1), *edges])
        table = torch.tensor(rows).view(-1, 6)
        return cls(table[:, 0].long(), table[:, 1].long(), table[:, 2:] * _GRID_SIZE)

    def compute_pooling_weights(self) -> torch.Tensor:
        """Return Gaussian weights (boxes, patches) that sum to 1, because a box's corners are mostly background."""
        start, end = self.edges[..., None].split(2, 1)
        sigmas = ((end - start) / _SIGMAS_PER_BOX).clamp_min(_MIN_SIGMA)
        distances = (torch.arange(_GRID_SIZE) + 0.5 - (start + end) / 2) / sigmas
        columns, rows = (-distances.square() / 2).softmax(2).unbind(1)
        return (rows[:, :, None] * columns[:, None]).flatten(1)

    def compute_coverage(self) -> torch.Tensor:
        """Return the fraction of each patch that each box covers, (boxes, patches)."""
        start, end = self.edges[..., None].split(2, 1)
        positions = torch.arange(_GRID_SIZE)
        columns, rows = (end.minimum(positions + 1) - start.maximum(positions)).clamp_min(0).unbind(1)
        return (rows[:, :, None] * columns[:, None]).flatten(1)

    def compute_agreement(self, responses: torch.Tensor) -> np.ndarray:
        """Return each image's lowest probability that a box shows its class, or 1 if it has no box.

        `responses` (images, patches, classes + 1) are the patch logits of the weights from `fit_box_probe`.
        """
        logits = (self.compute_pooling_weights()[..., None] * responses[self.image_indices]).sum(1)
        probabilities = logits.softmax(1)[torch.arange(len(logits)), self.class_ids] * (self.class_ids >= 0)
        return torch.ones(len(responses)).scatter_reduce(0, self.image_indices, probabilities, "amin").numpy()


def fit_box_probe(
    features: CachedFeatures, boxes: PatchBoxes, class_count: int, rng: np.random.Generator
) -> torch.Tensor | None:
    """Return the weights (width + 1, class_count + 1), whose last row is the bias and last column the background.

    Background samples are boxes of other images that overlap no object, so that position and size reveal nothing.
    The result is None if there is no such sample and only one class.
    """
    pooling_weights = boxes.compute_pooling_weights()
    coverage = boxes.compute_coverage()
    inputs = []
    class_ids = []
    image_tokens = (tokens[1:] for chunk in features.iterate_chunks() for tokens in chunk)
    for index, tokens in enumerate(image_tokens):
        is_in_image = boxes.image_indices == index
        candidate_indices = rng.integers(len(pooling_weights), size=_BACKGROUND_SAMPLES_PER_IMAGE)
        candidates = pooling_weights[torch.from_numpy(candidate_indices)]
        background = candidates[candidates @ coverage[is_in_image].sum(0) <= _MAX_BACKGROUND_OVERLAP]
        inputs.append(torch.cat([pooling_weights[is_in_image], background]) @ tokens.float())
        class_ids += [*boxes.class_ids[is_in_image].tolist(), *[class_count] * len(background)]
    if len(set(class_ids)) < 2:
        return None
    probe = LogisticRegression(alpha=_L2_PENALTY, max_iter=500, tol=1e-3, class_weight="balanced")
    probe.fit(torch.cat(inputs).numpy(), class_ids)
    fitted_weights = torch.from_numpy(np.vstack([probe.coef_.T, probe.intercept_])).float()
    if len(probe.classes_) == 2:  # scikit-learn stores only the logit of the second class
        fitted_weights = F.pad(fitted_weights, (1, 0))
    weights = torch.zeros(len(fitted_weights), class_count + 1)
    weights[-1] = _ABSENT_CLASS_LOGIT
    weights[:, probe.classes_] = fitted_weights
    return weights
