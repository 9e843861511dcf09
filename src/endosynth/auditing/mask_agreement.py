"""Whether a mask covers what it claims to, according to a linear probe of DINOv2 patch tokens.

The agreement of a mask is the step of the probe's response across the mask's outline. A lesion has a sharp step even
if its interior is plain, whereas the response to mucosa varies slowly. The constants were chosen by cross-validation
on Kvasir-SEG and CVC-ClinicDB.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import pandas as pd
import torch
from scipy.stats import binom
from torch.nn import functional as F

from endosynth.auditing.encoders import DINOV2_INPUT_SIZE
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.imaging.resize import letterbox_image
from endosynth.parallel import parallel_map
from endosynth.pretrained.dinov2 import DINOV2_PATCH_SIZE
from endosynth.pretrained.feature_cache import CachedFeatures

_GRID_SIZE = DINOV2_INPUT_SIZE // DINOV2_PATCH_SIZE
_MAX_BLACK_LEVEL = 15  # a pixel with no channel above this is outside the field of view

_FOLD_COUNT = 5
_MIN_POSITIVE_COVERAGE = 0.3  # of a positive patch, relative to the most covered patch of its image
_RIDGE_PENALTY = 1.0  # relative to the mean variance of the tokens

_PAIR_DISTANCE = 2  # patches; adjacent patches would be too sensitive to the position of the outline
_BACKGROUND_RESPONSE = 0.3  # assumed for a patch that is not visible
_MIN_PAIR_WEIGHT = 0.03  # of a pair that is not visible; such pairs decide only if the mask fills the view
_UNIT_GAIN_OUTLINE_LENGTH = 8.0  # pairs that cross the outline; a mask of two patches has 8
_GAIN_EXPONENT = 0.2
_PEAK_KERNEL_SIZE = 3  # patches

_THRESHOLD_FRACTION = 0.33  # of the median agreement of real masks
_MAX_REJECTION_RATE = 0.025
_REJECTION_CONFIDENCE = 0.9


@dataclass(frozen=True)
class PatchMasks:
    """Masks on the grid of patch tokens."""

    coverage: torch.Tensor  # float16 (images, patches, classes): the fraction that each foreground class covers
    visible: torch.Tensor  # float16 (images, patches): the fraction that is annotated and in the field of view

    @classmethod
    def from_dataset(cls, dataset: Dataset, class_count: int) -> Self:
        """Load the masks of `dataset`. `class_count` includes the background."""
        coverage = torch.zeros(len(dataset), _GRID_SIZE**2, class_count - 1, dtype=torch.float16)
        visible = torch.zeros(len(dataset), _GRID_SIZE**2, dtype=torch.float16)

        def load_mask(index: int) -> None:
            mask = letterbox_image(dataset.read_mask(index), DINOV2_INPUT_SIZE)
            image = letterbox_image(dataset.read_image(index)[::2, ::2], DINOV2_INPUT_SIZE)
            is_lit = np.maximum.reduce(cv2.split(image)) > _MAX_BLACK_LEVEL
            visible[index] = _average_over_patches(is_lit & (mask != IGNORE_INDEX))
            areas = np.bincount(mask.ravel(), minlength=class_count)[1:class_count]
            for channel in np.flatnonzero(areas):
                coverage[index, :, channel] = _average_over_patches(mask == channel + 1)

        list(parallel_map(load_mask, np.flatnonzero(dataset.has_mask()).tolist()))
        return cls(coverage, visible)

    @property
    def has_foreground(self) -> np.ndarray:
        return self.coverage.flatten(1).any(1).numpy()

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(self.coverage[indices], self.visible[indices])

    def compute_agreement(self, responses: torch.Tensor) -> np.ndarray:
        """Return the agreement in 0..1 of each mask with the probe's `responses` (images, patches, classes).

        Classes are weighted by their area. An empty mask's agreement falls with the strongest local response.
        """
        coverage = self.coverage.float()
        visible = self.visible.float()[..., None]
        coverage_steps = torch.sub(*_pair_patches(coverage))
        response_steps = torch.sub(*_pair_patches((responses - _BACKGROUND_RESPONSE) * visible))
        pair_weights = torch.minimum(*_pair_patches(visible)).clamp_min(_MIN_PAIR_WEIGHT)
        # The weighted least-squares slope of the response's steps against the mask's steps, (images, classes).
        outline_lengths = (pair_weights * coverage_steps**2).sum(2).clamp_min(1)
        slopes = (pair_weights * coverage_steps * response_steps).sum(2) / outline_lengths
        # The slope along a longer outline is less noisy, so a smaller one is significant.
        gains = (outline_lengths / _UNIT_GAIN_OUTLINE_LENGTH) ** _GAIN_EXPONENT
        class_weights = F.normalize(coverage.sum(1), p=1, dim=1)
        contrast = (class_weights * gains * slopes).sum(1)
        peak = F.avg_pool2d(_to_grid(responses * visible), _PEAK_KERNEL_SIZE, 1).flatten(1).amax(1)
        return np.where(self.has_foreground, contrast.numpy(), 1 - peak.numpy()).clip(0, 1)


def fit_mask_probe(tokens: torch.Tensor, masks: PatchMasks, groups: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit a ridge regression per class to patch `tokens` (images, patches, width), with the targets 0 and 1.

    Return the weights (width + 1, classes), whose last row is the bias, and the responses (images, patches, classes)
    of each image under a probe that was fitted without its group.
    """
    folds = pd.factorize(groups)[0] % _FOLD_COUNT
    fold_ids = np.unique(folds)
    weights = []
    responses = torch.zeros(masks.coverage.shape)
    for channel in range(masks.coverage.shape[2]):
        coverage = masks.coverage[..., channel].float()
        # The square root gives a small lesion more weight than its area would, and less than a large lesion.
        is_positive = coverage >= _MIN_POSITIVE_COVERAGE * coverage.amax(1, keepdim=True)
        positive_weights = is_positive * coverage / coverage.sum(1, keepdim=True).sqrt().clamp_min(1e-6)
        negative_weights = (coverage == 0) * masks.visible.float()
        moments = torch.stack(
            [
                torch.stack([_compute_moments(tokens, sample_weights, folds == fold) for fold in fold_ids])
                for sample_weights in (positive_weights, negative_weights)
            ]
        )
        weights.append(_solve_balanced_ridge(*moments.sum(1)))
        for fold in fold_ids:
            fold_weights = _solve_balanced_ridge(*moments[:, fold_ids != fold].sum(1))
            responses[folds == fold, :, channel] = tokens[folds == fold].float() @ fold_weights[:-1] + fold_weights[-1]
    return torch.stack(weights, 1), responses


