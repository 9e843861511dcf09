"""The base class of the GAN generators."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from endosynth.generators.base import Generator, StageCost, ValidationCallbacks
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device, to_uint8
from endosynth.training.loop import TrainingTask, fit, measure_step_seconds
from endosynth.training.rng import seed_global_rng

_VALIDATION_COUNT = 4
_KID_TOLERANCE = 0.25  # the validation KID is noisy, so an earlier checkpoint must be clearly better

type NetworkSampleFn = Callable[[Any, Conditions, Sequence[torch.Generator]], torch.Tensor]


class GanGenerator(Generator):
    """A generator with a single stage, `training`. Only `network` is saved; the critics are discarded."""

    network: Any

    def create_task(self, train_data: TrainingTensors) -> TrainingTask:
        """Create the critics and return the task that trains them together with `network`."""
        raise NotImplementedError

    def run_network(self, network: Any, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
        """Return images (n, 3, size, size) in -1..1 from `network`, which is `self.network` or its EMA copy."""
        raise NotImplementedError

    def estimate_step_seconds(self, train_data: TrainingTensors) -> float:
        """Return the mean duration of a training step over a whole run."""
        return measure_step_seconds(self.create_task(train_data))

    def measure_stage_costs(self, train_data: TrainingTensors) -> dict[str, StageCost]:
        cost = StageCost(
            seconds_per_step=self.estimate_step_seconds(train_data),
            time_fraction=1.0,
            preview_count=_VALIDATION_COUNT,
            scoring_count=_VALIDATION_COUNT,
        )
        return {"training": cost}

    def fit(
        self,
        train_data: TrainingTensors,
        val_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> dict[str, History]:
        return self.train_gan(train_data, checkpoint_directory, seed, validation, self._sample_with_network)

    def train_gan(
        self,
        train_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
        sample_fn: NetworkSampleFn,
    ) -> dict[str, History]:
        """Train `network`. `sample_fn(network, conditions, rngs)` produces the images for previews and scores."""
        with seed_global_rng(seed, "critic"):
            task = self.create_task(train_data)
        score = validation.score
        history = fit(
            task,
            self.settings.training.steps,
            seed,
            description=f"Training {self.settings.name}",
            checkpoint=checkpoint_directory / "training.safetensors",
            score=(lambda network: score(partial(sample_fn, network))) if score else None,
            preview=lambda network, step: validation.preview(partial(sample_fn, network), f"training-{step:06d}"),
            validation_count=_VALIDATION_COUNT,
            tolerance=_KID_TOLERANCE,
        )
        return {"training": history}

    def sample(self, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
        return self._sample_with_network(self.network.eval(), conditions, rngs)

    @torch.no_grad()
    def _sample_with_network(
        self, network: nn.Module, conditions: Conditions, rngs: Sequence[torch.Generator]
    ) -> torch.Tensor:
        with get_device().autocast():
            return to_masked_uint8(self.run_network(network, conditions, rngs), conditions.label_maps)


def to_masked_uint8(images: torch.Tensor, label_maps: torch.Tensor) -> torch.Tensor:
    """Convert images in -1..1 to uint8 on the CPU, black outside the field of view."""
    return to_uint8(images).cpu() * (label_maps != OUTSIDE_FOV)[:, None]
