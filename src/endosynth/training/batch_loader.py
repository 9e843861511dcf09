"""Random training batches on the device."""

from collections.abc import Sequence

import torch

from endosynth.training.device import get_device
from endosynth.training.memory import get_available_memory
from endosynth.training.memory_map import prefetch_rows

_MAX_RESIDENT_FRACTION = 0.25  # of the available device memory; the planner leaves more than this unused


class BatchLoader:
    """Samples the same rows of several CPU tensors, with replacement.

    Tensors that fit are copied to an accelerator once. Otherwise each batch is read from its memory map and copied.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], batch_size: int) -> None:
        self.device = get_device()
        self.batch_size = batch_size
        byte_count = sum(tensor.nbytes for tensor in tensors)
        self.is_resident = self.device.is_accelerator and byte_count <= _MAX_RESIDENT_FRACTION * get_available_memory()
        self.tensors = [tensor.to(self.device.torch_device) for tensor in tensors] if self.is_resident else tensors

    def sample_batch(
        self, rng: torch.Generator, batch_slice: slice = slice(None)
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the indices of a whole batch, and each tensor's rows for `batch_slice` of it, all on the device.

        This must be the step's first use of the device generator `rng`, so that `prefetch` can predict the indices.
        """
        if self.device.is_accelerator and not self.is_resident:
            rng = torch.Generator().manual_seed(rng.initial_seed())
        indices = self._sample_indices(rng)
        rows = [self.device.move_tensor(tensor[indices[batch_slice]]) for tensor in self.tensors]
        return self.device.move_tensor(indices), rows

    def prefetch(self, rng: torch.Generator) -> None:
        """Start reading the batch of a later step, given a CPU generator with that step's seed."""
        if not self.is_resident:
            indices = self._sample_indices(rng).tolist()
            for tensor in self.tensors:
                prefetch_rows(tensor, indices)

    def _sample_indices(self, rng: torch.Generator) -> torch.Tensor:
        return torch.randint(len(self.tensors[0]), (self.batch_size,), generator=rng, device=rng.device)
