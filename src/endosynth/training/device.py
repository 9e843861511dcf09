"""The compute device, with its autocast precision and its inference batch sizes."""

import math
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from endosynth.device_selection import cache_per_device, get_requested_device
from endosynth.errors import InputError
from endosynth.parallel import raise_mmap_threshold

_CPU = torch.device("cpu")
_REFERENCE_IMAGE_SIZE = 256
_BYTES_PER_CPU_BATCH = 1.75 * 2**30  # accelerator memory required per multiple of the CPU batch size
_MAX_BATCH_MULTIPLIER = 32
_MIN_FLOAT16_CAPABILITY = (7, 0)  # older GPUs have no tensor cores, so float16 would not be faster


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    bfloat16: bool  # whether `autocast` uses bfloat16
    float16: bool = False  # whether `autocast` uses float16, which requires loss scaling
    memory_bytes: int = 0  # the total memory of an accelerator

    @property
    def is_cuda(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def is_accelerator(self) -> bool:
        return self.torch_device != _CPU

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = torch.float16 if self.float16 else torch.bfloat16
        return torch.autocast(self.torch_device.type, dtype, enabled=self.bfloat16 or self.float16)

    def get_batch_size(self, cpu_batch_size: int, image_size: int = _REFERENCE_IMAGE_SIZE) -> int:
        """Return the inference batch size for images of `image_size` pixels.

        A CPU is fastest with a small batch, `cpu_batch_size`, that stays in its cache. On an accelerator the batch is
        larger by a power of two that grows with the memory: 4 for 8 GB and 32 for 80 GB, at up to 256 px.
        """
        if not self.is_accelerator:
            return cpu_batch_size
        relative_area = max(1.0, image_size / _REFERENCE_IMAGE_SIZE) ** 2
        multiplier = min(_MAX_BATCH_MULTIPLIER, self.memory_bytes / _BYTES_PER_CPU_BATCH) / relative_area
        return cpu_batch_size << int(math.log2(max(1.0, multiplier)))

    def create_generator(self) -> torch.Generator:
        """Return an unseeded random number generator that creates tensors on this device."""
        return torch.Generator(self.torch_device)

    def move_module[M: nn.Module](self, module: M) -> M:
        """Move `module` to this device in channels-last format, which is fastest for convolutions."""
        return module.to(self.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor` on this device. With CUDA, the host does not wait for queued work, as it would in `to`."""
        return move_tensor(tensor, self.torch_device)

    def to_float_images(self, images: torch.Tensor) -> torch.Tensor:
        """Convert uint8 images (n, 3, h, w) to channels-last float32 in [0, 1] on this device."""
        return self.move_tensor(images).to(torch.float32, memory_format=torch.channels_last, copy=True).div_(255)

    def synchronize(self) -> None:
        """Wait for all queued work."""
        if self.is_cuda:
            torch.cuda.synchronize(self.torch_device)
        elif self.torch_device.type == "mps":
            torch.mps.synchronize()

    def __str__(self) -> str:
        if self.is_cuda:
            name = torch.cuda.get_device_name(self.torch_device)
        elif self.torch_device.type == "mps":
            name = "Apple MPS"
        else:
            name = f"CPU with {torch.get_num_threads()} threads"
        if self.float16:
            return f"{name}, float16"
        return f"{name}, {'bfloat16' if self.bfloat16 else 'float32'}"


def move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. A copy from the host to CUDA is asynchronous, through pinned memory."""
    if device.type == "cuda" and tensor.device.type == "cpu" and tensor.numel() and not tensor.requires_grad:
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


@cache
def get_constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return `values` as a shared tensor, which is copied to `device` only once. It must not be modified."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def to_uint8(images: torch.Tensor) -> torch.Tensor:
    """Convert floating-point images in [-1, 1] to uint8, rounding to the nearest value."""
    return (images.float() * 127.5).add_(128).clamp_(0, 255).byte()


def is_float32_forced() -> bool:
    return os.environ.get("ENDOSYNTH_FLOAT32") == "1"


@cache_per_device
def get_device() -> Device:
    """Return the requested device. "auto" is this process's CUDA device if there is one, and otherwise the CPU.

    Mixed precision is used only with native hardware support, because emulation is much slower than float32.
    ENDOSYNTH_FLOAT32=1 disables it.
    """
    name = get_requested_device()
    if name.startswith("cuda") or (name == "auto" and torch.cuda.is_available()):
        return _open_cuda_device(name)
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("The device mps is not available. It requires macOS on Apple silicon. Use --device cpu.")
        return Device(torch.device("mps", 0), bfloat16=False, memory_bytes=torch.mps.recommended_max_memory())
    raise_mmap_threshold()
    return Device(_CPU, bfloat16=not is_float32_forced() and torch.cpu._is_avx512_bf16_supported())


def _open_cuda_device(name: str) -> Device:
    if not torch.cuda.is_available():
        raise InputError(
            f"The device {name} is not available: PyTorch {torch.__version__} finds no CUDA GPU. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    device_count = torch.cuda.device_count()
    _, _, index_text = name.partition(":")
    # A job scheduler may show each task only its own GPU, which then has index 0 at every local rank.
    index = int(index_text) if index_text else max(0, int(os.environ.get("LOCAL_RANK", 0))) % device_count
    if index >= device_count:
        raise InputError(f"The device {name} does not exist. The highest index is cuda:{device_count - 1}.")
    torch_device = torch.device("cuda", index)
    torch.cuda.set_device(torch_device)
    properties = torch.cuda.get_device_properties(torch_device)
    try:
        _run_test_kernel(torch_device)
    except RuntimeError as error:
        cause, _, _ = str(error).partition("\n")
        raise InputError(
            f"PyTorch {torch.__version__} cannot run on {properties.name} (compute capability {properties.major}."
            f"{properties.minor}): {cause}. Install a PyTorch build that supports this GPU, or use --device cpu."
        ) from None
    torch.backends.cudnn.allow_tf32 = False  # the features behind metrics such as FID need full float32 precision
    use_mixed_precision = not is_float32_forced() and (properties.major, properties.minor) >= _MIN_FLOAT16_CAPABILITY
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Device(
        torch_device,
        bfloat16=use_mixed_precision and has_bfloat16,
        float16=use_mixed_precision and not has_bfloat16,
        memory_bytes=properties.total_memory,
    )


def _run_test_kernel(device: torch.device) -> None:
    torch.ones(1, device=device).add_(1).item()
