"""Shared parts of spectral EDM preconditioning.

EDM (Karras et al., 2022) scales a denoiser's input and output by a single data variance. The spectral variant uses one
variance for each DCT frequency of each principal color component, so an untrained model is already the optimal linear
(Wiener) denoiser. `variance` below is that power spectrum, of shape (3, size, size).
"""

import torch

from endosynth.generators.nn.dct import idct_2d


def compute_channel_mean(images: torch.Tensor) -> torch.Tensor:
    """Return the mean color (3, 1, 1) of images (n, 3, height, width)."""
    return images.mean((0, 2, 3))[:, None, None]


def compute_color_pca(images: torch.Tensor, jitter: float = 0.0) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the eigenvalues (3, ascending) and eigenvectors (3, 3, in columns) of the color covariance.

    `images` is (n, 3, height, width). `jitter` is added to the diagonal to keep the eigenvalues positive.
    """
    covariance = images.transpose(0, 1).flatten(1).cov()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance + jitter * torch.eye(3, device=images.device))
    return eigenvalues, eigenvectors


def compute_linear_denoiser_error(variance: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    """Return the Wiener filter's expected squared error at each frequency, for noise levels `sigma` (n, 1, 1, 1)."""
    return 1 / (1 / variance + sigma**-2)


def filter_white_noise(noise: torch.Tensor, variance: torch.Tensor, sigma: float) -> torch.Tensor:
    """Filter white noise (n, 3, size, size) so that it has the spectrum of the data at noise level `sigma`."""
    return idct_2d(noise * (variance + sigma**2).sqrt())


def compute_lognormal_sigmas(quantiles: torch.Tensor, log_mean: float, log_std: float) -> torch.Tensor:
    """Return the training noise levels at `quantiles`, in (0, 1), of EDM's log-normal distribution."""
    return (torch.special.ndtri(quantiles) * log_std + log_mean).exp()
