"""A predictor as one `nn.Module`, which includes its frozen encoder and its decoding."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.arguments import check_arguments
from endosynth.device_selection import use_device
from endosynth.downstream.detection.dense_maps import decode_dense_map
from endosynth.downstream.detection.task import get_score_threshold
from endosynth.downstream.inference.predictor import CARD_FILE, Predictor, PredictorCard, find_predictor_directories
from endosynth.downstream.models.probes import create_guide_images
from endosynth.downstream.models.user_model import import_architecture
from endosynth.downstream.tasks import ClassificationTask
from endosynth.errors import InputError
from endosynth.io.records import read_record
from endosynth.io.tensors import load_tensors
from endosynth.pretrained.dinov2 import DINOV2_MODEL, compute_dinov2_tokens, load_frozen_dinov2
from endosynth.pretrained.hub import load_frozen_timm_model

ENCODER_FILE = "encoder.safetensors"  # the frozen DINOv2 of an exported probe


class PredictorModule(nn.Module):
    """Maps RGB images (n, 3, h, w), as floats in 0..1 or as uint8, to predictions.

    - Labels and triplets: probabilities (n, classes).
    - Masks: probabilities (n, classes, h, w).
    - Boxes: (n, 50, 6) by descending score: left, top, right and bottom in 0..1, the class ID and the score. Rows
      with score 0 are padding. Keep the rows that reach `score_threshold`.

    Attributes:
        task: "segmentation", "classification", "triplets" or "detection".
        classes: The class names, by class ID.
        input_shape: The network's height and width. Images of another size are resized to it.
        score_threshold: A detector's threshold, and otherwise None.
    """

    def __init__(self, predictor: Predictor, encoder: Any = None) -> None:
        super().__init__()
        self.card = predictor.card
        self.network = predictor.network
        self.encoder = encoder
        self.task = predictor.target.task
        self.classes = predictor.target.classes
        self.input_shape = predictor.card.architecture.shape
        self.score_threshold = get_score_threshold(predictor.network) if self.task == "detection" else None

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.ndim != 4 or images.shape[1] != 3:
            raise InputError(f"`images` has the shape {tuple(images.shape)}. Pass a batch of shape (n, 3, h, w).")
        output_shape = tuple(images.shape[-2:])
        if images.dtype == torch.uint8:
            images = images / 255
        if output_shape != self.input_shape:
            images = F.interpolate(images, self.input_shape, mode="bilinear", antialias=True)
        logits = self._compute_logits(images)
        if self.task == "segmentation":
            return F.interpolate(logits.softmax(1), output_shape, mode="bilinear")
        if self.task == "detection":
            return decode_dense_map(logits)
        return ClassificationTask(self.card.architecture.target).activate_logits(logits)

    def _compute_logits(self, images: torch.Tensor) -> torch.Tensor:
        if self.encoder is None:
            return self.network(images)
        tokens = compute_dinov2_tokens(self.encoder, images, self.card.architecture.token_layers)
        return self.network(create_guide_images(images), tokens)


@check_arguments
def load_predictor(path: str | Path, *, task: str | None = None, factory: str | None = None) -> PredictorModule:
    """Return a trained model as an `nn.Module`, on the CPU and in evaluation mode. See `PredictorModule`.

    Args:
        path: The output directory of `run`, `compare` or `export_model`.
        task: Selects among the models of a comparison that has several tasks.
        factory: The MODULE:FUNCTION that was given to `compare`, if the model is the user's own.
    """
    if factory:
        import_architecture(factory)
    directory = select_predictor_directory(Path(path), task)
    with use_device("cpu"):
        predictor = Predictor.load(directory)
        encoder = _load_encoder(directory) if predictor.card.architecture.uses_frozen_features else None
    return PredictorModule(predictor, encoder).eval()


def select_predictor_directory(path: Path, task: str | None) -> Path:
    directories = {
        str(read_record(directory / CARD_FILE, PredictorCard).architecture.target.task): directory
        for directory in find_predictor_directories(path)
    }
    if task is None and len(directories) == 1:
        (task,) = directories
    if task not in directories:
        raise InputError(f"{path} has models for {' and '.join(directories)}. Select one with --task.")
    return directories[task]


def _load_encoder(directory: Path) -> nn.Module:
    path = directory / ENCODER_FILE
    if not path.exists():
        return copy.deepcopy(load_frozen_dinov2())  # the caller may move or train it
    encoder = load_frozen_timm_model(DINOV2_MODEL, pretrained=False)
    try:
        encoder.load_state_dict(load_tensors(path))
    except RuntimeError:
        raise InputError(f"{path} does not contain DINOv2-small. Export the model again.") from None
    return encoder
