"""ZCA whitening of RGB values."""

from collections.abc import Sequence

import torch
from torch import nn

from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.conditioning.tensors import TrainingTensors

_MAX_IMAGE_COUNT = 128  # used to estimate the color statistics
_COVARIANCE_JITTER = 1e-3  # the color covariance of grayscale images is singular


class ColorWhitening(nn.Module):
    """Converts between RGB and the whitened color space of the training images. It is the identity until fitted.

    Tissue varies far more in brightness than in hue. In whitened space the generator starts with plausible hues, and
    the critic is sensitive to wrong ones.
    """

    mean: torch.Tensor
    coloring_matrix: torch.Tensor  # the square root of the color covariance
    whitening_matrix: torch.Tensor  # its inverse

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("coloring_matrix", torch.eye(3))
        self.register_buffer("whitening_matrix", torch.eye(3))

    def fit(self, data: TrainingTensors, indices: Sequence[int]) -> None:
        """Estimate the statistics from the pixels inside the field of view of the images at `indices`."""
        stride = 1 + len(indices) // _MAX_IMAGE_COUNT
        pixels = [data.images[index][:, data.label_maps[index] != OUTSIDE_FOV] for index in indices[::stride]]
        colors = torch.cat(pixels, 1) / 127.5 - 1
        eigenvalues, eigenvectors = torch.linalg.eigh(colors.cov() + _COVARIANCE_JITTER * torch.eye(3))
        self.mean.copy_(colors.mean(1))
        self.coloring_matrix.copy_(eigenvectors * eigenvalues**0.5 @ eigenvectors.T)
        self.whitening_matrix.copy_(eigenvectors * eigenvalues**-0.5 @ eigenvectors.T)

    def whiten(self, images: torch.Tensor) -> torch.Tensor:
        """Map images (n, 3, h, w) in -1..1 to colors with zero mean and identity covariance."""
        return ((images.movedim(1, -1) - self.mean) @ self.whitening_matrix).float().movedim(-1, 1)

    def unwhiten(self, whitened: torch.Tensor) -> torch.Tensor:
        """Invert `whiten`."""
        return (whitened.movedim(1, -1) @ self.coloring_matrix + self.mean).movedim(-1, 1)
