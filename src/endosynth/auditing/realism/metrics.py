"""Distances between generated images and real test frames, each with a real-versus-real baseline."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from pydantic import Field

from endosynth.auditing.encoders import Encoder
from endosynth.schema import FrozenModel
from endosynth.stats.distribution_metrics import (
    INCEPTION_SCORE_SPLITS,
    KeepMaskPairs,
    compute_frechet_distances,
    compute_inception_scores,
    compute_prdc,
    compute_subset_kids,
)
from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import (
    compute_t_interval,
    estimate_jackknife_variance,
    make_jackknife_masks,
    widen_degenerate_interval,
)

MIN_IMAGE_COUNT = 5  # a smaller set is not scored
FRACTION_BOUNDS = (0.0, 1.0)

# The KID protocol that is published for laparoscopy.
KID_SUBSET_COUNT = 10
KID_SUBSET_SIZE = 1000

_MAX_PRDC_IMAGES = 2000  # per set; the distance matrices need quadratic memory
_JACKKNIFE_BLOCKS = 12
_METRIC_BOUNDS = {
    "frechet": (0, math.inf),
    "kid": (-math.inf, math.inf),
    "precision": FRACTION_BOUNDS,
    "recall": FRACTION_BOUNDS,
    "density": (0, math.inf),
    "coverage": FRACTION_BOUNDS,
}


class DistributionScores(FrozenModel):
    """The metrics of a set against a reference set, by metric name."""

    images: int  # the number scored
    reference_images: int
    reference_groups: int
    scores: dict[str, Estimate]
    floor: dict[str, Estimate] = Field(default_factory=dict)  # the baseline: the scores of as many training frames


class RealismScores(DistributionScores):
    """The metrics against the test split on one encoder's features: overall, by class and by center."""

    encoder: str
    weights: str
    features: str  # the encoder's `feature_description`
    frechet_name: str
    all_frames: DistributionScores  # against the frames of every split, as papers report it; there is no baseline
    classes: dict[str, DistributionScores]
    centres: dict[str, DistributionScores]


