"""Segment Anything (SAM; Kirillov et al., 2023), adapted to inputs smaller than its native 1024 px."""

__lazy_modules__ = ["transformers"]

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import transformers
from torch.nn import functional as F

from endosynth.annotation.prompts import Prompt
from endosynth.errors import InputError
from endosynth.pretrained.hub import get_revision, guard_model_loading, load_transformers_model
from endosynth.training.device import get_device

_MIN_RELATIVE_AREA = 0.2  # components and holes smaller than this fraction of the largest component are noise


class MaskPrediction(NamedTuple):
    region: np.ndarray  # bool (height, width)
    confidence: float  # in 0..1


@dataclass(frozen=True)
class SamImageEmbedding:
    """An encoded image. Decoding a prompt is much cheaper than encoding the image."""

    model: Any
    image: np.ndarray  # uint8 (height, width, 3)
    features: torch.Tensor

    def predict_mask(self, prompt: Prompt) -> MaskPrediction:
        candidate_logits, candidate_ious = self.predict_candidates(prompt)
        if prompt.box:
            is_nonempty = (candidate_logits > 0).any((1, 2))
            best_index = (candidate_ious + is_nonempty).argmax()  # any nonempty mask outranks an empty one
            logits = candidate_logits[best_index]
            predicted_iou = candidate_ious[best_index]
        else:
            # A point may mean part of the lesion, the lesion or the whole wall, and SAM often ranks the wall first.
            logits = np.median(candidate_logits, 0)
            predicted_iou = np.median(candidate_ious)
        height, width = self.image.shape[:2]
        fov_mask = self.image.any(2)  # cleaning sets the pixels outside the field of view to black
        allowed_region = prompt.get_allowed_region(height, width) & fov_mask
        region = (cv2.resize(logits, (width, height)) > 0) & allowed_region
        region = remove_small_regions(region) & allowed_region
        if not region.any():
            return MaskPrediction(region, 0.0)
        stability = (logits > 1).sum() / max(1, (logits > -1).sum())  # the IoU of the masks at two thresholds
        return MaskPrediction(region, float(np.clip(predicted_iou, 0, 1) * stability))

    @torch.no_grad()
    def predict_candidates(self, prompt: Prompt) -> tuple[np.ndarray, np.ndarray]:
        """Return SAM's three masks as logits (3, size, size) that span the frame, and its predicted IoU for each."""
        coordinate_scale = self.model.config.prompt_encoder_config.image_size
        inputs = {}
        if prompt.box:
            inputs["input_boxes"] = self.features.new_tensor([[prompt.box]]) * coordinate_scale
        if prompt.points:
            points = self.features.new_tensor([[prompt.points]])
            inputs["input_points"] = points[..., :2] * coordinate_scale
            inputs["input_labels"] = points[..., 2].long()
        output = self.model(image_embeddings=self.features, multimask_output=True, **inputs)
        return output.pred_masks[0, 0].cpu().numpy(), output.iou_scores[0, 0].cpu().numpy()


class Sam:
    def __init__(self, name: str, size: int) -> None:
        """Load the model `name`, a hub name or a directory, for square inputs of about `size` pixels."""
        with guard_model_loading(name):
            model_type = transformers.AutoConfig.from_pretrained(name, revision=get_revision(name)).model_type
        if model_type != "sam":
            raise InputError(f"{name} is a {model_type} model. Give --sam a model that transformers loads as SamModel.")
        with guard_model_loading(name):
            processor = transformers.SamImageProcessor.from_pretrained(name, revision=get_revision(name))
        device = get_device().torch_device
        self.model = load_transformers_model(name).float()
        self.size = _reduce_input_size(self.model, size)
        self.model.to(device)
        mean = processor.image_mean if processor.do_normalize else [0.0] * 3
        std = processor.image_std if processor.do_normalize else [1.0] * 3
        self.mean = torch.tensor(mean, device=device)[:, None, None]
        self.std = torch.tensor(std, device=device)[:, None, None]

    @torch.no_grad()
    def encode_image(self, image: np.ndarray) -> SamImageEmbedding:
        """Encode a uint8 image (height, width, 3). The image is stretched to a square instead of being padded."""
        device = get_device()
        interpolation = cv2.INTER_AREA if min(image.shape[:2]) > self.size else cv2.INTER_CUBIC
        square = torch.from_numpy(cv2.resize(image, (self.size, self.size), interpolation=interpolation))
        batch = (device.to_float_images(square.permute(2, 0, 1)[None]) - self.mean) / self.std
        with device.autocast():
            return SamImageEmbedding(self.model, image, self.model.get_image_embeddings(batch).float())


def remove_small_regions(region: np.ndarray) -> np.ndarray:
    """Remove the small connected components of a boolean mask (height, width), and fill its small holes."""
    _, component_ids, component_stats, _ = cv2.connectedComponentsWithStats(region.view(np.uint8))
    component_areas = component_stats[:, cv2.CC_STAT_AREA]
    min_area = _MIN_RELATIVE_AREA * component_areas[1:].max(initial=0)
    foreground = region & (component_areas >= min_area)[component_ids]
    # The padding joins all background that touches the border, so that it is never taken for a hole.
    background = np.pad(~foreground, 1, constant_values=True)
    _, hole_ids, hole_stats, _ = cv2.connectedComponentsWithStats(background.view(np.uint8), connectivity=4)
    is_small_hole = (hole_stats[:, cv2.CC_STAT_AREA] < min_area)[hole_ids] & (hole_ids != hole_ids[0, 0])
    return foreground | is_small_hole[1:-1, 1:-1]


def _reduce_input_size(model: Any, size: int) -> int:
    """Adapt the encoder in place to squares of about `size` pixels, at most its native size, and return the new size.

    Absolute position embeddings are resampled here, and global attention layers resample their relative ones at run
    time. Attention windows shrink until they tile the patch grid, and keep the relative positions that still occur.
    """
    encoder = model.vision_encoder
    config = model.config.vision_config
    grid_size = size // config.patch_size
    input_size = grid_size * config.patch_size
    if input_size >= config.image_size:
        return int(config.image_size)
    encoder.patch_embed.image_size = (input_size, input_size)
    position_embedding = F.interpolate(
        encoder.pos_embed.permute(0, 3, 1, 2), (grid_size, grid_size), mode="bicubic", antialias=True
    )
    encoder.pos_embed.data = position_embedding.permute(0, 2, 3, 1).contiguous()
    windows_per_axis = math.ceil(grid_size / config.window_size)
    window_size = math.ceil(grid_size / windows_per_axis)
    kept_offsets = slice(config.window_size - window_size, config.window_size + window_size - 1)
    for layer in encoder.layers:
        if layer.window_size:
            layer.window_size = window_size
            for relative_positions in (layer.attn.rel_pos_h, layer.attn.rel_pos_w):
                relative_positions.data = relative_positions[kept_offsets]
    model.config.prompt_encoder_config.image_embedding_size = grid_size
    model.prompt_encoder.image_embedding_size = (grid_size, grid_size)
    return int(input_size)
