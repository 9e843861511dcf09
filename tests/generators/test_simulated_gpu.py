"""Generators train and sample on a simulated bfloat16 GPU, which reveals device and dtype errors that a CPU hides.

The simulation enforces CUDA's device rules and reproduces its autocast dtypes. It also detects values that a training
step reads back from the device. It does not test CUDA kernels.
"""

import sys
import traceback
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import endosynth
from endosynth.generators.generation.generate import generate
from endosynth.generators.registry import GENERATOR_SPECS, get_capabilities, parse_generator_settings
from endosynth.schema import deep_merge
from endosynth.study.train import train_generator
from endosynth.training.device import Device, get_device
from endosynth.training.step import StepRunner

GPU = torch.device("cpu", 1)
PACKAGE_DIRECTORY = endosynth.__path__[0]
# CUDA autocast runs these in float32 (AT_FORALL_FP32 in ATen's autocast_mode.h), whereas CPU autocast keeps bfloat16.
FLOAT32_OPS = {"interpolate", "group_norm", "layer_norm", "softplus", "softmax", "exp", "log", "rsqrt", "square", "sum"}
# These are slow in bfloat16 on most CPUs, so they are computed in float32 and then rounded.
BFLOAT16_OPS = {"conv2d", "conv_transpose2d", "linear", "scaled_dot_product_attention"}
CROSS_DEVICE_OPS = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}
READBACK_OPERATORS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}
# Skipped to save time; each shares most of its code with a generator that is tested.
SKIPPED_GENERATORS = {"elucidated-imagen", "clip-guided", "stable-diffusion", "dcgan"}


def iterate_tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from iterate_tensors(value)


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def call_with_cuda_autocast(function, args, kwargs):
    returns_bfloat16 = function.__name__ in BFLOAT16_OPS
    if not torch.is_autocast_enabled("cpu") or not (returns_bfloat16 or function.__name__ in FLOAT32_OPS):
        return function(*args, **kwargs)
    args = [arg.float() if getattr(arg, "dtype", None) == torch.bfloat16 else arg for arg in args]
    with torch.autocast("cpu", enabled=False):
        result = function(*args, **kwargs)
    return result.bfloat16() if returns_bfloat16 else result


class GpuGenerator(torch.Generator):
    device = GPU


