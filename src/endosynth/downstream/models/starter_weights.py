"""The bundled weights of `dinov2-middle`, which were trained only on images from `starter:gi` and its parent.

Each large matrix is stored as a low-rank difference from DINOv2's own.
"""

from pathlib import Path

import torch

from endosynth.downstream.models.middle_blocks import MiddleBlocksSegmenter
from endosynth.io.tensors import Tensors, load_tensors

STARTER_WEIGHTS_PATH = Path(__file__).parents[2] / "starter" / "segmenter" / "weights.safetensors"

_RANK = 64
_OUTPUT_LAYER = "head.fine.1"


def compress_weights(trained: MiddleBlocksSegmenter, initial: MiddleBlocksSegmenter) -> Tensors:
    """Return the tensors to store for `trained`, which was fine-tuned from the pretrained network `initial`."""
    initial_tensors = initial.state_dict()
    compressed = {}
    for name, tensor in trained.state_dict().items():
        if name.startswith("body.") and tensor.ndim == 2:
            left, singular_values, right = torch.linalg.svd(tensor - initial_tensors[name], full_matrices=False)
            compressed[f"{name}.left"] = (left * singular_values)[:, :_RANK].half()
            compressed[f"{name}.right"] = right[:_RANK].half()
        else:
            compressed[name] = tensor
    return compressed


def load_starter_weights(network: MiddleBlocksSegmenter, path: Path = STARTER_WEIGHTS_PATH) -> None:
    """Load the weights into a new, pretrained `network`. Each of its lesion classes starts as the polyp class."""
    stored = load_tensors(path)
    tensors = {}
    for name, tensor in network.state_dict().items():
        if name.startswith(_OUTPUT_LAYER):
            tensors[name] = stored[name][torch.arange(len(tensor)).clamp(max=1)]
        elif name in stored:
            tensors[name] = stored[name]
        else:
            tensors[name] = tensor + stored[f"{name}.left"].float() @ stored[f"{name}.right"].float()
    network.load_state_dict(tensors)
