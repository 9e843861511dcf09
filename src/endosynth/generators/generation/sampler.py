"""Generating images by index with any of the three generation methods, retrying blank ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from endosynth.data.boxes import BOXES_COLUMN, compute_mask_boxes, format_boxes, letterbox_boxes
from endosynth.data.dataset import MODEL_LABELED, SEPARATOR, Dataset
from endosynth.errors import InputError
from endosynth.generators.conditioning.bank import SampleSpec
from endosynth.generators.conditioning.mask_files import MaskInput
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, get_foreground
from endosynth.generators.conditioning.tensors import Conditions
from endosynth.generators.generation.inpainting import sample_inpainting_input, select_inpainting_targets
from endosynth.generators.generation.parent_sampler import MODEL_COLUMN, PARENT_MODEL, ParentSampler
from endosynth.generators.generation.request import GenerationRequest
from endosynth.generators.generation.scheduler import ConditionScheduler
from endosynth.generators.saved_model import Model
from endosynth.imaging.resize import get_letterbox_window, letterbox_image
from endosynth.io.annotations import LabeledBox
from endosynth.parallel import parallel_map
from endosynth.training.rng import create_rng

_MAX_ATTEMPTS = 4
# An image is black if all its generated uint8 values are below this threshold.
_BLACK_THRESHOLD = 8


@dataclass(frozen=True)
class GeneratedSample:
    image: np.ndarray  # uint8 (height, width, 3)
    mask: np.ndarray | None  # uint8 (height, width)
    generated_pixels: np.ndarray  # (pixel_count, 3): the pixels that the generator produced
    labels: list[str]
    prompt: str
    sources: Sequence[str] = ()  # the `source` column of the real images that it contains pixels of
    operations: str = ""
    boxes: list[LabeledBox] | None = None  # None if the model has neither masks nor boxes
    is_from_parent: bool = False  # the model's bundled parent generated it
    is_model_labeled: bool = False  # a model predicted the mask of the real image that was inpainted

    @property
    def is_blank(self) -> bool:
        """Whether the generated pixels are black or constant, as after a safety filter or a numeric overflow."""
        pixels = self.generated_pixels
        return pixels.max(initial=0) < _BLACK_THRESHOLD or np.array_equal(pixels[1:], pixels[:-1])

    def get_metadata(self) -> dict[str, str]:
        """Return the columns of metadata.csv that describe the content."""
        metadata = {"label": SEPARATOR.join(self.labels), "text": self.prompt, "source": SEPARATOR.join(self.sources)}
        if self.operations:
            metadata["recipe"] = self.operations
        if self.is_model_labeled:
            metadata["mask_origin"] = MODEL_LABELED
        if self.is_from_parent:
            metadata[MODEL_COLUMN] = PARENT_MODEL
        if self.boxes is not None:
            metadata[BOXES_COLUMN] = format_boxes(self.boxes)
        return metadata


@dataclass(frozen=True)
class ImageSampler:
    """Generates the images of a request. Each image depends only on the model, the request and its index."""

    model: Model
    request: GenerationRequest
    scheduler: ConditionScheduler
    real_images: Dataset | None  # the input of `inpaint` or `transform`; None for `sample`
    parent_sampler: ParentSampler | None = None  # generates `request.parent_percent` of the new images

    @classmethod
    def create(
        cls,
        model: Model,
        request: GenerationRequest,
        *,
        real_dataset: Dataset | None = None,
        prompts: Sequence[str] | None = None,
        masks: MaskInput | None = None,
    ) -> Self:
        """Check the request against the model, and return its sampler. `generate_dataset` describes the arguments."""
        if request.mode == "both":
            raise ValueError('Generate the modes "synthetic" and "edited" with separate calls.')
        if model.get_generation_method(request.mode) == "inpaint" and masks is not None:
            raise InputError("Inpainting chooses the position of each lesion itself. Remove --mask.")
        scheduler = ConditionScheduler(model, request, prompts=prompts, masks=masks)
        uses_parent = request.parent_percent and model.get_generation_method(request.mode) == "sample"
        parent_sampler = ParentSampler.create(model, request.parent_percent) if uses_parent else None
        return cls(model, request, scheduler, _select_real_images(model, request, real_dataset), parent_sampler)

    @torch.no_grad()
    def generate_batch(self, indices: Sequence[int]) -> dict[int, GeneratedSample]:
        """Return the images by index. A blank image is generated again with a different seed."""
        batch_functions = {
            "sample": self._sample_batch,
            "inpaint": self._inpaint_batch,
            "transform": self._transform_batch,
        }
        batch_function = batch_functions[self.model.get_generation_method(self.request.mode)]
        samples: dict[int, GeneratedSample] = {}
        pending_indices = list(indices)
        for attempt in range(_MAX_ATTEMPTS):
            # Each retry appends one more label to the seed.
            rngs = [create_rng(self.request.seed, "image", index, *range(attempt)) for index in pending_indices]
            samples.update(zip(pending_indices, batch_function(pending_indices, rngs), strict=True))
            pending_indices = [index for index in pending_indices if samples[index].is_blank]
            if not pending_indices:
                return {index: self._postprocess_sample(sample, index) for index, sample in samples.items()}
        raise InputError(
            f"The generator {self.model.card.settings.name} returned a blank image for index {pending_indices[0]} in "
            f"{_MAX_ATTEMPTS} attempts. Lower the guidance, or train for longer or with a lower learning rate."
        )

    def _sample_batch(self, indices: Sequence[int], rngs: Sequence[torch.Generator]) -> list[GeneratedSample]:
        indices_and_rngs = zip(indices, rngs, strict=True)
        specs = list(parallel_map(lambda arguments: self.scheduler.sample_spec(*arguments), indices_and_rngs))
        samples = self._sample_with_parent(indices, specs, rngs)
        positions = [position for position in range(len(specs)) if position not in samples]
        if positions:
            conditions = self._create_conditions([specs[position] for position in positions])
            images = self.model.generator.sample(conditions, [rngs[position] for position in positions])
            for position, image in zip(positions, images, strict=True):
                samples[position] = _create_whole_sample(image, specs[position])
        return [samples[position] for position in range(len(specs))]

    def _sample_with_parent(
        self, indices: Sequence[int], specs: Sequence[SampleSpec], rngs: Sequence[torch.Generator]
    ) -> dict[int, GeneratedSample]:
        """Return the images that the model's parent generates, by position in the batch."""
        parent_sampler = self.parent_sampler
        if parent_sampler is None:
            return {}
        arguments = zip(indices, specs, rngs, strict=True)
        converted = parallel_map(lambda values: parent_sampler.convert_spec(*values), arguments)
        parent_specs = {position: spec for position, spec in enumerate(converted) if spec}
        if not parent_specs:
            return {}
        parent_rngs = [rngs[position] for position in parent_specs]
        images = parent_sampler.generate_images(list(parent_specs.values()), parent_rngs)
        samples = {}
        for (position, spec), image in zip(parent_specs.items(), images, strict=True):
            sample = _create_whole_sample(image, spec)
            samples[position] = replace(sample, labels=specs[position].labels, prompt="", is_from_parent=True)
        return samples

    def _inpaint_batch(self, indices: Sequence[int], rngs: Sequence[torch.Generator]) -> list[GeneratedSample]:
        assert self.real_images is not None
        edits = [
            sample_inpainting_input(
                self.real_images,
                self.model.condition_bank,
                self.scheduler.get_candidates(index),
                prompt=self.scheduler.get_prompt(index),
                size=self.model.card.settings.size,
                rng=rng,
                area_range=self.request.lesion_area,
            )
            for index, rng in zip(indices, rngs, strict=True)
        ]
        target_images = torch.from_numpy(np.stack([edit.image for edit in edits])).permute(0, 3, 1, 2)
        regions = torch.from_numpy(np.stack([edit.region for edit in edits]))
        conditions = self._create_conditions([edit.spec for edit in edits])
        images = self.model.generator.inpaint(target_images, regions, conditions, rngs)
        return [
            _create_sample(
                image,
                edit.spec,
                mask=edit.mask,
                generated_region=_remove_letterbox(edit.region, edit.spec),
                sources=(edit.source,),
                is_model_labeled=edit.is_model_labeled,
            )
            for image, edit in zip(images, edits, strict=True)
        ]

    def _transform_batch(self, indices: Sequence[int], rngs: Sequence[torch.Generator]) -> list[GeneratedSample]:
        assert self.real_images is not None
        source_column = self.real_images.table["source"]
        samples = []
        for index, rng in zip(indices, rngs, strict=True):
            transformed = self.model.generator.transform(self.real_images, self.scheduler.get_label(index), rng)
            sample = GeneratedSample(
                image=transformed.image,
                mask=transformed.mask,
                generated_pixels=transformed.image.reshape(-1, 3),
                labels=transformed.labels,
                prompt=transformed.prompt,
                sources=[source_column.iat[source_index] for source_index in transformed.source_indices],
                operations=transformed.operations,
            )
            samples.append(sample)
        return samples

    def _postprocess_sample(self, sample: GeneratedSample, index: int) -> GeneratedSample:
        """Apply the model's color mode and the requested size, and derive boxes from the mask."""
        if self.model.fixed_label:
            sample = replace(sample, labels=[], prompt=self.scheduler.get_prompt(index) or "")
        mask_classes = self.model.card.conditioning.mask_classes
        image = sample.image
        mask = sample.mask if mask_classes else None
        boxes = sample.boxes
        if self.model.card.grayscale:
            image = image.mean(2, keepdims=True).round().astype(np.uint8).repeat(3, 2)
        if size := self.request.size:
            boxes = None if boxes is None else letterbox_boxes(boxes, image.shape[0], image.shape[1], size)
            mask = None if mask is None else letterbox_image(mask, size)
            image = letterbox_image(image, size)
        if mask is not None:
            boxes = compute_mask_boxes(mask, mask_classes)
        return replace(sample, image=image, mask=mask, boxes=boxes)

    def _create_conditions(self, specs: Sequence[SampleSpec]) -> Conditions:
        conditions = self.model.condition_bank.create_conditions(specs, self.model.card.settings.size)
        return replace(conditions, guidance=self.request.guidance, steps=self.request.steps)


