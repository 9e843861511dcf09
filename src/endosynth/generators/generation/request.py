"""The options of a generation job, and the allocation of its images to classes."""

__lazy_modules__ = ["endosynth.training.device"]

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from endosynth.errors import InputError
from endosynth.generators.spec import MAX_BATCH_SIZE, MAX_SAMPLING_STEPS
from endosynth.imaging.resize import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from endosynth.schema import FrozenModel
from endosynth.training.device import get_device

MAX_IMAGE_COUNT = 1_000_000
DEFAULT_BATCH_SIZE = 16
BALANCED_MIX = "balanced"  # the same number of images for each class
REAL_MIX = "real"  # the class distribution of the training data


class GenerationSettings(FrozenModel):
    """The images that a study generates."""

    count: int = Field(default=500, ge=1, le=MAX_IMAGE_COUNT)
    # "synthetic" uses the generator's default method, "edited" inpaints real images, and "both" does half of each.
    mode: Literal["synthetic", "edited", "both"] = "synthetic"
    mix: str = BALANCED_MIX  # BALANCED_MIX, REAL_MIX, or class weights such as "polyp=3,healthy=1"
    # The percentage of the new images that come from the bundled model that the generator was fine-tuned from.
    parent_percent: int = Field(default=0, ge=0, le=100)


class GenerationRequest(GenerationSettings):
    """The options of one `generate` call. For `guidance` and `steps`, None selects the model's setting."""

    label: str | None = None
    guidance: float | None = Field(default=None, ge=0, le=100)
    steps: int | None = Field(default=None, ge=2, le=MAX_SAMPLING_STEPS)
    lesion_area: tuple[float, float] | None = None  # the minimum and maximum, as fractions of the field of view
    size: int | None = Field(default=None, ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)  # None keeps each image's own shape
    seed: int = Field(default=0, ge=0)

    @field_validator("lesion_area", mode="before")
    @classmethod
    def _parse_lesion_area(cls, value: Any) -> tuple[float, float] | None:
        if value is None:
            return None
        message = "Expected MIN,MAX as fractions of the field of view with 0 <= MIN < MAX <= 1, such as 0.005,0.02."
        try:
            min_area, max_area = map(float, value.split(",") if isinstance(value, str) else value)
        except (TypeError, ValueError):
            raise ValueError(message) from None
        if not 0 <= min_area < max_area <= 1:
            raise ValueError(message)
        return min_area, max_area

    @property
    def has_class_weights(self) -> bool:
        return self.mix not in (BALANCED_MIX, REAL_MIX)


def resolve_batch_size(batch_size: int | None, image_size: int) -> int:
    """Validate `batch_size` or, if it is None, return the device's default for images of `image_size`."""
    if batch_size is None:
        return get_device().get_batch_size(DEFAULT_BATCH_SIZE, image_size)
    if not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InputError(f"Invalid batch size {batch_size}. Set --batch to a value from 1 to {MAX_BATCH_SIZE}.")
    return batch_size


def resolve_class_name(name: str, classes: Sequence[str]) -> str:
    """Return the entry of `classes` that equals `name` or, failing that, equals it ignoring case."""
    if name in classes:
        return name
    for class_name in classes:
        if class_name.casefold() == name.casefold():
            return class_name
    raise InputError(f"The model cannot generate the label {name!r}. Available labels: {', '.join(classes) or 'none'}.")


def parse_mix(mix: str, classes: Sequence[str]) -> dict[str, float]:
    """Parse text such as "polyp=3, healthy=1" into the nonzero weights by class. Class names may contain commas."""
    name, *segments = mix.split("=")
    weights: dict[str, float] = {}
    has_duplicates = False
    for segment in segments:  # a weight, then a comma and the next class name
        class_name = resolve_class_name(name.strip(), classes)
        weight_text, _, name = segment.partition(",")
        has_duplicates |= class_name in weights
        try:
            weights[class_name] = float(weight_text)
        except ValueError:
            weights[class_name] = math.nan
    has_trailing_name = bool(name.strip())
    has_valid_weights = all(0 <= weight < math.inf for weight in weights.values()) and any(weights.values())
    if has_duplicates or has_trailing_name or not has_valid_weights:
        raise InputError(
            f"Invalid mix {mix!r}. Use {BALANCED_MIX}, {REAL_MIX}, or one non-negative weight per class, "
            "such as polyp=3,healthy=1."
        )
    return {class_name: weight for class_name, weight in weights.items() if weight}


def allocate_labels(weights: Mapping[str, float], count: int) -> list[str]:
    """Return a class for each of `count` images, in proportion to `weights`.

    The Sainte-Laguë method keeps every prefix of the list proportional, so an image's class is independent of `count`.
    """
    class_names = list(weights)
    fractions = np.array(list(weights.values())) / sum(weights.values())
    # The k-th image of a class is ideally at position (k + 0.5) / fraction.
    positions = [
        (np.arange(math.ceil(fraction * (count + len(class_names)))) + 0.5) / fraction for fraction in fractions
    ]
    class_indices = np.repeat(np.arange(len(class_names)), [len(class_positions) for class_positions in positions])
    order = np.argsort(np.concatenate(positions), kind="stable")
    return [class_names[index] for index in class_indices[order[:count]]]
