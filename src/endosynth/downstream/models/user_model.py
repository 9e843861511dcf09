"""The user's own network, named as MODULE:FUNCTION.

Importing a module runs its code. Only arguments that the user typed may reach `import_architecture`, never a name from
a plan or from a stored predictor.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from endosynth.downstream.models.registry import NetworkConfig, is_factory_reference, register_factory_reference
from endosynth.errors import InputError


class UserNetwork(nn.Module):
    """Checks the output of the user's module. Unless that has a `body`, all of it is trained at `learning_rate`."""

    def __init__(self, reference: str, module: nn.Module, config: NetworkConfig) -> None:
        super().__init__()
        self.module = module
        self._reference = reference
        self._output_count = config.output_count
        self._is_dense = config.target.task in ("segmentation", "detection")

    @property
    def body(self) -> nn.Module:
        return getattr(self.module, "body", self.module)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self.module(images)
        if isinstance(logits, Mapping):  # as in torchvision's segmenters and in transformers
            logits = logits.get("out", logits.get("logits"))
        expected_ndim = 4 if self._is_dense else 2
        if (
            not isinstance(logits, torch.Tensor)
            or logits.ndim != expected_ndim
            or logits.shape[1] != self._output_count
        ):
            actual = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
            expected = f"(n, {self._output_count}{', h, w' if self._is_dense else ''})"
            raise InputError(
                f"The network of {self._reference} returned {actual}, but the task needs logits of shape {expected}. "
                "Change the network, or set --task."
            )
        return logits


def import_architecture(reference: str) -> None:
    """Import the factory `reference`, MODULE:FUNCTION, and register it under that name."""
    if not is_factory_reference(reference):
        raise InputError(f"{reference!r} is not of the form MODULE:FUNCTION, such as my_models:create_network.")
    module_name, _, function_name = reference.partition(":")
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:  # a console script's path lacks it; appending shadows no installed package
        sys.path.append(working_directory)
    try:
        module = import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise InputError(
            f"The module {module_name} cannot be imported ({error}). Install it, or put it in the working directory."
        ) from None
    factory = getattr(module, function_name, None)
    if not callable(factory):
        raise InputError(f"The module {module_name} has no function {function_name}. Check the name.")
    register_factory_reference(reference, partial(_build_network, reference, factory))


def _build_network(reference: str, factory: Callable[..., object], config: NetworkConfig) -> nn.Module:
    signature = inspect.signature(factory)
    takes_class_count = "num_classes" in signature.parameters
    try:
        arguments = signature.bind(num_classes=config.output_count) if takes_class_count else signature.bind(config)
    except TypeError:
        raise InputError(f"{reference} must take either `num_classes` or one argument, a NetworkConfig.") from None
    module = factory(*arguments.args, **arguments.kwargs)
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} returned {type(module).__name__}, but it must return a torch.nn.Module.")
    return UserNetwork(reference, module, config)
