"""Whether a bundled model fits a dataset, judged by a few of its images and of the real frames."""

from dataclasses import dataclass

import torch
from torch.nn import functional as F

from endosynth.data.dataset import Dataset
from endosynth.data.loading import load_frames
from endosynth.generators.generation.pipeline import ImageGenerator
from endosynth.generators.starters import GI_STARTER
from endosynth.pretrained.dinov2 import embed_images
from endosynth.study.polyp_check import MIN_POLYP_AUC, measure_polyp_auc

_MIN_SIMILARITY = 0.7
_GENERATED_IMAGE_COUNT = 48
_MAX_FRAME_COUNT = 32
_FEATURE_SIZE = 140


@dataclass(frozen=True)
class StarterFit:
    similarity: float  # the median over real frames of the cosine similarity to the nearest generated image
    # Another recorder lowers `similarity` as much as another organ does, but hardly lowers this.
    polyp_auc: float | None = None

    @property
    def is_sufficient(self) -> bool:
        return self.similarity >= _MIN_SIMILARITY or (self.polyp_auc or 0) >= MIN_POLYP_AUC

    def __str__(self) -> str:
        text = f"similarity to the real frames {self.similarity:.2f}"
        return text if self.polyp_auc is None else f"{text}, polyp AUC {self.polyp_auc:.2f}"


def measure_starter_fit(starter: str, frames: Dataset) -> StarterFit:
    generated_images = ImageGenerator(starter).sample(_GENERATED_IMAGE_COUNT).images
    real_images = load_frames(frames.select_evenly(_MAX_FRAME_COUNT), _FEATURE_SIZE, masks=False).images
    similarities = _embed_normalized(real_images) @ _embed_normalized(generated_images).T
    similarity = float(similarities.amax(1).median())
    return StarterFit(similarity, measure_polyp_auc(frames) if starter == GI_STARTER else None)


def _embed_normalized(images: torch.Tensor) -> torch.Tensor:
    return F.normalize(embed_images(images, _FEATURE_SIZE))
