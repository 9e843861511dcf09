"""A small transformer on the tokens of several layers of a frozen DINOv2.

The middle layers keep the texture and the edges that the last one discards. All tokens are cached, so a step costs a
small fraction of a fine-tuning step, and training converges on a CPU.
"""

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.downstream.detection.networks import DetectionProbe
from endosynth.downstream.models.middle_blocks import CACHED_BLOCK_COUNT
from endosynth.downstream.models.probes import ClassificationProbe, SegmentationProbe
from endosynth.pretrained.dinov2 import DINOV2_WIDTH

TOKEN_LAYERS = (CACHED_BLOCK_COUNT, 8, 10, 12)  # the blocks whose outputs are concatenated, counting from 1
TRUNK_WIDTH = 128
_TRUNK_DEPTH = 2
_DROPOUT_RATE = 0.1


class _ChannelDropout(nn.Module):
    """Drops the same channels in all tokens of an image. A mask per token would take a sixth of a CPU's step time."""

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return tokens
        return tokens * F.dropout(torch.ones_like(tokens[:, :1]), _DROPOUT_RATE)


class MultilayerTrunk(nn.Sequential):
    """Maps tokens (n, 1 + patches, len(TOKEN_LAYERS) × DINOV2_WIDTH) to (n, 1 + patches, TRUNK_WIDTH)."""

    def __init__(self) -> None:
        blocks = [
            nn.TransformerEncoderLayer(TRUNK_WIDTH, 4, 2 * TRUNK_WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(_TRUNK_DEPTH)
        ]
        super().__init__(_ChannelDropout(), nn.Linear(len(TOKEN_LAYERS) * DINOV2_WIDTH, TRUNK_WIDTH), *blocks)


class MultilayerNetwork(nn.Module):
    """The trunk, followed by the head of a segmentation probe or of a classification probe."""

    def __init__(self, output_count: int, *, predicts_masks: bool) -> None:
        super().__init__()
        self.trunk = MultilayerTrunk()
        head_class = SegmentationProbe if predicts_masks else ClassificationProbe
        self.head = head_class(output_count, TRUNK_WIDTH)

    def forward(self, guide_images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(guide_images, self.trunk(_normalize_layers(tokens)))


class MultilayerBlockClassifier(MultilayerNetwork):
    """A classifier that passes the first of `TOKEN_LAYERS` through frozen `blocks`, which were trained on lesions."""

    def __init__(self, output_count: int, blocks: nn.Module) -> None:
        super().__init__(output_count, predicts_masks=False)
        self.blocks = blocks.requires_grad_(False)

    def forward(self, guide_images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        lesion_tokens = self.blocks(tokens[..., :DINOV2_WIDTH]).to(tokens.dtype)
        return super().forward(guide_images, torch.cat([lesion_tokens, tokens[..., DINOV2_WIDTH:]], 2))


class MultilayerDetector(DetectionProbe):
    """The detection head on the tokens of all `TOKEN_LAYERS`, without the trunk."""

    def __init__(self, output_count: int) -> None:
        super().__init__(output_count, len(TOKEN_LAYERS) * DINOV2_WIDTH)

    def forward(self, guide_images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return super().forward(guide_images, _normalize_layers(tokens))


def _normalize_layers(tokens: torch.Tensor) -> torch.Tensor:
    """Normalize each layer's part of the concatenated `tokens`, because their scales differ."""
    return F.layer_norm(tokens.unflatten(2, (len(TOKEN_LAYERS), DINOV2_WIDTH)), (DINOV2_WIDTH,)).flatten(2)
