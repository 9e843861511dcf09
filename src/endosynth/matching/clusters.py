"""Operations on cluster assignments: arrays that give each of n items a cluster ID in [0, n)."""

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from endosynth.matching.ann_index import partition_vectors, split_into_chunks

_MAX_EXACT_CLUSTERS = 4096
_PARTITION_SIZE = 1024
_APPROXIMATE_PASSES = 3
_MAX_BLOCK_ELEMENTS = 4_000_000  # the size of the block of the similarity matrix that is computed at once


def merge_pairs(cluster_ids: np.ndarray, first_indices: np.ndarray, second_indices: np.ndarray) -> np.ndarray:
    """Return new cluster IDs in which the items `first_indices[i]` and `second_indices[i]` share a cluster."""
    item_count = len(cluster_ids)
    edges = (cluster_ids[first_indices], cluster_ids[second_indices])
    graph = coo_array((np.ones(len(first_indices), bool), edges), shape=(item_count, item_count))
    _, component_ids = connected_components(graph, directed=False)
    return component_ids[cluster_ids]


def merge_by_key(cluster_ids: np.ndarray, indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return new cluster IDs in which the items at `indices` that have equal `keys` share a cluster."""
    _, first_occurrences, key_ids = np.unique(keys, return_index=True, return_inverse=True)
    return merge_pairs(cluster_ids, indices, indices[first_occurrences[key_ids]])


def cluster_by_average_linkage(vectors: np.ndarray, initial_ids: np.ndarray, threshold: float) -> np.ndarray:
    """Merge the clusters `initial_ids` of unit vectors while their mean cosine similarity reaches `threshold`.

    The result is exact for up to 4,096 clusters. More clusters are merged within partitions of similar ones, which
    are recomputed in each of a few passes.
    """
    cluster_ids = initial_ids
    rng = np.random.default_rng(0)
    for _ in range(_APPROXIMATE_PASSES):
        _, cluster_ids, sizes = np.unique(cluster_ids, return_inverse=True, return_counts=True)
        positions = (cluster_ids, np.arange(len(cluster_ids)))
        averaging_matrix = csr_array((1 / sizes[cluster_ids], positions), dtype=np.float32)
        means = averaging_matrix @ vectors
        if len(means) <= _MAX_EXACT_CLUSTERS:
            return _merge_nearest_clusters(means, sizes, threshold)[cluster_ids]
        all_clusters = np.arange(len(means))
        merged_ids = all_clusters.copy()
        partitions = partition_vectors(
            means, all_clusters, means, all_clusters, partition_size=_PARTITION_SIZE, probe_count=1, rng=rng
        )
        for members, _queries in partitions:
            merged_ids[members] = members[_merge_nearest_clusters(means[members], sizes[members], threshold)]
        cluster_ids = merged_ids[cluster_ids]
    return cluster_ids


def _merge_nearest_clusters(means: np.ndarray, sizes: np.ndarray, threshold: float) -> np.ndarray:
    """Run exact average linkage and return a merged ID for each cluster. `means` and `sizes` are overwritten.

    The mean cosine similarity of two clusters is the dot product of their means. All mutual nearest neighbors can
    merge in the same round, and a cluster with no neighbor above the threshold never gains one (Murtagh 1983).
    """
    cluster_count = len(sizes)
    merged_ids = np.arange(cluster_count)
    active = np.arange(cluster_count)
    nearest = np.zeros(cluster_count, int)
    nearest_similarity = np.zeros(cluster_count, np.float32)
    stale = active  # the clusters whose nearest neighbor must be recomputed
    while len(active) > 1:
        active_means = means[active]
        for chunk in split_into_chunks(stale, max(128, _MAX_BLOCK_ELEMENTS // len(active))):
            similarity = means[chunk] @ active_means.T
            similarity[np.arange(len(chunk)), np.searchsorted(active, chunk)] = -np.inf  # exclude the cluster itself
            nearest[chunk] = active[similarity.argmax(axis=1)]
            nearest_similarity[chunk] = similarity.max(axis=1)
        active = active[nearest_similarity[active] >= threshold]
        if len(active) < 2:
            break
        is_mutual = nearest[nearest[active]] == active
        retained = active[is_mutual & (active < nearest[active])]
        if not len(retained):  # ties can leave no mutual pair
            retained = active[[nearest_similarity[active].argmax()]]
        absorbed = nearest[retained]
        merged_sizes = sizes[retained] + sizes[absorbed]
        merged_sums = means[retained] * sizes[retained, None] + means[absorbed] * sizes[absorbed, None]
        means[retained] = merged_sums / merged_sizes[:, None]
        sizes[retained] = merged_sizes
        merged_ids = merge_pairs(merged_ids, retained, absorbed)
        active = np.setdiff1d(active, absorbed)
        changed = np.concatenate([retained, absorbed])
        stale = active[np.isin(nearest[active], changed) | np.isin(active, retained)]
    return merged_ids
