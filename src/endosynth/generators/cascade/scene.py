"""Stage one: EDM diffusion (Karras et al., 2022) of the scene, the image at one eighth of its resolution.

Spectral preconditioning (see `nn/preconditioning.py`) gives the untrained model the right colors and smoothness, so
the few minutes of training are spent on structure. Sampling uses autoguidance (Karras et al., 2024) with a narrower,
less trained guide network that sees only the label map. That strengthens folds and the effect of the appearance code,
the class and the prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.cascade.lesion_weights import compute_lesion_emphasis
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH, SceneSettings
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.nn.dct import compute_power_spectrum, dct_2d, idct_2d
from endosynth.generators.nn.preconditioning import (
    compute_channel_mean,
    compute_color_pca,
    compute_linear_denoiser_error,
    compute_lognormal_sigmas,
    filter_white_noise,
)
from endosynth.generators.nn.samplers import get_karras_sigmas, sample_dpm_solver_2m, sample_noise
from endosynth.generators.nn.unet import NOISE_EMBEDDING_WIDTH, UNet, create_conv, embed_noise_level
from endosynth.training.device import get_device, move_tensor

AUGMENTATION_LABEL_WIDTH = 5  # the parameters of a training image's geometric augmentation

_IMAGE_CHANNEL_COUNT = 8  # the linear estimate (3), the whitened input (3) and the coordinates (2)
_FULL_SIGMA_RANGE = (0.03, 16.0)
# Inpainting adapts a lesion to its surroundings only gradually, so this replaces a sampler with another range.
_INPAINTING_SAMPLER = {"sigma_range": _FULL_SIGMA_RANGE, "churn": 1.0, "guidance": 2.0}
_MIN_GUIDED_SIGMA = 0.25  # at lower noise levels guidance would only sharpen (Kynkäänniemi et al., 2024)
_HALF_GUIDANCE_VARIANCE = 8.0  # the variance of a frequency that receives half of the guidance


class KnownScenes(NamedTuple):
    """The part of real scenes that inpainting preserves."""

    scenes: torch.Tensor  # (n, 3, size, size) in -1..1
    weights: torch.Tensor  # (n, 1, size, size): 1 to preserve a pixel, 0 to generate it


class _ResidualPredictor(nn.Module):
    """Predicts the normalized error of the linear denoiser."""

    def __init__(self, label_channel_count: int, context_width: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.body = UNet(_IMAGE_CHANNEL_COUNT + label_channel_count, NOISE_EMBEDDING_WIDTH + context_width, widths)
        self.head = create_conv(widths[0], 3, zero_init=True)

    def forward(self, inputs: torch.Tensor, sigma: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        with get_device().autocast():
            features = self.body(inputs, torch.cat([embed_noise_level(sigma), context], 1))
            return self.head(F.silu(features)).float()


class SceneModel(nn.Module):
    """A denoiser of latents: scenes (n, 3, size, size) with the mean subtracted and the colors decorrelated."""

    mean: torch.Tensor
    whitening: torch.Tensor
    variance: torch.Tensor  # the power spectrum of the latents

    def __init__(self, size: int, conditioning: ConditioningSpec, settings: SceneSettings) -> None:
        super().__init__()
        self.settings = settings
        context_width = AUGMENTATION_LABEL_WIDTH + APPEARANCE_WIDTH + conditioning.vector_width
        guide_widths = [max(16, width // 32 * 16) for width in settings.widths]  # half, as a multiple of 16
        self.main = _ResidualPredictor(conditioning.channel_count, context_width, settings.widths)
        self.guide = _ResidualPredictor(conditioning.channel_count, AUGMENTATION_LABEL_WIDTH, guide_widths)
        self.register_buffer("mean", torch.zeros(3, 1, 1))
        self.register_buffer("whitening", torch.eye(3))
        self.register_buffer("variance", torch.ones(3, size, size))

    def calibrate(self, scenes: torch.Tensor, *, keep_axes: bool) -> None:
        """Estimate the mean, the power spectrum and, unless `keep_axes` is set, the color axes from training scenes."""
        self.mean = compute_channel_mean(scenes)
        if not keep_axes:
            variances, axes = compute_color_pca(scenes, jitter=1e-5)
            # Partial whitening (fourth root), so that brightness keeps the largest variance.
            self.whitening = (axes * 0.7 / (variances * variances.max()) ** 0.25).T.contiguous()
        self.variance = compute_power_spectrum(self.encode(scenes)) + 1e-5

    def encode(self, scenes: torch.Tensor) -> torch.Tensor:
        return torch.einsum("ij,njhw->nihw", self.whitening, scenes - self.mean)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return torch.einsum("ij,njhw->nihw", self.whitening.inverse(), latents) + self.mean

    def forward(
        self,
        noisy: torch.Tensor,
        sigma: torch.Tensor,
        label_channels: torch.Tensor,
        context: torch.Tensor,
        guidance: float = 1,
    ) -> torch.Tensor:
        """Return the predicted clean latents for `noisy` latents at the noise levels `sigma` (n).

        `context` concatenates the augmentation labels, the appearance codes and the condition vectors. A `guidance` of
        1 uses only the main network, and 0 only the guide.
        """
        batch_size, _, _, size = noisy.shape
        noisy_variance = self.variance + sigma.view(-1, 1, 1, 1) ** 2
        coefficients = dct_2d(noisy)
        linear_estimate = idct_2d(coefficients * self.variance / noisy_variance)
        whitened = idct_2d(coefficients * noisy_variance.rsqrt())
        x_coordinates = torch.linspace(-1, 1, size, device=noisy.device).expand(batch_size, 1, size, -1)
        inputs = torch.cat([linear_estimate * 2, whitened, x_coordinates, x_coordinates.mT, label_channels * 2], 1)
        guide_context = context[:, :AUGMENTATION_LABEL_WIDTH]
        residual = self.main(inputs, sigma, context) if guidance else self.guide(inputs, sigma, guide_context)
        if guidance not in (0, 1):
            direction = dct_2d(residual - self.guide(inputs, sigma, guide_context))
            # Attenuate the lowest frequencies, where guidance would only oversaturate brightness and color.
            residual = residual + (guidance - 1) * idct_2d(direction / (1 + self.variance / _HALF_GUIDANCE_VARIANCE))
        linear_error = compute_linear_denoiser_error(self.variance, sigma.view(-1, 1, 1, 1))
        return linear_estimate + residual * linear_error.mean((2, 3), keepdim=True).sqrt()

    def compute_loss(
        self,
        scenes: torch.Tensor,
        label_channels: torch.Tensor,
        context: torch.Tensor,
        rng: torch.Generator,
        batch_slice: slice = slice(None),
        guidance: float = 1,
        lesion_weight: float = 0,
    ) -> torch.Tensor:
        """Return the mean squared error over `batch_slice`, relative to that of the linear denoiser.

        Noise is sampled for the whole batch, so the losses of equal slices average to the loss of the batch.
        """
        batch_size = len(scenes)
        device = scenes.device
        offsets = torch.rand(batch_size, generator=rng, device=rng.device).clamp(1e-3, 1 - 1e-3)
        quantiles = (torch.arange(batch_size, device=rng.device) + offsets) / batch_size  # stratified
        sigma = move_tensor(compute_lognormal_sigmas(quantiles, log_mean=-0.3, log_std=1.3), device)
        with torch.autocast(device.type, enabled=False):
            clean = self.encode(scenes)
            noise = move_tensor(torch.randn(clean.shape, generator=rng, device=rng.device), device)
            noisy = clean + noise * sigma.view(-1, 1, 1, 1)
            sigma = sigma[batch_slice]
            predicted = self(noisy[batch_slice], sigma, label_channels[batch_slice], context[batch_slice], guidance)
            squared_error = (predicted - clean[batch_slice]).square()
        pixel_weights = 0.1 + label_channels[:, :1]  # low outside the field of view
        if lesion_weight:
            emphasis = compute_lesion_emphasis(label_channels)
            pixel_weights = pixel_weights + lesion_weight * label_channels[:, :1] * emphasis
        linear_error = compute_linear_denoiser_error(self.variance, sigma.view(-1, 1, 1, 1))
        relative_error = squared_error * pixel_weights[batch_slice] / linear_error.mean((1, 2, 3), keepdim=True)
        return relative_error.mean() / pixel_weights.mean()

    @torch.no_grad()
    def sample(
        self,
        label_channels: torch.Tensor,
        context: torch.Tensor,
        rngs: Sequence[torch.Generator],
        *,
        known: KnownScenes | None = None,
        guidance: float | None = None,
        steps: int | None = None,
    ) -> torch.Tensor:
        """Return new scenes in -1..1. `context` concatenates the appearance codes and the condition vectors."""
        context = F.pad(context, (AUGMENTATION_LABEL_WIDTH, 0))  # zeros mean "not augmented"
        settings = self.settings
        if known is not None and settings.sigma_range != _FULL_SIGMA_RANGE:
            settings = settings.model_copy(update=_INPAINTING_SAMPLER | {"sampling_steps": settings.inpainting_steps})
        guidance_scale = settings.guidance if guidance is None else guidance

        def denoise(noisy: torch.Tensor, sigma: float) -> torch.Tensor:
            step_guidance = guidance_scale if sigma > _MIN_GUIDED_SIGMA else 1
            predicted = self(noisy, noisy.new_full((len(noisy),), sigma), label_channels, context, step_guidance)
            return predicted if known is None else predicted.lerp(self.encode(known.scenes), known.weights)

        sigma_min, sigma_max = settings.sigma_range
        sigmas = get_karras_sigmas(steps or settings.sampling_steps, sigma_max, sigma_min)
        initial_latents = filter_white_noise(sample_noise(rngs, self.variance[None]), self.variance, sigmas[0])
        latents = sample_dpm_solver_2m(denoise, initial_latents, sigmas, rngs, settings.churn)
        return self.decode(latents).clamp(-1, 1)
