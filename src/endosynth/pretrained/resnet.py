"""Inference with the first three stages of ResNet-18. Importing timm takes longer than embedding 300 frames."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from endosynth.io.tensors import Tensors, select_prefix
from endosynth.pretrained.hub import RESNET18, load_hub_tensors

_BATCH_NORM_EPSILON = 1e-5


class _FusedConvolution(nn.Module):
    """A convolution with the following batch normalization folded into its weights."""

    def __init__(self, tensors: Tensors, convolution_name: str, norm_name: str, stride: int) -> None:
        super().__init__()
        norm = select_prefix(norm_name, tensors)
        self.stride = stride
        self.weight, self.bias = fuse_conv_bn_weights(
            conv_w=tensors[f"{convolution_name}.weight"],
            conv_b=None,
            bn_rm=norm["running_mean"],
            bn_rv=norm["running_var"],
            bn_eps=_BATCH_NORM_EPSILON,
            bn_w=norm["weight"],
            bn_b=norm["bias"],
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return F.conv2d(features, self.weight, self.bias, self.stride, padding=self.weight.shape[-1] // 2)


class _ResidualBlock(nn.Module):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        downsamples = "downsample.0.weight" in tensors
        self.first = _FusedConvolution(tensors, "conv1", "bn1", stride=2 if downsamples else 1)
        self.second = _FusedConvolution(tensors, "conv2", "bn2", stride=1)
        self.shortcut = _FusedConvolution(tensors, "downsample.0", "downsample.1", 2) if downsamples else nn.Identity()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(features).relu_()).add_(self.shortcut(features)).relu_()


class FrozenResNet(nn.Module):
    """Maps ImageNet-normalized images (n, 3, h, w) to the feature maps of `layer2` and `layer3`."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self.stem = _FusedConvolution(tensors, "conv1", "bn1", stride=2)
        self.layers = nn.ModuleList(
            nn.Sequential(*(_ResidualBlock(select_prefix(f"layer{layer}.{block}", tensors)) for block in range(2)))
            for layer in (1, 2, 3)
        )

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        feature_maps = [F.max_pool2d(self.stem(images), 3, stride=2, padding=1).relu_()]
        for layer in self.layers:
            feature_maps.append(layer(feature_maps[-1]))
        return feature_maps[-2:]


def load_frozen_resnet() -> FrozenResNet:
    """Return the network on the CPU, with the weights that timm loads for `RESNET18`."""
    return FrozenResNet(load_hub_tensors(f"timm/{RESNET18}")).eval()
