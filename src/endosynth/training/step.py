"""One training step. It reads no value back from the device, so the host can queue the next step meanwhile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from endosynth.training.checkpoints import collect_parameters
from endosynth.training.cuda_graphs import Losses, StepGraphs, are_cuda_graphs_enabled
from endosynth.training.device import get_device
from endosynth.training.distributed import all_reduce_sum, get_rank, get_world_size, select_micro_batch
from endosynth.training.rng import create_rng, derive_seed, seed_global_rng
from endosynth.training.task import TrainingTask

_PREFETCH_DISTANCE = 4  # the number of steps by which prefetching runs ahead of training
_INITIAL_LOSS_SCALE = 2.0**12

_micro_batch_count: ContextVar[int] = ContextVar("micro_batch_count", default=1)


@contextmanager
def accumulate_gradients(micro_batch_count: int) -> Iterator[None]:
    """Within the block, each step runs its batch in `micro_batch_count` parts, which needs less memory.

    All optimizers take their step after the last part, so a generator's loss uses the discriminator before its update.
    """
    token = _micro_batch_count.set(micro_batch_count)
    try:
        yield
    finally:
        _micro_batch_count.reset(token)


class StepRunner:
    """Runs single training steps, scaling each optimizer's initial learning rates by the schedule."""

    def __init__(self, task: TrainingTask) -> None:
        self.task = task
        self.device = get_device()
        self.micro_batch_count = _micro_batch_count.get()
        self.rng = self.device.create_generator() if task.uses_device_rng else torch.Generator()
        self.parameters = {name: collect_parameters(optimizers) for name, optimizers in task.optimizers.items()}
        self.base_learning_rates = {
            optimizer: [float(group["lr"]) for group in optimizer.param_groups]
            for optimizers in task.optimizers.values()
            for optimizer in optimizers
        }
        self.scalers = {
            name: torch.amp.GradScaler(self.device.torch_device.type, _INITIAL_LOSS_SCALE, enabled=self.device.float16)
            for name in task.optimizers
        }
        self.graphs = None
        if self._can_use_graphs():
            self._make_optimizers_capturable()
            self.graphs = StepGraphs(self.device.torch_device, self.rng)

    def run_step(self, step: int, steps: int, seed: int) -> Losses:
        """Run step number `step` of `steps`, counting from 1. Return each loss's mean over ranks, on the device."""
        task = self.task
        with seed_global_rng(seed, "layers", step, get_rank()):
            if not task.network.training:
                task.network.train()
            self._set_learning_rates(task.schedule(step / steps))
            task.before_step(step / steps)
            if task.prefetch:
                task.prefetch(create_rng(seed, "step", step + _PREFETCH_DISTANCE))
            step_seed = derive_seed(seed, "step", step)
            if self.micro_batch_count > 1:
                return self._run_micro_batches(step_seed)
            self.rng.manual_seed(step_seed)
            if self.graphs and task.get_graph_key:
                return self.graphs.run_step(task.get_graph_key(), self._run_batch)
            return self._run_batch()

    def _run_batch(self) -> Losses:
        losses = {}
        for name, loss in self._compute_gradients():
            losses[name] = _average_over_ranks(loss)
            self._update_parameters(name)
        return losses

    def _run_micro_batches(self, step_seed: int) -> Losses:
        losses: Losses = {}
        for index in range(self.micro_batch_count):
            self.rng.manual_seed(step_seed)  # every micro-batch samples the whole batch and takes its slice
            with select_micro_batch(index, self.micro_batch_count):
                for name, loss in self._compute_gradients():
                    losses[name] = losses[name] + loss if name in losses else loss
        for name in losses:
            self._update_parameters(name)
        return {name: _average_over_ranks(loss) for name, loss in losses.items()}

    def _compute_gradients(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Backpropagate each loss of the task, and yield its name and its detached contribution to the batch's loss."""
        named_losses = self.task.compute_losses(self.rng)
        while True:
            with self.device.autocast():  # covers the forward pass only
                named_loss = next(named_losses, None)
            if named_loss is None:
                return
            name, loss = named_loss
            loss = loss.float() / self.micro_batch_count
            self.scalers[name].scale(loss).backward(inputs=self.parameters[name])
            yield name, loss.detach()

    def _update_parameters(self, loss_name: str) -> None:
        parameters = self.parameters[loss_name]
        scaler = self.scalers[loss_name]
        if get_world_size() > 1:
            _average_gradients(parameters)
        if self.task.max_gradient_norm:
            # Clipping precedes the overflow check, because it spreads a NaN to the gradients of every optimizer.
            norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
            loss_scale = scaler.scale(torch.ones_like(norm))
            nn.utils.clip_grads_with_norm_(parameters, self.task.max_gradient_norm, norm / loss_scale)
        for optimizer in self.task.optimizers[loss_name]:
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()

    def _set_learning_rates(self, factor: float) -> None:
        for optimizer, learning_rates in self.base_learning_rates.items():
            for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
                if isinstance(group["lr"], torch.Tensor):
                    group["lr"].fill_(learning_rate * factor)
                else:
                    group["lr"] = learning_rate * factor

    def _can_use_graphs(self) -> bool:
        is_plain_step = get_world_size() == 1 and self.micro_batch_count == 1 and not self.device.float16
        is_capturable = self.task.uses_device_rng and self.task.get_graph_key is not None
        return are_cuda_graphs_enabled() and self.device.is_cuda and is_plain_step and is_capturable

    def _make_optimizers_capturable(self) -> None:
        """A graph would keep a Python learning rate constant, so store each one in a device tensor."""
        for optimizer in self.base_learning_rates:
            for group in optimizer.param_groups:
                group["lr"] = torch.tensor(float(group["lr"]), device=self.device.torch_device)
                if "capturable" in group:
                    group["capturable"] = True


def _average_over_ranks(value: torch.Tensor) -> torch.Tensor:
    return value if get_world_size() == 1 else all_reduce_sum(value) / get_world_size()


def _average_gradients(parameters: Sequence[torch.Tensor]) -> None:
    """Average gradients over ranks with a single all-reduce.

    A parameter that no rank used keeps a gradient of None, so that its optimizer skips it.
    """
    gradients = [
        (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).flatten()
        for parameter in parameters
    ]
    is_used = [parameter.grad is not None for parameter in parameters]
    usage = get_device().move_tensor(torch.tensor(is_used, dtype=gradients[0].dtype))
    means = _average_over_ranks(torch.cat([*gradients, usage]))
    *mean_gradients, mean_usage = means.split([*map(len, gradients), len(parameters)])
    if not all(is_used):  # another rank may have used a parameter that this rank did not
        is_used = (mean_usage > 0).tolist()
    for parameter, gradient, has_gradient in zip(parameters, mean_gradients, is_used, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape)) if has_gradient else None
