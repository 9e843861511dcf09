"""Images from the bundled model that a generator was fine-tuned from, with the labels of the fine-tuning data.

Fine-tuning on few frames loses most of the parent's variety. So the parent itself generates a part of the images, with
its own lesion shapes and textures, but with the colors, the field of view and the lesion sizes of the new data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from endosynth.errors import InputError
from endosynth.generators.cascade.finetuning import copy_scene_colors
from endosynth.generators.cascade.generator import Cascade
from endosynth.generators.conditioning.bank import SampleSpec
from endosynth.generators.conditioning.class_matching import find_parent_class, get_lesion_class, get_normal_class
from endosynth.generators.conditioning.masks import (
    OUTSIDE_FOV,
    compute_foreground_fraction,
    get_foreground,
    touches_fov_edge,
)
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import choose_prompt, choose_random
from endosynth.generators.saved_model import Model, read_model_card, resolve_model_directory
from endosynth.generators.spec import GeneratorSettings
from endosynth.generators.starters import STARTERS

MODEL_COLUMN = "model"  # of metadata.csv
PARENT_MODEL = "parent"  # its value for the parent's images; it is empty for the others

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_MAX_AREA_FACTOR = 1.6  # between the areas of a lesion and of the parent's shape that replaces it


def describe_parent_mismatch(settings: GeneratorSettings, conditioning: ConditioningSpec) -> str:
    """Return why the parent of a model cannot generate images with that model's annotations, or "" if it can."""
    if settings.start_from not in STARTERS:
        return "The generator is not fine-tuned from a bundled model."
    card = read_model_card(settings.start_from)
    parent = card.conditioning
    lesion_class = get_lesion_class(parent)
    if settings.size != card.settings.size:
        return f"Its size is {card.settings.size} px, but the generator's is {settings.size} px."
    if lesion_class is None or conditioning.box_classes or not (conditioning.classes or conditioning.mask_classes):
        return "It needs masks, and the data needs masks or classes."
    if [find_parent_class(name, parent) for name in conditioning.mask_classes[1:]] not in ([], [lesion_class]):
        return f"Its only mask class is {lesion_class!r}, and the data has others."
    # A class that only the fine-tuned model generated could be recognized by that model's artifacts.
    parent_classes = {find_parent_class(name, parent) for name in conditioning.classes} - {None}
    if len(parent_classes) < len(conditioning.classes):
        return "It lacks a class of the data."
    return ""


@dataclass(frozen=True)
class ParentSampler:
    """Generates the images of some indices with the parent of a fine-tuned model."""

    parent: Model
    conditioning: ConditioningSpec  # of the fine-tuned model
    percent: int
    indices_by_class: dict[str | None, list[int]]  # of the parent's training images

    @classmethod
    def create(cls, model: Model, percent: int) -> Self:
        card = model.card
        if mismatch := describe_parent_mismatch(card.settings, card.conditioning):
            raise InputError(f"The parent model cannot generate these images. {mismatch} Set `parent_percent` to 0.")
        parent = Model.load(resolve_model_directory(card.settings.start_from))
        if parent.card.compute_digest(parent.directory) != card.parent:
            raise InputError(
                f"{card.settings.start_from} has changed since {model.directory} was fine-tuned from it. "
                "Set `parent_percent` to 0, or train the model again."
            )
        if isinstance(model.generator, Cascade) and isinstance(parent.generator, Cascade):
            copy_scene_colors(model.generator.scene, parent.generator.scene)
        bank = parent.condition_bank
        indices_by_class: dict[str | None, list[int]] = {
            name: bank.find_candidates(name, None, None) for name in parent.classes
        }
        indices_by_class[get_lesion_class(bank.conditioning)] = list(bank.masks.movable_centroids)
        return cls(parent, card.conditioning, percent, indices_by_class)

    def convert_spec(self, index: int, spec: SampleSpec, rng: torch.Generator) -> SampleSpec | None:
        """Return the parent's conditions for image `index`, or None to leave `spec` to the fine-tuned model."""
        # Unlike a fixed stride, this low-discrepancy sequence is independent of the rotation of the labels.
        if 100 * (index * _GOLDEN_RATIO % 1) >= self.percent:
            return None
        bank = self.parent.condition_bank
        parent_class = self._find_class(spec)
        candidates = self.indices_by_class.get(parent_class)
        if not candidates:
            return None
        label_map = spec.label_map
        source_index = choose_random(candidates, rng)
        if parent_class == get_lesion_class(bank.conditioning):
            lesion = self._sample_lesion(label_map, candidates, rng)
            if lesion is not None:
                label_map, source_index = lesion
            elif not get_foreground(label_map).any():
                return None
        return SampleSpec(label_map, bank.labels[source_index], choose_prompt(bank.prompts[source_index], rng))

    def generate_images(self, specs: Sequence[SampleSpec], rngs: Sequence[torch.Generator]) -> torch.Tensor:
        conditions = self.parent.condition_bank.create_conditions(specs, self.parent.card.settings.size)
        return self.parent.generator.sample(conditions, rngs)

    def _find_class(self, spec: SampleSpec) -> str | None:
        """Return the parent's class for `spec`, or None if it has none."""
        parent = self.parent.card.conditioning
        lesion_class = get_lesion_class(parent)
        if len(spec.labels) > 1:
            return None
        if get_foreground(spec.label_map).any():
            return lesion_class
        has_masks = bool(self.conditioning.mask_classes)
        if not spec.labels:
            return get_normal_class(parent) if has_masks else None
        parent_class = find_parent_class(spec.labels[0], parent)
        return get_normal_class(parent) if has_masks and parent_class == lesion_class else parent_class

    def _sample_lesion(
        self, label_map: np.ndarray, candidates: Sequence[int], rng: torch.Generator
    ) -> tuple[np.ndarray, int] | None:
        """Return the view of `label_map` with one of the parent's shapes, and the index of that shape's image.

        The shape has about the area of the lesion in `label_map`, if there is one. Returns None if no shape fits, or
        if that lesion is cut by the edge of the view, which a moved shape never is.
        """
        if touches_fov_edge(label_map):
            return None
        area = compute_foreground_fraction(label_map)
        area_range = (area / _MAX_AREA_FACTOR, min(1.0, area * _MAX_AREA_FACTOR)) if area else None
        fov_mask = label_map != OUTSIDE_FOV
        lesion = self.parent.condition_bank.sample_lesion(fov_mask, fov_mask, candidates, rng, area_range)
        if lesion is None:
            return None
        return np.where(fov_mask, lesion.class_ids, label_map), lesion.source_index
