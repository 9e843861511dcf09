"""The audit's copy check: a search of all real frames, with a threshold calibrated on the validation split."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from endosynth.auditing.privacy.copies import CopyIndex, calibrate_copy_threshold, find_matches, index_dataset
from endosynth.auditing.privacy.matches import MIN_COPY_THRESHOLD, MatchedRegions
from endosynth.auditing.results import CopyCheck
from endosynth.data.dataset import SEPARATOR, Dataset
from endosynth.data.unlabeled import CLUSTER_COLUMN, LINKED_GROUPS_COLUMN, open_unlabeled_frames
from endosynth.preparation.excluded_frames import open_excluded_frames


class CopySearch(NamedTuple):
    """The outcome of the copy check. Each array has one entry per generated image."""

    is_copy: np.ndarray
    nearest: np.ndarray  # the index of the copied real frame, or else of the most similar one
    similarity: np.ndarray  # to `nearest`
    regions: list[MatchedRegions]  # meaningful only for copies
    summary: CopyCheck


def append_excluded_frames(real: Dataset) -> Dataset:
    """Return `real`, followed by its excluded and its unlabeled frames. Those have no split and no group."""
    tables = [real.table]
    for frames in filter(None, (open_excluded_frames(real), open_unlabeled_frames(real))):
        table = frames.table.assign(split="", group="")
        for column in ("file_name", "mask_file_name"):
            table[column] = [name and f"{frames.root.name}/{name}" for name in table[column]]
        tables.append(table)
    return replace(real, table=pd.concat(tables, ignore_index=True).fillna(""))


def check_copies(images: Dataset, real: Dataset, parent_indices: list[list[int]]) -> CopySearch:
    """Search every frame of `real`, since another tool may have been trained on any of them.

    `parent_indices` has the real frames that each image declares as its sources. Their whole groups are exempt.
    """
    real_index = index_dataset(real)
    image_index = index_dataset(images)
    matches = find_matches(image_index, real_index, _list_declared_sources(real_index, parent_indices))

    baseline = _compute_baseline_similarities(real_index, image_index.is_unmasked)
    summary = CopyCheck(
        threshold=calibrate_copy_threshold(baseline),
        real_images=len(real),
        validation_images=len(baseline),
        validation_median_similarity=float(np.median(baseline)),
        validation_max_similarity=float(baseline.max()),
        median_similarity=float(np.median(matches.similarity)),
        max_similarity=float(matches.similarity.max()),
    )
    is_copy = matches.undeclared_similarity >= summary.threshold
    return CopySearch(
        is_copy=is_copy,
        nearest=np.where(is_copy, matches.nearest_undeclared, matches.nearest),
        similarity=np.where(is_copy, matches.undeclared_similarity, matches.similarity),
        regions=matches.undeclared_regions,
        summary=summary,
    )


def _list_declared_sources(real_index: CopyIndex, parent_indices: list[list[int]]) -> list[list[int]]:
    """Return the frames in the groups of each image's parents. An excluded frame joins the group that it duplicates.

    An unlabeled frame is also in its cluster and in the groups that it is linked to.
    """
    groups = real_index.dataset.get_groups().copy()
    is_excluded = (real_index.dataset.table["split"] == "").to_numpy()
    if any(parent_indices) and is_excluded.any():
        excluded = np.flatnonzero(is_excluded)
        included = np.flatnonzero(~is_excluded)
        matches = find_matches(real_index.select(excluded), real_index.select(included))
        is_duplicate = matches.whole_frame_similarity >= MIN_COPY_THRESHOLD
        duplicates = excluded[is_duplicate]
        nearest_included = matches.nearest[is_duplicate]
        originals = included[nearest_included]
        groups[duplicates] = groups[originals]
    links = real_index.dataset.table.filter([CLUSTER_COLUMN, LINKED_GROUPS_COLUMN]).to_numpy()
    groups_by_frame = [
        {group, *SEPARATOR.join(cells).split(SEPARATOR)} - {""} for group, cells in zip(groups, links, strict=True)
    ]
    members = defaultdict(list)
    for index, frame_groups in enumerate(groups_by_frame):
        for group in frame_groups:
            members[group].append(index)
    return [
        sorted({index for parent in parents for group in groups_by_frame[parent] for index in members[group]})
        for parents in parent_indices
    ]


def _compute_baseline_similarities(real_index: CopyIndex, is_unmasked: np.ndarray) -> np.ndarray:
    """Return each validation frame's similarity to the training frames, using the same searches as for the images.

    `is_unmasked` marks the generated images without a mask, for which a different lesion search is used.
    """
    splits = real_index.dataset.table["split"]
    train = real_index.select(np.flatnonzero(splits == "train"))
    validation = real_index.select(np.flatnonzero(splits == "val"))
    queries = []
    if not is_unmasked.all():
        queries.append(validation)
    if is_unmasked.any():
        queries.append(validation.drop_masks())
    return np.max([find_matches(query, train).similarity for query in queries], axis=0)
