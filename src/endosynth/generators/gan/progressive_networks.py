"""The progressively grown networks of Karras et al. (2018). Level 0 is 4×4 px, and each level doubles the size.

A fractional `depth` fades a level in: depth 2.25 is 75% of the upsampled level 2 plus 25% of level 3.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.gan.color_whitening import ColorWhitening
from endosynth.generators.gan.convolution import convolve_twice_differentiable


class EqualizedConv2d(nn.Module):
    """A convolution with an equalized learning rate: unit-variance weights, He-scaled at run time (section 4.1)."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, gain: float = 2**0.5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.scale = gain / math.sqrt(in_channels * kernel_size**2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight * self.scale
        if x.shape[-1] == 1:  # on a 1×1 input, `linear` is several times faster than the equivalent convolution
            return F.linear(x.flatten(1), weight.flatten(1), self.bias)[..., None, None]
        if x.is_cuda:
            return convolve_twice_differentiable(x, weight, self.bias)
        return F.conv2d(x, weight, self.bias, padding=weight.shape[-1] // 2)


class PixelNorm(nn.Module):
    """Normalizes each pixel's feature vector to unit RMS (section 4.2)."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt()


class MinibatchStdDev(nn.Module):
    """Appends the batch's mean standard deviation as a channel, so the critic can detect mode collapse (section 3)."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        variance = (x.float() - x.float().mean(0)).square().mean(0)
        mean_std = (variance + 1e-8).sqrt().mean()
        return torch.cat([x, mean_std.to(x.dtype).expand(len(x), 1, *x.shape[2:])], 1)


class ProgressiveNetwork(nn.Module):
    """The generator network. `widths` has the channel count of each level, from the coarsest to the finest."""

    depth: torch.Tensor

    def __init__(self, latent_dim: int, condition_dim: int, widths: Sequence[int]) -> None:
        super().__init__()
        # `PixelShuffle(4)` rearranges the 16 * widths[0] channels into a 4×4 feature map.
        projection = EqualizedConv2d(latent_dim + condition_dim, 16 * widths[0], 1, gain=2**0.5 / 4)
        stem = nn.Sequential(PixelNorm(), projection, nn.PixelShuffle(4), nn.LeakyReLU(0.2), PixelNorm())
        self.blocks = nn.ModuleList([nn.Sequential(stem, _create_conv_block(widths[0], widths[0]), PixelNorm())])
        self.blocks.extend(
            nn.Sequential(
                nn.Upsample(scale_factor=2),
                _create_conv_block(coarse_width, fine_width),
                PixelNorm(),
                _create_conv_block(fine_width, fine_width),
                PixelNorm(),
            )
            for coarse_width, fine_width in pairwise(widths)
        )
        self.to_rgb = nn.ModuleList(EqualizedConv2d(width, 3, 1, gain=1) for width in widths)
        self.register_buffer("depth", torch.zeros(()))
        self.color_whitening = ColorWhitening()

    def forward(
        self, latents: torch.Tensor, condition_vectors: torch.Tensor, depth: float | None = None
    ) -> torch.Tensor:
        """Return images in approximately -1..1, at the resolution of `depth`, by default the current one."""
        level, alpha = _split_depth(float(self.depth) if depth is None else depth)
        # A class is a single entry beside the many entries of the latent, so it is scaled up.
        scaled_conditions = condition_vectors * latents.shape[1] ** 0.5 / 3
        x = torch.cat([latents, scaled_conditions], 1)[..., None, None]
        for index in range(level + 1):
            previous = x
            x = self.blocks[index](x)
        images = self.to_rgb[level](x)
        if alpha < 1:
            # CUDA autocast runs `interpolate` in float32, and `lerp` requires equal dtypes.
            upsampled = F.interpolate(self.to_rgb[level - 1](previous).float(), scale_factor=2)
            images = upsampled.lerp(images.float(), alpha)
        return self.color_whitening.unwhiten(images)


class ProgressiveCritic(nn.Module):
    """The generator's architecture in reverse, class-conditioned by projection (Miyato and Koyama, 2018)."""

    def __init__(self, condition_dim: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.from_rgb = nn.ModuleList(_create_conv_block(3, width, 1) for width in widths)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _create_conv_block(fine_width, fine_width),
                _create_conv_block(fine_width, coarse_width),
                nn.AvgPool2d(2),
            )
            for coarse_width, fine_width in pairwise(widths)
        )
        self.head = nn.Sequential(
            MinibatchStdDev(),
            _create_conv_block(widths[0] + 1, widths[0]),
            nn.PixelUnshuffle(4),
            _create_conv_block(16 * widths[0], widths[0], 1),
            EqualizedConv2d(widths[0], condition_dim, 1, gain=1),
        )

    def forward(self, images: torch.Tensor, condition_vectors: torch.Tensor, depth: float) -> torch.Tensor:
        level, alpha = _split_depth(depth)
        x = self.from_rgb[level](images)
        for index in reversed(range(level)):
            x = self.blocks[index](x)
            if index == level - 1 and alpha < 1:
                x = self.from_rgb[index](F.avg_pool2d(images, 2)).lerp(x, alpha)
        return (self.head(x).flatten(1) * condition_vectors).sum(1)


def downsample_to_depth(images: torch.Tensor, depth: float) -> torch.Tensor:
    """Return real images with the resolution and the fade-in that generated images have at `depth`."""
    level, alpha = _split_depth(depth)
    images = F.avg_pool2d(images, images.shape[-1] // (4 * 2**level))
    if alpha == 1:
        return images
    return F.interpolate(F.avg_pool2d(images, 2), scale_factor=2).lerp(images, alpha)


def _split_depth(depth: float) -> tuple[int, float]:
    """Return the finest active level and its fade-in weight in 0..1."""
    level = math.ceil(depth)
    return level, 1 - (level - depth)


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Module:
    return nn.Sequential(EqualizedConv2d(in_channels, out_channels, kernel_size), nn.LeakyReLU(0.2))
