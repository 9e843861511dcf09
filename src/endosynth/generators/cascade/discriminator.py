"""A projected discriminator (Sauer et al., 2021): small trainable heads on frozen, pretrained features.

The early feature maps of a CNN capture texture. The tokens of a ViT capture structures such as folds, vessels and
highlights, as in StyleGAN-T (Sauer et al., 2023).
"""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval
from torch.nn.utils.parametrizations import spectral_norm

from endosynth.device_selection import cache_per_device
from endosynth.generators.cascade.settings import CNN_FEATURE_NETWORK, VIT_FEATURE_NETWORK, DiscriminatorSize
from endosynth.pretrained.hub import load_frozen_timm_model
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.training.device import get_device

DINO_WIDTH = 384
DINO_PATCH_SIZE = 16
_CNN_HEAD_STRIDES = ((2, 2), (2, 1), (1, 1))  # of each head's two convolutions, so that all end at stride 8


class DiscriminatorSpec(NamedTuple):
    dino_blocks: tuple[int, ...]  # the indices of the blocks whose outputs have a head
    cnn_head_width: int
    vit_head_width: int
    min_crop_size: int = 12  # in scene pixels; in a smaller crop the discriminator could not see a whole lesion
    semantic_map_count: int = 0  # this many of the last DINO feature maps also have a reconstruction loss


DISCRIMINATOR_SPECS: dict[DiscriminatorSize, DiscriminatorSpec] = {
    "small": DiscriminatorSpec(dino_blocks=(1, 3, 5), cnn_head_width=32, vit_head_width=96),
    "deep": DiscriminatorSpec(dino_blocks=(1, 3, 5, 8, 11), cnn_head_width=32, vit_head_width=96, semantic_map_count=3),
    "large": DiscriminatorSpec(
        dino_blocks=(1, 3, 5, 8, 11), cnn_head_width=64, vit_head_width=160, min_crop_size=32, semantic_map_count=3
    ),
}


@cache_per_device
def load_dino() -> Any:
    return load_frozen_timm_model(VIT_FEATURE_NETWORK, dynamic_img_size=True)


@cache_per_device
def _load_cnn_stages() -> nn.ModuleList:
    network = load_frozen_timm_model(CNN_FEATURE_NETWORK)
    _fold_batch_norms(network)
    first_stage = nn.Sequential(network.conv_stem, network.bn1, network.blocks[0])
    stages = nn.ModuleList([first_stage, *network.blocks[1:3]])
    return get_device().move_module(stages.requires_grad_(False))


def extract_cnn_features(images: torch.Tensor) -> list[torch.Tensor]:
    """Return feature maps at strides 2, 4 and 8 for images (n, 3, size, size) in 0..1."""
    x = normalize_imagenet(images).contiguous(memory_format=torch.channels_last)
    feature_maps = []
    for stage in _load_cnn_stages():
        x = stage(x)
        feature_maps.append(x)
    return feature_maps


def extract_vit_features(images: torch.Tensor, spec: DiscriminatorSpec) -> list[torch.Tensor]:
    """Return a feature map at stride 16 for each of `spec.dino_blocks`, for images (n, 3, size, size) in 0..1."""
    feature_maps = load_dino().forward_intermediates(
        normalize_imagenet(images), indices=list(spec.dino_blocks), stop_early=True, intermediates_only=True
    )
    return list(feature_maps)


class DiscriminatorHead(nn.Module):
    """Maps a feature map, encoded label maps and a context vector to logits (n, height, width).

    The input is standardized with the channel statistics of `real_features`.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        real_features: torch.Tensor,
        label_channel_count: int,
        context_width: int,
        *,
        width: int,
        kernel_size: int,
        strides: tuple[int, int],
    ) -> None:
        super().__init__()
        self.register_buffer("mean", real_features.float().mean((0, 2, 3), keepdim=True))
        self.register_buffer("std", real_features.float().std((0, 2, 3), keepdim=True) + 1e-3)
        in_channels = real_features.shape[1]
        self.conv1 = spectral_norm(nn.Conv2d(in_channels, width, kernel_size, strides[0], padding=kernel_size // 2))
        self.label_conv = nn.Conv2d(label_channel_count, width, 1)
        self.conv2 = spectral_norm(nn.Conv2d(width, width, 3, strides[1], padding=1))
        self.projection = nn.Linear(context_width, width)

    def forward(self, features: torch.Tensor, label_channels: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        x = self.conv1(((features - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        x = x + self.label_conv(F.interpolate(label_channels, x.shape[-2:])) * 0.3
        x = F.leaky_relu(self.conv2(F.leaky_relu(x, 0.2)), 0.2)
        return (x * self.projection(context)[..., None, None]).sum(1) * x.shape[1] ** -0.5


def create_discriminator_heads(
    real_images: torch.Tensor, spec: DiscriminatorSpec, label_channel_count: int, context_width: int
) -> nn.ModuleList:
    """Return a head for each map of `extract_cnn_features`, followed by one for each of `extract_vit_features`."""
    cnn_heads = [
        DiscriminatorHead(
            features, label_channel_count, context_width, width=spec.cnn_head_width, kernel_size=3, strides=strides
        )
        for features, strides in zip(extract_cnn_features(real_images), _CNN_HEAD_STRIDES, strict=True)
    ]
    vit_heads = [
        DiscriminatorHead(
            features, label_channel_count, context_width, width=spec.vit_head_width, kernel_size=1, strides=(1, 1)
        )
        for features in extract_vit_features(real_images, spec)
    ]
    return nn.ModuleList([*cnn_heads, *vit_heads])


def _fold_batch_norms(module: nn.Module) -> None:
    """Fuse each frozen batch norm into the preceding convolution, which speeds up the forward and backward pass."""
    previous_name = ""
    previous_child: nn.Module | None = None
    for name, child in list(module.named_children()):
        if isinstance(child, nn.BatchNorm2d) and isinstance(previous_child, nn.Conv2d):
            setattr(module, previous_name, fuse_conv_bn_eval(previous_child, child))
            setattr(module, name, child.get_submodule("act"))  # timm's batch norm includes the activation
        else:
            _fold_batch_norms(child)
        previous_name = name
        previous_child = child
