"""Stage two: super-resolution from a scene to a full-size image, in one forward pass.

The trunk runs on the whole scene, which is cheap. The expensive high-resolution layers can run on a crop, as they do in
training. Noise augmentation of the scene makes the renderer robust to the artifacts of sampled ones (Ho et al., 2021).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.cascade.settings import APPEARANCE_WIDTH, SCENE_DOWNSCALE, RendererSettings
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.nn.unet import UNet, create_conv, upsample
from endosynth.training.augmentation import crop_images

# Maps a tensor `like` to standard normal noise of shape (n, *like.shape[1:]).
type NoiseFn = Callable[[torch.Tensor], torch.Tensor]

_LATENT_WIDTH = 4  # the length of each image's random latent vector
_STYLE_WIDTH = _LATENT_WIDTH + APPEARANCE_WIDTH
_IMAGE_CHANNEL_COUNT = 8  # the scene's low frequencies (3), its high frequencies (3) and noise (2)
# The standard deviation of the noise added to a scene at a noise level of 1.
_MAX_SCENE_NOISE = 0.15


class SquareCrops(NamedTuple):
    offsets: torch.Tensor  # (n, 2): each crop's top and left
    size: int


class _DetailBlock(nn.Module):
    """A residual block with noise injection, whose output channels are scaled by the image's style vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = create_conv(width, width)
        self.conv2 = create_conv(width, width, zero_init=True)
        self.noise_strength = nn.Parameter(torch.randn(1, width, 1, 1) * 0.1)
        self.style_gain = nn.Linear(_STYLE_WIDTH, width)

    def forward(self, x: torch.Tensor, style: torch.Tensor, sample_noise: NoiseFn) -> torch.Tensor:
        noisy = torch.addcmul(x, self.noise_strength, sample_noise(x[:, :1]))
        detail = self.conv2(F.leaky_relu_(self.conv1(F.leaky_relu_(noisy, 0.2)), 0.2))
        return torch.addcmul(x, detail, 1 + 0.3 * self.style_gain(style)[..., None, None])


class Renderer(nn.Module):
    def __init__(self, conditioning: ConditioningSpec, settings: RendererSettings) -> None:
        super().__init__()
        self.settings = settings
        quarter_width = settings.widths[0]  # the channel count at a quarter of the output resolution
        half_width = quarter_width * 2 // 3
        context_width = 1 + _STYLE_WIDTH + conditioning.vector_width
        self.trunk = UNet(_IMAGE_CHANNEL_COUNT + conditioning.channel_count, context_width, settings.widths)
        self.to_quarter = create_conv(quarter_width, quarter_width, 1)
        self.to_half = create_conv(quarter_width, half_width, 1)
        self.detail_blocks = nn.ModuleList(_DetailBlock(width) for width in (quarter_width, quarter_width, half_width))
        self.head = create_conv(half_width, 12, zero_init=True)  # RGB for 2×2 pixels

    def forward(
        self,
        scenes: torch.Tensor,
        label_channels: torch.Tensor,
        context: torch.Tensor,
        noise_levels: torch.Tensor,
        sample_noise: NoiseFn,
        crops: SquareCrops | None = None,
    ) -> torch.Tensor:
        """Upsample scenes (n, 3, size, size) in -1..1 to images (n, 3, 8 * size, 8 * size) in about -1..1.

        `context` concatenates the appearance codes and the condition vectors. `noise_levels` is (n, 1), in 0..1. With
        `crops`, given in scene pixels, only those parts are rendered.
        """
        noisy = scenes + sample_noise(scenes[:, :1]) * noise_levels[..., None, None] * _MAX_SCENE_NOISE
        blurred = _apply_binomial_blur(noisy)
        noise_channels = sample_noise(scenes[:, :2])
        # The mask enters only at the scene's resolution: a sharp one would show as an outline in the image.
        inputs = torch.cat([blurred * 2, (noisy - blurred) * 8, noise_channels * 0.3, label_channels * 2], 1)
        latents = sample_noise(scenes.new_empty(1, _LATENT_WIDTH))
        trunk_context = torch.cat([noise_levels * 2, latents, context], 1)
        style = trunk_context[:, 1 : 1 + _STYLE_WIDTH]  # the latent vector and the appearance code
        features = self.trunk(inputs, trunk_context)
        if crops:
            return self._render_details(
                crop_images(features, *crops), crop_images(blurred, *crops), style, sample_noise
            )
        # The loss seldom covers a crop's outermost pixels, so render a margin around the image and discard it.
        features = F.pad(features, (1, 1, 1, 1), mode="replicate")
        blurred = F.pad(blurred, (1, 1, 1, 1), mode="replicate")
        interior = slice(SCENE_DOWNSCALE, -SCENE_DOWNSCALE)
        return self._render_details(features, blurred, style, sample_noise)[..., interior, interior]

    def _render_details(
        self, features: torch.Tensor, blurred: torch.Tensor, style: torch.Tensor, sample_noise: NoiseFn
    ) -> torch.Tensor:
        x = upsample(self.to_quarter(features))
        x = self.detail_blocks[0](x, style, sample_noise)
        x = self.detail_blocks[1](x, style, sample_noise)
        x = upsample(self.to_half(x))
        x = self.detail_blocks[2](x, style, sample_noise)
        return upsample(blurred, SCENE_DOWNSCALE) + F.pixel_shuffle(self.head(F.leaky_relu(x, 0.2)), 2) * 0.3


def _apply_binomial_blur(images: torch.Tensor) -> torch.Tensor:
    """Apply a 5×5 binomial filter, which approximates a Gaussian with a standard deviation of one pixel."""
    images = F.pad(images, (2, 2, 2, 2), mode="reflect")
    for _ in range(4):
        images = F.avg_pool2d(images, 2, 1)
    return images
