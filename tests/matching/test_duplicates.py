import numpy as np

from endosynth.matching.duplicates import find_duplicates


def test_find_duplicates_matches_across_blocks_and_ignores_blank_images():
    descriptors = np.random.default_rng(0).normal(size=(3000, 256)).astype(np.float32)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    descriptors[[1500, 2999]] = descriptors[3]
    descriptors[10:20] = 0
    duplicates = find_duplicates(descriptors)
    assert list(np.flatnonzero(duplicates.nearest_duplicates >= 0)) == [1500, 2999]
    assert list(np.flatnonzero(duplicates.cluster_ids == duplicates.cluster_ids[3])) == [3, 1500, 2999]
    assert len(set(duplicates.cluster_ids)) == 2998
