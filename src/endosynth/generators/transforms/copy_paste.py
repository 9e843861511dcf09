"""Copy-paste augmentation: a real lesion, blended into another patient's image where the tissue matches best."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import torch

from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.errors import InputError
from endosynth.generators.base import Generator, TransformedImage, ValidationCallbacks
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, create_label_map, get_foreground, touches_fov_edge
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors, choose_random
from endosynth.generators.transforms.blending import LesionPatch
from endosynth.generators.transforms.settings import CopyPasteSettings
from endosynth.generators.transforms.source_images import find_real_indices
from endosynth.imaging.resize import resize_long_side
from endosynth.training.augmentation import sample_symmetric_uniform
from endosynth.training.checkpoints import History

_MIN_LESION_PIXELS = 16
_MAX_LESION_ATTEMPTS = 60  # for one output image
_MAX_READS_PER_TARGET = 8  # images examined for each target image required


@dataclass(frozen=True)
class _AnnotatedImage:
    index: int
    image: np.ndarray
    mask: np.ndarray
    label_map: np.ndarray
    labels: list[str]

    @classmethod
    def from_dataset(cls, dataset: Dataset, index: int, size: int) -> Self:
        image = resize_long_side(dataset.read_image(index), size)
        mask = resize_long_side(dataset.read_mask(index), size)
        labels = dataset.select([index]).get_values("label")[0]
        return cls(index, image, mask, create_label_map(image, mask), labels)

    @property
    def tissue_mask(self) -> np.ndarray:
        """The pixels that are inside the field of view and annotated as background."""
        return (self.label_map == 0) & (self.mask == 0)

    @property
    def has_lesion(self) -> bool:
        return bool(get_foreground(self.label_map).any())


@dataclass(frozen=True)
class _Lesion:
    source: _AnnotatedImage
    class_ids: np.ndarray  # the source's mask, with only this lesion
    labels: list[str]


@dataclass(frozen=True)
class _Placement:
    cost: float
    target: _AnnotatedImage
    window: tuple[slice, slice]


class CopyPaste(Generator):
    settings: CopyPasteSettings
    has_movable_lesion: torch.Tensor  # bool, for each class

    def __init__(self, settings: CopyPasteSettings, conditioning: ConditioningSpec) -> None:
        super().__init__(settings, conditioning)
        self.register_buffer("has_movable_lesion", torch.ones(len(conditioning.classes), dtype=torch.bool))

    def fit(
        self,
        train_data: TrainingTensors,
        val_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> dict[str, History]:
        """Record which classes have a lesion that can be moved."""
        dataset = train_data.dataset
        indices = find_real_indices(dataset, None)
        lesion_labels = [lesion.labels for index in indices for lesion in self._find_lesions(dataset, index)]
        if not lesion_labels:
            raise InputError(
                f"copy-paste requires lesions that do not touch the edge of the field of view, and {dataset.root} has "
                "none. Use pseudosynthetic instead."
            )
        movable_classes = {name for labels in lesion_labels for name in labels}
        self.has_movable_lesion.copy_(torch.tensor([name in movable_classes for name in self.conditioning.classes]))
        return {}

    def get_available_labels(self) -> tuple[str, ...]:
        flags = zip(self.conditioning.classes, self.has_movable_lesion.tolist(), strict=True)
        return tuple(name for name, is_available in flags if is_available)

    def transform(self, dataset: Dataset, label: str | None, rng: torch.Generator) -> TransformedImage:
        for lesion in islice(self._sample_lesions(dataset, label, rng), _MAX_LESION_ATTEMPTS):
            patch, operations = self._sample_patch(lesion, rng)
            targets = islice(self._sample_targets(dataset, lesion, rng), self.settings.hosts)
            placements = [placement for target in targets for placement in self._sample_placements(patch, target, rng)]
            if placements:
                best_placement = min(placements, key=lambda placement: placement.cost)
                return _paste_lesion(lesion, patch, best_placement, operations)
        subject = f"lesion labeled {label!r}" if label else "lesion"
        raise InputError(
            f"No {subject} of {dataset.root} fits into the free area of another image. "
            "Request another label, or use pseudosynthetic."
        )

    def _find_lesions(self, dataset: Dataset, index: int) -> list[_Lesion]:
        """Return the connected components of an image's mask whose whole outline is annotated and visible."""
        source = _AnnotatedImage.from_dataset(dataset, index, self.settings.size)
        component_count, components = cv2.connectedComponents((source.mask > 0).astype(np.uint8))
        mask_classes = self.conditioning.mask_classes
        lesions = []
        for component in range(1, component_count):
            class_ids = source.mask * (components == component)
            label_map = np.where(source.label_map == OUTSIDE_FOV, OUTSIDE_FOV, class_ids)
            is_too_small = get_foreground(label_map).sum() < _MIN_LESION_PIXELS
            if IGNORE_INDEX in class_ids or is_too_small or touches_fov_edge(label_map):
                continue
            # Drop the labels that name the mask class of another lesion in the image.
            labels = [
                name for name in source.labels if name not in mask_classes or mask_classes.index(name) in class_ids
            ]
            lesions.append(_Lesion(source, class_ids, labels))
        return lesions

    def _sample_lesions(self, dataset: Dataset, label: str | None, rng: torch.Generator) -> Iterator[_Lesion]:
        """Yield a lesion of the class `label` from each image in random order, and repeat while there are any."""
        indices = find_real_indices(dataset, label)
        while indices:
            usable_indices = []
            for index in _shuffle_indices(indices, rng):
                lesions = self._find_lesions(dataset, index)
                lesions = [lesion for lesion in lesions if label is None or label in lesion.labels]
                if lesions:
                    usable_indices.append(index)
                    yield choose_random(lesions, rng)
            indices = usable_indices

    def _sample_patch(self, lesion: _Lesion, rng: torch.Generator) -> tuple[LesionPatch, list[str]]:
        """Return the lesion after a random flip, rotation and zoom, and those operations as text."""
        rotation, zoom_exponent, flip = sample_symmetric_uniform(rng, 3).tolist()
        degrees = round(180 * rotation)
        scale = round(self.settings.zoom**zoom_exponent, 2)
        matrix = cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2] * [math.copysign(1, flip), 1]
        source = lesion.source
        patch = LesionPatch.extract(
            source.image, lesion.class_ids, source.tissue_mask, matrix, self.settings.blend_margin
        )
        operations = [f"turn {degrees}", f"scale {scale}"]
        if flip < 0:
            operations.insert(0, "flip")
        return patch, operations

    def _sample_targets(self, dataset: Dataset, lesion: _Lesion, rng: torch.Generator) -> Iterator[_AnnotatedImage]:
        """Yield images to paste into, from other patients if there are any.

        In a single-label dataset, images that have a lesion of another class are skipped.
        """
        groups = dataset.table["group"].tolist()
        real_indices = find_real_indices(dataset, None)
        indices = [index for index in real_indices if groups[index] != groups[lesion.source.index]] or real_indices
        is_multi_label = any(len(labels) > 1 for labels in dataset.get_values("label"))
        for index in _shuffle_indices(indices, rng)[: _MAX_READS_PER_TARGET * self.settings.hosts]:
            target = _AnnotatedImage.from_dataset(dataset, index, self.settings.size)
            if is_multi_label or target.labels == lesion.labels or not target.has_lesion:
                yield target

    def _sample_placements(
        self, patch: LesionPatch, target: _AnnotatedImage, rng: torch.Generator
    ) -> Iterator[_Placement]:
        """Yield random positions at which the patch covers only background tissue of `target`."""
        height, width = patch.class_ids.shape
        if height > target.mask.shape[0] or width > target.mask.shape[1] or not patch.margin_mask.any():
            return
        occupied = (~target.tissue_mask).astype(np.float32)
        footprint = (patch.alpha > 0).astype(np.float32)
        # The cross-correlation counts the occupied pixels under the patch, so a value below 0.5 means none.
        free_positions = np.argwhere(cv2.matchTemplate(occupied, footprint, cv2.TM_CCORR) < 0.5)
        if not len(free_positions):
            return
        for _ in range(self.settings.places):
            top, left = free_positions[choose_random(range(len(free_positions)), rng)].tolist()
            window = (slice(top, top + height), slice(left, left + width))
            yield _Placement(patch.compute_placement_cost(target.image[window]), target, window)


def _paste_lesion(
    lesion: _Lesion, patch: LesionPatch, placement: _Placement, operations: list[str]
) -> TransformedImage:
    target = placement.target
    image = target.image.copy()
    image[placement.window] = patch.blend_into(image[placement.window])
    mask = target.mask.copy()
    mask[placement.window] += patch.class_ids
    rows, columns = placement.window
    return TransformedImage(
        image=image,
        mask=mask,
        labels=sorted({*lesion.labels, *target.labels}) if target.has_lesion else lesion.labels,
        prompt="",
        source_indices=(target.index, lesion.source.index),
        operations="; ".join([*operations, f"paste {columns.start} {rows.start}"]),
    )


def _shuffle_indices(indices: Sequence[int], rng: torch.Generator) -> list[int]:
    return [indices[position] for position in torch.randperm(len(indices), generator=rng).tolist()]
