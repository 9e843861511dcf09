"""Small heads on DINOv2 tokens. Each maps guide images and tokens (n, 1 + patches, width) to logits."""

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.pretrained.dinov2 import DINOV2_PATCH_SIZE, DINOV2_WIDTH

GUIDE_PIXELS_PER_PATCH = 4  # along each axis, in a segmentation probe's guide image and in its output


def create_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )


def create_guide_images(images: torch.Tensor) -> torch.Tensor:
    """Downsample images (n, 3, h, w) in 0..1 to GUIDE_PIXELS_PER_PATCH pixels per DINOv2 patch."""
    shape = [size // DINOV2_PATCH_SIZE * GUIDE_PIXELS_PER_PATCH for size in images.shape[-2:]]
    return F.interpolate(images, shape, mode="bilinear", antialias=True)


class SegmentationProbe(nn.Module):
    """Upsamples the patch tokens, which carry the semantics, and takes the edges from a low-resolution guide image."""

    def __init__(self, class_count: int, token_width: int = DINOV2_WIDTH) -> None:
        super().__init__()
        self.coarse = nn.Sequential(
            create_conv_block(token_width, 64, 1), create_conv_block(64, 64, 3), create_conv_block(64, 48, 3)
        )
        self.subpixel = nn.Conv2d(48, 16 * 4, 1)
        self.guide = nn.Conv2d(3, 16, 3, padding=1)
        self.fine = nn.Sequential(nn.ReLU(), nn.Conv2d(16, class_count, 3, padding=1))

    def forward(self, guide_images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        grid_height = guide_images.shape[-2] // GUIDE_PIXELS_PER_PATCH
        patches = tokens[:, 1:].unflatten(1, (grid_height, -1)).permute(0, 3, 1, 2)
        features = F.pixel_shuffle(self.subpixel(self.coarse(patches)), 2)
        features = F.interpolate(features, guide_images.shape[-2:], mode="bilinear")
        return self.fine(features + self.guide(guide_images * 4 - 2))


class ClassificationProbe(nn.Module):
    """Classifies the class token with the mean-pooled and max-pooled patches. Max pooling detects small lesions."""

    def __init__(self, class_count: int, token_width: int = DINOV2_WIDTH) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.Linear(token_width, 96), nn.ReLU())
        self.classifier = nn.Linear(3 * 96, class_count)

    def forward(self, guide_images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        features = self.projection(tokens * 0.4)
        return self.classifier(torch.cat([features[:, 0], features[:, 1:].mean(1), features[:, 1:].amax(1)], 1))
