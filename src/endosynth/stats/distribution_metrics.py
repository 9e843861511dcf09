"""Metrics that compare two sets of feature vectors, each a float array of shape (n, feature_dim).

A keep-mask is a boolean array of shape (n,) that selects a subset. Functions that take several keep-masks share the
expensive work between them, so scoring all jackknife subsets costs little more than scoring one.
"""

from collections.abc import Iterable

import numpy as np
from scipy.special import log_softmax, xlogy

NEIGHBOR_COUNT = 5
INCEPTION_SCORE_SPLITS = 10

type KeepMaskPairs = Iterable[tuple[np.ndarray, np.ndarray]]  # a keep-mask for each of the two sets


def compute_frechet_distances(first: np.ndarray, second: np.ndarray, keep_masks: np.ndarray) -> np.ndarray:
    """Return the Fréchet distance from each subset of `first` to `second`. `keep_masks` has shape (subsets, n).

    For covariances AᵀA and BᵀB, the trace of the square root of their product is the sum of the singular values of
    ABᵀ. Unlike a matrix square root, this is real and exact when there are fewer samples than features.
    """
    covariance_root = (second - second.mean(0)) / np.sqrt(len(second) - 1)
    if len(covariance_root) > covariance_root.shape[1]:
        covariance_root = np.asarray(np.linalg.qr(covariance_root, mode="r"))
    second_trace = np.square(covariance_root).sum()
    first = first - second.mean(0)
    squared_norms = np.square(first).sum(1)
    projected = first @ covariance_root.T
    centered = projected - projected.mean(0)
    full_scatter = centered.T @ centered

    distances = []
    for keep_mask in keep_masks:
        count = keep_mask.sum()
        mean_term = np.square(keep_mask @ first / count).sum()
        if count <= len(covariance_root):
            subset = centered[keep_mask] - centered[keep_mask].mean(0)
            scatter = subset @ subset.T
        else:  # it is cheaper to subtract the few excluded rows from the full scatter matrix
            excluded = centered[~keep_mask]
            excluded_sum = excluded.sum(0)
            scatter = full_scatter - excluded.T @ excluded - np.outer(excluded_sum, excluded_sum / count)
        eigenvalues = np.linalg.eigvalsh(scatter) / (count - 1)
        # Drop eigenvalues that are rounding error, which the square root would amplify.
        cross_trace = np.sqrt(eigenvalues[eigenvalues > 1e-15 * max(eigenvalues[-1], 0)]).sum()
        first_trace = (squared_norms[keep_mask].sum() - count * mean_term) / (count - 1)
        distances.append(mean_term + first_trace + second_trace - 2 * cross_trace)
    return np.maximum(distances, 0)


def compute_kid(first: np.ndarray, second: np.ndarray) -> float:
    """Return the KID (Bińkowski et al., 2018): the unbiased squared MMD with a cubic kernel. It can be negative."""
    keep_all = (np.ones(len(first), bool), np.ones(len(second), bool))
    return float(compute_subset_kids(first, second, [keep_all])[0])


def compute_subset_kids(first: np.ndarray, second: np.ndarray, keep_mask_pairs: KeepMaskPairs) -> np.ndarray:
    """Return the KID between each pair of subsets."""
    first_masks, second_masks = (np.array(masks, float) for masks in zip(*keep_mask_pairs, strict=True))
    cross_sums = (first_masks @ _compute_cubic_kernel(first, second) * second_masks).sum(1)
    cross_means = cross_sums / (first_masks.sum(1) * second_masks.sum(1))
    first_means = _compute_off_diagonal_kernel_means(first, first_masks)
    second_means = _compute_off_diagonal_kernel_means(second, second_masks)
    return first_means + second_means - 2 * cross_means


