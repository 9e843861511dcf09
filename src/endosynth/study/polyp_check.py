"""Whether the lesions of a dataset are polyps, judged by the bundled segmenter, which has seen no real frame."""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.data.loading import load_frames
from endosynth.downstream.models.middle_blocks import CACHED_BLOCK_COUNT, MiddleBlocksSegmenter
from endosynth.downstream.models.probes import create_guide_images
from endosynth.downstream.models.starter_weights import load_starter_weights
from endosynth.pretrained.dinov2 import extract_dinov2_tokens
from endosynth.training.device import get_device

MIN_POLYP_AUC = 0.85

_INPUT_SHAPE = (168, 168)
_MAX_FRAME_COUNT = 32  # with masks, or of each class
_MIN_CLASS_SIZE = 5  # pixels or frames, for an AUC
_TOP_PIXEL_FRACTION = 0.04  # a frame's score is the mean of its highest pixel scores


def measure_polyp_auc(frames: Dataset) -> float | None:
    """Return the AUC with which the segmenter finds the lesions in the masks, or else separates the two classes.

    Returns None if `frames` has neither, or too few of them.
    """
    if frames.info.mask_classes:
        return _measure_pixel_auc(frames.select(frames.has_mask()))
    if len(frames.info.classes) == 2:
        return _measure_frame_auc(frames)
    return None


def _measure_pixel_auc(frames: Dataset) -> float | None:
    if not len(frames):
        return None
    loaded = load_frames(frames.select_evenly(_MAX_FRAME_COUNT), _INPUT_SHAPE)
    assert loaded.masks is not None
    scores = _predict_polyp_scores(loaded.images)
    masks = F.interpolate(loaded.masks[:, None], scores.shape[-2:], mode="nearest-exact")[:, 0]
    is_annotated = masks != IGNORE_INDEX
    is_lesion = (masks[is_annotated] > 0).numpy()
    if min(is_lesion.sum(), (~is_lesion).sum()) < _MIN_CLASS_SIZE:
        return None
    return float(roc_auc_score(is_lesion, scores[is_annotated].numpy()))


def _measure_frame_auc(frames: Dataset) -> float | None:
    memberships = frames.get_label_matrix().T
    class_frames = [frames.select(is_member).select_evenly(_MAX_FRAME_COUNT) for is_member in memberships]
    counts = [len(members) for members in class_frames]
    if min(counts) < _MIN_CLASS_SIZE:
        return None
    images = torch.cat([load_frames(members, _INPUT_SHAPE).images for members in class_frames])
    pixel_scores = _predict_polyp_scores(images).flatten(1)
    scores = pixel_scores.topk(round(_TOP_PIXEL_FRACTION * pixel_scores.shape[1])).values.mean(1)
    auc = float(roc_auc_score(np.repeat([False, True], counts), scores.numpy()))
    return max(auc, 1 - auc)  # either class may be the lesion


@torch.no_grad()
def _predict_polyp_scores(images: torch.Tensor) -> torch.Tensor:
    """Return the log-odds of a polyp (n, h, w), at a reduced resolution, for uint8 `images` (n, 3, s, s)."""
    device = get_device()
    network = MiddleBlocksSegmenter(2, pretrained=True)
    load_starter_weights(network)
    device.move_module(network).eval()
    batch = device.to_float_images(images)
    logits = network(create_guide_images(batch), extract_dinov2_tokens(batch, (CACHED_BLOCK_COUNT,)))
    return (logits[:, 1] - logits[:, 0]).cpu()
