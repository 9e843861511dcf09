"""Combination of IDs, duplicates, overlaps and appearance into one group for each frame."""

__lazy_modules__ = ["endosynth.preparation.grouping.appearance_clustering"]

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endosynth.io.names import normalize_id
from endosynth.matching.clusters import merge_by_key, merge_pairs
from endosynth.matching.duplicates import find_duplicates
from endosynth.preparation.convert import ConvertedFrame
from endosynth.preparation.grouping.appearance_clustering import (
    cluster_by_appearance,
    extract_appearance_features,
    find_cross_source_matches,
)
from endosynth.preparation.grouping.overlaps import merge_overlapping_groups
from endosynth.preparation.quality.rules import DARK, WASHED_OUT
from endosynth.preparation.sources.records import Grouping, get_weakest_grouping


@dataclass(frozen=True, kw_only=True)
class FrameGroups:
    """Each array has one element for each frame."""

    group_ids: np.ndarray  # consecutive, from 0
    grouping: Grouping  # the strongest guarantee that holds for every group
    nearest_duplicates: np.ndarray  # index of the most similar earlier duplicate, or -1
    overlap_partners: np.ndarray  # index of the earlier frame whose partial overlap merged two groups, or -1
    is_in_multiple_sources: np.ndarray


def find_groups(frames: Sequence[ConvertedFrame], dataset_directory: Path) -> FrameGroups:
    """Group frames that share an ID, are duplicates, partially overlap, or have no ID and a similar appearance."""

    def load_image(index: int) -> np.ndarray:
        return frames[index].load_matching_image(dataset_directory)

    _, source_ids = np.unique([frame.source.name for frame in frames], return_inverse=True)
    group_ids = _group_by_ids(frames)
    # Dark and washed-out frames of different patients are similar, and would chain their groups together.
    is_blank = np.array([frame.quality_issue in {DARK, WASHED_OUT} for frame in frames])
    descriptors = np.stack([frame.dct_descriptor for frame in frames])
    descriptors[is_blank] = 0
    duplicates = find_duplicates(descriptors)
    overlap_partners = np.full(len(frames), -1)
    is_already_grouped = source_ids.max() == 0 and all(frame.has_prepared_group for frame in frames)
    if not is_already_grouped:
        group_ids = merge_by_key(group_ids, np.arange(len(frames)), duplicates.cluster_ids)
        group_ids, overlap_partners = merge_overlapping_groups(group_ids, load_image, is_blank)
        group_ids = _merge_similar_frames(group_ids, frames, source_ids, load_image)
    cluster_source_pairs = np.unique(np.column_stack([duplicates.cluster_ids, source_ids]), axis=0)
    source_counts = np.bincount(cluster_source_pairs[:, 0])
    return FrameGroups(
        group_ids=np.unique(group_ids, return_inverse=True)[1],
        grouping=get_weakest_grouping(frame.grouping if frame.record.group else "inferred" for frame in frames),
        nearest_duplicates=duplicates.nearest_duplicates,
        overlap_partners=overlap_partners,
        is_in_multiple_sources=source_counts[duplicates.cluster_ids] > 1,
    )


def _group_by_ids(frames: Sequence[ConvertedFrame]) -> np.ndarray:
    """Group frames that share a patient, case or video ID.

    The same ID in two sources counts as one patient, which can exclude data but cannot leak any. The group names of
    a prepared dataset are only sequence numbers, so they are local to their source.
    """
    first_index_by_key: dict[tuple[str, str], int] = {}
    indices = []
    first_indices = []
    for index, frame in enumerate(frames):
        for identifier in (frame.record.group, *frame.record.linked_ids):
            if not identifier:
                continue
            key = (frame.source.name, identifier) if frame.source.is_prepared else ("", normalize_id(identifier))
            indices.append(index)
            first_indices.append(first_index_by_key.setdefault(key, index))
    return merge_pairs(np.arange(len(frames)), np.array(indices, int), np.array(first_indices, int))


def _merge_similar_frames(
    group_ids: np.ndarray,
    frames: Sequence[ConvertedFrame],
    source_ids: np.ndarray,
    load_image: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Cluster the frames without an ID by appearance, and merge inferred groups that show the same scene."""
    has_no_id = np.array([not frame.record.group for frame in frames])
    has_inferred_group = np.array([frame.grouping == "inferred" for frame in frames])
    indices = np.flatnonzero(has_no_id | has_inferred_group)
    if not len(indices):
        return group_ids
    max_size = max(frames[index].size for index in indices.tolist())
    features = extract_appearance_features(len(indices), lambda row: load_image(int(indices[row])), max_size)
    # Each source is clustered separately: relative to another hospital's frames, all of one hospital's are similar.
    for source_id in np.unique(source_ids[indices]):
        is_in_source = source_ids[indices] == source_id
        needs_clustering = is_in_source & has_no_id[indices]
        if needs_clustering.any():
            members = indices[needs_clustering]
            cluster_ids = cluster_by_appearance(features[needs_clustering], group_ids[members])
            group_ids = merge_by_key(group_ids, members, cluster_ids)
        if not is_in_source.all():
            rows, matched_rows = find_cross_source_matches(features, is_in_source)
            group_ids = merge_pairs(group_ids, indices[rows], indices[matched_rows])
    return group_ids
