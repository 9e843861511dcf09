"""Loss weights that emphasize lesions, which cover few pixels but determine an image's label."""

import torch
from torch.nn import functional as F

_REFERENCE_AREA_FRACTION = 0.15  # a lesion that covers at least this fraction of the image gets an extra weight of 1
_MAX_EXTRA_WEIGHT = 8


def compute_lesion_emphasis(label_channels: torch.Tensor) -> torch.Tensor:
    """Return an extra weight (n, 1, h, w) for encoded label maps (n, channels, h, w), larger for smaller lesions.

    It is 0 farther than one pixel from the foreground.
    """
    foreground = label_channels[:, 1:].sum(1, keepdim=True)
    area_fractions = foreground.mean((1, 2, 3), keepdim=True)
    scale = (_REFERENCE_AREA_FRACTION / (area_fractions + 1e-4)).clamp(1, _MAX_EXTRA_WEIGHT)
    return F.max_pool2d(foreground, kernel_size=3, stride=1, padding=1) * scale
