import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage

from endosynth.matching.clusters import cluster_by_average_linkage


def normalize_rows(vectors):
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@given(st.integers(0, 99), st.floats(0.05, 0.8))
def test_average_linkage_matches_scipy(seed, threshold):
    vectors = normalize_rows(np.random.default_rng(seed).normal(size=(60, 6)))
    expected_ids = fcluster(linkage(vectors, "average", "cosine"), 1 - threshold, "distance")
    cluster_ids = cluster_by_average_linkage(vectors, np.arange(60), threshold)
    assert ((cluster_ids[:, None] == cluster_ids) == (expected_ids[:, None] == expected_ids)).all()


def test_average_linkage_recovers_clusters_of_large_set():
    rng = np.random.default_rng(0)
    expected_ids = np.repeat(np.arange(1000), 6)
    vectors = normalize_rows(rng.normal(size=(1000, 96))[expected_ids] + 0.5 * rng.normal(size=(6000, 96)))
    cluster_ids = cluster_by_average_linkage(vectors, np.arange(6000), 0.6)
    assert len(set(cluster_ids)) == 1000
    assert len(set(zip(cluster_ids, expected_ids, strict=True))) == 1000
