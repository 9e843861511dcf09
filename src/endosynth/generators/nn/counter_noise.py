"""Gaussian noise from a counter-based generator (Salmon et al., 2011), evaluated for a whole batch on the device.

Each value is an integer hash of its image's key and its position in that image's stream. It is therefore independent
of the batch, and equal on every device up to rounding. Saved models depend on the exact hash.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from endosynth.training.device import move_tensor

_UINT32_MASK = 0xFFFFFFFF
_UNIFORM_BITS = 23  # float32 then represents the center of every bin exactly


class CounterNoise(Sequence[torch.Generator]):
    """One CPU generator for each image, together with a noise stream whose key is drawn from it once.

    A slice is an independent copy of those images' streams, at their current position.
    """

    def __init__(self, rngs: Sequence[torch.Generator], keys: torch.Tensor, position: int = 0) -> None:
        self.rngs = rngs
        self.keys = keys  # int64 (n, 2) in [0, 2**32)
        self.position = position

    @classmethod
    def from_rngs(cls, rngs: Sequence[torch.Generator], device: torch.device) -> "CounterNoise":
        # The generators' 16-bit outputs do not depend on the PyTorch version, unlike those for wider ranges.
        words = torch.stack([torch.randint(2**16, (2, 2), generator=rng) for rng in rngs])
        return cls(rngs, move_tensor(words[:, 0] * 2**16 + words[:, 1], device))

    def __len__(self) -> int:
        return len(self.rngs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return CounterNoise(self.rngs[index], self.keys[index], self.position)
        return self.rngs[index]

    def sample_normal(self, shape: Sequence[int]) -> torch.Tensor:
        """Return the next standard normal values (n, *shape) of each stream, on the device of the keys."""
        start = self.position
        self.position += math.prod(shape)
        counters = torch.arange(start, self.position, device=self.keys.device).bitwise_and_(_UINT32_MASK)
        bits = _hash_in_place(counters ^ self.keys[:, :1])
        bits = _hash_in_place(bits.bitwise_xor_(self.keys[:, 1:]))
        bins = (bits >> (32 - _UNIFORM_BITS)).float()
        symmetric_uniform = bins.add_(0.5).mul_(2.0 ** (1 - _UNIFORM_BITS)).sub_(1)
        return symmetric_uniform.erfinv_().mul_(math.sqrt(2)).view(len(self), *shape)


def _hash_in_place(values: torch.Tensor) -> torch.Tensor:
    """Permute 32-bit integers with xorshift-multiply rounds. Multipliers below 2**31 cannot overflow int64."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        values.bitwise_xor_(values >> shift).mul_(multiplier).bitwise_and_(_UINT32_MASK)
    return values.bitwise_xor_(values >> 15)
