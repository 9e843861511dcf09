"""Sampling new label maps and lesions from the label maps of the training images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
import torch

from endosynth.errors import InputError
from endosynth.generators.conditioning.masks import (
    OUTSIDE_FOV,
    compute_centroid,
    compute_foreground_fraction,
    deform_label_map,
    get_class_ids,
    get_foreground,
    has_movable_lesion,
    move_lesion,
    touches_fov_edge,
)
from endosynth.generators.conditioning.shapes import blend_label_maps, find_oriented_classes
from endosynth.generators.conditioning.tensors import choose_random
from endosynth.training.augmentation import sample_symmetric_uniform

type AreaRange = tuple[float, float]  # the minimum and maximum foreground area, as fractions of the field of view

_MAX_PLACEMENT_ATTEMPTS = 20
_MAX_DEFORMATION_ATTEMPTS = 10
_MAX_BLENDING_ATTEMPTS = 50
_MAX_AREA_ODDS_RATIO = 1.4  # the maximum factor on area / (1 - area); scaling the odds keeps the area below 1
# `filter_by_area` returns at least this many images, if that many have a lesion.
_MIN_AREA_SOURCE_COUNT = 10


class SampledLesion(NamedTuple):
    class_ids: np.ndarray  # uint8 (height, width), 0 outside the lesion
    source_index: int  # of the training image whose mask it was derived from


class _MaskSummary(NamedTuple):
    area: float  # of the foreground, as a fraction of the field of view
    class_centroids: dict[int, np.ndarray]  # by class ID
    movable_centroid: np.ndarray | None  # of the foreground, if it has a complete outline


@dataclass(frozen=True)
class MaskSampler:
    """The label maps of the training images. Statistics of all of them are computed on first use."""

    encoded_label_maps: Sequence[np.ndarray]  # PNG bytes

    def get_label_map(self, index: int) -> np.ndarray:
        return cv2.imdecode(self.encoded_label_maps[index], cv2.IMREAD_UNCHANGED)

    def filter_by_area(self, indices: Sequence[int], area_range: AreaRange) -> list[int]:
        """Return those of `indices` whose lesion area is in `area_range` or, if they are few, the nearest to it."""
        areas = {index: self._summaries[index].area for index in indices if self.class_ids[index]}
        distances = {index: abs(math.log(area / np.clip(area, *area_range))) for index, area in areas.items()}
        max_distance = max(sorted(distances.values())[:_MIN_AREA_SOURCE_COUNT], default=0)
        return [index for index, distance in distances.items() if distance <= max_distance]

    def sample_blended(
        self, index: int, rng: torch.Generator, area_range: AreaRange | None = None, *, keep_position: bool = False
    ) -> np.ndarray:
        """Return a label map with the view and classes of the training image `index`, and a new foreground.

        With `keep_position`, the foreground stays in about the same part of the view.
        """
        source = self.get_label_map(index)
        if not get_foreground(source).any():
            return source
        class_ids = get_class_ids(source)
        donor_indices = [other for other in self._get_donor_indices(class_ids) if other != index]
        is_oriented = keep_position or not class_ids.isdisjoint(self._oriented_classes)
        for _ in range(_MAX_BLENDING_ATTEMPTS):
            donor = self.get_label_map(choose_random(donor_indices, rng)) if donor_indices else None
            pixel_count = _sample_pixel_count(source, source != OUTSIDE_FOV, area_range, rng)
            label_map = blend_label_maps(source, donor, pixel_count, rng, is_oriented=is_oriented)
            if label_map is not None:
                return label_map
        if area_range:
            raise InputError(
                f"No mask with an area of {area_range[0]:g} to {area_range[1]:g} of the view could be derived from the "
                "training masks. Set --lesion-area closer to their areas."
            )
        return _deform_keeping_classes(source, rng)

    def sample_moved(self, index: int, rng: torch.Generator) -> np.ndarray:
        """Return the label map of the training image `index` with its lesion moved if possible, or else deformed."""
        label_map = self.get_label_map(index)
        if not get_foreground(label_map).any():
            return label_map
        fov_mask = label_map != OUTSIDE_FOV
        if lesion := self.sample_lesion(fov_mask, [index], rng):
            return np.where(fov_mask, lesion.class_ids, label_map)
        return _deform_keeping_classes(label_map, rng)

    def sample_lesion(
        self, free_area: np.ndarray, indices: Sequence[int], rng: torch.Generator
    ) -> SampledLesion | None:
        """Move the lesion of one of the images `indices` into the boolean `free_area`. Return None if none fits.

        The lesion is centered where a random movable training lesion was.
        """
        source_indices = [index for index in indices if index in self.movable_centroids]
        if not source_indices:
            return None
        centroids = list(self.movable_centroids.values())
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            index = choose_random(source_indices, rng)
            class_ids = move_lesion(self.get_label_map(index), free_area, choose_random(centroids, rng), rng)
            if class_ids is not None:
                return SampledLesion(class_ids, index)
        return None

    def sample_blended_lesion(
        self,
        fov_mask: np.ndarray,
        free_area: np.ndarray,
        indices: Sequence[int],
        rng: torch.Generator,
        area_range: AreaRange | None = None,
    ) -> SampledLesion | None:
        """Like `sample_lesion`, with a new shape. `area_range` is relative to the boolean `fov_mask`."""
        source_indices = [index for index in indices if index in self.movable_centroids]
        if area_range:
            source_indices = self.filter_by_area(source_indices, area_range)
        if not source_indices:
            return None
        centroids = list(self.movable_centroids.values())
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            index = choose_random(source_indices, rng)
            label_map = self.sample_blended(index, rng)
            if not has_movable_lesion(label_map):
                continue
            pixel_count = _sample_pixel_count(label_map, fov_mask, area_range, rng)
            class_ids = move_lesion(label_map, free_area, choose_random(centroids, rng), rng, pixel_count)
            if class_ids is None:
                continue
            if not area_range or area_range[0] <= (class_ids[fov_mask] > 0).mean() <= area_range[1]:
                return SampledLesion(class_ids, index)
        return None

    @cached_property
    def movable_centroids(self) -> dict[int, np.ndarray]:
        """The centroid of each movable lesion, by image index."""
        centroids = (summary.movable_centroid for summary in self._summaries)
        return {index: centroid for index, centroid in enumerate(centroids) if centroid is not None}

    @cached_property
    def class_ids(self) -> list[frozenset[int]]:
        """The foreground class IDs of each image."""
        return [frozenset(summary.class_centroids) for summary in self._summaries]

    def _get_donor_indices(self, class_ids: frozenset[int]) -> list[int]:
        """Return the indices of the images with a movable lesion whose classes are a subset of `class_ids`."""
        return [index for index in self.movable_centroids if self.class_ids[index] <= class_ids]

    @cached_property
    def _oriented_classes(self) -> frozenset[int]:
        return find_oriented_classes(summary.class_centroids for summary in self._summaries)

    @cached_property
    def _summaries(self) -> list[_MaskSummary]:
        return [_summarize_label_map(self.get_label_map(index)) for index in range(len(self.encoded_label_maps))]


def _summarize_label_map(label_map: np.ndarray) -> _MaskSummary:
    class_ids = get_class_ids(label_map)
    if not class_ids:
        return _MaskSummary(area=0, class_centroids={}, movable_centroid=None)
    centroid = compute_centroid(label_map)
    class_centroids = {
        class_id: centroid if len(class_ids) == 1 else compute_centroid((label_map == class_id).view(np.uint8))
        for class_id in class_ids
    }
    movable_centroid = None if touches_fov_edge(label_map) else centroid
    return _MaskSummary(compute_foreground_fraction(label_map), class_centroids, movable_centroid)


def _sample_pixel_count(
    source: np.ndarray, fov_mask: np.ndarray, area_range: AreaRange | None, rng: torch.Generator
) -> int:
    """Return a number of pixels of `fov_mask`: about the foreground fraction of `source`, and within `area_range`."""
    odds_exponent, position = sample_symmetric_uniform(rng, 2).tolist()
    source_area = compute_foreground_fraction(source)
    weighted_area = source_area * _MAX_AREA_ODDS_RATIO**odds_exponent
    area = weighted_area / (weighted_area + 1 - source_area)
    fov_pixel_count = int(fov_mask.sum())
    if area_range is None:
        return max(1, round(area * fov_pixel_count))
    min_area, max_area = area_range
    if not min_area <= area <= max_area:
        area = min_area + (max_area - min_area) * (position + 1) / 2
    pixel_count = min(round(area * fov_pixel_count), math.floor(max_area * fov_pixel_count))
    return max(pixel_count, math.ceil(min_area * fov_pixel_count), 1)


def _deform_keeping_classes(label_map: np.ndarray, rng: torch.Generator) -> np.ndarray:
    for _ in range(_MAX_DEFORMATION_ATTEMPTS):
        deformed = deform_label_map(label_map, rng)
        # A deformation can push a small class out of the field of view, which would invalidate the label.
        if get_class_ids(deformed) == get_class_ids(label_map):
            return deformed
    return label_map
