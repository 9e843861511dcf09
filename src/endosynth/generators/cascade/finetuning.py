"""Adapting the weights of a trained `cascade` to a model with another size, other classes or other conditioning."""

import torch

from endosynth.errors import InputError
from endosynth.generators.base import Generator
from endosynth.generators.cascade.scene import SceneModel
from endosynth.generators.conditioning.class_matching import (
    find_parent_channel,
    find_parent_class,
    get_lesion_class,
    get_normal_class,
)
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.io.tensors import Tensors
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH

_MIN_BRIGHTNESS = 0.02  # of a color channel in 0..2, so that a ratio of two is finite


def adapt_state_dict(state_dict: Tensors, conditioning: ConditioningSpec, parent: Generator) -> Tensors:
    """Return the tensors of `parent` in the shapes of `state_dict`, which is that of a model with `conditioning`.

    Only two kinds of layer depend on the conditioning: the label channels are the last inputs of a U-Net's stem, and
    the condition vector is the last input of its context MLP.
    """
    channel_map = _map_label_channels(conditioning, parent.conditioning)
    vector_map = _map_condition_vector(conditioning, parent)
    parent_state_dict = parent.state_dict()
    adapted = {}
    for name, tensor in state_dict.items():
        parent_tensor = parent_state_dict[name].cpu()
        if name == "scene.variance":  # its shape depends on the size, and it is recomputed from the data
            parent_tensor = tensor
        elif name.endswith("stem.weight"):
            parent_tensor = _remap_last_inputs(parent_tensor, channel_map)
        elif name.endswith("context_mlp.0.weight") and ".guide." not in name:
            parent_tensor = _remap_last_inputs(parent_tensor, vector_map)
        if parent_tensor.shape != tensor.shape:
            raise InputError("The parent model's networks have different widths. Keep its `widths`.")
        adapted[name] = parent_tensor
    return adapted


def copy_scene_colors(source: SceneModel, target: SceneModel) -> None:
    """Scale each color channel of the scenes that `target` samples, so that they have the mean color of `source`."""
    gains = (source.mean + 1).clamp_min(_MIN_BRIGHTNESS) / (target.mean + 1).clamp_min(_MIN_BRIGHTNESS)
    target.whitening = target.whitening / gains.flatten()
    target.mean = source.mean


def _map_label_channels(conditioning: ConditioningSpec, parent: ConditioningSpec) -> torch.Tensor:
    """Return the parent's label channels for each channel. A new class starts as its first foreground class."""
    class_channels = [find_parent_channel(name, parent) or 1 for name in conditioning.label_map_classes[1:]]
    # The extra row is all zeros, for a parent without a foreground class.
    return torch.eye(parent.channel_count + 1, parent.channel_count)[[0, *class_channels]]


def _map_condition_vector(conditioning: ConditioningSpec, parent: Generator) -> torch.Tensor:
    """Return the parent's condition vector for each entry of the new one, as (vector width, parent's vector width).

    A new class starts as the parent's lesion class. Data without classes starts as that class too if it has masks or
    boxes, and otherwise as the normal class. Without prompts, a class also stands for the parent's prompts of it.
    """
    parent_conditioning = parent.conditioning
    lesion_class = get_lesion_class(parent_conditioning)

    def encode_class(name: str | None) -> torch.Tensor:
        embedding = torch.zeros(SENTENCE_WIDTH)
        if not conditioning.text_conditioned:
            embeddings = parent.mean_prompt_embeddings
            embedding = embeddings.get(name, embeddings.get(None, embedding))
        return parent_conditioning.encode_conditions([[name] if name else []], embedding[None])[0]

    constant = encode_class(None)
    if not conditioning.classes:
        normal_class = get_normal_class(parent_conditioning)
        constant = encode_class(lesion_class if conditioning.label_map_classes else normal_class)
    parent_classes = [find_parent_class(name, parent_conditioning) or lesion_class for name in conditioning.classes]
    class_rows = [encode_class(name) - constant for name in parent_classes]
    text_width = SENTENCE_WIDTH if conditioning.text_conditioned else 0
    text_start = 1 + len(parent_conditioning.classes)
    text_rows = torch.eye(text_start + text_width, parent_conditioning.vector_width)[text_start:]
    return torch.vstack([constant, *class_rows, text_rows])


def _remap_last_inputs(weight: torch.Tensor, input_map: torch.Tensor) -> torch.Tensor:
    """Replace the last m inputs of `weight` by the n linear combinations in the rows of `input_map` (n, m)."""
    input_count = input_map.shape[1]
    remapped = torch.einsum("om...,nm->on...", weight[:, -input_count:], input_map)
    return torch.cat([weight[:, :-input_count], remapped], 1)
