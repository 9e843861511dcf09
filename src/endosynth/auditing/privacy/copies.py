"""The search for the real frame that shares the most detail with each generated image.

Similarity is the correlation of band-pass filtered intensities inside both fields of view, so it ignores borders,
color and lighting. It is the maximum over these searches:

1. Thumbnails, which need no keypoints.
2. Whole frames, aligned by keypoints and compared globally, patch by patch and under a smooth warp. Regions that
   unrelated real frames share are ignored (`shared_regions`).
3. Lesions, cropped by their masks so that their surroundings have no effect.
4. For images without a mask, a search for the real lesions at any position (`pasted_lesions`).
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from endosynth.auditing.privacy.frame_comparison import CERTAIN_MATCH_SIMILARITY, IndexedFrame, compare_frames
from endosynth.auditing.privacy.lesions import Lesion, compare_lesions, crop_lesions, stack_lesion_keypoints
from endosynth.auditing.privacy.matches import (
    MAX_COPY_THRESHOLD,
    MIN_COPY_THRESHOLD,
    MatchedRegions,
    Matches,
    ScoredPair,
)
from endosynth.auditing.privacy.pasted_lesions import find_pasted_lesions
from endosynth.auditing.privacy.shared_regions import NEIGHBOR_COUNT, find_shared_region
from endosynth.auditing.privacy.thumbnails import THUMBNAIL_SIZE, compute_thumbnail, match_thumbnails
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.matching.keypoints import MATCHING_SIZE, Keypoints, MaskedImage, detect_keypoints_in_images
from endosynth.matching.retrieval import Candidates, retrieve_candidates
from endosynth.parallel import parallel_map
from endosynth.progress import track
from endosynth.training.memory_map import ArrayArena, allocate_array, select_rows

_THRESHOLD_MARGIN = 0.1
_KEYPOINTS_PER_FRAME = 768
_CANDIDATE_COUNT = 4
_PROBE_COUNT = 3
_MIN_FRAME_VOTES = 2
_MIN_SUSPICIOUS_SIMILARITY = MIN_COPY_THRESHOLD - _THRESHOLD_MARGIN  # a lower one affects no verdict or threshold


@dataclass(frozen=True)
class CopyIndex:
    """What the searches keep of a dataset: about 60 kB per image and 30 kB per lesion, memory-mapped if large."""

    dataset: Dataset
    thumbnails: np.ndarray  # float32 (images, size, size)
    keypoints: Keypoints
    lesions: list[list[Lesion] | None]  # for each image; None if it has no mask

    @property
    def is_unmasked(self) -> np.ndarray:
        """A boolean array (images) that marks the images without a mask."""
        return np.array([lesions is None for lesions in self.lesions], bool)

    def load_frame(self, index: int) -> IndexedFrame:
        return IndexedFrame(MaskedImage.from_image(self.dataset.read_image(index)), self.keypoints.select_image(index))

    def flatten_lesions(self) -> tuple[list[Lesion], np.ndarray]:
        """Return all lesions, and the index of the image of each."""
        per_image = [lesions or [] for lesions in self.lesions]
        image_indices = np.repeat(np.arange(len(per_image)), [len(lesions) for lesions in per_image])
        return [lesion for lesions in per_image for lesion in lesions], image_indices

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(
            dataset=self.dataset.select(indices),
            thumbnails=select_rows(self.thumbnails, indices),
            keypoints=self.keypoints.map_arrays(lambda array: select_rows(array, indices)),
            lesions=[self.lesions[index] for index in indices],
        )

    def drop_masks(self) -> Self:
        """Return the index that the same images would have without masks."""
        return replace(self, lesions=[None] * len(self.dataset))


def index_dataset(dataset: Dataset) -> CopyIndex:
    """Compute the thumbnails, keypoints and lesion crops of `dataset`, decoding each file once."""
    thumbnails = allocate_array((len(dataset), THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.float32)
    arena = ArrayArena()
    lesions: list[list[Lesion] | None] = [None] * len(dataset)

    def load_and_index(index: int) -> MaskedImage:
        image = dataset.read_image(index)
        frame = MaskedImage.from_image(image)
        thumbnails[index] = compute_thumbnail(frame)
        if dataset.table["mask_file_name"].iat[index]:
            mask = dataset.read_mask(index)
            if (mask != IGNORE_INDEX).any():
                lesions[index] = crop_lesions(image, mask, arena)
        return frame

    keypoints = detect_keypoints_in_images(len(dataset), load_and_index, MATCHING_SIZE, _KEYPOINTS_PER_FRAME)
    return CopyIndex(dataset=dataset, thumbnails=thumbnails, keypoints=keypoints, lesions=lesions)


def find_matches(query: CopyIndex, reference: CopyIndex, declared_sources: Sequence[Collection[int]] = ()) -> Matches:
    """Find the most similar reference frame for each query image.

    `declared_sources` has, for each query image, the indices of the reference frames that it may legitimately copy.
    """
    declared_sources = declared_sources or [()] * len(query.dataset)
    matches = match_thumbnails(query.thumbnails, reference.thumbnails, declared_sources)
    # A match with a declared source must not end the search for an undeclared one.
    is_exhaustive = np.array([len(sources) > 0 for sources in declared_sources], bool)
    pairs = _match_frames(query, reference, is_exhaustive)
    pairs += _match_masked_lesions(query, reference, is_exhaustive)
    pairs += _match_pasted_lesions(query, reference)

    for pair in pairs:
        index = pair.query_index
        matches.whole_frame_similarity[index] = max(matches.whole_frame_similarity[index], pair.whole_frame_similarity)
        if pair.similarity > matches.similarity[index]:
            matches.nearest[index] = pair.reference_index
            matches.similarity[index] = pair.similarity
        is_undeclared = pair.reference_index not in declared_sources[index]
        if is_undeclared and pair.similarity > matches.undeclared_similarity[index]:
            matches.nearest_undeclared[index] = pair.reference_index
            matches.undeclared_similarity[index] = pair.similarity
            matches.undeclared_regions[index] = pair.regions
    return matches


def calibrate_copy_threshold(baseline_similarities: np.ndarray) -> float:
    """Return a threshold above the similarities between real frames of different groups.

    The limits keep it valid if those frames are few, or if some of them are duplicates.
    """
    threshold = np.quantile(baseline_similarities, 0.99) + _THRESHOLD_MARGIN
    return float(np.clip(threshold, MIN_COPY_THRESHOLD, MAX_COPY_THRESHOLD))


def _match_frames(query: CopyIndex, reference: CopyIndex, is_exhaustive: np.ndarray) -> list[ScoredPair]:
    """Compare whole frames, and compare the suspicious pairs again without the regions that real frames share."""
    candidates = retrieve_candidates(query.keypoints, reference.keypoints, _CANDIDATE_COUNT, _PROBE_COUNT)
    shared_regions: dict[int, np.ndarray] = {}

    def score_pair(query_index: int, reference_index: int) -> ScoredPair:
        frame = reference.load_frame(reference_index)
        if reference_index in shared_regions:
            frame = frame.exclude_region(shared_regions[reference_index])
        votes = candidates.votes[query_index, candidates.indices[query_index] == reference_index].item()
        return ScoredPair(query_index, reference_index, *compare_frames(query.load_frame(query_index), frame, votes))

    def is_certain(pair: ScoredPair) -> bool:
        return pair.whole_frame_similarity >= CERTAIN_MATCH_SIMILARITY

    def is_suspicious(pair: ScoredPair) -> bool:
        return pair.similarity >= _MIN_SUSPICIOUS_SIMILARITY and not is_certain(pair)

    def rescore_pair(pair: ScoredPair) -> ScoredPair:
        if is_suspicious(pair) and pair.reference_index in shared_regions:
            return score_pair(pair.query_index, pair.reference_index)
        return pair

    pairs = _score_candidates(candidates, score_pair, is_certain, is_exhaustive, _MIN_FRAME_VOTES)
    suspicious_indices = sorted({pair.reference_index for pair in pairs if is_suspicious(pair)})
    shared_regions.update(_find_shared_regions(reference, suspicious_indices))
    return list(parallel_map(rescore_pair, pairs))


def _find_shared_regions(reference: CopyIndex, indices: list[int]) -> dict[int, np.ndarray]:
    """Return the mask of the shared regions of each frame at `indices` that has any."""
    if not indices:
        return {}
    groups = pd.factorize(reference.dataset.get_groups())[0]
    neighbors = retrieve_candidates(
        reference.keypoints[np.array(indices)],
        reference.keypoints,
        NEIGHBOR_COUNT,
        _PROBE_COUNT,
        groups,
        groups[indices],
    )

    def find_region(position: int) -> np.ndarray:
        neighbor_indices = neighbors.indices[position]
        neighbor_frames = map(reference.load_frame, neighbor_indices[neighbor_indices >= 0])
        return find_shared_region(reference.load_frame(indices[position]), neighbor_frames)

    regions = track(parallel_map(find_region, range(len(indices))), "Finding shared regions", len(indices))
    return {index: region for index, region in zip(indices, regions, strict=True) if region.any()}


def _match_masked_lesions(query: CopyIndex, reference: CopyIndex, is_exhaustive: np.ndarray) -> list[ScoredPair]:
    """Compare the lesion crops of both sets. The returned indices are those of the images."""
    query_lesions, query_images = query.flatten_lesions()
    reference_lesions, reference_images = reference.flatten_lesions()
    if not query_lesions or not reference_lesions:
        return []

    def score_pair(query_index: int, reference_index: int) -> ScoredPair:
        query_lesion = query_lesions[query_index]
        reference_lesion = reference_lesions[reference_index]
        return ScoredPair(
            query_index=query_images[query_index],
            reference_index=reference_images[reference_index],
            similarity=compare_lesions(query_lesion, reference_lesion),
            regions=MatchedRegions(query_lesion.outline, reference_lesion.outline),
        )

    candidates = retrieve_candidates(
        stack_lesion_keypoints(query_lesions), stack_lesion_keypoints(reference_lesions), _CANDIDATE_COUNT, _PROBE_COUNT
    )
    return _score_candidates(
        candidates,
        score_pair,
        lambda pair: pair.similarity >= CERTAIN_MATCH_SIMILARITY,
        is_exhaustive[query_images],
        min_votes=0,
    )


def _match_pasted_lesions(query: CopyIndex, reference: CopyIndex) -> list[ScoredPair]:
    """Search the query images that have no mask for the reference lesions."""
    unmasked_images = np.flatnonzero(query.is_unmasked)
    lesions, reference_images = reference.flatten_lesions()
    lesion_matches = find_pasted_lesions(query.dataset.select(unmasked_images), [lesion.template for lesion in lesions])
    return [
        ScoredPair(
            query_index=int(unmasked_images[match.image_index]),
            reference_index=reference_images[match.template_index],
            similarity=match.similarity,
            regions=MatchedRegions(match.outline, lesions[match.template_index].outline),
        )
        for match in lesion_matches
    ]


def _score_candidates(
    candidates: Candidates,
    score_pair: Callable[[int, int], ScoredPair],
    is_certain: Callable[[ScoredPair], bool],
    is_exhaustive: np.ndarray,
    min_votes: int,
) -> list[ScoredPair]:
    """Call `score_pair(query_index, reference_index)` on each candidate that has `min_votes`.

    The search of a query stops at the first certain match, unless its entry in `is_exhaustive` is true.
    """
    is_eligible = (candidates.indices >= 0) & (candidates.votes >= min_votes)

    def score_query(query_index: int) -> list[ScoredPair]:
        pairs = []
        for reference_index in candidates.indices[query_index, is_eligible[query_index]].tolist():
            pairs.append(score_pair(query_index, reference_index))
            if is_certain(pairs[-1]) and not is_exhaustive[query_index]:
                break
        return pairs

    query_count = len(candidates.indices)
    per_query = track(parallel_map(score_query, range(query_count)), "Searching for copies", query_count)
    return [pair for pairs in per_query for pair in pairs]
