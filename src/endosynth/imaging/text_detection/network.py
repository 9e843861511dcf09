"""A small network that segments burned-in text. `benchmarks/prepare_text_training.py` trains its weights.

Thresholds and shape heuristics cannot distinguish overlay text from specular highlights, serrated jaws and print on
instruments.
"""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from endosynth.io.tensors import load_tensors

WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
OUTPUT_STRIDE = 4
_SIZE_MULTIPLE = 16
# A lookup table that compresses differences from the local mean, so that faint and opaque strokes look similar.
_DIFFERENCES = np.arange(-128, 128)
_CONTRAST_TABLE = np.rint(128 + 127 * _DIFFERENCES / (np.abs(_DIFFERENCES) + 12)).astype(np.uint8)


def _create_conv_block(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    kernel_size = 4 if stride == 2 else 3  # an even kernel keeps the downsampled grid centered on the input
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride=stride, padding=dilation, dilation=dilation, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class TextDetectionNetwork(nn.Module):
    """An encoder-decoder whose stages `strokes`, `letters` and `words` have strides of 4, 8 and 16."""

    def __init__(self) -> None:
        super().__init__()
        self.strokes = nn.Sequential(_create_conv_block(4, 16, stride=2), _create_conv_block(16, 24, stride=2))
        self.letters = nn.Sequential(_create_conv_block(24, 32, stride=2), _create_conv_block(32, 32))
        self.words = nn.Sequential(
            _create_conv_block(32, 48, stride=2), _create_conv_block(48, 64), _create_conv_block(64, 32, dilation=2)
        )
        self.head = nn.Sequential(_create_conv_block(32, 24), nn.Conv2d(24, 4, 1), nn.PixelShuffle(2))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map the (n, 4, h, w) result of `create_network_input` to logits (n, 1, h / 4, w / 4)."""
        letter_features = self.letters(self.strokes(inputs))
        word_features = self.words(letter_features)
        return self.head(letter_features + F.interpolate(word_features, scale_factor=2))


def create_network_input(image: np.ndarray) -> torch.Tensor:
    """Map a uint8 (height, width, 3) image to its colors and local contrast, as (1, 4, h, w) in [-0.5, 0.5].

    The image is padded at the bottom and right, so that h and w are multiples of 16.
    """
    height, width = image.shape[:2]
    padded = cv2.copyMakeBorder(image, 0, -height % _SIZE_MULTIPLE, 0, -width % _SIZE_MULTIPLE, cv2.BORDER_CONSTANT)
    gray = cv2.cvtColor(padded, cv2.COLOR_RGB2GRAY)
    difference = cv2.addWeighted(gray, 1, cv2.blur(gray, (5, 5)), -1, 128)
    channels = cv2.cvtColor(padded, cv2.COLOR_RGB2RGBA)
    channels[..., 3] = cv2.LUT(difference, _CONTRAST_TABLE)
    return torch.from_numpy(channels)[None].permute(0, 3, 1, 2).float().mul_(1 / 255).sub_(0.5)


@cache
def _load_network() -> nn.Module:
    """Load the bundled weights and fold each batch normalization into its convolution."""
    network = TextDetectionNetwork()
    network.load_state_dict(load_tensors(WEIGHTS_PATH, migrate=False))
    network.eval()
    for block in list(network.modules()):
        if isinstance(block, nn.Sequential) and isinstance(block[1], nn.BatchNorm2d):
            block[0] = fuse_conv_bn_eval(block[0], block[1])  # type: ignore[type-var]
            del block[1]
    return network.to(memory_format=torch.channels_last)


@torch.no_grad()
def predict_text_probability(image: np.ndarray) -> np.ndarray:
    """Map a uint8 (height, width, 3) image to float32 (height, width) text probabilities.

    The network always runs on the CPU, so that the cleaned frames do not depend on the accelerator.
    """
    height, width = image.shape[:2]
    probability = _load_network()(create_network_input(image)).sigmoid()[0, 0].numpy()
    return cv2.resize(probability, None, fx=OUTPUT_STRIDE, fy=OUTPUT_STRIDE)[:height, :width]
