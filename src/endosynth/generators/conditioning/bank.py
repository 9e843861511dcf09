"""The label maps, labels and prompts of the training images, from which the conditions of new images are sampled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np
import torch

from endosynth.data.boxes import read_boxes
from endosynth.errors import InputError
from endosynth.generators.conditioning.boxes import draw_boxes, perturb_boxes
from endosynth.generators.conditioning.mask_sampler import AreaRange, MaskSampler, SampledLesion
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, get_class_ids
from endosynth.generators.conditioning.prompts import extract_subject, mentions_position
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import (
    Conditions,
    TrainingTensors,
    choose_prompt,
    choose_random,
    compute_prompt_embeddings,
    list_unique_prompts,
    stack_prompt_embeddings,
)
from endosynth.imaging.resize import get_letterbox_window
from endosynth.io.annotations import LabeledBox
from endosynth.io.tensors import Tensors
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH

# MiniLM cosine similarity. Paraphrases of a training prompt usually score above 0.4, and other subjects below 0.25.
_MIN_PROMPT_SIMILARITY = 0.3
_SUGGESTED_PROMPT_COUNT = 3
_SIMILARITY_TOLERANCE = 0.01  # prompts this close to the best cosine similarity count as equally good


@dataclass(frozen=True)
class SampleSpec:
    """The conditions of one image to generate."""

    label_map: np.ndarray  # uint8, not letterboxed; its long side is the model's size
    labels: list[str]
    prompt: str
    boxes: list[LabeledBox] | None = None  # those drawn in `label_map`, if the model is conditioned on boxes


def compress_label_map(label_map: np.ndarray, compression_level: int = 6) -> np.ndarray:
    """Return the label map as PNG bytes, about a kilobyte."""
    _, encoded = cv2.imencode(".png", label_map, [cv2.IMWRITE_PNG_COMPRESSION, compression_level])
    return encoded.ravel()


@dataclass(frozen=True)
class ConditionBank:
    """The conditions of the training images. Each list has one entry for each image."""

    conditioning: ConditioningSpec
    encoded_label_maps: list[np.ndarray]  # from `compress_label_map`
    labels: list[list[str]]
    prompts: list[list[str]]
    prompt_embeddings: dict[str, torch.Tensor]
    cutout_indices: Collection[int] = ()  # cutouts are trained on, but are candidates only for requests with a prompt
    boxes: Sequence[Sequence[LabeledBox]] = ()  # empty unless `conditioning` has box classes

    @classmethod
    def from_training_tensors(cls, train_data: TrainingTensors, cutout_indices: Collection[int] = ()) -> Self:
        """Build the bank of a model that is trained on `train_data`."""
        size = train_data.label_maps.shape[-1]
        encoded_label_maps = [
            compress_label_map(label_map[get_letterbox_window(*shape, size)])
            for label_map, shape in zip(train_data.label_maps.numpy(), train_data.original_shapes, strict=True)
        ]
        return cls(
            conditioning=train_data.conditioning,
            encoded_label_maps=encoded_label_maps,
            labels=train_data.labels,
            prompts=train_data.prompts,
            prompt_embeddings=dict(train_data.prompt_embeddings),
            cutout_indices=set(cutout_indices),
            boxes=read_boxes(train_data.dataset) if train_data.conditioning.box_classes else (),
        )

    @classmethod
    def from_saved_tensors(
        cls,
        tensors: Tensors,
        *,
        conditioning: ConditioningSpec,
        labels: list[list[str]],
        prompts: list[list[str]],
        cutout_indices: Collection[int],
    ) -> Self:
        """Invert `export_tensors`. The other arguments are stored in the model card."""
        encoded_label_maps = tensors["label_maps"].split(tensors["label_map_lengths"].tolist())
        return cls(
            conditioning=conditioning,
            encoded_label_maps=[encoded.numpy() for encoded in encoded_label_maps],
            labels=labels,
            prompts=prompts,
            prompt_embeddings=dict(zip(list_unique_prompts(prompts), tensors["prompt_embeddings"], strict=True)),
            cutout_indices=set(cutout_indices),
            boxes=_decode_boxes(tensors["boxes"], conditioning, len(labels)) if conditioning.box_classes else (),
        )

    def export_tensors(self) -> Tensors:
        tensors = {
            "label_maps": torch.from_numpy(np.concatenate(self.encoded_label_maps)),
            "label_map_lengths": torch.tensor([len(encoded) for encoded in self.encoded_label_maps]),
            "prompt_embeddings": self._training_prompt_embeddings,
        }
        if self.conditioning.box_classes:
            tensors["boxes"] = _encode_boxes(self.boxes, self.conditioning)
        return tensors

    def select(self, indices: Sequence[int]) -> Self:
        """Return a bank of the training images at `indices`."""
        return replace(
            self,
            encoded_label_maps=[self.encoded_label_maps[index] for index in indices],
            labels=[self.labels[index] for index in indices],
            prompts=[self.prompts[index] for index in indices],
            cutout_indices={position for position, index in enumerate(indices) if index in self.cutout_indices},
            boxes=[self.boxes[index] for index in indices] if self.boxes else (),
        )

    @cached_property
    def masks(self) -> MaskSampler:
        return MaskSampler(self.encoded_label_maps)

    def get_label_map(self, index: int) -> np.ndarray:
        return self.masks.get_label_map(index)

    def embed_prompts(self, prompts: Sequence[str]) -> None:
        """Compute and store the embeddings of `prompts`. Required before a new prompt is passed to another method."""
        if prompts and not self.conditioning.text_conditioned:
            raise InputError(
                "The model was trained without prompts, so it cannot be conditioned on one. Remove --prompt."
            )
        new_prompts = sorted(set(prompts) - set(self.prompt_embeddings))
        self.prompt_embeddings.update(compute_prompt_embeddings(new_prompts))

    def average_prompt_embeddings(self) -> dict[str | None, torch.Tensor]:
        """Return the mean embedding of the training prompts of each class, and under None that of all classes."""
        means = {}
        for label in (None, *self.conditioning.classes):
            prompts = [prompt for index in self.find_candidates(label, None, None) for prompt in self.prompts[index]]
            if prompts:
                means[label] = stack_prompt_embeddings(prompts, self.prompt_embeddings).mean(0)
        return means

    def check_prompts(self, prompts: Sequence[str]) -> None:
        """Raise InputError for a prompt that is unrelated to every training prompt: its images would not show it."""
        new_prompts = sorted(set(prompts) - set(self._training_prompts))
        if not new_prompts or not self._training_prompts:
            return
        # Shared wording, such as "generate an image of", makes any two prompts similar, so the subject is checked too.
        subjects = [extract_subject(prompt) for prompt in new_prompts]
        self.embed_prompts(subjects)
        for prompt, subject in zip(new_prompts, subjects, strict=True):
            similarities = self._compute_similarities(prompt)
            if min(similarities.max(), self._compute_similarities(subject).max()) < _MIN_PROMPT_SIMILARITY:
                nearest_indices = similarities.argsort(descending=True)[:_SUGGESTED_PROMPT_COUNT].tolist()
                suggestions = ", ".join(repr(self._training_prompts[index]) for index in nearest_indices)
                raise InputError(
                    f"The prompt {prompt!r} is unrelated to the prompts that the model was trained on, so the images "
                    f"would not match it. The nearest known prompts are: {suggestions}."
                )

    def find_candidates(self, label: str | None, prompt: str | None, class_ids: frozenset[int] | None) -> list[int]:
        """Return the indices of the training images that best match a label, a prompt and a mask's class IDs.

        None matches any image. The label "" matches the images without a label.
        """
        indices = [index for index, labels in enumerate(self.labels) if label is None or label in (labels or [""])]
        if not prompt:
            indices = [index for index in indices if index not in self.cutout_indices]
        if class_ids is not None:
            mismatch_counts = {index: len(self.masks.class_ids[index] ^ class_ids) for index in indices}
            min_mismatch_count = min(mismatch_counts.values())
            if min_mismatch_count > 0 and label is not None:
                raise InputError(f"No training image labeled {label!r} has the classes of this mask. Remove --label.")
            indices = [index for index in indices if mismatch_counts[index] == min_mismatch_count]
        return indices if prompt is None else self._filter_by_prompt(indices, prompt)

    def list_training_labels(self, *, movable_only: bool) -> list[list[str]]:
        """Return the labels of each image that is not a cutout, optionally only of those with a movable lesion."""
        indices = self.find_candidates(None, None, None)
        return [self.labels[index] for index in indices if not movable_only or index in self.masks.movable_centroids]

    def sample_spec(
        self,
        indices: Sequence[int],
        rng: torch.Generator,
        prompt: str | None,
        mask: np.ndarray | None,
        area_range: AreaRange | None = None,
    ) -> SampleSpec:
        """Sample conditions based on one of the training images `indices`. `prompt` and `mask` override the image's.

        `area_range` bounds the area of a sampled mask.
        """
        index = choose_random(indices, rng)
        boxes = None
        if self.conditioning.box_classes:
            outside_fov = self.get_label_map(index) == OUTSIDE_FOV
            boxes = perturb_boxes(self.boxes[index], outside_fov, rng)
            label_map = draw_boxes(outside_fov, boxes, self.conditioning.label_map_classes)
        elif mask is None and self._uses_blending(area_range):
            prompt = prompt or choose_prompt(self.prompts[index], rng)
            label_map = self.masks.sample_blended(index, rng, area_range, keep_position=mentions_position(prompt))
        elif mask is None:
            label_map = self.masks.sample_moved(index, rng)
        else:
            label_map = self._apply_field_of_view(mask, index)
            class_ids = get_class_ids(mask)
            if class_ids != self.masks.class_ids[index]:
                # No training image has this combination of classes, so no stored labels or prompts describe the mask.
                mask_class_names = {self.conditioning.mask_classes[class_id] for class_id in class_ids}
                labels = [name for name in self.conditioning.classes if name in mask_class_names]
                return SampleSpec(label_map, labels, prompt or "")
        return SampleSpec(label_map, self.labels[index], prompt or choose_prompt(self.prompts[index], rng), boxes)

    def sample_lesion(
        self,
        fov_mask: np.ndarray,
        free_area: np.ndarray,
        indices: Sequence[int],
        rng: torch.Generator,
        area_range: AreaRange | None = None,
    ) -> SampledLesion | None:
        """Derive a lesion inside the boolean `free_area` from one of the images `indices`, or None if none fits."""
        if self._uses_blending(area_range):
            return self.masks.sample_blended_lesion(fov_mask, free_area, indices, rng, area_range)
        return self.masks.sample_lesion(free_area, indices, rng)

    def create_conditions(self, specs: Sequence[SampleSpec], size: int) -> Conditions:
        """Letterbox the label maps of `specs` to `size` and collate them into a batch."""
        label_maps = np.full((len(specs), size, size), OUTSIDE_FOV, np.uint8)
        for letterboxed, spec in zip(label_maps, specs, strict=True):
            height, width = spec.label_map.shape
            letterboxed[get_letterbox_window(height, width, size)] = spec.label_map
        labels = [spec.labels for spec in specs]
        prompts = [spec.prompt for spec in specs]
        text_embeddings = stack_prompt_embeddings(prompts, self.prompt_embeddings)
        condition_vectors = self.conditioning.encode_conditions(labels, text_embeddings)
        return Conditions(torch.from_numpy(label_maps), condition_vectors, labels, prompts)

    def _uses_blending(self, area_range: AreaRange | None) -> bool:
        return self.conditioning.mask_sampling == "blend" or area_range is not None

    def _apply_field_of_view(self, mask: np.ndarray, index: int) -> np.ndarray:
        """Return `mask` with the field of view of a training image, unless that would hide some of its foreground."""
        label_map = cv2.resize(self.get_label_map(index), mask.shape[::-1], interpolation=cv2.INTER_NEAREST)
        outside = label_map == OUTSIDE_FOV
        return mask if mask[outside].any() else np.where(outside, OUTSIDE_FOV, mask).astype(np.uint8)

    def _filter_by_prompt(self, indices: list[int], prompt: str) -> list[int]:
        """Return the `indices` of the images that have `prompt` or, failing that, the most similar prompt."""
        if exact_matches := [index for index in indices if prompt in self.prompts[index]]:
            return exact_matches
        similarities = self._compute_similarities(prompt).tolist()
        similarity_by_prompt = dict(zip(self._training_prompts, similarities, strict=True))
        scores = [max((similarity_by_prompt[text] for text in self.prompts[index]), default=-1.0) for index in indices]
        min_score = max(scores) - _SIMILARITY_TOLERANCE
        return [index for index, score in zip(indices, scores, strict=True) if score >= min_score]

    def _compute_similarities(self, prompt: str) -> torch.Tensor:
        return self._training_prompt_embeddings @ self.prompt_embeddings[prompt]

    @cached_property
    def _training_prompts(self) -> list[str]:
        return list_unique_prompts(self.prompts)

    @cached_property
    def _training_prompt_embeddings(self) -> torch.Tensor:
        if not self._training_prompts:
            return torch.empty(0, SENTENCE_WIDTH)
        return torch.stack([self.prompt_embeddings[prompt] for prompt in self._training_prompts])


def _encode_boxes(boxes_by_image: Sequence[Sequence[LabeledBox]], conditioning: ConditioningSpec) -> torch.Tensor:
    """Return float64 (box count, 6): the image index, the class index and the four edges."""
    rows = [
        (index, conditioning.box_classes.index(label), *edges)
        for index, boxes in enumerate(boxes_by_image)
        for label, *edges in boxes
    ]
    return torch.tensor(rows, dtype=torch.float64).reshape(-1, 6)


def _decode_boxes(rows: torch.Tensor, conditioning: ConditioningSpec, image_count: int) -> list[list[LabeledBox]]:
    boxes_by_image: list[list[LabeledBox]] = [[] for _ in range(image_count)]
    for index, class_index, *edges in rows.tolist():
        boxes_by_image[int(index)].append(LabeledBox(conditioning.box_classes[int(class_index)], *edges))
    return boxes_by_image
