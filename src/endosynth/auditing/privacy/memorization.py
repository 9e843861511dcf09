"""A memorization test: whether a set is closer to the training patients than to patients that are held out."""

import numpy as np
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import normalize

from endosynth.auditing.realism.metrics import MIN_IMAGE_COUNT, FeatureSet, estimate_fraction
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate

SIGNIFICANCE_LEVEL = 0.01
_PERMUTATION_COUNT = 4999
_TIE_TOLERANCE = 1e-12


class MemorizationTest(FrozenModel):
    images: int
    validation_groups: int
    training_neighbor_fraction: Estimate  # the fraction of images whose nearest real frame is a training frame
    expected_fraction: float  # the fraction of the real frames that are training frames
    p_value: float
    closer: bool  # whether the set is significantly closer to the training frames


def run_memorization_test(
    generated: FeatureSet, real: FeatureSet, is_training: np.ndarray, rng: np.random.Generator
) -> MemorizationTest | None:
    """Run a permutation test on nearest neighbors. Return None if there are too few generated images.

    `real` has training frames, marked in the boolean `is_training`, and validation frames. If a generator learned only
    what all patients share, training and validation groups are exchangeable, so the test permutes whole groups. The
    test split is not used, because it may come from another hospital.
    """
    if len(generated) < MIN_IMAGE_COUNT:
        return None
    real_mean = real.features.mean(0)
    generated_vectors = normalize(generated.features - real_mean)
    real_vectors = normalize(real.features - real_mean)

    def find_neighbors(keep_mask: np.ndarray) -> np.ndarray:
        """Return the index of each image's nearest real frame among those in `keep_mask`."""
        return np.flatnonzero(keep_mask)[pairwise_distances_argmin(generated_vectors, real_vectors[keep_mask])]

    neighbors = find_neighbors(np.ones(len(real), bool))
    _, group_ids = np.unique(real.groups, return_inverse=True)
    neighbor_fractions = np.bincount(group_ids[neighbors], minlength=group_ids.max() + 1) / len(generated)
    frame_fractions = np.bincount(group_ids) / len(real)
    is_validation_group = np.bincount(group_ids, is_training) == 0
    p_value = _compute_p_value(neighbor_fractions - frame_fractions, is_validation_group, rng)

    has_training_neighbor = is_training[neighbors]
    real_replicates = [
        is_training[find_neighbors(keep_mask)].mean() - is_training[keep_mask].mean()
        for keep_mask in real.make_keep_masks()
    ]
    replicates = [generated.compute_jackknife_means(has_training_neighbor.astype(float)), np.array(real_replicates)]
    fraction = estimate_fraction(float(has_training_neighbor.mean()), replicates, generated.group_count)
    return MemorizationTest(
        images=len(generated),
        validation_groups=int(is_validation_group.sum()),
        training_neighbor_fraction=fraction,
        expected_fraction=float(is_training.mean()),
        p_value=p_value,
        closer=p_value < SIGNIFICANCE_LEVEL,
    )


def _compute_p_value(excess_fractions: np.ndarray, is_validation_group: np.ndarray, rng: np.random.Generator) -> float:
    """Return the one-sided p-value that the validation groups are nearest neighbors less often than random groups.

    `excess_fractions` is each group's fraction of the nearest neighbors minus its fraction of the frames.
    """
    observed = excess_fractions[is_validation_group].sum()
    group_count = is_validation_group.sum()
    permuted = [rng.choice(excess_fractions, group_count, replace=False).sum() for _ in range(_PERMUTATION_COUNT)]
    extreme_count = np.count_nonzero(np.array(permuted) <= observed + _TIE_TOLERANCE)
    return float((1 + extreme_count) / (1 + _PERMUTATION_COUNT))
