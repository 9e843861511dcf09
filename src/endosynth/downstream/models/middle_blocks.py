"""A segmenter that fine-tunes three middle blocks of DINOv2, on the cached output of the blocks before them.

The last blocks are omitted: they discard the edges and the texture that a mask depends on. With few frames, this is as
accurate as fine-tuning the whole network, and a step takes a fraction of the time.
"""

import torch
from torch import nn

from endosynth.downstream.models.probes import SegmentationProbe
from endosynth.pretrained.dinov2 import DINOV2_PATCH_SIZE, DINOV2_WIDTH, create_dinov2

CACHED_BLOCK_COUNT = 6
_TRAINED_BLOCK_COUNT = 3


class MiddleBlocksSegmenter(nn.Module):
    def __init__(self, output_count: int, *, pretrained: bool) -> None:
        super().__init__()
        shape = (DINOV2_PATCH_SIZE, DINOV2_PATCH_SIZE)  # the blocks do not depend on it
        blocks = create_dinov2(shape, pretrained=pretrained).blocks[CACHED_BLOCK_COUNT:]
        self.body = nn.Sequential(*blocks[:_TRAINED_BLOCK_COUNT], nn.LayerNorm(DINOV2_WIDTH))
        self.head = SegmentationProbe(output_count)

    def forward(self, guide_images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(guide_images, self.body(tokens))
