"""The networks of DCGAN (Radford et al., 2016) and CycleGAN (Zhu et al., 2017), which share a critic architecture."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from endosynth.generators.gan.color_whitening import ColorWhitening
from endosynth.generators.gan.settings import Normalization


class DcganNetwork(nn.Module):
    """Maps latents (n, latent_dim) to images in -1..1. A feature map of `initial_size` px is doubled once per width.

    Transposed convolutions cause checkerboard artifacts that fade only with long training. Bilinear upsampling, the
    alternative, does not (Odena et al., 2016).
    """

    def __init__(
        self, latent_dim: int, initial_size: int, widths: Sequence[int], transposed_convolutions: bool
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(latent_dim, widths[0] * initial_size**2, bias=False),
            nn.Unflatten(1, (widths[0], initial_size, initial_size)),
        )
        final_width = 3 if transposed_convolutions else math.ceil(widths[-1] / 2)
        for in_channels, out_channels in pairwise([*widths, final_width]):
            self.layers.extend([nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True)])
            if transposed_convolutions:
                self.layers.append(nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1))
            else:
                self.layers.append(_create_replicate_conv(in_channels, out_channels))
                self.layers.append(nn.Upsample(scale_factor=2, mode="bilinear"))
        if not transposed_convolutions:
            self.layers.extend([nn.BatchNorm2d(final_width), nn.ReLU(inplace=True)])
            self.layers.append(_create_replicate_conv(final_width, 3))
        self.color_whitening = ColorWhitening()
        self.apply(_init_weights)
        if not transposed_convolutions:
            # The output layer has a small fan-in, so std=0.02 would give initial images with almost no contrast.
            nn.init.normal_(self.layers[-1].get_parameter("weight"), std=(9 * final_width) ** -0.5)

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.color_whitening.unwhiten(self.layers(latents)).tanh()


class Translator(nn.Module):
    """Maps images to images in -1..1: two downsamplings, residual blocks, two upsamplings (Johnson et al., 2016)."""

    def __init__(self, width: int, block_count: int, predict_residual: bool) -> None:
        super().__init__()
        self.predict_residual = predict_residual
        self.encoder = nn.Sequential(
            *_add_norm_and_relu(_create_reflect_conv(3, width, 7)),
            *_add_norm_and_relu(nn.Conv2d(width, 2 * width, 3, stride=2, padding=1)),
            *_add_norm_and_relu(nn.Conv2d(2 * width, 4 * width, 3, stride=2, padding=1)),
        )
        self.blocks = nn.ModuleList(_create_residual_branch(4 * width) for _ in range(block_count))
        self.decoder = nn.Sequential(
            *_add_norm_and_relu(nn.ConvTranspose2d(4 * width, 2 * width, 3, stride=2, padding=1, output_padding=1)),
            *_add_norm_and_relu(nn.ConvTranspose2d(2 * width, width, 3, stride=2, padding=1, output_padding=1)),
        )
        self.head = _create_reflect_conv(width, 3, 7)
        self.apply(_init_weights)
        if predict_residual:
            nn.init.zeros_(self.head.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.encoder(images)
        for block in self.blocks:
            x = x + block(x)
        output = self.head(self.decoder(x))
        if self.predict_residual:
            # The factor 0.99 keeps `atanh` finite for pixels at -1 or 1.
            output = output + (images * 0.99).atanh()
        return output.tanh()


def create_strided_critic(
    widths: Sequence[int], strided_layer_count: int, normalization: Normalization, head: nn.Conv2d
) -> nn.Module:
    """Return a critic with one 4×4 convolution per width, followed by `head`, which outputs the scores.

    The first `strided_layer_count` convolutions have stride 2.
    """
    convolutions = [
        nn.Conv2d(in_channels, out_channels, 4, stride=2 if index < strided_layer_count else 1, padding=1)
        for index, (in_channels, out_channels) in enumerate(pairwise([3, *widths]))
    ]
    critic = nn.Sequential()
    for index, layer in enumerate([*convolutions, head]):
        _init_weights(layer)
        critic.append(spectral_norm(layer) if normalization == "spectral" else layer)
        if layer is head:
            break
        if index > 0 and normalization == "batch":
            critic.append(nn.BatchNorm2d(layer.out_channels))
        elif index > 0 and normalization == "instance":
            critic.append(_create_instance_norm(layer.out_channels))
        critic.append(nn.LeakyReLU(0.2))
    return critic


def _create_replicate_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1, padding_mode="replicate")


def _create_reflect_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, padding_mode="reflect")


def _create_residual_branch(channels: int) -> nn.Module:
    return nn.Sequential(
        *_add_norm_and_relu(_create_reflect_conv(channels, channels, 3)),
        _create_reflect_conv(channels, channels, 3),
        _create_instance_norm(channels),
    )


def _add_norm_and_relu(layer: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [layer, _create_instance_norm(layer.out_channels), nn.ReLU()]


def _create_instance_norm(channels: int) -> nn.Module:
    """Equivalent to `InstanceNorm2d`, which would copy channels-last tensors to contiguous format and back."""
    return nn.GroupNorm(channels, channels, affine=False)


def _init_weights(layer: nn.Module) -> None:
    """Apply the initialization of both papers."""
    if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(layer.weight, std=0.02)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
    elif isinstance(layer, nn.BatchNorm2d) and layer.running_var is not None:
        # Approximately the variance that these weights produce. With the default of 1, early samples are uniform.
        layer.running_var.fill_(0.02)
