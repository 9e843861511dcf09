"""A small U-Net designed for CPUs: dense 3×3 convolutions and no normalization layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

NOISE_EMBEDDING_WIDTH = 16
_CONTEXT_EMBEDDING_WIDTH = 128
_HEAD_WIDTH = 16  # channels per attention head
_ATTENTION_SCALE = 6  # multiplies the cosine similarities before the softmax


class Tokens(NamedTuple):
    """A padded batch of token sequences."""

    embeddings: torch.Tensor  # (n, length, width)
    mask: torch.Tensor  # bool (n, length), False for padding


def create_conv(in_channels: int, out_channels: int, kernel_size: int = 3, *, zero_init: bool = False) -> nn.Conv2d:
    """Return a convolution that preserves the spatial size and, unless `zero_init` is set, the variance."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    nn.init.normal_(layer.weight, std=0 if zero_init else (in_channels * kernel_size**2) ** -0.5)
    return layer


def embed_noise_level(noise_level: torch.Tensor) -> torch.Tensor:
    """Return Fourier features (n, NOISE_EMBEDDING_WIDTH) of the logarithm of the noise levels (n)."""
    frequencies = torch.linspace(0.25, 2, NOISE_EMBEDDING_WIDTH // 2, device=noise_level.device)
    phases = noise_level.log()[:, None] * frequencies
    return torch.cat([phases.sin(), phases.cos()], 1)


def upsample(x: torch.Tensor, factor: int = 2) -> torch.Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


class ResidualBlock(nn.Module):
    """Two convolutions. The context embedding scales and shifts the features between them (FiLM)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = create_conv(width, width)
        self.conv2 = create_conv(width, width, zero_init=True)
        self.modulation = nn.Linear(_CONTEXT_EMBEDDING_WIDTH, 2 * width)

    def forward(self, x: torch.Tensor, embedding: torch.Tensor) -> torch.Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, 1)
        hidden = torch.addcmul(shift, self.conv1(F.silu(x)), 1 + scale)
        return x + self.conv2(F.silu(hidden))


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_qkv = create_conv(width, 3 * width, 1)
        self.to_output = create_conv(width, width, 1, zero_init=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.to_qkv(x).flatten(2).mT.chunk(3, -1)
        attended = _compute_cosine_attention(query, key, value)
        return x + self.to_output(attended.mT.unflatten(2, x.shape[2:]))


class CrossAttention(nn.Module):
    """Each pixel attends to the unmasked tokens and to a learned null token, which is never masked."""

    def __init__(self, width: int, token_width: int) -> None:
        super().__init__()
        self.to_query = create_conv(width, width, 1)
        self.to_output = create_conv(width, width, 1, zero_init=True)
        self.to_key_value = nn.Linear(token_width, 2 * width)
        self.null_key_value = nn.Parameter(torch.randn(1, 1, 2 * width) * 0.5)

    def forward(self, x: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        key_value = torch.cat([self.null_key_value.expand(len(x), 1, -1), self.to_key_value(tokens.embeddings)], 1)
        key, value = key_value.chunk(2, -1)
        mask = F.pad(tokens.mask, (1, 0), value=True)[:, None, None]
        attended = _compute_cosine_attention(self.to_query(x).flatten(2).mT, key, value, mask)
        return x + self.to_output(attended.mT.unflatten(2, x.shape[2:]))


def _compute_cosine_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """Apply multi-head attention with normalized queries and keys to sequences (n, length, width)."""
    query = F.normalize(_split_heads(query), dim=-1)
    key = F.normalize(_split_heads(key), dim=-1)
    attended = F.scaled_dot_product_attention(query, key, _split_heads(value), mask, scale=_ATTENTION_SCALE)
    return attended.transpose(1, 2).flatten(2)


def _split_heads(sequence: torch.Tensor) -> torch.Tensor:
    """Reshape (n, length, width) to (n, head_count, length, _HEAD_WIDTH)."""
    return sequence.unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2)


class _Downsample(nn.Module):
    """A pixel unshuffle followed by a 1×1 convolution, computed as one strided convolution to avoid a copy."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        layer = create_conv(4 * in_channels, out_channels, 1)
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.conv2d(x, self.weight.view(len(self.weight), -1, 2, 2), self.bias, stride=2)


class _ExtraLayers(nn.Module):
    """The optional layers after a level's first residual block: more blocks, self-attention and cross-attention."""

    def __init__(self, width: int, *, block_count: int, has_self_attention: bool, token_width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ResidualBlock(width) for _ in range(block_count))
        self.self_attention = SelfAttention(width) if has_self_attention else nn.Identity()
        self.cross_attention = CrossAttention(width, token_width) if token_width else None

    def forward(self, x: torch.Tensor, embedding: torch.Tensor, tokens: Tokens | None) -> torch.Tensor:
        for block in self.blocks:
            x = block(x, embedding)
        x = self.self_attention(x)
        return x if self.cross_attention is None else self.cross_attention(x, tokens)


class UNet(nn.Module):
    """Maps images (n, in_channels, size, size) and a context (n, context_width) to features (n, widths[0], size, size).

    `widths` has the channel count of each level; each level halves the resolution. A level has `depth` residual blocks
    in the encoder and in the decoder. The coarsest `attention_levels` levels have self-attention. If `token_width` is
    nonzero, the two coarsest levels have cross-attention.
    """

    def __init__(
        self,
        in_channels: int,
        context_width: int,
        widths: Sequence[int],
        *,
        depth: int = 1,
        attention_levels: int = 1,
        token_width: int = 0,
        stem_kernel_size: int = 3,
    ) -> None:
        super().__init__()
        self.context_mlp = nn.Sequential(
            nn.Linear(context_width, _CONTEXT_EMBEDDING_WIDTH),
            nn.SiLU(),
            nn.Linear(_CONTEXT_EMBEDDING_WIDTH, _CONTEXT_EMBEDDING_WIDTH),
            nn.SiLU(),
        )
        self.stem = create_conv(in_channels, widths[0], stem_kernel_size)
        self.encoder_blocks = nn.ModuleList(ResidualBlock(width) for width in widths)
        self.down = nn.ModuleList(_Downsample(fine, coarse) for fine, coarse in pairwise(widths))
        # The self-attention of the coarsest level, between the encoder and the decoder.
        self.self_attention = SelfAttention(widths[-1]) if attention_levels else nn.Identity()
        self.up = nn.ModuleList(create_conv(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.decoder_blocks = nn.ModuleList(ResidualBlock(width) for width in widths)
        coarsest_level = len(widths) - 1

        def create_extra_layers(cross_attention_level: int) -> nn.ModuleList:
            return nn.ModuleList(
                _ExtraLayers(
                    width,
                    block_count=depth - 1,
                    has_self_attention=coarsest_level - attention_levels < level < coarsest_level,
                    token_width=token_width if level == cross_attention_level else 0,
                )
                for level, width in enumerate(widths)
            )

        self.encoder_extras = create_extra_layers(cross_attention_level=coarsest_level)
        self.decoder_extras = create_extra_layers(cross_attention_level=coarsest_level - 1)

    def forward(self, images: torch.Tensor, context: torch.Tensor, tokens: Tokens | None = None) -> torch.Tensor:
        embedding = self.context_mlp(context)
        x = self.stem(images.contiguous(memory_format=torch.channels_last))
        level_count = len(self.encoder_blocks)
        skip_features = []
        for level in range(level_count):
            if level > 0:
                skip_features.append(x)
                x = self.down[level - 1](x)
            x = self.encoder_blocks[level](x, embedding)
            x = self.encoder_extras[level](x, embedding, tokens)
        x = self.self_attention(x)
        for level in reversed(range(level_count)):
            if level < level_count - 1:
                x = skip_features.pop() + upsample(self.up[level](x))
            x = self.decoder_blocks[level](x, embedding)
            x = self.decoder_extras[level](x, embedding, tokens)
        return x
