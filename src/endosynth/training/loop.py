"""The training loop that all generators and downstream models use.

The random numbers and learning rate of a step depend only on the seed and the step number. A checkpoint therefore
needs no RNG state to resume exactly, and checkpointing, validation and previews do not affect the result.
In distributed training, gradients are averaged over ranks, and rank 0 validates and saves.
"""

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import nn

from endosynth.errors import InputError
from endosynth.progress import track
from endosynth.training.checkpoints import History, TrainingState
from endosynth.training.cuda_graphs import Losses
from endosynth.training.device import get_device
from endosynth.training.distributed import all_reduce_sum, get_rank
from endosynth.training.memory import enforce_memory_budget
from endosynth.training.step import StepRunner
from endosynth.training.task import TrainingTask, warmup_cosine_schedule
from endosynth.training.tracking import log_values

__all__ = ["CURVE_POINTS", "TrainingTask", "fit", "measure_step_seconds", "warmup_cosine_schedule"]

# The maximum number of points in each loss curve of a `History`.
CURVE_POINTS = 50

# An accelerator runs this many steps between two synchronizations with the host.
_LOSS_READ_INTERVAL = 50
# The number of steps that an accelerator runs for each timing measurement.
_TIMING_INTERVAL = 10

_TIMING_WARMUP_STEPS = 2  # these allocate memory and select kernels
_TIMING_SCHEDULE_STEPS = 1000  # the nominal length of the run whose first steps are timed


def fit(
    task: TrainingTask,
    steps: int,
    seed: int,
    *,
    description: str = "Training",
    checkpoint: Path | None = None,
    save_every_seconds: float = 30.0,
    score: Callable[[nn.Module], float] | None = None,
    preview: Callable[[nn.Module, int], None] | None = None,
    validation_count: int = 4,
    tolerance: float = 0.0,
) -> History:
    """Train `task.network`, and leave it in evaluation mode with the selected weights.

    Args:
        task: The model, losses and optimizers.
        steps: The total number of steps, including those in `checkpoint`.
        seed: The seed for all randomness during training.
        description: The label of the progress bar.
        checkpoint: The file to save to, and to resume from if it exists.
        save_every_seconds: The minimum interval between checkpoints.
        score: Returns the validation score of the EMA model; lower is better. If None, the final weights are kept.
        preview: Called with the EMA model and the step number at each validation.
        validation_count: The number of evenly spaced validations.
        tolerance: Later weights are preferred if their score is within this fraction of the lowest score.
    """
    ema_model = copy.deepcopy(task.network).requires_grad_(False) if task.ema_span else task.network
    state = TrainingState(task.network, task.auxiliary_modules, ema_model, task.optimizers, tolerance)
    runner = StepRunner(task)
    if checkpoint and checkpoint.exists():
        state.load(checkpoint)
    validation_steps = {math.ceil(steps * (index + 1) / validation_count) for index in range(validation_count)}
    is_main_process = get_rank() == 0
    next_save_time = time.monotonic() + save_every_seconds
    read_interval = _LOSS_READ_INTERVAL if get_device().is_accelerator else 1
    unread_losses: dict[int, Losses] = {}
    for step in track(range(state.step + 1, steps + 1), description):
        unread_losses[step] = runner.run_step(step, steps, seed)
        if task.ema_span:
            _update_ema(ema_model, task.network, min(1.0, 1 / (task.ema_span * step)))
        is_save_due = is_main_process and (step == steps or time.monotonic() >= next_save_time)
        if step % read_interval == 0 or step == steps or step in validation_steps or (checkpoint and is_save_due):
            _record_losses(state, unread_losses, checkpoint)
            unread_losses = {}
        if step in validation_steps:
            with torch.no_grad():
                if preview and is_main_process:
                    preview(ema_model.eval(), step)
                if score:
                    validation_error = _compute_validation_score(score, ema_model, step)
                    state.record_score(validation_error)
                    log_values(checkpoint, step, {"validation_error": validation_error})
        if checkpoint and is_save_due:
            start_time = time.monotonic()
            state.save(checkpoint)
            # Large checkpoints are saved less often, so that saving stays a small fraction of the training time.
            save_seconds = time.monotonic() - start_time
            next_save_time = time.monotonic() + save_every_seconds * max(1, save_seconds)
    task.network.load_state_dict(state.best_weights or ema_model.state_dict())
    task.network.eval()
    return state.get_history(CURVE_POINTS)


def measure_step_seconds(task: TrainingTask, seconds: float = 2.0) -> float:
    """Train `task` for about `seconds` and return the median duration of a step. Discard the task afterwards.

    The planner uses this to convert a time budget to a reproducible step count.
    """
    runner = StepRunner(task)
    with enforce_memory_budget():
        for step in range(1, _TIMING_WARMUP_STEPS + 1):
            runner.run_step(step, _TIMING_SCHEDULE_STEPS, seed=0)
    device = get_device()
    interval = _TIMING_INTERVAL if device.is_accelerator else 1
    device.synchronize()
    durations: list[float] = []
    while len(durations) < 2 or sum(durations) < seconds:
        start_time = time.perf_counter()
        for _ in range(interval):
            step += 1
            runner.run_step(min(step, _TIMING_SCHEDULE_STEPS), _TIMING_SCHEDULE_STEPS, seed=0)
        device.synchronize()
        durations.append(time.perf_counter() - start_time)
    return median(durations) / interval


def _record_losses(state: TrainingState, losses_by_step: dict[int, Losses], checkpoint: Path | None) -> None:
    """Read the losses from the device in one transfer, check that they are finite, and add them to `state`."""
    values = iter(torch.stack([loss for losses in losses_by_step.values() for loss in losses.values()]).tolist())
    for step, losses in losses_by_step.items():
        values_by_name = {name: next(values) for name in losses}
        for name, value in values_by_name.items():
            _check_finite(value, name=f"{name} loss", step=step)
        state.record_losses(step, values_by_name)
        log_values(checkpoint, step, {f"{name}_loss": value for name, value in values_by_name.items()})


def _compute_validation_score(score: Callable[[nn.Module], float], model: nn.Module, step: int) -> float:
    """Compute the score on rank 0 and return it on every rank."""
    local_score = score(model.eval()) if get_rank() == 0 else 0.0
    value = all_reduce_sum(torch.tensor(local_score, dtype=torch.float64)).item()
    _check_finite(value, name="validation score", step=step)
    return value


def _check_finite(value: float, *, name: str, step: int) -> None:
    if not math.isfinite(value):
        float16_hint = " If float16 overflowed, set ENDOSYNTH_FLOAT32=1." if get_device().float16 else ""
        raise InputError(
            f"The {name} became {value} at step {step}, so training stopped. The last valid checkpoint is kept. "
            f"Try a lower learning rate or another seed, with a new --out.{float16_hint}"
        )


@torch.no_grad()
def _update_ema(ema_model: nn.Module, network: nn.Module, weight: float) -> None:
    torch._foreach_lerp_(list(ema_model.parameters()), list(network.parameters()), weight)
    for ema_buffer, buffer in zip(ema_model.buffers(), network.buffers(), strict=True):
        ema_buffer.copy_(buffer)
