"""A registered architecture, resolved for one dataset."""

import math
from typing import Self

import numpy as np
import torch
from torch import nn

from endosynth.data.dataset import Dataset
from endosynth.downstream.detection.task import add_score_threshold
from endosynth.downstream.models.registry import NetworkConfig, get_architecture_spec, parse_model_name
from endosynth.downstream.settings import STARTER_WEIGHT_MODELS, CompareSettings, HeadName, TaskName
from endosynth.downstream.tasks import TargetSpec, create_task, infer_target
from endosynth.errors import InputError
from endosynth.pretrained.dinov2 import extract_dinov2_tokens
from endosynth.schema import FrozenModel

_TASK_REQUIREMENTS = {  # an error names the last one that applies
    "detection": "boxes or masks",
    "segmentation": "masks",
    "triplets": "labels like `hook,dissect,liver`",
    "classification": "two classes",
}
_ASPECT_RATIO_SAMPLE_SIZE = 9


class Architecture(FrozenModel):
    """Everything that is needed to rebuild a network. It is stored with predictors and results."""

    name: str
    encoder: str  # a timm model name; empty if the architecture has no encoder
    target: TargetSpec
    shape: tuple[int, int]  # frames are resized to this height and width
    head: HeadName
    starter_weights: bool = False  # the network uses the bundled segmenter's weights

    @classmethod
    def from_model_name(cls, model: str, real: Dataset, settings: CompareSettings) -> Self:
        """Select the task and the input shape of `model` for the dataset `real`."""
        name, encoder = parse_model_name(model)
        spec = get_architecture_spec(name)
        task = _select_task(name, spec.tasks, real, settings)
        size = spec.default_size if settings.size == "auto" else settings.size
        size_multiple = 14 if "patch14" in encoder else spec.size_multiple
        aspect_ratio = 1.0 if spec.square_input else _estimate_aspect_ratio(real.split("train"))
        height = _round_size(size * min(1, aspect_ratio), size_multiple, spec.min_size)
        width = _round_size(size * min(1, 1 / aspect_ratio), size_multiple, spec.min_size)
        target = infer_target(real, task)
        return cls(name=name, encoder=encoder, target=target, shape=(height, width), head=settings.head)

    @property
    def uses_frozen_features(self) -> bool:
        """Whether the network is a probe, which takes guide images and DINOv2 tokens instead of images."""
        return get_architecture_spec(self.name).uses_frozen_features

    @property
    def token_layers(self) -> tuple[int, ...]:
        return get_architecture_spec(self.name).token_layers

    @property
    def supports_starter_weights(self) -> bool:
        return (self.name, self.target.task) in STARTER_WEIGHT_MODELS

    def add_starter_weights(self) -> Self:
        """Return a copy that uses the bundled segmenter's weights, if it supports them."""
        return self.model_copy(update={"starter_weights": self.supports_starter_weights})

    def extract_tokens(self, images: torch.Tensor) -> torch.Tensor:
        """Return the frozen features of `images` (n, 3, h, w) in 0..1, for a network that uses them."""
        return extract_dinov2_tokens(images, self.token_layers)

    def get_training_shape(self, progress: float) -> tuple[int, int]:
        """Return the height and width of the training images after the fraction `progress` of the steps."""
        spec = get_architecture_spec(self.name)
        if progress >= spec.low_resolution_fraction or self.target.task not in spec.low_resolution_tasks:
            return self.shape
        height, width = (_round_size(size * 2 / 3, spec.size_multiple, spec.min_size) for size in self.shape)
        return height, width

    def build_network(self, pretrained: bool = True) -> nn.Module:
        config = NetworkConfig(
            target=self.target,
            output_count=create_task(self.target).output_count,
            shape=self.shape,
            encoder=self.encoder,
            head=self.head,
            pretrained=pretrained,
            starter_weights=self.starter_weights,
        )
        network = get_architecture_spec(self.name).factory(config)
        if self.target.task == "detection":
            add_score_threshold(network)
        return network


def _select_task(
    name: str, supported_tasks: tuple[TaskName, ...], real: Dataset, settings: CompareSettings
) -> TaskName:
    """Return `settings.task` if the architecture supports it, and otherwise the dataset's first supported task."""
    candidates = [task for task in supported_tasks if task == settings.task] or list(supported_tasks)
    for task in real.list_tasks():
        if task in candidates:
            return task
    task = max(candidates, key=list(_TASK_REQUIREMENTS).index)
    raise InputError(
        f"{name} is a model for {task}, which needs {_TASK_REQUIREMENTS[task]}, but {real.root} lacks them."
    )


def _round_size(size: float, multiple: int, min_size: int) -> int:
    return max(min_size, round(size / multiple) * multiple)


def _estimate_aspect_ratio(dataset: Dataset) -> float:
    """Return the median of height / width over a few evenly spaced images."""
    indices = range(0, len(dataset), math.ceil(len(dataset) / _ASPECT_RATIO_SAMPLE_SIZE))
    shapes = [dataset.read_image(index).shape for index in indices]
    return float(np.median([height / width for height, width, _ in shapes]))
