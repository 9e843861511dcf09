"""Time estimates for training a generator, and for generating and auditing its images, measured on this device."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from endosynth.annotation.pseudo_labels import MAX_TRAINING_FRAMES
from endosynth.annotation.settings import AnnotateSettings
from endosynth.auditing.encoders import DINOV2_INPUT_SIZE
from endosynth.auditing.privacy import copies
from endosynth.auditing.realism.lesion_crops import MAX_CROPS_PER_SPLIT
from endosynth.data.dataset import Dataset
from endosynth.data.loading import load_frames
from endosynth.data.unlabeled import open_unlabeled_frames
from endosynth.generators.base import Generator, StageCost
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.generation.request import DEFAULT_BATCH_SIZE
from endosynth.generators.registry import get_capabilities, get_generation_method
from endosynth.generators.saved_model import create_initial_generator
from endosynth.generators.spec import GenerationMethod
from endosynth.pretrained.dinov2 import embed_images
from endosynth.study.compatibility import select_usable_frames
from endosynth.study.planning.batch_size import estimate_dataset_bytes
from endosynth.study.planning.plan import Plan
from endosynth.study.planning.timing import TIMING_SAMPLE_SIZE, measure_seconds_per_image, select_timing_sample
from endosynth.study.unlabeled_frames import SEGMENTER_SETTINGS, select_candidate_frames
from endosynth.study.validation_callbacks import MAX_SCORED_COUNT, PREVIEW_COUNT, extract_validation_features
from endosynth.training.device import get_device
from endosynth.training.memory import MemoryTracker, get_available_memory
from endosynth.training.rng import create_rng
from endosynth.training.step import accumulate_gradients

_TRAINING_LOAD_PASSES = 3  # the set-up of training costs about this many passes over the images
_WRITE_SECONDS_PER_IMAGE = 0.012  # to create a generated image's mask and write its files
_AUDIT_FIXED_SECONDS = 12  # for the statistics and the report
_CROP_COST_FRACTION = 0.25  # the cost of embedding a lesion crop, relative to a whole image

# The costs of annotation, in forward passes of the audit's encoder per image.
_SEGMENTER_TRAINING_PASSES = 2
_SEGMENTER_PREDICTION_PASSES = 1
_SAM_PASSES = 6
_SEGMENTER_STEP_PASSES = 200  # for all optimizer steps of the segmenter that labels the unlabeled frames

_SAMPLER_TIMING_SECONDS = 4.0
_MAX_CATEGORY_COUNT = 32  # a metadata column with more distinct values is not treated as categorical


@dataclass(frozen=True)
class GeneratorCosts:
    """Measured costs of one generator. The `*_seconds` fields are per image."""

    stages: dict[str, StageCost]
    load_seconds: float
    sample_seconds: float
    score_seconds: float = 0.0  # to score a generated image during validation
    embed_seconds: float = 0.0  # to extract the audit's features
    match_seconds: float = 0.0  # to search for copies
    sampling_batch_size: int = DEFAULT_BATCH_SIZE  # the largest that fits in memory
    unlabeled_count: int = 0  # the frames that get a model-labeled mask before training
    labeling_seconds: float = 0.0  # to fit their segmenter and to predict all those masks

    @classmethod
    def measure(cls, real: Dataset, plan: Plan) -> Self:
        """Time a few training steps and samples of a temporary generator. The audit's costs are left at zero."""
        settings = plan.generator
        train_split = select_usable_frames(settings, real, "train")
        conditioning = ConditioningSpec.from_dataset(train_split, get_capabilities(settings))
        tensors = TrainingTensors.from_dataset(_select_all_categories(train_split), settings.size, conditioning)
        generator = create_initial_generator(settings, conditioning, 0)
        with accumulate_gradients(settings.micro_batches):
            stages = generator.measure_stage_costs(tensors)

        method = get_generation_method(settings, plan.images.mode)
        time_sampling = partial(_time_sampling, generator.eval(), method, tensors)
        with MemoryTracker() as tracker:
            time_sampling(1, steps=2)
        available_bytes = get_available_memory(estimate_training_bytes(real, plan))
        max_batch_size = get_device().get_batch_size(DEFAULT_BATCH_SIZE, settings.size)
        batch_size = int(np.clip(available_bytes // max(1, tracker.peak_bytes), 1, max_batch_size))

        # Sampler speeds differ by a factor of 1,000, so a rough timing decides how many images to time.
        sample_seconds = time_sampling(min(2, batch_size))
        if sample_seconds <= _SAMPLER_TIMING_SECONDS / 2:
            sample_seconds = time_sampling(min(batch_size, int(_SAMPLER_TIMING_SECONDS / sample_seconds)))

        score_seconds = 0.0
        if any(stage.scoring_count for stage in stages.values()):
            scored_images = tensors.images[:TIMING_SAMPLE_SIZE]
            score_seconds = measure_seconds_per_image(lambda: extract_validation_features(scored_images))
        timing_sample = select_timing_sample(train_split)
        unlabeled_count = len(select_candidate_frames(settings, real))
        return cls(
            stages=stages,
            load_seconds=measure_seconds_per_image(lambda: load_frames(timing_sample, settings.size)),
            sample_seconds=sample_seconds,
            score_seconds=score_seconds,
            sampling_batch_size=batch_size,
            unlabeled_count=unlabeled_count,
            labeling_seconds=_estimate_labeling_seconds(train_split, unlabeled_count) if unlabeled_count else 0.0,
        )

    def with_audit_costs(self, real: Dataset) -> Self:
        """Return a copy with `embed_seconds` and `match_seconds` measured."""
        timing_sample = select_timing_sample(real.split("train"))
        images = load_frames(timing_sample, DINOV2_INPUT_SIZE).images

        def search_for_copies() -> None:
            index = copies.index_dataset(timing_sample)
            copies.find_matches(index, index)

        return replace(
            self,
            embed_seconds=measure_seconds_per_image(lambda: embed_images(images, DINOV2_INPUT_SIZE)),
            match_seconds=measure_seconds_per_image(search_for_copies),
        )

    def estimate_training_seconds(self, real: Dataset, stage_steps: Mapping[str, int]) -> float:
        """A stage that is missing from `stage_steps` contributes only its set-up and validation time."""
        image_count = len(real.split("train", "val")) + self.unlabeled_count
        scored_count = min(MAX_SCORED_COUNT, len(real.split("val")))
        seconds = self.labeling_seconds + _TRAINING_LOAD_PASSES * self.load_seconds * image_count
        for name, stage in self.stages.items():
            seconds += stage.setup_seconds_per_image * image_count
            seconds += stage.preview_count * PREVIEW_COUNT * self.sample_seconds
            seconds += stage.scoring_count * scored_count * (self.sample_seconds + self.score_seconds)
            seconds += stage_steps.get(name, 0) * stage.seconds_per_step
        return seconds

    def estimate_generation_seconds(self, image_count: int) -> float:
        return image_count * (self.sample_seconds + _WRITE_SECONDS_PER_IMAGE)

    def estimate_annotation_seconds(self, real: Dataset, image_count: int, settings: AnnotateSettings) -> float:
        passes_per_image = _SEGMENTER_PREDICTION_PASSES
        if settings.refine or settings.shapes:
            passes_per_image += _SAM_PASSES
        training_passes = _SEGMENTER_TRAINING_PASSES * min(MAX_TRAINING_FRAMES, len(real.split("train")))
        return (training_passes + image_count * passes_per_image) * self.embed_seconds

    def estimate_audit_seconds(self, real: Dataset, image_count: int) -> float:
        seconds_per_image = self.load_seconds + self.embed_seconds + self.match_seconds
        seconds = _AUDIT_FIXED_SECONDS + (len(real) + image_count) * seconds_per_image
        seconds += len(open_unlabeled_frames(real) or ()) * (self.load_seconds + self.match_seconds)
        if real.info.mask_classes:
            set_sizes = [image_count, *real.table["split"].value_counts()]
            crop_count = sum(min(MAX_CROPS_PER_SPLIT, size) for size in set_sizes)
            seconds += crop_count * self.embed_seconds * _CROP_COST_FRACTION
        return seconds


def estimate_training_bytes(real: Dataset, plan: Plan) -> int:
    """Return the private memory that the generator's training and validation images occupy."""
    image_count = len(real.split("train", "val")) + len(select_candidate_frames(plan.generator, real))
    return estimate_dataset_bytes(image_count, plan.generator.size, plan.generator.size)


def _estimate_labeling_seconds(train_split: Dataset, unlabeled_count: int) -> float:
    images = load_frames(select_timing_sample(train_split), DINOV2_INPUT_SIZE).images
    embed_seconds = measure_seconds_per_image(lambda: embed_images(images, DINOV2_INPUT_SIZE))
    frame_count = min(MAX_TRAINING_FRAMES, len(train_split))
    view_count = frame_count * SEGMENTER_SETTINGS.get_view_count(frame_count)
    return (_SEGMENTER_STEP_PASSES + view_count + _SEGMENTER_PREDICTION_PASSES * unlabeled_count) * embed_seconds


def _select_all_categories(dataset: Dataset) -> Dataset:
    """Select a few images that cover every class and center, since a generator may train on each one separately."""
    indices = np.linspace(0, len(dataset) - 1, TIMING_SAMPLE_SIZE).astype(int).tolist()
    for column in dataset.table.columns.difference(["text"]):
        if dataset.table[column].nunique() <= _MAX_CATEGORY_COUNT:
            indices += dataset.table.groupby(column).head(2).index.tolist()
    return dataset.select(np.unique(indices))


@torch.no_grad()
def _time_sampling(
    generator: Generator, method: GenerationMethod, tensors: TrainingTensors, batch_size: int, steps: int | None = None
) -> float:
    """Generate one batch and return the seconds per image. `steps` overrides the sampler's step count."""
    indices = torch.arange(batch_size) % len(tensors)
    rngs = [create_rng(index) for index in range(batch_size)]
    conditions = replace(tensors.sample_conditions(indices, rngs[0]), steps=steps)
    start_time = time.perf_counter()
    if method == "transform":
        for rng in rngs:
            generator.transform(tensors.dataset, None, rng)
    elif method == "inpaint":
        generator.inpaint(tensors.images[indices], conditions.label_maps == 1, conditions, rngs)
    else:
        generator.sample(conditions, rngs)
    return (time.perf_counter() - start_time) / batch_size