def _create_sample(
    letterboxed_image: torch.Tensor,
    spec: SampleSpec,
    *,
    mask: np.ndarray,
    generated_region: np.ndarray,
    sources: Sequence[str] = (),
    is_model_labeled: bool = False,
) -> GeneratedSample:
    image = _remove_letterbox(letterboxed_image.permute(1, 2, 0).numpy(), spec)
    return GeneratedSample(
        image=image,
        mask=mask,
        generated_pixels=image.reshape(-1, 3).compress(generated_region.ravel(), 0),
        labels=spec.labels,
        prompt=spec.prompt,
        sources=sources,
        boxes=spec.boxes,
        is_model_labeled=is_model_labeled,
    )


def _create_whole_sample(letterboxed_image: torch.Tensor, spec: SampleSpec) -> GeneratedSample:
    mask = spec.label_map * get_foreground(spec.label_map)
    return _create_sample(letterboxed_image, spec, mask=mask, generated_region=spec.label_map != OUTSIDE_FOV)


def _remove_letterbox(square: np.ndarray, spec: SampleSpec) -> np.ndarray:
    height, width = spec.label_map.shape
    return square[get_letterbox_window(height, width, len(square))]


def _select_real_images(model: Model, request: GenerationRequest, real_dataset: Dataset | None) -> Dataset | None:
    """Return the real images that the generation method starts from, or None if it needs none."""
    if request.mode == "edited":
        if real_dataset is None:
            raise ValueError('The mode "edited" requires `real_dataset`.')
        return select_inpainting_targets(real_dataset, model.card.conditioning, model.directory)
    if model.get_generation_method(request.mode) == "sample":
        return None
    if real_dataset is None:
        return model.card.open_training_images(model.directory / model.card.data_directory)
    return model.card.select_training_images(real_dataset)
