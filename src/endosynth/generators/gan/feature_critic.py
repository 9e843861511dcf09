"""An optional second critic: small heads on frozen DINO features, as in a projected GAN (Sauer et al., 2021).

A critic trained from scratch needs millions of images to learn what folds and vessels look like. Pretrained features
distinguish them from the first step.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.cascade.discriminator import (
    DINO_PATCH_SIZE,
    DiscriminatorHead,
    DiscriminatorSpec,
    extract_vit_features,
)
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.gan.objectives import OBJECTIVES
from endosynth.training.device import get_device

_SPEC = DiscriminatorSpec(dino_blocks=(2, 6, 11), cnn_head_width=0, vit_head_width=160)
_OBJECTIVE = OBJECTIVES["minimax"]
_INPUT_SCALE = 1.5  # images are enlarged, so that a token covers a smaller region
_MAX_INPUT_SIZE = 224
_CALIBRATION_IMAGE_COUNT = 16

type FeatureMaps = list[torch.Tensor]


class _BalancedFork(torch.autograd.Function):
    """Returns its input twice. The second gradient is rescaled to `weight` times the norm of the first."""

    @staticmethod
    def forward(context: Any, images: torch.Tensor, weight: float) -> tuple[torch.Tensor, torch.Tensor]:
        context.weight = weight
        return images.clone(), images.clone()

    @staticmethod
    def backward(context: Any, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, None]:
        return first + second * (context.weight * first.norm() / second.norm().clamp_min(1e-12)), None


class FeatureCritic(nn.Module):
    """Scores every token of each feature map. The heads standardize their inputs with statistics of `real_images`."""

    def __init__(self, real_images: torch.Tensor, condition_dim: int, weight: float) -> None:
        super().__init__()
        self.weight = weight
        token_count = round(_INPUT_SCALE * real_images.shape[-1] / DINO_PATCH_SIZE)
        self.input_size = min(_MAX_INPUT_SIZE, max(2, token_count) * DINO_PATCH_SIZE)
        self.heads = nn.ModuleList(
            DiscriminatorHead(features, 1, condition_dim, width=_SPEC.vit_head_width, kernel_size=1, strides=(1, 1))
            for features in self.extract_features(real_images)
        )

    def fork_images(self, fake: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `fake` for the pixel critic and for this one. Their gradients' norms will have the ratio `weight`.

        A fixed loss weight would not do, because a Wasserstein critic's gradient has an unrelated scale.
        """
        return _BalancedFork.apply(fake, self.weight)

    def extract_features(self, images: torch.Tensor) -> FeatureMaps:
        """`images` (n, 3, size, size) are in 0..1 and may have any size."""
        antialias = images.shape[-1] > self.input_size
        return extract_vit_features(F.interpolate(images, self.input_size, mode="bilinear", antialias=antialias), _SPEC)

    def forward(self, feature_maps: FeatureMaps, condition_vectors: torch.Tensor) -> torch.Tensor:
        """Return logits (n, head_count, height, width), higher for real images."""
        no_labels = condition_vectors.new_zeros(len(condition_vectors), 1, 1, 1)
        logits = [head(maps, no_labels, condition_vectors) for head, maps in zip(self.heads, feature_maps, strict=True)]
        return torch.stack(logits, 1).float()

    def compute_critic_loss(
        self, real: FeatureMaps, fake: FeatureMaps, condition_vectors: torch.Tensor
    ) -> torch.Tensor:
        both = [torch.cat([real_maps, fake_maps.detach()]) for real_maps, fake_maps in zip(real, fake, strict=True)]
        real_logits, fake_logits = self(both, condition_vectors.repeat(2, 1)).chunk(2)
        return _OBJECTIVE.real_loss(real_logits).mean() + _OBJECTIVE.fake_loss(fake_logits).mean()

    def compute_generator_loss(self, fake: FeatureMaps, condition_vectors: torch.Tensor) -> torch.Tensor:
        return _OBJECTIVE.real_loss(self(fake, condition_vectors)).mean()


def create_feature_critic(train_data: TrainingTensors, weight: float) -> FeatureCritic | None:
    """Return None if `weight` is 0."""
    if not weight:
        return None
    images = train_data.images[:: max(1, len(train_data) // _CALIBRATION_IMAGE_COUNT)]
    return FeatureCritic(get_device().to_float_images(images), train_data.conditioning.vector_width, weight)
