"""The denoising networks and their inputs: a U-Net for pixels and a transformer for embeddings."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.diffusion.settings import PixelStageSettings, PriorSettings
from endosynth.generators.nn.unet import NOISE_EMBEDDING_WIDTH, Tokens, UNet, create_conv, embed_noise_level
from endosynth.training.device import move_tensor

EMBEDDING_SCALE = 4.0  # the norm of an embedding inside a condition vector, whose class entries are 0 or 1
_PROJECTED_TOKEN_WIDTH = 64
_PRIOR_SEQUENCE_LENGTH = 4


@dataclass(frozen=True)
class Conditioning:
    """A network's conditioning inputs. Classifier-free guidance drops `vector`, `tokens` and `conditional_mean`."""

    vector: torch.Tensor  # (n, vector_width); all zeros means unconditional
    tokens: Tokens | None = None  # for cross-attention
    conditional_mean: torch.Tensor | None = None  # (n, 3, size, size): the mean image predicted from `vector`
    augmentation_labels: torch.Tensor | None = None  # (n, any): the flips and the input noise that were applied
    spatial_channels: torch.Tensor | None = None  # (n, any, size, size): concatenated to the noisy image

    def drop_conditions(self, keep: torch.Tensor) -> Self:
        """Return a copy that is unconditional wherever `keep`, bool (n) or (1), is False."""
        keep = move_tensor(keep, self.vector.device)[:, None]
        tokens = None if self.tokens is None else Tokens(self.tokens.embeddings, self.tokens.mask & keep)
        conditional_mean = None if self.conditional_mean is None else self.conditional_mean * keep[..., None, None]
        return replace(self, vector=self.vector * keep, tokens=tokens, conditional_mean=conditional_mean)


class PixelNetwork(nn.Module):
    """A U-Net on pixel-unshuffled images.

    `in_channels` includes the spatial channels and the conditional mean. `context_width` covers the condition vector
    and the augmentation labels. `token_width` = 0 disables cross-attention.
    """

    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        context_width: int,
        token_width: int,
        settings: PixelStageSettings,
    ) -> None:
        super().__init__()
        self.patch_size = settings.patch_size
        self.token_projection = None
        if token_width:
            self.token_projection = nn.Sequential(
                nn.Linear(token_width, _PROJECTED_TOKEN_WIDTH), nn.LayerNorm(_PROJECTED_TOKEN_WIDTH)
            )
        self.body = UNet(
            in_channels * self.patch_size**2,
            NOISE_EMBEDDING_WIDTH + context_width,
            settings.widths,
            depth=settings.depth,
            attention_levels=settings.attention_levels,
            token_width=_PROJECTED_TOKEN_WIDTH if token_width else 0,
            stem_kernel_size=3 if self.patch_size == 1 else 1,
        )
        self.head = create_conv(settings.widths[0], out_channels * self.patch_size**2, zero_init=True)

    def forward(self, x: torch.Tensor, noise_level: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        assert conditioning.spatial_channels is not None and conditioning.augmentation_labels is not None
        tokens = None
        if conditioning.tokens is not None and self.token_projection is not None:
            tokens = Tokens(self.token_projection(conditioning.tokens.embeddings), conditioning.tokens.mask)
        channels = [x, conditioning.spatial_channels]
        if conditioning.conditional_mean is not None:
            channels.append(conditioning.conditional_mean * 3)
        patches = F.pixel_unshuffle(torch.cat(channels, 1), self.patch_size)
        context = torch.cat([embed_noise_level(noise_level), conditioning.augmentation_labels, conditioning.vector], 1)
        features = self.body(patches, context, tokens)
        return F.pixel_shuffle(self.head(F.silu(features)), self.patch_size)


class PriorNetwork(nn.Module):
    """The causal transformer of Ramesh et al. (2022), section 2.2.

    Its four tokens are the condition vector, the noise level, the noisy embedding, and a learned query whose output
    is the prediction.
    """

    def __init__(self, embedding_width: int, vector_width: int, settings: PriorSettings) -> None:
        super().__init__()
        width = settings.width
        self.input_projections = nn.ModuleList(
            nn.Linear(input_width, width) for input_width in (vector_width, NOISE_EMBEDDING_WIDTH, embedding_width)
        )
        self.position_embedding = nn.Parameter(torch.randn(_PRIOR_SEQUENCE_LENGTH, width) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                d_model=width,
                nhead=max(1, width // 64),
                dim_feedforward=4 * width,
                dropout=0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(settings.depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, embedding_width))

    def forward(self, x: torch.Tensor, noise_level: torch.Tensor, conditioning: Conditioning) -> torch.Tensor:
        inputs = (conditioning.vector, embed_noise_level(noise_level), x)
        tokens = [projection(value) for projection, value in zip(self.input_projections, inputs, strict=True)]
        # The query token is zero, so it consists of its position embedding alone.
        sequence = F.pad(torch.stack(tokens, 1), (0, 0, 0, 1)) + self.position_embedding
        length = _PRIOR_SEQUENCE_LENGTH
        causal_mask = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            sequence = layer(sequence, causal_mask, is_causal=True)
        return self.head(sequence[:, -1])


class EmbeddingNormalizer(nn.Module):
    """Subtracts the training set's mean embedding and normalizes to unit length.

    Without centering, the embeddings of prompts that share most words, or of images of one organ, barely differ.
    """

    mean: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def calibrate(self, embeddings: torch.Tensor) -> None:
        self.mean = embeddings.mean(0)

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return F.normalize(embeddings - self.mean, dim=1, eps=0.01)
