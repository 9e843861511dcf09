"""Conversion of a predictor to ONNX, with a fixed image size and any batch size."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from endosynth.downstream.deployment.module import PredictorModule
from endosynth.errors import InputError

INPUT_NAME = "images"
OUTPUT_NAME = "predictions"
OPSET_VERSION = 18


class _MatrixResize(TorchFunctionMode):
    """Replaces antialiased and bicubic resizing, which ONNX runtimes implement differently, by two matrix products.

    The matrices cannot be computed during tracing, so the module must first run once under the same instance.
    """

    def __init__(self) -> None:
        super().__init__()
        self._matrices: dict[tuple[int, int, str, bool], torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_replaced = func is F.interpolate and (kwargs.get("antialias") or kwargs.get("mode") == "bicubic")
        if not is_replaced or kwargs.get("align_corners") or not isinstance(kwargs.get("size"), Sequence):
            return func(*args, **kwargs)
        images = args[0]
        rows, columns = (
            self._get_matrix(int(input_size), int(output_size), kwargs["mode"], bool(kwargs.get("antialias")))
            for input_size, output_size in zip(images.shape[-2:], kwargs["size"], strict=True)
        )
        return rows.T @ images @ columns

    def _get_matrix(self, input_size: int, output_size: int, mode: str, antialias: bool) -> torch.Tensor:
        key = (input_size, output_size, mode, antialias)
        if key not in self._matrices:
            identity = torch.eye(input_size)[None, None]
            resized = F.interpolate(identity, (input_size, output_size), mode=mode, antialias=antialias)
            self._matrices[key] = resized[0, 0].clone()
        return self._matrices[key]


class _PortableModule(nn.Module):
    def __init__(self, module: PredictorModule) -> None:
        super().__init__()
        self.module = module
        self._resize_mode = _MatrixResize()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with self._resize_mode:
            return self.module(images)


def check_onnx_is_installed() -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("Exporting to ONNX needs onnx and onnxscript. Install endosynth with its `onnx` extra.")


def convert_to_onnx(module: PredictorModule) -> bytes:
    """Return a serialized ONNX model, with its weights, that maps float32 images in 0..1 to `module`'s output."""
    portable = _PortableModule(module).eval()
    example = torch.zeros(2, 3, *module.input_shape)  # a batch size of 1 would be traced as a constant
    with torch.no_grad():
        portable(example)  # also creates the cached normalization constants as real tensors
    try:
        with _suppress_exporter_messages():
            program = torch.onnx.export(
                portable,
                (example,),
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"{module.card.architecture.name} cannot be converted to ONNX ({reason}). Use `load_predictor` instead."
        ) from error
    assert program is not None
    model = program.model_proto
    _remove_metadata(model.graph)
    return model.SerializeToString()


def _remove_metadata(graph: Any) -> None:
    """Remove the exporter's stack traces, which contain local paths."""
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        element.ClearField("metadata_props")


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
