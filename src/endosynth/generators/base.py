"""The base class of all generators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors
from endosynth.generators.nn.counter_noise import CounterNoise
from endosynth.io.tensors import Tensors
from endosynth.training import loop
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device
from endosynth.training.distributed import get_rank
from endosynth.training.loop import TrainingTask
from endosynth.training.rng import seed_global_rng

type SampleFn = Callable[[Conditions, Sequence[torch.Generator]], torch.Tensor]  # the signature of `Generator.sample`


@dataclass(frozen=True)
class ValidationCallbacks:
    """Called during training with a function that samples from the weights being validated."""

    preview: Callable[[SampleFn, str], None]  # writes a grid of samples under the given name
    score: Callable[[SampleFn], float] | None  # the distance to the validation images; lower is better


@dataclass(frozen=True)
class StageCost:
    """The measured cost of a training stage, from which the planner derives its step count."""

    seconds_per_step: float
    time_fraction: float  # of the training budget
    preview_count: int = 0  # calls of `ValidationCallbacks.preview`
    scoring_count: int = 0  # calls of `ValidationCallbacks.score`
    setup_seconds_per_image: float = 0.0  # before the first step, for example to embed each real image


@dataclass(frozen=True)
class TransformedImage:
    """An image made from real images."""

    image: np.ndarray  # uint8 (height, width, 3)
    mask: np.ndarray | None  # uint8 (height, width), if the conditioning has mask classes
    labels: list[str]
    prompt: str
    source_indices: tuple[int, ...]  # of every real image that contributed pixels, the main one first
    operations: str = ""  # what was applied to them, such as "flip; turn 12"


class Generator(nn.Module):
    """An image generator.

    A subclass builds its networks in `__init__` and implements the methods listed in its spec's capabilities: `sample`,
    `inpaint` or `transform`. To be trained, it implements `create_training_tasks`; the other methods have defaults that
    provide timing, checkpoints, previews, saving and fine-tuning.

    Image batches are uint8 (n, 3, size, size) on the CPU. `rngs` has one CPU random generator for each image, which
    must be that image's only source of randomness, so that the image does not depend on its batch.
    """

    def __init__(self, settings: Any, conditioning: ConditioningSpec) -> None:
        super().__init__()
        self.settings = settings
        self.conditioning = conditioning
        # When fine-tuning, `fit` must keep the data statistics under which the pretrained weights were learned.
        self.is_finetuning = False
        # Set on a parent before `load_pretrained`, to the result of `ConditionBank.average_prompt_embeddings`.
        self.mean_prompt_embeddings: dict[str | None, torch.Tensor] = {}

    def sample(self, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
        """Generate new images, black outside the field of view."""
        raise NotImplementedError(f"{type(self).__name__} does not implement `sample`.")

    def inpaint(
        self, images: torch.Tensor, regions: torch.Tensor, conditions: Conditions, rngs: Sequence[torch.Generator]
    ) -> torch.Tensor:
        """Regenerate `images` in and around `regions`, bool (n, size, size), and keep the other pixels."""
        raise NotImplementedError(f"{type(self).__name__} does not implement `inpaint`.")

    def transform(self, dataset: Dataset, label: str | None, rng: torch.Generator) -> TransformedImage:
        """Make one image of the class `label`, or of any class if it is None, from the training images `dataset`."""
        raise NotImplementedError(f"{type(self).__name__} does not implement `transform`.")

    def get_available_labels(self) -> tuple[str, ...]:
        """Return the classes that can be requested."""
        return self.conditioning.classes

    def create_training_tasks(self, train_data: TrainingTensors) -> dict[str, TrainingTask]:
        """Return a task for each training stage, in training order, keyed by the stage's field name in the settings.

        The generator is already on the device.
        """
        return {}

    def fit(
        self,
        train_data: TrainingTensors,
        val_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> dict[str, History]:
        """Train every stage, resuming from `checkpoint_directory`, and return each stage's history.

        The default runs the tasks of `create_training_tasks`, keeps their final weights and writes one preview.
        """
        histories = {}
        stage_steps = self.settings.get_stage_steps()
        for stage, task in self._prepare_training_tasks(train_data, seed).items():
            histories[stage] = loop.fit(
                task,
                stage_steps[stage],
                seed,
                description=f"Training {self.settings.name} ({stage})",
                checkpoint=checkpoint_directory / f"{stage}.safetensors",
            )
        if histories and self._implements_sample and get_rank() == 0:
            with torch.no_grad():
                validation.preview(self.eval().sample, "final")
        return histories

    def measure_stage_costs(self, train_data: TrainingTensors) -> dict[str, StageCost]:
        """Time a few steps of each stage on this device. The weights must be discarded afterwards.

        The default times the tasks of `create_training_tasks` and divides the budget equally among them.
        """
        tasks = self._prepare_training_tasks(train_data, seed=0)
        last_stage = next(reversed(tasks), None)
        return {
            stage: StageCost(
                seconds_per_step=loop.measure_step_seconds(task),
                time_fraction=1 / len(tasks),
                preview_count=1 if stage == last_stage and self._implements_sample else 0,
            )
            for stage, task in tasks.items()
        }

    def load_pretrained(self, parent: "Generator") -> None:
        """Initialize from a trained generator of the same class before `fit`, or raise InputError with the reason.

        The default copies every tensor, so it requires the same architecture and conditioning.
        """
        if not list(parent.parameters()):
            raise InputError("The parent model has no trainable parameters.")
        if mismatch := self.conditioning.describe_mismatch(parent.conditioning):
            raise InputError(mismatch)
        parent_state_dict = parent.state_dict()
        shapes = {(name, tensor.shape) for name, tensor in self.state_dict().items()}
        parent_shapes = {(name, tensor.shape) for name, tensor in parent_state_dict.items()}
        if mismatched_names := [name for name, _ in shapes ^ parent_shapes]:
            raise InputError(
                f"The parent model has a different architecture, for example at {min(mismatched_names)}. "
                f"Keep its size ({parent.settings.size}) and its network settings."
            )
        self.load_state_dict(parent_state_dict)
        self.is_finetuning = True

    def export_weights(self, directory: Path) -> Tensors:
        """Return the tensors to save. An override may omit frozen parts and write further files to `directory`."""
        return dict(self.state_dict())

    def restore_weights(self, directory: Path, tensors: Tensors) -> None:
        """Invert `export_weights` and move the generator to the device. Raises RuntimeError if `tensors` do not fit."""
        self.load_state_dict(tensors)
        get_device().move_module(self)

    def prepare_rngs(self, rngs: Sequence[torch.Generator]) -> Sequence[torch.Generator]:
        """Return `rngs` wrapped in `CounterNoise` if `settings.noise` is "counter", and otherwise unchanged."""
        if self.settings.noise == "counter":
            return CounterNoise.from_rngs(rngs, get_device().torch_device)
        return rngs

    @property
    def _implements_sample(self) -> bool:
        return type(self).sample is not Generator.sample

    def _prepare_training_tasks(self, train_data: TrainingTensors, seed: int) -> dict[str, TrainingTask]:
        get_device().move_module(self)
        with seed_global_rng(seed, "training tasks"):  # a task may create modules, such as a discriminator
            tasks = self.create_training_tasks(train_data)
        if unknown_stages := sorted(tasks.keys() - self.settings.get_stage_steps().keys()):
            raise InputError(
                f"{type(self).__name__}.create_training_tasks returned the stage {unknown_stages[0]!r}, which is not "
                f"in {type(self.settings).__name__}. Add a field of that name whose value has a `steps` field."
            )
        return tasks
