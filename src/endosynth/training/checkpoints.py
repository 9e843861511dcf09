"""The resumable state of a training run, stored in one safetensors file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from endosynth.errors import InputError
from endosynth.io.records import FORMAT_VERSION, check_format_version
from endosynth.io.tensors import Tensors, add_prefix, load_tensors, save_tensors, select_prefix
from endosynth.schema import FrozenModel

Curve = list[tuple[int, float]]  # (step, value)


class History(FrozenModel):
    """Training curves. A model's digest covers this JSON, so renaming a key would change stored digests."""

    steps: int
    chosen_step: int  # the step whose weights were kept
    losses: dict[str, Curve]  # each point is the mean over the steps since the previous point
    scores: Curve  # validation scores; lower is better


class TrainingState:
    """Weights, optimizer state, curves and the best weights so far.

    `ema_model` is `network` itself if no moving average is kept. The best weights are those of the last validation
    whose score is within the relative `tolerance` of the lowest score.
    """

    def __init__(
        self,
        network: nn.Module,
        auxiliary_modules: nn.Module,
        ema_model: nn.Module,
        optimizers: Mapping[str, Sequence[Optimizer]],
        tolerance: float = 0.0,
    ) -> None:
        self.ema_model = ema_model
        self.tolerance = tolerance
        self.modules = {"network": network, "auxiliary_modules": auxiliary_modules}
        if ema_model is not network:
            self.modules["ema_model"] = ema_model
        self.optimizers = {
            f"optimizer.{loss_name}.{index}": optimizer
            for loss_name, loss_optimizers in optimizers.items()
            for index, optimizer in enumerate(loss_optimizers)
        }
        self.step = 0
        self.losses: dict[str, Curve] = defaultdict(list)
        self.scores: Curve = []
        self.best_weights: Tensors = {}

    def record_losses(self, step: int, losses: Mapping[str, float]) -> None:
        self.step = step
        for name, value in losses.items():
            self.losses[name].append((step, value))

    def record_score(self, score: float) -> None:
        """Record the validation score of the current step, and copy its weights if they are now the best."""
        self.scores.append((self.step, score))
        if self._get_best_step() == self.step:
            self.best_weights = {name: tensor.clone() for name, tensor in self.ema_model.state_dict().items()}

    def get_history(self, point_count: int) -> History:
        """Return the curves, with each loss averaged down to at most `point_count` points."""
        losses = {}
        for name, curve in sorted(self.losses.items()):
            chunks = _curve_to_tensor(curve).chunk(point_count)
            losses[name] = [(int(chunk[-1, 0]), float(chunk[:, 1].mean())) for chunk in chunks]
        return History(steps=self.step, chosen_step=self._get_best_step(), losses=losses, scores=self.scores)

    def save(self, path: Path) -> None:
        """Write a checkpoint. If any value is not finite, keep the previous one; the next loss stops the run."""
        tensors = {
            "format_version": torch.tensor(FORMAT_VERSION),
            "step": torch.tensor(self.step),
            "scores": _curve_to_tensor(self.scores),
        }
        tensors |= add_prefix("best", self.best_weights)
        tensors |= add_prefix("losses", {name: _curve_to_tensor(curve) for name, curve in self.losses.items()})
        for name, module in self.modules.items():
            tensors |= add_prefix(name, module.state_dict())
        for name, optimizer in self.optimizers.items():
            for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
                tensors |= add_prefix(f"{name}.{parameter_index}", parameter_state)
        if all(tensor.isfinite().all() for tensor in tensors.values()):
            save_tensors(path, tensors)

    def load(self, path: Path) -> None:
        tensors = load_tensors(path)
        check_format_version(int(tensors.get("format_version", 1)), path)
        try:
            self.step = int(tensors["step"])
            self.scores = _tensor_to_curve(tensors["scores"])
            self.best_weights = select_prefix("best", tensors)
            for name, curve in select_prefix("losses", tensors).items():
                self.losses[name] = _tensor_to_curve(curve)
            for name, module in self.modules.items():
                module.load_state_dict(select_prefix(name, tensors))
        except (RuntimeError, KeyError):
            raise InputError(
                f"{path} does not match this network; another version of endosynth may have written it. "
                "Finish the run with that version, or delete the file to train this stage again."
            ) from None
        for name, optimizer in self.optimizers.items():
            _load_optimizer_state(optimizer, select_prefix(name, tensors))

    def _get_best_step(self) -> int:
        lowest_score = min((score for _, score in self.scores), default=0)
        threshold = lowest_score + self.tolerance * abs(lowest_score)
        return max((step for step, score in self.scores if score <= threshold), default=self.step)


def collect_parameters(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """Return the parameters that `optimizers` update, in order."""
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def _load_optimizer_state(optimizer: Optimizer, tensors: Tensors) -> None:
    """Restore the state from `tensors`, which are named "{parameter index}.{state name}"."""
    parameters = collect_parameters([optimizer])
    state: dict[int, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        index_text, state_name = key.split(".", 1)
        index = int(index_text)
        if tensor.shape == parameters[index].shape:
            # Fused optimizers require each moment to have the same memory format as its parameter.
            state[index][state_name] = torch.empty_like(parameters[index]).copy_(tensor)
        else:
            state[index][state_name] = tensor.clone()
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _curve_to_tensor(curve: Curve) -> torch.Tensor:
    return torch.tensor(curve, dtype=torch.float64).reshape(-1, 2)


def _tensor_to_curve(tensor: torch.Tensor) -> Curve:
    return [(int(step), value) for step, value in tensor.tolist()]
