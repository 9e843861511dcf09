"""Validation during generator training: preview images, and the score that selects the best checkpoint."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.utils import make_grid

from endosynth.data.dataset import write_png
from endosynth.device_selection import cache_per_device
from endosynth.generators.base import SampleFn, ValidationCallbacks
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.pretrained.hub import RESNET18, load_frozen_timm_model
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.stats.distribution_metrics import compute_kid
from endosynth.training.device import get_device
from endosynth.training.rng import create_rng

MAX_SCORED_COUNT = 48
PREVIEW_COUNT = 12
_PREVIEW_COLUMNS = 4
_MIN_ENCODER_INPUT_SIZE = 128
_MAX_ENCODER_INPUT_SIZE = 224


def create_validation_callbacks(
    val_data: TrainingTensors, preview_directory: Path, batch_size: int
) -> ValidationCallbacks:
    """Return callbacks that write a preview grid and compute the KID against `val_data`.

    Every call samples with the same conditions and noise, so scores differ only because the weights do.
    """

    def get_spaced_indices(count: int) -> torch.Tensor:
        return torch.linspace(0, len(val_data) - 1, count).round().long()

    def sample_images(sample: SampleFn, count: int) -> torch.Tensor:
        indices = get_spaced_indices(count)
        condition_rng = create_rng("review")
        noise_rngs = [create_rng("review", index) for index in range(count)]
        batches = []
        for start in range(0, count, batch_size):
            batch = slice(start, start + batch_size)
            batches.append(sample(val_data.sample_conditions(indices[batch], condition_rng), noise_rngs[batch]))
        return torch.cat(batches)

    @cache
    def get_real_features() -> np.ndarray:
        indices = get_spaced_indices(min(MAX_SCORED_COUNT, len(val_data)))
        return extract_validation_features(val_data.images[indices])

    def write_preview(sample: SampleFn, name: str) -> None:
        grid = make_grid(sample_images(sample, PREVIEW_COUNT), _PREVIEW_COLUMNS)
        write_png(preview_directory / f"{name}.png", grid.permute(1, 2, 0).numpy())

    def compute_score(sample: SampleFn) -> float:
        real_features = get_real_features()
        generated_features = extract_validation_features(sample_images(sample, len(real_features)))
        return compute_kid(generated_features, real_features)

    return ValidationCallbacks(preview=write_preview, score=compute_score if len(val_data) > 1 else None)


@cache_per_device
def _load_encoder() -> nn.Module:
    """Load ResNet-18, which neither a discriminator nor the audit uses, so that their scores stay independent."""
    return load_frozen_timm_model(RESNET18, num_classes=0)


@torch.no_grad()
def extract_validation_features(images: torch.Tensor) -> np.ndarray:
    """Map uint8 images (n, 3, size, size) to float64 ResNet-18 features (n, 512)."""
    size = min(max(images.shape[-1], _MIN_ENCODER_INPUT_SIZE), _MAX_ENCODER_INPUT_SIZE)
    resized = F.interpolate(get_device().to_float_images(images), (size, size), mode="bilinear", antialias=True)
    return _load_encoder()(normalize_imagenet(resized)).cpu().double().numpy()
