"""Independent random number generators, seeded by labels so that no result depends on execution order.

The labels are hashed, so changing a label string changes every result that uses it.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from endosynth.training.device import get_device


def derive_seed(*labels: object) -> int:
    """Return a 56-bit seed that depends only on `repr(labels)`."""
    return int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:7], "little")


def create_rng(*labels: object) -> torch.Generator:
    """Return a seeded generator, as in `create_rng(seed, "step", 17)`.

    It is a CPU generator, so that the random numbers are the same on every device.
    """
    return torch.Generator().manual_seed(derive_seed(*labels))


@contextmanager
def seed_global_rng(*labels: object) -> Iterator[None]:
    """Seed PyTorch's global generators, which weight initialization and dropout use, and restore them afterwards."""
    device = get_device().torch_device
    gpu_indices = [device.index] if device.type == "cuda" else []
    seed = derive_seed(*labels)
    with torch.random.fork_rng(devices=gpu_indices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu_index in gpu_indices:
            torch.cuda.default_generators[gpu_index].manual_seed(seed)
        if device.type == "mps":
            torch.mps.manual_seed(seed)
        yield
