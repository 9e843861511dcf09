"""The Muon optimizer (Jordan et al., 2024): orthogonalized momentum. Small CNNs converge in far fewer steps with it.

`torch.optim.Muon` accepts only 2-D parameters and computes in bfloat16, which most CPUs must emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from endosynth.training.device import get_device

# A convolution with fewer input or output channels is trained with AdamW.
_MIN_HIDDEN_CHANNELS = 16
_NEWTON_SCHULZ_STEPS = 5


class Muon(Optimizer):
    """Muon for convolution weights. Weights of the same shape are updated as one batch. `lr` may be a tensor."""

    # `GradScaler` then sets the tensor `found_inf`, instead of reading it on the host to skip the step.
    _step_supports_amp_scaling = True

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if not self.state[parameter]:
                    self.state[parameter]["velocity"] = torch.zeros_like(parameter)
                parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                self._update_batch(parameters, group)

    def _update_batch(self, parameters: list[Any], group: dict[str, Any]) -> None:
        velocities = [self.state[parameter]["velocity"] for parameter in parameters]
        gradients = [parameter.grad for parameter in parameters]
        learning_rate = group["lr"]
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None:  # after an overflow, keep the velocities and the weights
            has_overflow = found_inf > 0
            gradients = [torch.where(has_overflow, *pair) for pair in zip(velocities, gradients, strict=True)]
            learning_rate = learning_rate * ~has_overflow
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        nesterov_updates = torch._foreach_lerp(gradients, velocities, group["momentum"])

        # The columns are in channels-last order, as in memory. Their order does not affect the orthogonalization.
        stacked = torch.stack([update.permute(0, 2, 3, 1) for update in nesterov_updates])
        matrices = stacked.flatten(2)
        scale = max(1.0, matrices.shape[1] / matrices.shape[2]) ** 0.5
        updates = _orthogonalize_matrices(matrices) * (learning_rate * scale)
        torch._foreach_mul_(parameters, 1 - learning_rate * group["weight_decay"])
        torch._foreach_sub_(parameters, updates.reshape(stacked.shape).permute(0, 1, 4, 2, 3).unbind())


def get_adam_options() -> dict[str, Any]:
    """Return the keyword arguments that select the fastest implementation of `Adam` or `AdamW` on the device."""
    return {"fused": True} if get_device().is_cuda else {"foreach": True}


def create_muon_optimizers(
    network: nn.Module,
    muon_learning_rate: float,
    adam_learning_rate: float,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
) -> list[Optimizer]:
    """Return Muon for the hidden convolutions, and AdamW for the input and output layers, embeddings and biases."""
    muon_parameters = [parameter for parameter in network.parameters() if _is_hidden_convolution(parameter)]
    adam_parameters = [parameter for parameter in network.parameters() if not _is_hidden_convolution(parameter)]
    return [
        Muon(muon_parameters, muon_learning_rate, momentum, weight_decay),
        AdamW(adam_parameters, adam_learning_rate, betas=(momentum, 0.99), weight_decay=0, **get_adam_options()),
    ]


def _is_hidden_convolution(parameter: torch.Tensor) -> bool:
    return parameter.ndim == 4 and min(parameter.shape[:2]) >= _MIN_HIDDEN_CHANNELS


def _orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Bring every singular value of `matrices` (n, rows, columns) close to 1 with quintic Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT.contiguous()
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    if matrices.is_cuda and get_device().bfloat16:
        matrices = matrices.bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(matrices, matrices.mT)
        # X <- a X + (b G + c G²) X, where G = X Xᵀ and (a, b, c) = (3.4445, -4.775, 2.0315).
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices.float()
