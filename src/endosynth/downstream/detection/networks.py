"""Detectors on DINOv2. Their output is the dense map of `dense_maps`, with two cells per patch along each axis."""

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.downstream.detection.dense_maps import BOX_CHANNEL_COUNT
from endosynth.downstream.models.networks import FROZEN_BLOCK_COUNT
from endosynth.downstream.models.probes import GUIDE_PIXELS_PER_PATCH, create_conv_block
from endosynth.pretrained.dinov2 import DINOV2_PATCH_SIZE, DINOV2_WIDTH, create_dinov2
from endosynth.pretrained.normalization import normalize_imagenet

_CELLS_PER_PATCH = 2
_WIDTH = 96
_CONTEXT_WIDTH = 64


class DetectionHead(nn.Module):
    """Maps patch tokens to a dense map. A branch at half the resolution sees enough context for large boxes."""

    def __init__(self, output_count: int, token_width: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(0.1)
        self.projection = create_conv_block(token_width, _WIDTH, 1)
        self.context = nn.Sequential(
            nn.AvgPool2d(2, ceil_mode=True),
            create_conv_block(_WIDTH, _CONTEXT_WIDTH, 3),
            create_conv_block(_CONTEXT_WIDTH, _WIDTH, 3),
        )
        self.fusion = create_conv_block(_WIDTH, _WIDTH, 3)
        self.boxes = nn.Conv2d(_WIDTH, BOX_CHANNEL_COUNT * _CELLS_PER_PATCH**2, 1)
        self.classifier = nn.Conv2d(_WIDTH, output_count - BOX_CHANNEL_COUNT, 1)
        for layer in (self.boxes, self.classifier):
            nn.init.normal_(layer.weight, std=0.01)

    def forward(self, tokens: torch.Tensor, grid_height: int) -> torch.Tensor:
        patches = tokens[:, 1:].unflatten(1, (grid_height, -1)).permute(0, 3, 1, 2)
        projected = self.projection(self.dropout(patches))
        context = F.interpolate(self.context(projected), projected.shape[-2:], mode="bilinear")
        features = self.fusion(projected + context)
        boxes = F.pixel_shuffle(self.boxes(features), _CELLS_PER_PATCH)
        class_logits = F.interpolate(self.classifier(features + projected), boxes.shape[-2:], mode="bilinear")
        return torch.cat([boxes, class_logits], 1)


class DetectionProbe(nn.Module):
    """The head on frozen tokens (n, 1 + patches, token_width). The guide images give only the shape of their grid."""

    def __init__(self, output_count: int, token_width: int = DINOV2_WIDTH) -> None:
        super().__init__()
        self.head = DetectionHead(output_count, token_width)

    def forward(self, guide_images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(tokens, guide_images.shape[-2] // GUIDE_PIXELS_PER_PATCH)


class Dinov2Detector(nn.Module):
    """DINOv2-small with the head, for fine-tuning. The first blocks are frozen, to save their backward pass."""

    def __init__(self, output_count: int, shape: tuple[int, int], *, pretrained: bool) -> None:
        super().__init__()
        self.body = create_dinov2(shape, pretrained=pretrained).requires_grad_(False)
        self.body.blocks[FROZEN_BLOCK_COUNT:].requires_grad_(True)
        self.head = DetectionHead(output_count, DINOV2_WIDTH)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.body.forward_features(normalize_imagenet(images))
        return self.head(tokens, images.shape[-2] // DINOV2_PATCH_SIZE)
