"""Preconditioning turns a network into a denoiser: it scales the input, and adds the output to a linear estimate.

Noisy data is always `clean + sigma * noise`. A variance-preserving model receives that divided by sqrt(1 + sigma²),
which is equivalent (Karras et al., 2022, table 1). `sigma` has one entry per example and broadcasts against the data.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.diffusion.networks import EMBEDDING_SCALE
from endosynth.generators.diffusion.settings import StageSettings
from endosynth.generators.nn.dct import compute_power_spectrum, dct_2d, idct_2d
from endosynth.generators.nn.preconditioning import (
    compute_channel_mean,
    compute_color_pca,
    compute_linear_denoiser_error,
    filter_white_noise,
)
from endosynth.generators.nn.ridge import solve_ridge
from endosynth.training.device import get_constant

type NetworkFn = Callable[[torch.Tensor], torch.Tensor]

CONDITIONAL_MEAN_SIZE = 16  # pixels
# Per principal color axis; the last is luminance. Above 1, a frequency can grow from step to step, which luminance
# needs for sharp edges but which makes chrominance diverge.
_MAX_GAINS = (1.0, 1.0, 4.0)
# Large enough that an image with a unique prompt contributes less than 10% of itself to that prompt's mean.
_RIDGE_PENALTY = 10 * EMBEDDING_SCALE**2


class ScalarPreconditioning(nn.Module):
    """The published parameterizations ("noise", "clean" and "edm"), which scale all data dimensions equally."""

    channel_multiplier = 1  # the network's input and output channels per data channel

    def __init__(self, settings: StageSettings) -> None:
        super().__init__()
        self.prediction = settings.prediction
        self.variance = settings.edm.sigma_data**2 if settings.prediction == "edm" else 1.0

    def forward(self, network: NetworkFn, noisy: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
        noisy_variance = self.variance + sigma**2
        output = network(noisy * noisy_variance.rsqrt()) * self.get_output_scale(sigma)
        if self.prediction == "edm":
            return noisy * self.variance / noisy_variance + output
        return noisy - output if self.prediction == "noise" else output

    def get_output_scale(self, sigma: torch.Tensor) -> torch.Tensor:
        """Return EDM's c_out: the error in the denoised data per unit of error in the network's output."""
        if self.prediction == "edm":
            return (1 / self.variance + sigma**-2).rsqrt()
        return sigma if self.prediction == "noise" else torch.ones_like(sigma)

    def scale_initial_noise(self, noise: torch.Tensor, sigma: float) -> torch.Tensor:
        """Map white noise to the approximate distribution of noisy data at the high noise level `sigma`."""
        return noise * (self.variance + sigma**2) ** 0.5


class SpectralPreconditioning(nn.Module):
    """EDM preconditioning with a separate `sigma_data` for each DCT frequency of each principal color axis.

    The untrained model is then the Wiener filter, so a short training run is spent on structure. The network outputs
    an additive correction and a per-pixel gain on the frequencies whose signal and noise are comparable: smooth
    mucosa has less of them than average and a fold has more (Portilla et al., 2003). Crops can be denoised too.
    """

    channel_multiplier = 2
    mean: torch.Tensor
    color_axes: torch.Tensor
    variance: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(3, 1, 1))
        self.register_buffer("color_axes", torch.eye(3))
        self.register_buffer("variance", torch.ones(3, size, size))

    def calibrate(self, images: torch.Tensor) -> None:
        """Estimate the color axes and the power spectrum from images (n, 3, size, size)."""
        self.mean = compute_channel_mean(images)
        _, color_axes = compute_color_pca(images)
        self.color_axes = color_axes.contiguous()
        self.variance = compute_power_spectrum(self._to_principal_colors(images)) + 1e-6

    def forward(self, network: NetworkFn, noisy: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
        variance = F.adaptive_avg_pool2d(self.variance, noisy.shape[-1])
        coefficients = dct_2d(self._to_principal_colors(noisy))
        noisy_variance = variance + sigma**2
        wiener_filter = variance / noisy_variance
        band_filter = wiener_filter * (1 - wiener_filter)  # the derivative of the filter by log(variance)
        linear_estimate = idct_2d(coefficients * wiener_filter)
        band = idct_2d(coefficients * band_filter)
        inputs = [
            linear_estimate * _average_spectrum(variance).rsqrt(),
            band * _average_spectrum(band_filter**2 * noisy_variance).rsqrt(),
        ]
        correction, gain = network(torch.cat(inputs, 1)).chunk(2, 1)
        correction = correction * _average_spectrum(wiener_filter * sigma**2).sqrt()
        gain = (2 * gain).clamp_max(get_constant(_MAX_GAINS, gain.device, gain.dtype)[:, None, None])
        return self._to_rgb(linear_estimate + correction + gain * band)

    def get_output_scale(self, sigma: torch.Tensor) -> torch.Tensor:
        """Return the RMS error of the Wiener filter."""
        pooled_variance = F.adaptive_avg_pool2d(self.variance, min(32, self.variance.shape[-1]))
        return compute_linear_denoiser_error(pooled_variance, sigma).mean((1, 2, 3), keepdim=True).sqrt()

    def scale_initial_noise(self, noise: torch.Tensor, sigma: float) -> torch.Tensor:
        """Map white noise to the approximate distribution of noisy data at the high noise level `sigma`."""
        return self._to_rgb(filter_white_noise(noise, self.variance, sigma))

    def _to_principal_colors(self, images: torch.Tensor) -> torch.Tensor:
        return (self.color_axes.T @ (images - self.mean).flatten(2)).view(images.shape)

    def _to_rgb(self, components: torch.Tensor) -> torch.Tensor:
        return (self.color_axes @ components.flatten(2)).view(components.shape) + self.mean


class ConditionalMeanRegressor(nn.Module):
    """A ridge regression from a condition vector to a low-resolution image's difference from the mean image.

    Subtracting the prediction makes the linear denoiser conditional, so it follows the prompt from the first step.
    """

    input_mean: torch.Tensor
    weight: torch.Tensor

    def __init__(self, vector_width: int) -> None:
        super().__init__()
        self.register_buffer("input_mean", torch.zeros(vector_width))
        self.register_buffer("weight", torch.zeros(vector_width, 3 * CONDITIONAL_MEAN_SIZE**2))

    def calibrate(self, vectors: torch.Tensor, images: torch.Tensor) -> None:
        """Fit on condition vectors (n, vector_width) and their images, resized to CONDITIONAL_MEAN_SIZE."""
        self.input_mean = vectors.mean(0)
        self.weight = solve_ridge(vectors - self.input_mean, images.flatten(1), penalty=_RIDGE_PENALTY).contiguous()

    def forward(self, vectors: torch.Tensor, size: int) -> torch.Tensor:
        prediction = (vectors - self.input_mean) @ self.weight
        images = prediction.view(-1, 3, CONDITIONAL_MEAN_SIZE, CONDITIONAL_MEAN_SIZE)
        return F.interpolate(images, (size, size), mode="bilinear")


def _average_spectrum(spectrum: torch.Tensor) -> torch.Tensor:
    return spectrum.mean((-2, -1), keepdim=True)
