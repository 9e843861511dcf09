"""The Inception-v3 network of FID (TensorFlow's graph of 2015-12-05), restructured for speed with equal outputs.

Batch normalization is folded into the convolutions, and the 1×1 convolutions that start a block's branches are fused
into one. A block's average pooling commutes with its 1×1 convolution and is moved after it, to pool fewer channels.
"""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from endosynth.errors import InputError
from endosynth.io.tensors import Tensors, load_tensors, select_prefix
from endosynth.pretrained.winograd import WinogradConvolution

INPUT_SIZE = 299
STANDARD_HASH = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"  # SHA-256 of the standard weights
STANDARD_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth"
)

_BATCH_NORM_EPSILON = 1e-3
_PER_IMAGE_BLOCK_COUNT = 4  # the leading blocks that a CPU runs on one image at a time


@dataclass(frozen=True)
class _BranchSpec:
    """The convolutions of one branch, by their names in the state dict."""

    entry: str | None  # the initial 1×1 convolution, which is fused with those of the other branches
    layers: Sequence[str] = ()  # applied in sequence
    parallel_layers: Sequence[str] = ()  # each applied to the output of `layers`; the results are concatenated


@dataclass(frozen=True)
class _BlockSpec:
    branches: Sequence[_BranchSpec]
    # In a "downsample" block, the pooling branch and the last layer of every other branch have stride 2.
    pooling: Literal["average", "max", "downsample"] = "average"


_BLOCK_A = _BlockSpec(
    [
        _BranchSpec("branch1x1"),
        _BranchSpec("branch5x5_1", ["branch5x5_2"]),
        _BranchSpec("branch3x3dbl_1", ["branch3x3dbl_2", "branch3x3dbl_3"]),
    ]
)
_BLOCK_B = _BlockSpec(
    [_BranchSpec(None, ["branch3x3"]), _BranchSpec("branch3x3dbl_1", ["branch3x3dbl_2", "branch3x3dbl_3"])],
    pooling="downsample",
)
_BLOCK_C = _BlockSpec(
    [
        _BranchSpec("branch1x1"),
        _BranchSpec("branch7x7_1", ["branch7x7_2", "branch7x7_3"]),
        _BranchSpec("branch7x7dbl_1", ["branch7x7dbl_2", "branch7x7dbl_3", "branch7x7dbl_4", "branch7x7dbl_5"]),
    ]
)
_BLOCK_D = _BlockSpec(
    [
        _BranchSpec("branch3x3_1", ["branch3x3_2"]),
        _BranchSpec("branch7x7x3_1", ["branch7x7x3_2", "branch7x7x3_3", "branch7x7x3_4"]),
    ],
    pooling="downsample",
)
_BLOCK_E = _BlockSpec(
    [
        _BranchSpec("branch1x1"),
        _BranchSpec("branch3x3_1", parallel_layers=["branch3x3_2a", "branch3x3_2b"]),
        _BranchSpec("branch3x3dbl_1", ["branch3x3dbl_2"], parallel_layers=["branch3x3dbl_3a", "branch3x3dbl_3b"]),
    ]
)
_BLOCK_SPECS = {
    **dict.fromkeys(["Mixed_5b", "Mixed_5c", "Mixed_5d"], _BLOCK_A),
    "Mixed_6a": _BLOCK_B,
    **dict.fromkeys(["Mixed_6b", "Mixed_6c", "Mixed_6d", "Mixed_6e"], _BLOCK_C),
    "Mixed_7a": _BLOCK_D,
    "Mixed_7b": _BLOCK_E,
    "Mixed_7c": _BlockSpec(_BLOCK_E.branches, pooling="max"),  # as in the published graph; the paper has an average
}