class ReadbackDetector(TorchDispatchMode):
    """Reports the operators that make the host wait for a GPU tensor's values, also inside PyTorch's own functions."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            if name in ("index", "index_put", "index_put_"):  # a boolean index is converted with `nonzero`
                inputs = [index for index in iterate_tensors(args[1]) if index.dtype == torch.bool]
            else:
                inputs = list(iterate_tensors(args)) if name in READBACK_OPERATORS else []
            if any(map(is_on_gpu, inputs)):
                self.report(name)
            return operator(*args, **(kwargs or {}))


class SimulatedGpu(TorchFunctionMode):
    """Tracks which tensors are on the GPU with a storage attribute, and records violations of CUDA's rules."""

    def __init__(self):
        super().__init__()
        self.violations = set()
        self.is_readback_forbidden = False

    @contextmanager
    def forbid_readback(self):
        self.is_readback_forbidden = True
        with ReadbackDetector(self._record_violation):
            yield
        self.is_readback_forbidden = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = kwargs or {}
        values = [*args, *kwargs.values()]
        inputs = list(iterate_tensors(values))
        has_gpu_input = any(map(is_on_gpu, inputs))
        if name == "__get__" and function.__self__.__name__ == "device" and has_gpu_input:
            return GPU
        default_target = "cpu" if name == "cpu" else None
        target_device = next((value for value in values if isinstance(value, torch.device)), default_target)
        output_on_gpu = has_gpu_input if target_device is None else target_device == GPU

        if name in ("__getitem__", "__setitem__"):  # a GPU tensor accepts CPU indices, but not the reverse
            output_on_gpu = is_on_gpu(args[0])
            has_gpu_index = any(index.ndim and is_on_gpu(index) for index in iterate_tensors(args[1:2]))
            is_violation = has_gpu_index and not output_on_gpu
        elif name in CROSS_DEVICE_OPS:
            output_on_gpu = False
            is_violation = False
        else:
            converts_to_numpy = has_gpu_input and name in ("numpy", "__array__")
            rng = kwargs.get("generator")
            uses_wrong_rng = rng is not None and output_on_gpu != isinstance(rng, GpuGenerator)
            reads_back = self.is_readback_forbidden and has_gpu_input and (name == "tolist" or not output_on_gpu)
            mixes_devices = has_gpu_input and any(tensor.ndim and not is_on_gpu(tensor) for tensor in inputs)
            is_violation = converts_to_numpy or uses_wrong_rng or mixes_devices or reads_back
        if is_violation:
            self._record_violation(name)

        result = call_with_cuda_autocast(function, args, kwargs)
        if target_device is not None and inputs and result is inputs[0] and is_on_gpu(result) != output_on_gpu:
            result = result.clone()  # a transfer between devices returns a copy
        if output_on_gpu:
            for output in iterate_tensors([result]):
                if not any(output is tensor for tensor in inputs):
                    output.untyped_storage().on_gpu = True
        return result

    def _record_violation(self, function_name):
        stack = traceback.extract_stack()
        # diffusers samples on the CPU and then moves the result only if the device types differ; here they are equal.
        # Gradient clipping moves a tensor to the device that C++ code reports, which here is the real one.
        if any(frame.name in ("randn_tensor", "_clip_grads_with_norm_") for frame in stack):
            return
        locations = [f"{frame.filename}:{frame.lineno}" for frame in stack if PACKAGE_DIRECTORY in frame.filename]
        self.violations.add((function_name, *locations[-2:]))


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Replace every cache, so that frozen networks are reloaded here and other tests keep their CPU copies."""
    for spec in GENERATOR_SPECS.values():
        resolve_name(spec.generator_class)
    modules = [module for name, module in sys.modules.items() if name.startswith("endosynth.")]
    # `getattr` resolves lazy imports. That must happen before patching, or they would keep the replacements for good.
    attributes = [(module, name, getattr(module, name)) for module in modules for name in list(vars(module))]
    replacements = {get_device: lambda: Device(GPU, bfloat16=True)}
    for module, name, value in attributes:
        if hasattr(value, "cache_clear"):
            monkeypatch.setattr(module, name, replacements.setdefault(value, cache(value.__wrapped__)))
    gpu = SimulatedGpu()
    run_step = StepRunner.run_step

    def run_step_without_readback(runner, step, steps, seed):
        with gpu.forbid_readback():
            return run_step(runner, step, steps, seed)

    monkeypatch.setattr(StepRunner, "run_step", run_step_without_readback)
    monkeypatch.setattr(Device, "create_generator", lambda _: GpuGenerator())
    return gpu


@pytest.mark.parametrize(
    "read_back",
    [float, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, lambda tensor: tensor[tensor > 0], bool],
    ids=["float", "tolist", "cpu", "nonzero", "boolean_index", "bool"],
)
def test_simulated_gpu_detects_readback(read_back):
    with SimulatedGpu() as gpu, gpu.forbid_readback():
        read_back(torch.ones(1))
        assert not gpu.violations
        read_back(torch.ones(1).to(GPU))
    assert gpu.violations


@pytest.mark.parametrize(
    "invalid_operation",
    [
        pytest.param(lambda gpu_tensor: gpu_tensor + torch.ones(2), id="mixed_devices"),
        pytest.param(lambda gpu_tensor: (gpu_tensor * 2).numpy(), id="numpy"),
        pytest.param(lambda gpu_tensor: torch.ones(2)[gpu_tensor.long()], id="gpu_index"),
        pytest.param(
            lambda gpu_tensor: torch.rand(2, device=gpu_tensor.device, generator=torch.Generator()), id="cpu_rng"
        ),
    ],
)
def test_simulated_gpu_detects_operations_that_cuda_rejects(invalid_operation):
    with SimulatedGpu() as gpu:
        gpu_tensor = torch.ones(2).to(GPU)
        (gpu_tensor[torch.tensor([0])] * torch.tensor(2)).cpu().numpy()
        assert not gpu.violations
        invalid_operation(gpu_tensor)
    assert gpu.violations


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in GENERATOR_SPECS if name not in SKIPPED_GENERATORS])
def test_generator_trains_and_samples_on_simulated_gpu_without_readback(
    name, simulated_gpu, phantom, get_tiny_settings, tmp_path, monkeypatch
):
    monkeypatch.setattr("endosynth.study.validation_callbacks.PREVIEW_COUNT", 1)
    monkeypatch.setattr("endosynth.generators.diffusion.generator._VALIDATION_COUNT", 2)
    # The simulation cannot intercept operations that are recomputed during the backward pass.
    overrides = {"training": {"gradient_checkpointing": False}} if name == "dreambooth-lora" else {}
    images_per_class = 6 if name == "cyclegan" else 2
    dataset = phantom.select(phantom.table.groupby(["split", "label"]).cumcount() < images_per_class)
    settings = parse_generator_settings(deep_merge(get_tiny_settings(name), overrides | {"noise": "counter"}))
    with simulated_gpu:
        train_generator(dataset, settings, 0, tmp_path / "model")
        generate(tmp_path / "model", 2, tmp_path / "synthetic")
        if "inpaint" in get_capabilities(settings).methods:
            generate(tmp_path / "model", 1, tmp_path / "edited", edit=dataset.root)
    assert not simulated_gpu.violations
