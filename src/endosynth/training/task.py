"""The description of what the training loop trains."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer


def warmup_cosine_schedule(progress: float) -> float:
    """Return the learning rate factor at `progress` in [0, 1]: a 3% linear warmup, then cosine decay to 0.02."""
    return min(1.0, progress / 0.03) * (0.02 + 0.49 * (1 + math.cos(math.pi * progress)))


@dataclass
class TrainingTask:
    """A model with its losses and optimizers.

    Attributes:
        network: The module that is averaged, validated and kept.
        optimizers: The optimizers for each loss name.
        compute_losses: A generator function that samples one batch and yields (loss name, loss). The optimizers of
            that name take a step before the generator resumes, so a discriminator can be updated and then applied to
            the same images. All randomness must come from the `torch.Generator` argument.
        auxiliary_modules: Modules that are trained and checkpointed but not kept, such as a discriminator.
        schedule: Maps progress in (0, 1] to a learning rate factor.
        ema_span: The time constant of the weights' exponential moving average (EMA), as a fraction of the steps taken
            so far. 0 disables the EMA.
        before_step: Called before each step with the progress in (0, 1], counting that step.
        max_gradient_norm: The threshold for gradient clipping. 0 disables clipping.
        uses_device_rng: Whether `compute_losses` receives a generator on the device instead of on the CPU.
        prefetch: Called with a CPU generator that has the seed of a later step, to start reading that step's batch.
        get_graph_key: Set this if a step can be captured as a CUDA graph: it uses the device generator, copies nothing
            from the host, and runs the same kernels whenever this function returns the same value.
    """

    network: nn.Module
    optimizers: dict[str, Sequence[Optimizer]]
    compute_losses: Callable[[torch.Generator], Iterator[tuple[str, torch.Tensor]]]
    auxiliary_modules: nn.Module = field(default_factory=nn.Module)
    schedule: Callable[[float], float] = warmup_cosine_schedule
    ema_span: float = 0.0
    before_step: Callable[[float], None] = lambda progress: None
    max_gradient_norm: float = 0.0
    uses_device_rng: bool = False
    prefetch: Callable[[torch.Generator], None] | None = None
    get_graph_key: Callable[[], Hashable] | None = None