class Inception(nn.Module):
    """Built from a state dict in pytorch-fid's format. `winograd` selects convolutions that are faster on a CPU."""

    def __init__(self, state_dict: Tensors, winograd: bool) -> None:
        super().__init__()
        self.classifier = state_dict["fc.weight"].float()  # the Inception Score omits the bias
        self.stem = nn.Sequential(
            _build_convolution(state_dict, "Conv2d_1a_3x3", stride=2),
            _build_convolution(state_dict, "Conv2d_2a_3x3", padded=False),
            _build_convolution(state_dict, "Conv2d_2b_3x3", winograd=winograd),
            nn.MaxPool2d(3, 2),
            _build_convolution(state_dict, "Conv2d_3b_1x1"),
            _build_convolution(state_dict, "Conv2d_4a_3x3", padded=False, winograd=winograd),
            nn.MaxPool2d(3, 2),
        )
        self.blocks = nn.Sequential(
            *(_Block(select_prefix(name, state_dict), spec, winograd) for name, spec in _BLOCK_SPECS.items())
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Map `images` (n, 3, 299, 299) in [0, 255] to pooled features (n, 2048)."""
        images = (images.contiguous(memory_format=torch.channels_last) - 128) / 128
        # On a CPU, early blocks run one image at a time, so that their large activations fit in the processor cache.
        # Later blocks run batched, because their weights are larger than their activations.
        chunks = images.split(1 if images.is_cpu else len(images))
        early_blocks = self.blocks[:_PER_IMAGE_BLOCK_COUNT]
        features = torch.cat([early_blocks(self.stem(chunk)) for chunk in chunks])
        return self.blocks[_PER_IMAGE_BLOCK_COUNT:](features).mean((2, 3))


def download_standard_weights() -> Path:
    """Return the path of the standard weights in PyTorch's checkpoint cache, downloading them if necessary."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / STANDARD_URL.rpartition("/")[2]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(STANDARD_URL, str(path), STANDARD_HASH, progress=False)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"The standard Inception weights cannot be downloaded ({error}). Download {STANDARD_URL} on another "
                f"machine, and copy it to {path} or pass it as --encoder inception=FILE."
            ) from None
    return path


def load_inception(path: Path, *, winograd: bool) -> tuple[Inception, str]:
    """Return the network and the file's SHA-256.

    The standard file predates PyTorch's zip format, which `weights_only=True` requires. It is the only file that is
    unpickled without that restriction, and it is recognized by the full hash of the bytes that are loaded.
    """
    try:
        content = path.read_bytes()
        digest = hashlib.sha256(content).hexdigest()
        if path.suffix == ".safetensors":
            state_dict = load_tensors(path, migrate=False)
        else:
            state_dict = torch.load(io.BytesIO(content), "cpu", weights_only=digest != STANDARD_HASH)
        return Inception(state_dict, winograd), digest
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition(". ")[0]
        raise InputError(
            f"{path} cannot be read as the weights of FID's Inception network ({cause}). Replace it with a complete "
            f"copy of {STANDARD_URL}."
        ) from None


def resize_like_tensorflow(image: np.ndarray) -> torch.Tensor:
    """Resize a uint8 image (h, w, 3) to float (3, 299, 299) in [0, 255], as TensorFlow 1 does.

    The interpolation is bilinear, anchored at the top-left corner, and not antialiased.
    """
    pixels = torch.from_numpy(image)
    for length in image.shape[:2]:  # each pass resamples the first axis, and then swaps the first two
        coordinates = torch.arange(INPUT_SIZE) * torch.tensor(length / INPUT_SIZE)
        lower_indices = coordinates.long()
        upper_indices = (lower_indices + 1).clamp_max(length - 1)
        lower = pixels.index_select(0, lower_indices).float()
        upper = pixels.index_select(0, upper_indices).float()
        pixels = torch.lerp(lower, upper, (coordinates - lower_indices)[:, None, None]).transpose(0, 1)
    return pixels.permute(2, 0, 1)


