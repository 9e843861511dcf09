import numpy as np
import pytest

from endosynth.matching.ann_index import partition_vectors

PARTITION_SIZE = 50
PROBE_COUNT = 2


@pytest.fixture(
    scope="module",
    params=[(2_000, 9), (40_000, 9), (2_000, 0), (40_000, 0)],
    ids=["small", "large", "small_identical", "large_identical"],
)
def partitioned(request):
    """The vector count, and the partitions of a search of random vectors in themselves."""
    vector_count, standard_deviation = request.param
    rng = np.random.default_rng(0)
    vectors = (1 + standard_deviation * rng.normal(size=(vector_count, 12))).astype(np.float32)
    indices = np.arange(vector_count)
    partitions = partition_vectors(
        vectors, indices, vectors, indices, partition_size=PARTITION_SIZE, probe_count=PROBE_COUNT, rng=rng
    )
    return vector_count, list(partitions)


def test_partition_vectors_bounds_comparisons_per_query(partitioned):
    vector_count, partitions = partitioned
    comparison_count = sum(len(references) * len(queries) for references, queries in partitions)
    assert comparison_count / vector_count < 1.5 * PARTITION_SIZE * PROBE_COUNT**2


def test_partition_vectors_assigns_each_reference_once(partitioned):
    vector_count, partitions = partitioned
    references = np.concatenate([partition.reference_indices for partition in partitions])
    assert (np.sort(references) == np.arange(vector_count)).all()


def test_partition_vectors_routes_query_to_identical_reference(partitioned):
    _, partitions = partitioned
    assert all(np.isin(references, queries).all() for references, queries in partitions)
