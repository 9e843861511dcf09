"""Coordination of the processes that `accelerate launch` starts. All run the same command on a shared file system.

Every process must call the synchronizing functions in the same order. Without a launcher, or inside
`single_process`, the world size is 1 and no process group is created.
"""

__lazy_modules__ = [
    "accelerate",
    "accelerate.utils",
    "torch",
    "endosynth.training.device",
    "endosynth.training.memory_map",
]

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce

from endosynth.io.output_directory import lock_output_directory
from endosynth.io.records import Migration
from endosynth.progress import track
from endosynth.training.device import get_device
from endosynth.training.memory_map import store_memory_maps

# Other ranks wait while the main process prepares data or runs an audit. If it crashes, the launcher stops them.
PROCESS_GROUP_TIMEOUT = timedelta(days=20)
_SHARED_MAPS_DIRECTORY = ".memory-maps"

_is_single_process: ContextVar[bool] = ContextVar("is_single_process", default=False)
_micro_batch: ContextVar[tuple[int, int]] = ContextVar("micro_batch", default=(0, 1))  # (index, count)


def get_world_size() -> int:
    return 1 if _is_single_process.get() else int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


@contextmanager
def single_process() -> Iterator[None]:
    """Within the block, this process has rank 0 in a world of size 1."""
    token = _is_single_process.set(True)
    try:
        yield
    finally:
        _is_single_process.reset(token)


def barrier() -> None:
    """Wait until every process has reached this call."""
    if get_world_size() > 1:
        _get_distributed_state().wait_for_everyone()


def distribute_jobs[T](jobs: Sequence[T], function: Callable[[T], object], description: str) -> None:
    """Call `function` on each job in exactly one process, and wait for all jobs. Results must be written to files.

    `jobs` must be the same in every process. No job starts until every process has built that list, so the list may
    depend on which result files exist.
    """
    local_jobs = jobs[get_rank() :: get_world_size()]
    barrier()
    with single_process():
        for job in track(local_jobs, description):
            function(job)
    barrier()


def run_on_main_process(function: Callable[[], object]) -> None:
    """Call `function` on rank 0 while the other ranks wait."""
    barrier()
    if get_rank() == 0:
        with single_process():
            function()
    barrier()


def run_main_process_first[T](function: Callable[[], T]) -> T:
    """Call `function` on each rank in turn and return its result. Later ranks reuse the files that rank 0 wrote."""
    for rank in range(get_world_size()):
        barrier()
        if rank == get_rank():
            with single_process():
                result = function()
    barrier()
    return result


@contextmanager
def lock_shared_output_directory(
    directory: Path, command: str, job: Mapping[str, Any], *, migrate_v1: Migration | None = None
) -> Iterator[None]:
    """Like `lock_output_directory`, with rank 0 holding the lock on behalf of all ranks.

    Within the block, large tensors are memory-mapped on the disk of `directory`, and shared between the ranks.
    """
    shared_maps_directory = directory / _SHARED_MAPS_DIRECTORY
    with ExitStack() as stack:
        if get_rank() == 0:
            stack.enter_context(lock_output_directory(directory, command, job, migrate_v1=migrate_v1))
            shutil.rmtree(shared_maps_directory, ignore_errors=True)  # left by a killed run
            stack.callback(shutil.rmtree, shared_maps_directory, ignore_errors=True)
        barrier()
        with store_memory_maps(directory, shared_maps_directory if get_world_size() > 1 else None):
            yield
        barrier()


@contextmanager
def select_micro_batch(index: int, count: int) -> Iterator[None]:
    """Within the block, `get_rank_slice` returns part `index` of `count` equal parts of this rank's slice."""
    token = _micro_batch.set((index, count))
    try:
        yield
    finally:
        _micro_batch.reset(token)


def get_rank_slice(batch_size: int) -> slice:
    """Return this rank's part of a batch. Every rank samples the same full batch and then takes its slice.

    If the world size does not divide `batch_size`, every rank gets the full batch: the same result, but no speedup.
    The same holds for micro-batches.
    """
    start = 0
    size = batch_size
    for index, count in ((get_rank(), get_world_size()), _micro_batch.get()):
        if size % count == 0:
            size //= count
            start += index * size
    return slice(start, start + size)


def all_reduce_sum(values: "torch.Tensor") -> "torch.Tensor":
    """Return the elementwise sum of `values` over all ranks."""
    if get_world_size() == 1:
        return values
    return reduce(values.to(_get_distributed_state().device), "sum")


@cache
def _get_distributed_state() -> Any:
    return PartialState(cpu=not get_device().is_cuda, timeout=PROCESS_GROUP_TIMEOUT)
