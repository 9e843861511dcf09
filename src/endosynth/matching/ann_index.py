"""Approximate nearest neighbor (ANN) search: vectors are partitioned so that a search need not compare all pairs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_SAMPLES_PER_CENTROID = 40
_KMEANS_ITERATIONS = 5
_CHUNK_SIZE = 8192
_MAX_BRANCH_FRACTION = 0.95  # a k-means split is discarded if one branch gets more of the references


class Partition(NamedTuple):
    """A set of similar reference vectors, and the queries to compare with them."""

    reference_indices: np.ndarray
    query_indices: np.ndarray


def partition_vectors(
    references: np.ndarray,
    reference_indices: np.ndarray,
    queries: np.ndarray,
    query_indices: np.ndarray,
    *,
    partition_size: int,
    probe_count: int,
    rng: np.random.Generator,
) -> Iterator[Partition]:
    """Yield partitions of about `partition_size` references. Only the vectors at the given indices are used.

    The partitions are the leaves of a spherical k-means tree (Nistér and Stewénius 2006). Each reference is in one
    partition. Each query follows its `probe_count` nearest branches at the first two levels and one branch below, so
    the work for a query does not grow with the number of references.
    """

    def split_node(node: Partition, depth: int) -> Iterator[Partition]:
        if not len(node.query_indices):
            return
        reference_count = len(node.reference_indices)
        if depth == 0:
            max_leaf_size = partition_size * probe_count**2
            branch_count = math.ceil(math.sqrt(reference_count / partition_size))
        else:
            max_leaf_size = partition_size * 2
            branch_count = math.ceil(reference_count / partition_size)
        if reference_count <= max_leaf_size:
            yield node
            return
        sample_size = min(reference_count, _SAMPLES_PER_CENTROID * branch_count)
        sample_indices = rng.choice(node.reference_indices, sample_size, replace=False)
        centroids = _fit_spherical_kmeans(references[sample_indices], branch_count)
        reference_branches = _find_nearest_centroids(references, node.reference_indices, centroids, 1)[0]
        if np.bincount(reference_branches).max() > _MAX_BRANCH_FRACTION * reference_count:
            # The vectors are nearly identical, so any subset represents all of them.
            leaf_count = reference_count // partition_size
            reference_chunks = np.array_split(node.reference_indices, leaf_count)
            query_chunks = np.array_split(node.query_indices, leaf_count)
            yield from map(Partition, reference_chunks, query_chunks)
            return
        probed_count = probe_count if depth < 2 else 1
        query_branches = _find_nearest_centroids(queries, node.query_indices, centroids, probed_count)
        for branch in np.unique(reference_branches):
            child = Partition(
                node.reference_indices[reference_branches == branch],
                node.query_indices[(query_branches == branch).any(axis=0)],
            )
            yield from split_node(child, depth + 1)

    for leaf in split_node(Partition(reference_indices, query_indices), depth=0):
        if len(leaf.reference_indices) and len(leaf.query_indices):
            yield leaf


def pop_top_k(scores: np.ndarray, k: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the columns and values of the row maxima `k` times, overwriting each maximum in `scores` with -inf.

    For a small `k`, this is faster than sorting.
    """
    rows = np.arange(len(scores))
    for _ in range(k):
        columns = scores.argmax(axis=1)
        yield columns, scores[rows, columns]
        scores[rows, columns] = -np.inf


def split_into_chunks(values: np.ndarray, chunk_size: int) -> list[np.ndarray]:
    return np.split(values, range(chunk_size, len(values), chunk_size))


def _fit_spherical_kmeans(samples: np.ndarray, centroid_count: int) -> np.ndarray:
    """Return unit centroids (centroid_count, dimensions), initialized from the first samples."""
    samples = samples.astype(np.float32)
    membership = np.eye(centroid_count, len(samples), dtype=np.float32)
    for _ in range(_KMEANS_ITERATIONS):
        centroids = membership @ samples
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-6
        assignments = (samples @ centroids.T).argmax(axis=1)
        membership = (assignments == np.arange(centroid_count)[:, None]).astype(np.float32)
    return centroids


def _find_nearest_centroids(vectors: np.ndarray, indices: np.ndarray, centroids: np.ndarray, k: int) -> np.ndarray:
    """Return the indices (k, len(indices)) of the `k` nearest centroids of `vectors[indices]`."""
    nearest = np.empty((k, len(indices)), np.int16)
    for start in range(0, len(indices), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        similarity = vectors[indices[chunk]].astype(np.float32) @ centroids.T
        for rank, (columns, _) in enumerate(pop_top_k(similarity, k)):
            nearest[rank, chunk] = columns
    return nearest