def predict_responses(features: CachedFeatures, weights: torch.Tensor) -> torch.Tensor:
    """Return the probe's responses, float16 (images, patches, classes)."""
    chunks = features.iterate_chunks()
    return torch.cat([(tokens[:, 1:].float() @ weights[:-1] + weights[-1]).half() for tokens in chunks])


def calibrate_mask_threshold(real_agreement: np.ndarray) -> float:
    """Return the agreement below which a mask is a mismatch, given that of real masks that are not empty.

    A low quantile of a few dozen frames is too noisy, so the threshold is a fraction of the median agreement. The
    threshold is lowered only if it would reject significantly more than `_MAX_REJECTION_RATE` of the real masks.
    """
    count = len(real_agreement)
    tolerated_count = min(int(binom.ppf(_REJECTION_CONFIDENCE, count, _MAX_REJECTION_RATE)), count - 1)
    return float(min(_THRESHOLD_FRACTION * np.median(real_agreement), np.sort(real_agreement)[tolerated_count]))


def _compute_moments(tokens: torch.Tensor, sample_weights: torch.Tensor, is_selected: np.ndarray) -> torch.Tensor:
    """Return the weighted sum of outer products (width + 1, width + 1) of the selected images' tokens and a 1."""
    is_used = (sample_weights > 0) & torch.from_numpy(is_selected)[:, None]
    inputs = F.pad(tokens[is_used].float(), (0, 1), value=1) * sample_weights[is_used].sqrt()[:, None]
    return (inputs.T @ inputs).double()


def _solve_balanced_ridge(positive_moments: torch.Tensor, negative_moments: torch.Tensor) -> torch.Tensor:
    """Return the weights and the bias (width + 1,), with equal total weight on positive and negative tokens."""
    width = len(positive_moments) - 1
    positive_total = positive_moments[-1, -1]
    negative_total = negative_moments[-1, -1]
    if positive_total == 0 or negative_total == 0:
        return F.pad(torch.zeros(width), (0, 1), value=float(positive_total > 0))
    moments = (positive_moments / positive_total + negative_moments / negative_total) / 2
    mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - torch.outer(mean, mean)
    penalty = _RIDGE_PENALTY * covariance.trace() / width + 1e-9
    target_covariance = (positive_moments[-1, :-1] / positive_total - mean) / 2
    weights = torch.linalg.solve(covariance + penalty * torch.eye(width), target_covariance)
    return torch.cat([weights, (0.5 - mean @ weights)[None]]).float()


def _average_over_patches(mask: np.ndarray) -> torch.Tensor:
    fractions = cv2.resize(mask.astype(np.float32), (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
    return torch.from_numpy(fractions.ravel())


def _pair_patches(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `values` (images, patches, classes) at both ends of each pair, as (images, classes, pairs).

    A pair is two patches that are `_PAIR_DISTANCE` apart in a column or a row. Values outside the grid are 0.
    """
    grid = F.pad(_to_grid(values), (0, _PAIR_DISTANCE, 0, _PAIR_DISTANCE))
    neighbors = [grid.roll(_PAIR_DISTANCE, axis).flatten(2) for axis in (2, 3)]
    return grid.flatten(2).tile(2), torch.cat(neighbors, 2)


def _to_grid(values: torch.Tensor) -> torch.Tensor:
    """Reshape (images, patches, classes) to (images, classes, rows, columns)."""
    return values.mT.unflatten(2, (_GRID_SIZE, _GRID_SIZE))