@dataclass(frozen=True)
class FeatureSet:
    """The feature vectors of a set of images, with the group, the classes and the center of each."""

    features: np.ndarray  # (n, width)
    groups: np.ndarray  # (n)
    classes: dict[str, np.ndarray] = field(default_factory=dict)  # a boolean membership mask (n) for each name
    centers: dict[str, np.ndarray] = field(default_factory=dict)  # likewise

    def __len__(self) -> int:
        return len(self.features)

    @property
    def group_count(self) -> int:
        return len(set(self.groups))

    def select(self, indices: np.ndarray) -> Self:
        """Return the subset given by integer indices or a boolean mask."""
        return type(self)(
            features=self.features[indices],
            groups=self.groups[indices],
            classes={name: members[indices] for name, members in self.classes.items()},
            centers={name: members[indices] for name, members in self.centers.items()},
        )

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        """Return `count` images in random order, with float64 features and without classes or centers."""
        indices = rng.permutation(len(self))[:count]
        return type(self)(self.features[indices].astype(np.float64), self.groups[indices])

    def make_keep_masks(self) -> np.ndarray:
        """Return jackknife keep-masks (blocks, n) over groups, or over images if a block leaves too few."""
        keep_masks = make_jackknife_masks(self.groups, _JACKKNIFE_BLOCKS)
        if keep_masks.sum(1).min() >= max(2, len(self) // 10):
            return keep_masks
        return make_jackknife_masks(np.arange(len(self)), _JACKKNIFE_BLOCKS)

    def compute_jackknife_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of the per-image `values` (n) with each jackknife block excluded in turn."""
        keep_masks = self.make_keep_masks()
        return keep_masks @ values / keep_masks.sum(1)


def estimate_fraction(value: float, replicates: list[np.ndarray], group_count: int) -> Estimate:
    """Return a fraction with its 95% CI. `replicates` has the jackknife replicates of each independent set."""
    components = [estimate_jackknife_variance(values) for values in replicates]
    estimate = compute_t_interval(value, components, FRACTION_BOUNDS)
    return widen_degenerate_interval(estimate, group_count, FRACTION_BOUNDS)


def score_realism(
    generated: FeatureSet, real: FeatureSet, splits: np.ndarray, encoder: Encoder, rng: np.random.Generator
) -> RealismScores | None:
    """Score `generated` overall, by class and by center. `splits` has the split name of each real frame.

    Return None if there are too few generated images, training frames or test frames.
    """
    train = real.select(splits == "train")
    test = real.select(splits == "test")
    overall = score_with_baseline(generated, train, test, encoder, rng)
    if overall is None:
        return None
    all_frames = score_feature_sets(generated.sample(len(generated), rng), real.sample(len(real), rng), encoder, rng)
    return RealismScores(
        **dict(overall),
        encoder=encoder.name,
        weights=encoder.weights,
        features=encoder.feature_description,
        frechet_name=encoder.frechet_name,
        all_frames=all_frames,
        classes=_score_classes(generated, train, test, encoder, rng),
        centres=_score_centers(generated, train, test, encoder, rng),
    )


def score_with_baseline(
    generated: FeatureSet, train: FeatureSet, test: FeatureSet, encoder: Encoder, rng: np.random.Generator
) -> DistributionScores | None:
    """Score equal numbers of generated images and training frames against `test`: most metrics depend on the number.

    Return None if a set is too small.
    """
    count = min(len(generated), len(train))
    if min(count, len(test)) < MIN_IMAGE_COUNT:
        return None
    reference = test.sample(len(test), rng)
    scores = score_feature_sets(generated.sample(count, rng), reference, encoder, rng)
    baseline = score_feature_sets(train.sample(count, rng), reference, encoder, rng)
    return scores.model_copy(update={"floor": baseline.scores})


def score_feature_sets(
    evaluated: FeatureSet, reference: FeatureSet, encoder: Encoder, rng: np.random.Generator
) -> DistributionScores:
    """Compute every metric with a 95% CI from a jackknife over both sets, which must be in random order."""
    evaluated_masks = evaluated.make_keep_masks()
    # The first mask keeps every image, and gives the point estimate.
    full_and_evaluated_masks = np.vstack([np.ones(len(evaluated), bool), evaluated_masks])
    replicates = _compute_replicates(
        evaluated.features, reference.features, full_and_evaluated_masks, reference.make_keep_masks(), rng
    )

    group_count = min(evaluated.group_count, reference.group_count)
    scores = {}
    for name, values in replicates.items():
        values_by_set = np.split(values[1:], [len(evaluated_masks)])
        components = [estimate_jackknife_variance(set_values) for set_values in values_by_set]
        scores[name] = compute_t_interval(float(values[0]), components, _METRIC_BOUNDS[name])
        if name not in ("frechet", "kid"):
            scores[name] = widen_degenerate_interval(scores[name], group_count, _METRIC_BOUNDS[name])

    if encoder.classifier and len(evaluated) >= 2 * INCEPTION_SCORE_SPLITS:
        logits = encoder.classifier(torch.from_numpy(evaluated.features).float()).double().numpy()
        values = compute_inception_scores(logits, full_and_evaluated_masks)
        components = [estimate_jackknife_variance(values[1:])]
        scores["inception_score"] = compute_t_interval(float(values[0]), components, (1, math.inf))
    return DistributionScores(
        images=len(evaluated),
        reference_images=len(reference),
        reference_groups=reference.group_count,
        scores=scores,
    )


def _compute_replicates(
    evaluated: np.ndarray,
    reference: np.ndarray,
    evaluated_masks: np.ndarray,
    reference_masks: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return each metric under every keep-mask of the evaluated set, then under every one of the reference set."""
    keep_all_evaluated = np.ones(len(evaluated), bool)
    keep_all_reference = np.ones(len(reference), bool)
    mask_pairs = [(mask, keep_all_reference) for mask in evaluated_masks]
    mask_pairs += [(keep_all_evaluated, mask) for mask in reference_masks]

    def select_subsets(
        evaluated_indices: np.ndarray, reference_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, KeepMaskPairs]:
        subset_masks = [(first[evaluated_indices], second[reference_indices]) for first, second in mask_pairs]
        return evaluated[evaluated_indices], reference[reference_indices], subset_masks

    subset_count = KID_SUBSET_COUNT if max(len(evaluated), len(reference)) > KID_SUBSET_SIZE else 1
    subset_kids = []
    for _ in range(subset_count):
        evaluated_indices = rng.permutation(len(evaluated))[:KID_SUBSET_SIZE]
        reference_indices = rng.permutation(len(reference))[:KID_SUBSET_SIZE]
        subset_kids.append(compute_subset_kids(*select_subsets(evaluated_indices, reference_indices)))

    frechet_distances = [
        compute_frechet_distances(evaluated, reference, evaluated_masks),
        compute_frechet_distances(reference, evaluated, reference_masks),
    ]
    prdc_inputs = select_subsets(
        np.arange(min(len(evaluated), _MAX_PRDC_IMAGES)), np.arange(min(len(reference), _MAX_PRDC_IMAGES))
    )
    return {
        "frechet": np.concatenate(frechet_distances),
        "kid": np.mean(subset_kids, axis=0),
        **compute_prdc(*prdc_inputs),
    }


def _score_classes(
    generated: FeatureSet, train: FeatureSet, test: FeatureSet, encoder: Encoder, rng: np.random.Generator
) -> dict[str, DistributionScores]:
    if len(test.classes) < 2:
        return {}
    scores_by_class = {}
    for name in test.classes:
        if name not in generated.classes:
            continue
        scores = score_with_baseline(
            generated.select(generated.classes[name]),
            train.select(train.classes[name]),
            test.select(test.classes[name]),
            encoder,
            rng,
        )
        if scores:
            scores_by_class[name] = scores
    return scores_by_class


def _score_centers(
    generated: FeatureSet, train: FeatureSet, test: FeatureSet, encoder: Encoder, rng: np.random.Generator
) -> dict[str, DistributionScores]:
    """Score against each center's test frames. If no generated image names the center, all of them are scored."""
    if len(test.centers) < 2:
        return {}
    scores_by_center = {}
    for name, test_members in test.centers.items():
        center_generated = generated
        center_train = train
        if name in generated.centers:
            center_generated = generated.select(generated.centers[name])
            center_train = train.select(train.centers[name])
        scores = score_with_baseline(center_generated, center_train, test.select(test_members), encoder, rng)
        if scores:
            scores_by_center[name] = scores
    return scores_by_center
