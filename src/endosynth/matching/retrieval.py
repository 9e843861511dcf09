"""Retrieval of the few reference images that may overlap each query image, in constant time for each query.

The functions take stacked `Keypoints` of shape (images, slots). A larger `probe_count` has higher recall and is slower.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from endosynth.matching.ann_index import Partition, partition_vectors, pop_top_k, split_into_chunks
from endosynth.matching.keypoints import EVEN_DIMENSIONS, Correspondences, Keypoints, compute_descriptor_similarity
from endosynth.parallel import parallel_map
from endosynth.progress import track
from endosynth.training.memory_map import allocate_array

_PARTITION_SIZE = 512  # keypoints
_NEIGHBOR_COUNT = 4
_NEIGHBORS_PER_PARTITION = 2
_MAX_BLOCK_ELEMENTS = 200_000
_MAX_BLOCK_KEYPOINTS = 20_000
_VOTING_WINDOW = 4  # each correspondence is compared with this many others of similar rotation
_MARGIN_WEIGHT = 20  # votes per unit of summed similarity margin, in the score of a candidate
_DISTANCE_OFFSET = 1.02  # distance = offset - cosine similarity; above 1, so that distances are positive
_MATCHES_PER_CANDIDATE = 16  # keypoint matches that are examined for each requested reference image


@dataclass(frozen=True)
class Candidates:
    indices: np.ndarray  # (query images, candidate_count): reference images, best first, padded with -1
    votes: np.ndarray  # the number of pairs of correspondences that imply the same transform


@dataclass(frozen=True)
class KeypointMatch:
    """A single keypoint correspondence between a query image and a reference image."""

    query_index: int
    reference_index: int
    reference_point: complex  # in pixels of the reference image
    transform: np.ndarray  # (2, 3): from reference pixels to query pixels


class _Neighbors(NamedTuple):
    """The nearest reference keypoints of query keypoints. The three arrays have the same shape."""

    indices: np.ndarray  # into the flattened reference keypoints
    similarity: np.ndarray  # -inf where there is no neighbor
    is_mirrored: np.ndarray


def retrieve_candidates(
    query: Keypoints,
    reference: Keypoints,
    candidate_count: int,
    probe_count: int,
    groups: np.ndarray | None = None,
    query_groups: np.ndarray | None = None,
) -> Candidates:
    """Rank the reference images for each query image by their number of consistent keypoint correspondences.

    `groups` gives each reference image an ID, and `query_groups` each query image; images with equal IDs are not
    matched. Omit `query_groups` if the two sets are the same.
    """
    neighbors = _find_neighbors(query, reference, probe_count, _PARTITION_SIZE, groups, query_groups)
    query_count, query_slot_count = query.coordinates.shape
    reference_count, reference_slot_count = reference.coordinates.shape
    candidate_indices = np.full((query_count, candidate_count), -1)
    candidate_votes = np.zeros((query_count, candidate_count), int)
    block_size = max(1, _MAX_BLOCK_KEYPOINTS // query_slot_count)
    for start in range(0, query_count, block_size):
        block = slice(start, start + block_size)
        similarity = neighbors.similarity[block]
        valid = np.nonzero(np.isfinite(similarity))
        query_images, query_slots, _ = valid
        reference_images, reference_slots = np.divmod(neighbors.indices[block][valid], reference_slot_count)
        pair_keys, pair_ids = np.unique(
            (start + query_images) * reference_count + reference_images, return_inverse=True
        )
        votes = _count_votes(
            query[block][query_images, query_slots],
            reference[reference_images, reference_slots],
            is_mirrored=neighbors.is_mirrored[block][valid],
            pair_ids=pair_ids,
            pair_count=len(pair_keys),
        )
        # Ties are broken by the margin of each match over the keypoint's farthest neighbor (Jégou et al. 2011).
        margins = similarity[valid] - similarity.clip(0).min(axis=2)[query_images, query_slots]
        scores = votes + _MARGIN_WEIGHT * np.bincount(pair_ids, weights=margins, minlength=len(pair_keys))
        pair_queries, pair_references = np.divmod(pair_keys, reference_count)
        order = np.lexsort((-scores, pair_queries))
        ranks = np.arange(len(pair_keys)) - np.searchsorted(pair_queries, pair_queries)
        is_selected = ranks < candidate_count
        destination = (pair_queries[is_selected], ranks[is_selected])
        candidate_indices[destination] = pair_references[order[is_selected]]
        candidate_votes[destination] = votes[order[is_selected]]
    return Candidates(candidate_indices, candidate_votes)


def find_distinctive_matches(
    query: Keypoints, reference: Keypoints, candidate_count: int, probe_count: int
) -> list[KeypointMatch]:
    """Match each query image to up to `candidate_count` reference images by one keypoint each.

    This finds regions so small that they may share only one keypoint. Matches are ranked by the ratio of descriptor
    distances to the keypoint's other neighbors (Lowe 2004).
    """
    neighbors = _find_neighbors(query, reference, probe_count, _PARTITION_SIZE // 2)
    reference_slot_count = reference.coordinates.shape[1]
    matches = []
    for query_index, similarity in enumerate(neighbors.similarity):
        is_valid = np.isfinite(similarity)
        farthest_similarity = np.where(is_valid, similarity, 1).min(axis=1, keepdims=True)
        distinctiveness = (_DISTANCE_OFFSET - farthest_similarity) / (_DISTANCE_OFFSET - similarity)
        top_count = min(_MATCHES_PER_CANDIDATE * candidate_count, is_valid.sum())
        top_indices = np.argsort(-distinctiveness, axis=None, kind="stable")[:top_count]
        query_slots, ranks = np.divmod(top_indices, _NEIGHBOR_COUNT)
        selection = (query_index, query_slots, ranks)
        reference_images, reference_slots = np.divmod(neighbors.indices[selection], reference_slot_count)
        reference_keypoints = reference[reference_images, reference_slots]
        correspondences = Correspondences.from_keypoints(
            query[query_index, query_slots], reference_keypoints, neighbors.is_mirrored[selection]
        )
        _, best_per_image = np.unique(reference_images, return_index=True)
        for index in np.sort(best_per_image)[:candidate_count].tolist():
            match = KeypointMatch(
                query_index=query_index,
                reference_index=int(reference_images[index]),
                reference_point=complex(reference_keypoints.coordinates[index]),
                transform=correspondences.include_mirroring(correspondences.compute_transform(index), index),
            )
            matches.append(match)
    return matches


def _count_votes(
    query: Keypoints, reference: Keypoints, is_mirrored: np.ndarray, pair_ids: np.ndarray, pair_count: int
) -> np.ndarray:
    """Count the consistent pairs of correspondences in each image pair. `pair_ids` has one ID per correspondence."""
    rotations = np.angle(Correspondences.from_keypoints(query, reference, is_mirrored).relative_poses)
    order = np.lexsort((rotations, is_mirrored, pair_ids))
    correspondences = Correspondences.from_keypoints(query[order], reference[order], is_mirrored[order])
    sorted_ids = pair_ids[order]
    votes = np.zeros(pair_count, int)
    for offset in range(1, _VOTING_WINDOW + 1):
        indices = np.flatnonzero(sorted_ids[:-offset] == sorted_ids[offset:])
        consistent_indices = indices[correspondences.are_consistent(indices, indices + offset)]
        votes += np.bincount(sorted_ids[consistent_indices], minlength=pair_count)
    return votes


def _find_neighbors(
    query: Keypoints,
    reference: Keypoints,
    probe_count: int,
    partition_size: int,
    groups: np.ndarray | None = None,
    query_groups: np.ndarray | None = None,
) -> _Neighbors:
    """Return the approximate nearest neighbors of each query keypoint, as arrays (images, slots, neighbors)."""
    query_descriptors = query.descriptors.reshape(-1, query.descriptors.shape[2])
    reference_descriptors = reference.descriptors.reshape(-1, reference.descriptors.shape[2])
    query_slot_count = query.coordinates.shape[1]
    reference_slot_count = reference.coordinates.shape[1]
    query_groups = groups if query_groups is None else query_groups

    def search_partition(partition: Partition) -> list[tuple[np.ndarray, _Neighbors]]:
        reference_indices = partition.reference_indices
        descriptors = reference_descriptors[reference_indices]
        k = _NEIGHBOR_COUNT if len(reference_indices) > 2 * partition_size else _NEIGHBORS_PER_PARTITION
        chunk_size = max(16, _MAX_BLOCK_ELEMENTS // len(reference_indices))
        results = []
        for chunk in split_into_chunks(partition.query_indices, chunk_size):
            similarity, is_mirrored = compute_descriptor_similarity(query_descriptors[chunk], descriptors)
            if groups is not None and query_groups is not None:
                reference_groups = groups[reference_indices // reference_slot_count]
                similarity[query_groups[chunk // query_slot_count, None] == reference_groups] = -np.inf
            rows = np.arange(len(chunk))
            for columns, values in pop_top_k(similarity, k):
                results.append((chunk, _Neighbors(reference_indices[columns], values, is_mirrored[rows, columns])))
        return results

    # Partitioning uses only the even dimensions, which are invariant to mirroring.
    partitions = partition_vectors(
        references=reference_descriptors[:, :EVEN_DIMENSIONS],
        reference_indices=np.flatnonzero(reference.poses).astype(np.int32),
        queries=query_descriptors[:, :EVEN_DIMENSIONS],
        query_indices=np.flatnonzero(query.poses).astype(np.int32),
        partition_size=partition_size,
        probe_count=probe_count,
        rng=np.random.default_rng(0),
    )
    flat_shape = (len(query_descriptors), _NEIGHBOR_COUNT)
    best = _Neighbors(
        indices=allocate_array(flat_shape, np.int32),
        similarity=allocate_array(flat_shape, np.float32),
        is_mirrored=allocate_array(flat_shape, bool),
    )
    best.indices.fill(0)
    best.similarity.fill(-np.inf)
    best.is_mirrored.fill(False)
    for results in track(parallel_map(search_partition, partitions), "Matching keypoints"):
        for query_indices, candidates in results:
            _update_neighbors(best, query_indices, candidates)
    shape = (*query.coordinates.shape, _NEIGHBOR_COUNT)
    return _Neighbors(best.indices.reshape(shape), best.similarity.reshape(shape), best.is_mirrored.reshape(shape))


def _update_neighbors(best: _Neighbors, query_indices: np.ndarray, candidates: _Neighbors) -> None:
    """Replace the least similar neighbor of each query keypoint in `best` if its candidate is more similar."""
    worst_ranks = best.similarity[query_indices].argmin(axis=1)
    is_better = candidates.similarity > best.similarity[query_indices, worst_ranks]
    destination = (query_indices[is_better], worst_ranks[is_better])
    best.indices[destination] = candidates.indices[is_better]
    best.similarity[destination] = candidates.similarity[is_better]
    best.is_mirrored[destination] = candidates.is_mirrored[is_better]
