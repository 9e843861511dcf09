"""Appearance codes: short vectors for the content that labels and masks do not describe, such as the lumen.

A code is the PCA projection of an image's DINO class token, after regressing out its conditions. Conditioned on it, a
small network learns many kinds of image instead of their average (Li et al., 2024). Codes are standardized, so a new
image samples its code from a standard normal distribution, and the model stores no code of a real image.
"""

import torch
from torch import nn

from endosynth.generators.cascade.discriminator import DINO_WIDTH, load_dino
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH
from endosynth.generators.conditioning.tensors import TrainingTensors, downscale_and_fill
from endosynth.generators.conditioning.vector_table import ConditionVectorTable
from endosynth.generators.nn.ridge import solve_ridge
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.progress import track
from endosynth.training.device import get_device
from endosynth.training.rng import create_rng

_CPU_BATCH_SIZE = 16
_STD_EPSILON = 1e-2  # avoids dividing by a standard deviation of zero
_HALF_SIGNAL_IMAGE_COUNT = 60  # the training set size at which `signal_scale` is 0.5


class AppearanceEncoder(nn.Module):
    axes: torch.Tensor  # the principal components, (DINO_WIDTH, APPEARANCE_WIDTH)
    signal_scale: torch.Tensor  # in 0..1: the weight of the true code in a noisy one

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(DINO_WIDTH, APPEARANCE_WIDTH))
        self.register_buffer("signal_scale", torch.zeros(()))

    def fit_codes(
        self, train_data: TrainingTensors, val_data: TrainingTensors, *, keep_axes: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the codes (n, APPEARANCE_WIDTH) of both sets, using statistics of `train_data` only.

        `axes` and `signal_scale` are refitted unless `keep_axes` is set.
        """
        covariates = _compute_covariates(train_data)
        tokens = extract_class_tokens(train_data.images, train_data.label_maps)
        mean_token = tokens.mean(0)
        ridge_operator = solve_ridge(covariates, None, penalty=1.0)
        coefficients = ridge_operator @ (tokens - mean_token)
        leverage = (covariates * ridge_operator.T).sum(1, keepdim=True)
        residuals = (tokens - mean_token - covariates @ coefficients) / (1 - leverage)  # leave-one-out
        if not keep_axes:
            self.axes = torch.linalg.eigh(residuals.T @ residuals).eigenvectors[:, -APPEARANCE_WIDTH:].contiguous()
            # In a small set a noise-free code would identify its image, which encourages memorization.
            self.signal_scale = torch.tensor(len(train_data) / (len(train_data) + _HALF_SIGNAL_IMAGE_COUNT))
        axes = self.axes.cpu()
        component_stds = (residuals @ axes).square().mean(0).sqrt()
        projection = axes / (component_stds + _STD_EPSILON)
        val_tokens = extract_class_tokens(val_data.images, val_data.label_maps)
        val_residuals = val_tokens - mean_token - _compute_covariates(val_data) @ coefficients
        # Validation codes are clipped to 3 standard deviations of the training codes.
        return residuals @ projection, (val_residuals @ projection).clamp(-3, 3)

    def add_noise(self, codes: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        """Mix `codes` with Gaussian noise, preserving their unit variance."""
        signal_scale = self.signal_scale.item()
        noise = torch.randn(codes.shape, generator=rng, device=rng.device)
        return codes * signal_scale + noise * (1 - signal_scale**2) ** 0.5


def _compute_covariates(data: TrainingTensors) -> torch.Tensor:
    """Return the covariates to regress out: the condition vector, and the size of the field of view and each class."""
    area_fractions = data.encode_label_maps(downscale=data.label_maps.shape[-1]).flatten(1)
    table = ConditionVectorTable.from_training_tensors(data, torch.device("cpu"))
    condition_vectors = table.sample_vectors(torch.arange(len(data)), create_rng("looks"))
    return torch.cat([condition_vectors, area_fractions.sqrt()], 1)


@torch.no_grad()
def extract_class_tokens(images: torch.Tensor, label_maps: torch.Tensor) -> torch.Tensor:
    """Return the DINO class tokens (n, DINO_WIDTH) of uint8 images at half resolution.

    The black border is filled first, so that the shape of the field of view does not affect the token.
    """
    device = get_device()
    batch_size = device.get_batch_size(_CPU_BATCH_SIZE, images.shape[-1])
    class_tokens = torch.empty(len(images), DINO_WIDTH)
    for start in track(range(0, len(images), batch_size), "Computing appearance codes"):
        batch = slice(start, start + batch_size)
        filled = downscale_and_fill(device.move_tensor(images[batch]), device.move_tensor(label_maps[batch]), 2)
        with device.autocast():
            tokens = load_dino().forward_features(normalize_imagenet(filled / 2 + 0.5))
        class_tokens[batch] = tokens[:, 0].float().cpu()
    return class_tokens
