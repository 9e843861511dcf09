"""DINOv2-small with 8-bit matrix products, for the audit and for training views on a CPU that has no bfloat16."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional as F

from endosynth.io.tensors import Tensors, select_prefix
from endosynth.pretrained.dinov2 import (
    DINOV2_PATCH_SIZE,
    DINOV2_WEIGHTS,
    DINOV2_WIDTH,
    concatenate_block_outputs,
    resize_position_embeddings,
)
from endosynth.pretrained.hub import load_hub_tensors
from endosynth.pretrained.int8_linear import Int8Linear
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.training.rng import create_rng

_BLOCK_COUNT = 12
_HEAD_COUNT = 6
_NORM_EPSILON = 1e-6
_POSITION_GRID_SIZE = (37, 37)
_MIN_GELU_OUTPUT = -0.17
_CALIBRATION_IMAGE_COUNT = 2
_CALIBRATION_IMAGE_SIZE = 224
_CALIBRATION_COLOR = (0.6, 0.35, 0.3)

type _Linear = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class _RecordingLinear:
    """A float32 layer that keeps its last inputs, to calibrate its 8-bit version."""

    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        self.inputs = inputs
        return F.linear(inputs, self.weight, self.bias)

    def quantize(self, min_input: float | None = None) -> Int8Linear:
        return Int8Linear(self.weight, self.bias, self.inputs, min_input)


@dataclass(frozen=True)
class _Block:
    """A transformer block whose linear layers include the adjacent layer normalization's affine map or layer scale."""

    qkv: _Linear
    projection: _Linear
    expansion: _Linear
    reduction: _Linear

    def __call__(self, tokens: torch.Tensor, *, class_token_only: bool = False) -> torch.Tensor:
        """Map `tokens` (n, token_count, 384) to the same shape, or to (n, 1, 384) with `class_token_only`."""
        qkv = self.qkv(_normalize_tokens(tokens)).view(*tokens.shape[:2], 3, _HEAD_COUNT, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).contiguous()
        if class_token_only:
            query = query[:, :, :1]
            tokens = tokens[:, :1]
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(-1, DINOV2_WIDTH)
        tokens = self.projection(attended).view_as(tokens).add_(tokens)
        hidden = torch.ops.aten.gelu_(self.expansion(_normalize_tokens(tokens)))
        return self.reduction(hidden).view_as(tokens).add_(tokens)


class Int8Dinov2:
    """Its tokens have a cosine similarity of about 0.997 to those of the float32 network."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("blocks.")}
        self.blocks: list[_Block] = []
        tokens = self._embed_patches(_create_calibration_images())
        for index in range(_BLOCK_COUNT):
            block_tensors = select_prefix(f"blocks.{index}", tensors)
            qkv = _fuse_norm(block_tensors, "norm1", "attn.qkv")
            projection = _fuse_layer_scale(block_tensors, "attn.proj", "ls1")
            expansion = _fuse_norm(block_tensors, "norm2", "mlp.fc1")
            reduction = _fuse_layer_scale(block_tensors, "mlp.fc2", "ls2")
            tokens = _Block(qkv, projection, expansion, reduction)(tokens)
            self.blocks.append(
                _Block(
                    qkv.quantize(), projection.quantize(), expansion.quantize(), reduction.quantize(_MIN_GELU_OUTPUT)
                )
            )

    def extract_tokens(self, images: torch.Tensor, *, class_token_only: bool = False) -> torch.Tensor:
        """Map `images` (n, 3, h, w) in [0, 1] to tokens (n, 1 + patch_count, 384), or to the first one (n, 1, 384)."""
        tokens = self._embed_patches(images)
        for block in self.blocks[:-1]:
            tokens = block(tokens)
        tokens = self.blocks[-1](tokens, class_token_only=class_token_only)
        norm = select_prefix("norm", self.tensors)
        return F.layer_norm(tokens, (DINOV2_WIDTH,), norm["weight"], norm["bias"], _NORM_EPSILON)

    def extract_layers(self, images: torch.Tensor, layers: Sequence[int]) -> torch.Tensor:
        """Approximate `extract_dinov2_tokens` for at least one of `layers`."""
        return concatenate_block_outputs(self.blocks, self._embed_patches(images), layers)

    def _embed_patches(self, images: torch.Tensor) -> torch.Tensor:
        projection = select_prefix("patch_embed.proj", self.tensors)
        patches = F.conv2d(normalize_imagenet(images), projection["weight"], projection["bias"], DINOV2_PATCH_SIZE)
        tokens = torch.cat([self.tensors["cls_token"].expand(len(images), -1, -1), patches.flatten(2).mT], 1)
        return tokens + resize_position_embeddings(self.tensors["pos_embed"], _POSITION_GRID_SIZE, images)


def extract_int8_tokens(images: torch.Tensor, *, class_token_only: bool = False) -> torch.Tensor:
    """Call `Int8Dinov2.extract_tokens` of the shared network, which is quantized on first use."""
    return _load_network().extract_tokens(images, class_token_only=class_token_only)


def extract_int8_layers(images: torch.Tensor, layers: Sequence[int]) -> torch.Tensor:
    """Call `Int8Dinov2.extract_layers` of the shared network."""
    return _load_network().extract_layers(images, layers)


@cache
def _load_network() -> Int8Dinov2:
    return Int8Dinov2(load_hub_tensors(DINOV2_WEIGHTS))


def _normalize_tokens(tokens: torch.Tensor) -> torch.Tensor:
    """Return the layer normalization (rows, 384) of `tokens`, without the affine map."""
    return F.layer_norm(tokens, (DINOV2_WIDTH,), eps=_NORM_EPSILON).flatten(0, 1)


def _fuse_norm(tensors: Tensors, norm_name: str, linear_name: str) -> _RecordingLinear:
    norm = select_prefix(norm_name, tensors)
    linear = select_prefix(linear_name, tensors)
    return _RecordingLinear(linear["weight"] * norm["weight"], linear["bias"] + linear["weight"] @ norm["bias"])


def _fuse_layer_scale(tensors: Tensors, linear_name: str, scale_name: str) -> _RecordingLinear:
    linear = select_prefix(linear_name, tensors)
    scale = tensors[f"{scale_name}.gamma"]
    return _RecordingLinear(linear["weight"] * scale[:, None], linear["bias"] * scale)


def _create_calibration_images() -> torch.Tensor:
    """Return letterboxed images (n, 3, 224, 224) of reddish multi-scale noise, so that no frame affects the network."""
    rng = create_rng(0, "int8 calibration")
    images = torch.tensor(_CALIBRATION_COLOR)[:, None, None]
    for size in (2, 4, 8, 16, 32, 64, 128):
        brightness = torch.randn(_CALIBRATION_IMAGE_COUNT, 1, size, size, generator=rng)
        color = torch.randn(_CALIBRATION_IMAGE_COUNT, 3, size, size, generator=rng)
        octave = F.interpolate(brightness + color / 2, _CALIBRATION_IMAGE_SIZE, mode="bicubic")
        images = images + octave * size**-0.4 / 4
    images[:, :, :DINOV2_PATCH_SIZE] = 0
    return images.clamp_(0, 1)
