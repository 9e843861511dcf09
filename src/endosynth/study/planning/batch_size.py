"""Finding batch sizes that fit in the device's memory."""

import gc
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress

import torch

from endosynth.errors import InputError
from endosynth.training.device import get_device
from endosynth.training.memory import set_memory_budget
from endosynth.training.memory_map import MAX_IN_MEMORY_BYTES

logger = logging.getLogger(__name__)

_MIN_BATCH_SIZE = 2  # batch normalization and minibatch statistics need a second image
_BYTES_PER_PIXEL = 4  # uint8 RGB and a uint8 mask


class BatchSizeError(InputError):
    """Even the smallest batch does not fit in memory."""


def estimate_dataset_bytes(image_count: int, height: int, width: int) -> int:
    """Return the private memory that the images and their masks need. Larger sets are memory-mapped."""
    return min(_BYTES_PER_PIXEL * image_count * height * width, MAX_IN_MEMORY_BYTES)


def find_max_batch_sizes[T](
    model_name: str,
    default_sizes: Mapping[str, int],
    run_trial: Callable[[dict[str, int]], T],
    dataset_bytes: int,
    growth_factor: float = 1.0,
) -> tuple[dict[str, int], T]:
    """Halve the batch sizes until `run_trial` fits in memory. Return the sizes, by stage, and the trial's result.

    `default_sizes` has the stages whose batch size may be lowered. If it is empty, the user has set every batch size,
    so no memory budget applies and only a real out-of-memory error fails the trial. `dataset_bytes` and
    `growth_factor` are passed to `set_memory_budget`.
    """

    def try_batch_sizes(batch_sizes: dict[str, int]) -> T | None:
        memory_budget = set_memory_budget(dataset_bytes, growth_factor) if default_sizes else nullcontext()
        with suppress(torch.OutOfMemoryError), memory_budget:
            return run_trial(batch_sizes)
        gc.collect()  # frees the autograd graph of the failed step
        return None

    batch_sizes = dict(default_sizes)
    result = try_batch_sizes(batch_sizes)
    while result is None:
        halved_sizes = {stage: _halve_batch_size(size) for stage, size in batch_sizes.items()}
        if halved_sizes == batch_sizes:
            raise BatchSizeError(
                f"{model_name} does not fit in the free memory ({get_device()}). "
                "Lower its `size` in the plan, or free some memory. "
                "To skip this check, set `batch` for every stage in the plan."
            )
        batch_sizes = halved_sizes
        result = try_batch_sizes(batch_sizes)

    for stage, default_size in default_sizes.items():
        if batch_sizes[stage] == default_size:
            continue
        # All stages were halved together, but perhaps only another stage was too large.
        restored_result = try_batch_sizes(batch_sizes | {stage: default_size}) if len(default_sizes) > 1 else None
        if restored_result is None:
            logger.info(
                f"{model_name}: lowered the {stage} batch size from {default_size} to {batch_sizes[stage]} "
                "to fit in memory."
            )
        else:
            batch_sizes[stage] = default_size
            result = restored_result
    return batch_sizes, result


def _halve_batch_size(batch_size: int) -> int:
    if batch_size <= _MIN_BATCH_SIZE:
        return batch_size
    return max(_MIN_BATCH_SIZE, batch_size // 2)
