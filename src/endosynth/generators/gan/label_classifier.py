"""A classifier, fitted on real images only, that decides whether a translation changed an image's classes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from endosynth.generators.nn.ridge import solve_ridge
from endosynth.pretrained.image_text import extract_resnet_stages
from endosynth.training.device import get_device

_INPUT_SIZE = 128
_FEATURE_DIM = 2 * (256 + 512)  # mean and max pooling of the last two ResNet-18 stages
_RIDGE_PENALTY = _FEATURE_DIM / 2
_FOLD_COUNT = 5
_MIN_RELIABLE_AUC = 0.85


class LabelDecision(NamedTuple):
    """Boolean tensors (class_count). A class that is neither `unchanged` nor `changed` is ambiguous."""

    unchanged: torch.Tensor  # the score stayed well on its original side of the decision boundary
    crossed_boundary: torch.Tensor  # the score crossed the decision boundary
    changed: torch.Tensor  # the score is as far beyond the boundary as those of real images on that side


class LabelTransferClassifier(nn.Module):
    """Ridge regression on a frozen ResNet-18, which is used neither to train the translator nor in the audit.

    The mean score of a class is -1 on training images without the class, and 1 on those with it.
    """

    weight: torch.Tensor
    bias: torch.Tensor
    thresholds: torch.Tensor  # (2, class_count): the distance past 0 required to remove (row 0) or add (row 1) a class
    is_reliable: torch.Tensor  # bool (class_count): whether the cross-validated AUC is high enough

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(_FEATURE_DIM, class_count))
        self.register_buffer("bias", torch.zeros(class_count))
        self.register_buffer("thresholds", torch.zeros(2, class_count))
        self.register_buffer("is_reliable", torch.zeros(class_count, dtype=torch.bool))

    def fit(self, images: torch.Tensor, labels: torch.Tensor, groups: Sequence[str]) -> None:
        """Fit on uint8 images (n, 3, size, size) and bool labels (n, class_count), cross-validating over `groups`."""
        features = _extract_features(images)
        feature_mean = features.mean(0)
        feature_scale = features.std(0, correction=0)
        # Adding 10% of the mean scale limits the amplification of nearly constant features.
        feature_scale += 0.1 * feature_scale.mean() + 1e-6
        inputs = (features - feature_mean) / feature_scale
        targets = labels.float() - labels.float().mean(0)

        fold_by_group = {group: index % _FOLD_COUNT for index, group in enumerate(dict.fromkeys(groups))}
        folds = torch.tensor([fold_by_group[group] for group in groups])
        out_of_fold_scores = _predict_out_of_fold(inputs, targets, folds)
        weight = solve_ridge(inputs, targets, penalty=_RIDGE_PENALTY, dual=True)

        for class_id, is_positive in enumerate(labels.T):
            class_weight = weight[:, class_id]
            scores = inputs @ class_weight
            negative_mean = scores[~is_positive].mean()
            positive_mean = scores[is_positive].mean()
            if not positive_mean > negative_mean:  # also true if either is NaN, for lack of images
                continue
            # Fold in the feature standardization, and rescale so that the two means become -1 and 1.
            mean_gap = positive_mean - negative_mean
            offset = feature_mean / feature_scale @ class_weight
            self.weight[:, class_id] = class_weight / feature_scale * 2 / mean_gap
            self.bias[class_id] = -(offset * 2 + positive_mean + negative_mean) / mean_gap
            held_out_scores = (2 * out_of_fold_scores[:, class_id] - positive_mean - negative_mean) / mean_gap
            self.is_reliable[class_id] = _has_reliable_auc(held_out_scores, is_positive, folds)
            self.thresholds[0, class_id] = _compute_threshold(-held_out_scores, ~is_positive)
            self.thresholds[1, class_id] = _compute_threshold(held_out_scores, is_positive)

    def classify_translation(
        self, source: torch.Tensor, translation: torch.Tensor, source_labels: torch.Tensor
    ) -> LabelDecision:
        """Compare two uint8 images (3, size, size), given the source's bool labels (class_count).

        If the source itself is misclassified for a class, all three results are False for that class.
        """
        is_reliable = self.is_reliable.cpu()
        removal_thresholds, addition_thresholds = self.thresholds.cpu()
        scores = _extract_features(torch.stack([source, translation])) @ self.weight.cpu() + self.bias.cpu()
        # Orient the scores so that negative values agree with the source's labels.
        source_scores, translation_scores = torch.where(source_labels, -scores, scores)
        is_source_correct = source_scores < 0
        crossed_boundary = is_reliable & is_source_correct & (translation_scores > 0)
        # The score may move 50% of the way to the boundary, or only 20% if the classifier is unreliable.
        max_unchanged_scores = source_scores * torch.where(is_reliable, 0.5, 0.8)
        thresholds = torch.where(source_labels, removal_thresholds, addition_thresholds)
        return LabelDecision(
            unchanged=is_source_correct & (translation_scores < max_unchanged_scores),
            crossed_boundary=crossed_boundary,
            changed=crossed_boundary & (translation_scores > thresholds),
        )


@torch.no_grad()
def _extract_features(images: torch.Tensor) -> torch.Tensor:
    """Pool the last two stages, since earlier ones respond mainly to color. Max pooling detects small lesions."""
    features = []
    for batch in images.split(get_device().get_batch_size(16, images.shape[-1])):
        feature_maps = extract_resnet_stages(get_device().to_float_images(batch), _INPUT_SIZE)[-2:]
        pooled = [pool(feature_map, (2, 3)) for feature_map in feature_maps for pool in (torch.mean, torch.amax)]
        features.append(torch.cat(pooled, 1).cpu())
    return torch.cat(features)


def _predict_out_of_fold(inputs: torch.Tensor, targets: torch.Tensor, folds: torch.Tensor) -> torch.Tensor:
    predictions = torch.zeros_like(targets)
    for fold in folds.unique():
        is_held_out = folds == fold
        weight = solve_ridge(inputs[~is_held_out], targets[~is_held_out], penalty=_RIDGE_PENALTY, dual=True)
        predictions[is_held_out] = inputs[is_held_out] @ weight
    return predictions


def _has_reliable_auc(scores: torch.Tensor, is_positive: torch.Tensor, folds: torch.Tensor) -> bool:
    """Require a high AUC, with positives and negatives each spanning enough images and at least three folds."""
    for is_member in (is_positive, ~is_positive):
        if is_member.sum() < _FOLD_COUNT or len(folds[is_member].unique()) < 3:
            return False
    return bool(roc_auc_score(is_positive, scores) >= _MIN_RELIABLE_AUC)


def _compute_threshold(scores: torch.Tensor, is_target: torch.Tensor) -> torch.Tensor:
    """Return the largest of 0, the median score of the target images, and the 99th percentile of the others."""
    return scores[is_target].median().maximum(scores[~is_target].quantile(0.99)).clamp_min(0)
