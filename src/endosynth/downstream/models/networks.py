"""Pretrained networks for fine-tuning.

Each maps images (n, 3, h, w) in 0..1 to logits, and exposes its pretrained layers as `body`.
"""

__lazy_modules__ = ["segmentation_models_pytorch"]

import segmentation_models_pytorch as smp
import timm
import torch
from torch import nn

from endosynth.downstream.models.probes import SegmentationProbe, create_guide_images
from endosynth.pretrained.dinov2 import create_dinov2
from endosynth.pretrained.hub import get_timm_revision_options, guard_model_loading, load_timm_model
from endosynth.pretrained.normalization import normalize_imagenet, normalize_images

FROZEN_BLOCK_COUNT = 4


class TimmClassifier(nn.Module):
    """A timm encoder with a linear head, or with two hidden layers before the linear head."""

    def __init__(
        self, encoder: str, output_count: int, shape: tuple[int, int], *, two_layer_head: bool, pretrained: bool
    ) -> None:
        super().__init__()
        size_options = {"img_size": shape} if timm.get_pretrained_cfg(encoder).fixed_input_size else {}
        self.body = load_timm_model(encoder, pretrained, num_classes=0, **size_options)
        width = self.body.head_hidden_size
        if two_layer_head:
            self.head = nn.Sequential(
                nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, output_count)
            )
        else:
            self.head = nn.Sequential(nn.Linear(width, output_count))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(normalize_images(images, self.body.pretrained_cfg)))


class SmpSegmenter(nn.Module):
    """A decoder from segmentation_models.pytorch on any timm encoder."""

    def __init__(self, decoder: str, encoder: str, output_count: int, *, pretrained: bool) -> None:
        super().__init__()
        options = get_timm_revision_options(encoder) | ({"dynamic_img_size": True} if decoder == "dpt" else {})
        with guard_model_loading(f"timm/{encoder} with a {decoder} decoder"):
            self.model = smp.create_model(decoder, f"tu-{encoder}", pretrained or None, classes=output_count, **options)
        self.pretrained_config = timm.get_pretrained_cfg(encoder).to_dict()

    @property
    def body(self) -> nn.Module:
        return self.model.encoder

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(normalize_images(images, self.pretrained_config))


class Dinov2Segmenter(nn.Module):
    """DINOv2-small with the segmentation probe as its head. The first blocks are frozen, to save their backward pass.

    In evaluation mode, the logits are averaged with those of the image rotated by 180° (test-time augmentation).
    """

    def __init__(self, output_count: int, shape: tuple[int, int], *, pretrained: bool) -> None:
        super().__init__()
        self.body = create_dinov2(shape, pretrained=pretrained).requires_grad_(False)
        self.body.blocks[FROZEN_BLOCK_COUNT:].requires_grad_(True)
        self.head = SegmentationProbe(output_count)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits = self._compute_logits(images)
        if self.training:
            return logits
        return (logits + self._compute_logits(images.flip(2, 3)).flip(2, 3)) / 2

    def _compute_logits(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(create_guide_images(images), self.body.forward_features(normalize_imagenet(images)))
