"""WiSE-FT (Wortsman et al., 2022): linear interpolation between pretrained and fine-tuned weights.

It reduces forgetting when a network is fine-tuned on few images.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn

_MIXING_COEFFICIENTS = (1.0, 0.8, 0.6, 0.4)  # 1 keeps the fine-tuned weights, 0 would restore the pretrained ones


def copy_weights(network: nn.Module) -> list[torch.Tensor]:
    """Return CPU copies of the parameters of `network`."""
    return [parameter.detach().to("cpu", copy=True) for parameter in network.parameters()]


@torch.no_grad()
def interpolate_weights(
    network: nn.Module, pretrained_weights: Sequence[torch.Tensor], score: Callable[[nn.Module], float]
) -> None:
    """Set the fine-tuned `network` to the interpolation with `pretrained_weights` that has the lowest `score`."""
    finetuned_weights = copy_weights(network)

    def load_interpolation(coefficient: float) -> None:
        for parameter, start, end in zip(network.parameters(), pretrained_weights, finetuned_weights, strict=True):
            parameter.copy_(start.lerp(end, coefficient))

    scores = {}
    for coefficient in _MIXING_COEFFICIENTS:
        load_interpolation(coefficient)
        scores[coefficient] = score(network)
    load_interpolation(min(scores, key=scores.__getitem__))
