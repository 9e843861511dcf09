"""Input normalization for pretrained image networks."""

from collections.abc import Mapping
from typing import Any

import torch

from endosynth.training.device import get_constant

_IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def normalize_images(images: torch.Tensor, config: Mapping[str, Any]) -> torch.Tensor:
    """Standardize `images` (n, 3, h, w) in [0, 1] by the "mean" and "std" of `config`, such as a `pretrained_cfg`."""
    statistics = get_constant((tuple(config["mean"]), tuple(config["std"])), images.device, images.dtype)
    mean, std = statistics[..., None, None]
    return (images - mean) / std


def normalize_imagenet(images: torch.Tensor) -> torch.Tensor:
    """Standardize `images` (n, 3, h, w) in [0, 1] by the ImageNet channel statistics."""
    return normalize_images(images, _IMAGENET_STATISTICS)
