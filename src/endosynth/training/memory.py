"""Measuring and limiting the memory that tensors use.

Tensors are counted as they are allocated. A batch that is too large therefore raises `torch.OutOfMemoryError` on a CPU
as it does on a GPU, before the operating system would kill the process.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from endosynth.training.device import get_device

_USABLE_FRACTION = 0.7  # the rest is for kernel workspaces, fragmentation, and the EMA and best weights
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_LIMIT_FILE_BY_CONTROLLER = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # cgroup v2 and v1


@dataclass(frozen=True)
class _MemoryBudget:
    dataset_bytes: int
    growth_factor: float


_memory_budget: ContextVar[_MemoryBudget] = ContextVar("memory_budget")


class MemoryTracker(TorchDispatchMode):
    """Counts the bytes of live device tensors that were allocated within the block, and raises above `limit`."""

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self.limit = limit
        self.allocated_bytes = 0
        self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_storages = _collect_storages((args, kwargs))
        for address, storage in _collect_storages(result).items():
            if address not in input_storages:  # views and in-place results allocate nothing
                self.allocated_bytes += storage.nbytes()
                weakref.finalize(storage, self._release_bytes, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        if self.allocated_bytes > self.limit:
            raise torch.OutOfMemoryError(
                f"Tensors use {self.allocated_bytes:,} bytes, which exceeds the limit of {self.limit:,.0f} bytes."
            )
        return result

    def _release_bytes(self, byte_count: int) -> None:
        self.allocated_bytes -= byte_count


def get_available_memory(dataset_bytes: int = 0) -> float:
    """Return the bytes available for new device tensors after `dataset_bytes` are loaded into host memory."""
    device = get_device()
    if device.is_cuda:
        free_bytes, _ = torch.cuda.mem_get_info(device.torch_device)
        cached_bytes = torch.cuda.memory_reserved(device.torch_device) - torch.cuda.memory_allocated(
            device.torch_device
        )
        return _USABLE_FRACTION * (free_bytes + cached_bytes)
    memory_info = psutil.Process().memory_info()
    resident_bytes = memory_info.rss - getattr(memory_info, "shared", 0)  # the pages of mapped files can be evicted
    cgroup_free_bytes = [limit - resident_bytes for limit in _read_cgroup_limits()]
    free_bytes = min([psutil.virtual_memory().available, *cgroup_free_bytes])
    return _USABLE_FRACTION * (free_bytes - dataset_bytes)


@contextmanager
def set_memory_budget(dataset_bytes: int, growth_factor: float = 1.0) -> Iterator[None]:
    """Set the limit that `enforce_memory_budget` applies to trial steps within the block.

    The limit is the memory available beside `dataset_bytes`, divided by `growth_factor` (peak usage during training
    over usage in a trial step).
    """
    token = _memory_budget.set(_MemoryBudget(dataset_bytes, growth_factor))
    try:
        yield
    finally:
        _memory_budget.reset(token)


def enforce_memory_budget() -> AbstractContextManager[Any]:
    """Return a context that raises `torch.OutOfMemoryError` when its tensors exceed the budget, if one is set."""
    budget = _memory_budget.get(None)
    if budget is None:
        return nullcontext()
    return MemoryTracker(get_available_memory(budget.dataset_bytes) / budget.growth_factor)


def _collect_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    """Return the storages of the dense device tensors nested in `values`, by address."""
    device_type = get_device().torch_device.type
    storages = (
        leaf.untyped_storage()
        for leaf in tree_leaves(values)
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.device.type == device_type
    )
    return {storage.data_ptr(): storage for storage in storages}


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits, in bytes, that a container or job scheduler sets through Linux control groups."""
    if not _PROCESS_CGROUPS.exists():
        return
    for line in _PROCESS_CGROUPS.read_text().splitlines():
        _, controller, cgroup_name = line.split(":", 2)
        if controller not in _LIMIT_FILE_BY_CONTROLLER:
            continue
        cgroup = Path(cgroup_name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # the cgroup is not mounted, or its limit is "max"
                yield int((_CGROUP_ROOT / controller / ancestor / _LIMIT_FILE_BY_CONTROLLER[controller]).read_text())
