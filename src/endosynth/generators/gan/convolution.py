"""A convolution whose second derivative, which a gradient penalty needs, is efficient with cuDNN.

PyTorch computes that derivative with a kernel as large as the feature map. Here the input gradient is an ordinary
transposed convolution, so differentiating it uses the ordinary first-order kernels (as in Karras et al., 2020).
"""

from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, weight)
        return F.conv2d(x, weight, padding=weight.shape[-1] // 2)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = context.saved_tensors
        padding = weight.shape[-1] // 2
        weight_gradient = conv2d_weight(x, weight.shape, gradient, padding=padding)
        return F.conv_transpose2d(gradient, weight, padding=padding), weight_gradient


def convolve_twice_differentiable(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Equivalent to `F.conv2d` with an odd kernel size, a stride of 1 and "same" padding."""
    device_type = x.device.type
    # Autocast would convert the inputs inside the function, where autograd does not record it.
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
    return _Convolution.apply(x.to(dtype), weight.to(dtype)) + bias.to(dtype)[:, None, None]