def compute_prdc(generated: np.ndarray, real: np.ndarray, keep_mask_pairs: KeepMaskPairs) -> dict[str, np.ndarray]:
    """Return precision and recall (Kynkäänniemi et al., 2019) and density and coverage (Naeem et al., 2020).

    Each metric has one value per pair of subsets. All four count points that lie inside the k-nearest-neighbor balls
    of the other set, with k = `NEIGHBOR_COUNT`.
    """
    cross_distances = _compute_squared_distances(generated, real)
    generated_balls = _NeighborBalls(generated)
    real_balls = _NeighborBalls(real)
    metrics: dict[str, list[float]] = {"precision": [], "recall": [], "density": [], "coverage": []}
    for generated_mask, real_mask in keep_mask_pairs:
        distances = cross_distances[generated_mask][:, real_mask]
        real_radii = real_balls.get_squared_radii(real_mask)
        in_real_ball = distances < real_radii
        in_generated_ball = distances < generated_balls.get_squared_radii(generated_mask)[:, None]
        metrics["precision"].append(in_real_ball.any(1).mean())
        metrics["recall"].append(in_generated_ball.any(0).mean())
        metrics["density"].append(in_real_ball.sum(1).mean() / min(NEIGHBOR_COUNT, len(real_radii) - 1))
        metrics["coverage"].append(in_real_ball.any(0).mean())
    return {name: np.array(values) for name, values in metrics.items()}


def compute_inception_scores(logits: np.ndarray, keep_masks: np.ndarray) -> np.ndarray:
    """Return the Inception Score (Salimans et al., 2016) of each subset, averaged over contiguous splits.

    `logits` has shape (n, classes), and its rows must already be shuffled. `keep_masks` has shape (subsets, n).
    """
    log_probabilities = log_softmax(logits, axis=1)
    probabilities = np.exp(log_probabilities)
    negative_entropies = (probabilities * log_probabilities).sum(1)
    boundaries = np.arange(1, INCEPTION_SCORE_SPLITS) * len(logits) // INCEPTION_SCORE_SPLITS
    splits = np.split(np.arange(len(logits)), boundaries)

    def score_split(indices: np.ndarray) -> float:
        marginal = probabilities[indices].mean(0)
        return np.exp(negative_entropies[indices].mean() - xlogy(marginal, marginal).sum())

    scores = []
    for keep_mask in keep_masks:
        subset_splits = [indices[keep_mask[indices]] for indices in splits]
        scores.append(np.mean([score_split(indices) for indices in subset_splits if len(indices)]))
    return np.array(scores)


class _NeighborBalls:
    """The ball around each point of a set that extends to its k-th nearest neighbor."""

    def __init__(self, features: np.ndarray) -> None:
        self.distances = _compute_squared_distances(features, features)
        self.full_radii = _find_neighbor_distances(self.distances)

    def get_squared_radii(self, keep_mask: np.ndarray) -> np.ndarray:
        if keep_mask.all():
            return self.full_radii
        return _find_neighbor_distances(self.distances[keep_mask][:, keep_mask])


def _find_neighbor_distances(distances: np.ndarray) -> np.ndarray:
    """Return the entry of each row of `distances` (n, n) for the k-th neighbor. Rank 0 is the point itself."""
    rank = min(NEIGHBOR_COUNT, len(distances) - 1)
    return np.partition(distances, rank, axis=1)[:, rank]


def _compute_cubic_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    base = x @ y.T / x.shape[1] + 1
    return base * base * base  # faster than base**3


def _compute_off_diagonal_kernel_means(features: np.ndarray, keep_masks: np.ndarray) -> np.ndarray:
    kernel = _compute_cubic_kernel(features, features)
    np.fill_diagonal(kernel, 0)
    counts = keep_masks.sum(1)
    return (keep_masks @ kernel * keep_masks).sum(1) / (counts * (counts - 1))


def _compute_squared_distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return float32 distances. Identical points get exactly 0, so rounding cannot put one inside the other's ball."""
    norm_sums = np.square(x).sum(1)[:, None] + np.square(y).sum(1)
    distances = norm_sums - 2 * x @ y.T
    return np.where(distances > 1e-12 * norm_sums, distances, 0).astype(np.float32)