class _Block(nn.Module):
    def __init__(self, state_dict: Tensors, spec: _BlockSpec, winograd: bool) -> None:
        super().__init__()
        self.spec = spec
        entry_names = [branch.entry for branch in spec.branches if branch.entry]
        if spec.pooling == "average":
            entry_names.append("branch_pool")
        weights, biases = zip(*(_fold_batch_norm(state_dict, name) for name in entry_names), strict=True)
        self.entry_widths = [len(bias) for bias in biases]
        self.fused_entry = _build_frozen_conv2d(torch.cat(weights), torch.cat(biases))
        last_stride = 2 if spec.pooling == "downsample" else 1
        self.branches = nn.ModuleList(
            _build_branch(state_dict, branch, last_stride, winograd) for branch in spec.branches
        )
        if spec.pooling == "max":
            self.max_pool_branch = nn.Sequential(nn.MaxPool2d(3, 1, 1), _build_convolution(state_dict, "branch_pool"))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        entry_outputs = iter(self.fused_entry(inputs).split(self.entry_widths, 1))
        outputs = [
            branch(next(entry_outputs).relu() if spec.entry else inputs)
            for branch, spec in zip(self.branches, self.spec.branches, strict=True)
        ]
        if self.spec.pooling == "downsample":
            outputs.append(F.max_pool2d(inputs, 3, 2))
        elif self.spec.pooling == "max":
            outputs.append(self.max_pool_branch(inputs))
        else:
            outputs.append(F.avg_pool2d(next(entry_outputs), 3, 1, 1, count_include_pad=False).relu_())
        # Concatenating in (n, h, w, channels) order keeps the result channels-last.
        return torch.cat([output.permute(0, 2, 3, 1) for output in outputs], 3).permute(0, 3, 1, 2)


class _ParallelConcat(nn.ModuleList):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(inputs) for layer in self], 1)


def _build_branch(state_dict: Tensors, spec: _BranchSpec, last_stride: int, winograd: bool) -> nn.Module:
    """Return the layers of a branch that follow its entry convolution."""
    branch = nn.Sequential()
    for name in spec.layers:
        stride = last_stride if name == spec.layers[-1] else 1
        branch.append(_build_convolution(state_dict, name, stride=stride, winograd=winograd))
    if spec.parallel_layers:
        layers = [_build_convolution(state_dict, name, winograd=winograd) for name in spec.parallel_layers]
        branch.append(_ParallelConcat(layers))
    return branch


def _build_convolution(
    state_dict: Tensors, name: str, *, stride: int = 1, padded: bool = True, winograd: bool = False
) -> nn.Module:
    """Return the convolution `name` with its batch normalization and ReLU. Strided convolutions are never padded."""
    weight, bias = _fold_batch_norm(state_dict, name)
    padding = (weight.shape[2] // 2, weight.shape[3] // 2) if padded and stride == 1 else (0, 0)
    if winograd and stride == 1:
        return WinogradConvolution(weight, bias, padding)
    return nn.Sequential(_build_frozen_conv2d(weight, bias, stride, padding), nn.ReLU(inplace=True))


def _fold_batch_norm(state_dict: Tensors, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weight and bias of one convolution that equals `name`'s convolution and batch normalization."""
    variance = state_dict[f"{name}.bn.running_var"].float()
    scale = state_dict[f"{name}.bn.weight"].float() * (variance + _BATCH_NORM_EPSILON).rsqrt()
    bias = state_dict[f"{name}.bn.bias"] - state_dict[f"{name}.bn.running_mean"] * scale
    return state_dict[f"{name}.conv.weight"] * scale[:, None, None, None], bias


def _build_frozen_conv2d(
    weight: torch.Tensor, bias: torch.Tensor, stride: int = 1, padding: tuple[int, int] = (0, 0)
) -> nn.Module:
    out_channels, in_channels, kernel_height, kernel_width = weight.shape
    layer = nn.Conv2d(in_channels, out_channels, (kernel_height, kernel_width), stride, padding, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer
