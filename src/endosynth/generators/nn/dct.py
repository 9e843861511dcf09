"""The 2D discrete cosine transform (DCT) of square images, for denoisers that treat each frequency separately."""

import math
from functools import cache

import torch


@cache
def _get_dct_matrix(size: int, device: torch.device) -> torch.Tensor:
    """Return the orthonormal DCT-II matrix (size, size), with one basis function in each row."""
    indices = torch.arange(size, dtype=torch.float64)
    basis = (indices[:, None] * (indices + 0.5) * math.pi / size).cos()
    return (basis / basis.norm(dim=1, keepdim=True)).float().to(device)


def dct_2d(images: torch.Tensor) -> torch.Tensor:
    """Transform images (..., size, size) to DCT coefficients of the same shape."""
    matrix = _get_dct_matrix(images.shape[-1], images.device)
    return matrix @ images @ matrix.T


def idct_2d(coefficients: torch.Tensor) -> torch.Tensor:
    """Invert `dct_2d`."""
    matrix = _get_dct_matrix(coefficients.shape[-1], coefficients.device)
    return matrix.T @ coefficients @ matrix


def compute_power_spectrum(images: torch.Tensor) -> torch.Tensor:
    """Return the mean squared DCT coefficients (channels, size, size) of images (n, channels, size, size).

    Horizontal and vertical frequencies are averaged, so the result is symmetric.
    """
    power = dct_2d(images).square().mean(0)
    return ((power + power.mT) / 2).contiguous()
