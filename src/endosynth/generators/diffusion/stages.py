"""The pixel-space stages: a base model, and an upsampler conditioned on a noised low-resolution image."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.conditioning.tensors import (
    TrainingTensors,
    choose_random,
    downscale_and_fill,
    encode_label_maps,
)
from endosynth.generators.diffusion.model import BatchSampler, DiffusionModel, Rngs, TrainingBatch, sample_uniform
from endosynth.generators.diffusion.networks import Conditioning, PixelNetwork
from endosynth.generators.diffusion.preconditioning import (
    CONDITIONAL_MEAN_SIZE,
    ConditionalMeanRegressor,
    ScalarPreconditioning,
    SpectralPreconditioning,
)
from endosynth.generators.diffusion.settings import PixelStageSettings, UpsamplerSettings
from endosynth.generators.nn.samplers import Denoiser, apply_dynamic_threshold, get_cosine_sigmas, sample_noise
from endosynth.training.augmentation import crop_images
from endosynth.training.device import get_device, move_tensor, to_uint8
from endosynth.training.memory_map import prefetch_rows
from endosynth.training.rng import create_rng

type ConditioningFn = Callable[[list[int], Rngs], Conditioning]  # indices of training images -> their conditioning
type DenoiserWrapper = Callable[[Denoiser], Denoiser]

_FLIPS = (lambda image: image.flip(-1), lambda image: image.flip(-2), lambda image: image.mT)
_FLIP_PROBABILITY = 0.3  # per axis; below 0.5 because only unflipped images are sampled
_MAX_SPECTRUM_IMAGES = 128
_MAX_REGRESSION_IMAGES = 2048
_REGRESSION_BATCH_SIZE = 64
_INPUT_NOISE_TIMESTEPS = 1000


@dataclass(frozen=True)
class FilledImages:
    """Training images with the black border filled in smoothly, so that no model capacity is spent on it."""

    images: torch.Tensor  # uint8 (n, 3, size, size)
    label_maps: torch.Tensor

    @classmethod
    def from_training_tensors(cls, data: TrainingTensors) -> Self:
        device = get_device()

        def fill_border(images: torch.Tensor, label_maps: torch.Tensor) -> torch.Tensor:
            return to_uint8(downscale_and_fill(device.move_tensor(images), device.move_tensor(label_maps), 1))

        return cls(data.map_chunks(fill_border, "filled"), data.label_maps)


class StageInputs(NamedTuple):
    """The inputs that differ between the base model and the upsampler."""

    offset: torch.Tensor  # (n, 3, size, size); the stage models the image minus this
    extra_channels: torch.Tensor  # (n, extra_channel_count, size, size)
    extra_labels: torch.Tensor  # (n, extra_label_count); appended to the flip labels


class PixelStage(nn.Module):
    """A diffusion model of images (n, 3, size, size) in -1..1. This class is the base model; `Upsampler` extends it.

    `label_channel_count` is the number of channels of an encoded label map. `vector_width` and `token_width` are the
    widths of `Conditioning.vector` and `Conditioning.tokens` (0 for no tokens).
    """

    extra_channel_count = 2  # the x and y coordinates
    extra_label_count = 0
    supports_conditional_mean = True

    def __init__(
        self, settings: PixelStageSettings, *, size: int, label_channel_count: int, vector_width: int, token_width: int
    ) -> None:
        super().__init__()
        self.settings = settings
        self.size = size
        self.label_channel_count = label_channel_count
        is_spectral = settings.prediction == "spectral"
        preconditioning = SpectralPreconditioning(size) if is_spectral else ScalarPreconditioning(settings)
        data_channels = 3 * preconditioning.channel_multiplier
        in_channels = data_channels + label_channel_count + self.extra_channel_count

        self.mean_regressor = None
        # The first entry of a condition vector is constant, so a width of 1 leaves nothing to regress on.
        if self.supports_conditional_mean and is_spectral and vector_width > 1:
            self.mean_regressor = ConditionalMeanRegressor(vector_width)
            in_channels += 3
        network = PixelNetwork(
            in_channels=in_channels,
            out_channels=data_channels,
            context_width=vector_width + len(_FLIPS) + self.extra_label_count,
            token_width=token_width,
            settings=settings,
        )
        self.diffusion = DiffusionModel(network, preconditioning, settings)

    def calibrate(self, data: FilledImages, get_conditioning: ConditioningFn) -> None:
        """Fit the preconditioning statistics and the conditional mean to the training images."""
        preconditioning = self.diffusion.preconditioning
        if isinstance(preconditioning, SpectralPreconditioning):
            indices, rngs = _select_calibration_images(len(data.images), _MAX_SPECTRUM_IMAGES)
            images = downsample_images(data.images[indices] / 127.5 - 1, self.size)
            preconditioning.calibrate(images - self._create_training_inputs(images, rngs).offset)
        if self.mean_regressor is not None:
            indices, rngs = _select_calibration_images(len(data.images), _MAX_REGRESSION_IMAGES)
            vectors = []
            targets = []
            for start in range(0, len(indices), _REGRESSION_BATCH_SIZE):
                batch_slice = slice(start, start + _REGRESSION_BATCH_SIZE)
                vectors.append(get_conditioning(indices[batch_slice], rngs[batch_slice]).vector.cpu())
                targets.append(downsample_images(data.images[indices[batch_slice]] / 127.5 - 1, CONDITIONAL_MEAN_SIZE))
            self.mean_regressor.calibrate(torch.cat(vectors), torch.cat(targets))

    def create_batch_sampler(self, data: FilledImages, get_conditioning: ConditioningFn) -> BatchSampler:
        device = get_device().torch_device
        is_axis_enabled = torch.arange(len(_FLIPS)) < self.settings.flip_axis_count

        def sample_batch(rngs: Rngs) -> TrainingBatch:
            indices = [choose_random(range(len(data.images)), rng) for rng in rngs]
            prefetch_rows(data.images, indices)
            prefetch_rows(data.label_maps, indices)
            # The network is conditioned on the flips, and on "no flip" when sampling, so "left" in a prompt stays left.
            flips = move_tensor((sample_uniform(rngs, len(_FLIPS)) < _FLIP_PROBABILITY) & is_axis_enabled, device)
            images = downsample_images(move_tensor(data.images[indices], device).float(), self.size) / 127.5 - 1
            images = _apply_flips(images, flips)
            label_channels = _apply_flips(self._encode_label_maps(data.label_maps[indices]), flips)
            inputs = self._create_training_inputs(images, rngs)
            stacked = torch.cat([images - inputs.offset, label_channels, inputs.extra_channels], 1)
            clean, spatial_channels = self._crop_training_images(stacked, rngs).tensor_split([3], 1)
            conditioning = replace(
                get_conditioning(indices, rngs),
                spatial_channels=spatial_channels,
                augmentation_labels=torch.cat([flips, inputs.extra_labels], 1),
            )
            if self.mean_regressor is not None:
                conditional_mean = _apply_flips(self.mean_regressor(conditioning.vector, self.size), flips)
                conditioning = replace(conditioning, conditional_mean=conditional_mean)
            fov_channel = spatial_channels[:, :1]  # 1 inside the field of view and -1 outside
            loss_weights = 0.55 + 0.45 * fov_channel  # 1 inside the field of view and 0.1 outside
            return TrainingBatch(clean, conditioning, loss_weights)

        return sample_batch

    def sample(
        self,
        label_maps: torch.Tensor,
        conditioning: Conditioning,
        rngs: Rngs,
        *,
        low_resolution: torch.Tensor | None = None,
        guidance: float = 1,
        steps: int | None = None,
        wrap_denoiser: DenoiserWrapper | None = None,
        model: DiffusionModel | None = None,
    ) -> torch.Tensor:
        """Return images (n, 3, size, size) in -1..1 on the device.

        `low_resolution` is the upsampler's input. `wrap_denoiser` can modify each prediction of the clean image.
        `model` replaces `self.diffusion`, for example with its EMA copy.
        """
        model = model or self.diffusion
        label_channels = self._encode_label_maps(label_maps)
        inputs = self._create_sampling_inputs(low_resolution, rngs)
        conditioning = replace(
            conditioning,
            spatial_channels=torch.cat([label_channels, inputs.extra_channels], 1),
            augmentation_labels=F.pad(inputs.extra_labels, (len(_FLIPS), 0)),
        )
        if self.mean_regressor is not None:
            conditioning = replace(conditioning, conditional_mean=self.mean_regressor(conditioning.vector, self.size))
        denoise_residual = model.create_denoiser(conditioning, guidance)

        def denoise_image(noisy: torch.Tensor, sigma: float) -> torch.Tensor:
            return denoise_residual(noisy - inputs.offset, sigma) + inputs.offset

        denoise = wrap_denoiser(denoise_image) if wrap_denoiser else denoise_image

        def denoise_and_threshold(noisy: torch.Tensor, sigma: float) -> torch.Tensor:
            return apply_dynamic_threshold(denoise(noisy, sigma), self.settings.threshold_quantile)

        return model.sample(denoise_and_threshold, inputs.offset, rngs, steps)

    def _encode_label_maps(self, label_maps: torch.Tensor) -> torch.Tensor:
        """Return channels (n, label_channel_count, size, size) in -1..1. The first is the field of view."""
        channels = encode_label_maps(get_device().move_tensor(label_maps), self.label_channel_count, 1)
        return downsample_images(channels, self.size) * 2 - 1

    def _create_training_inputs(self, images: torch.Tensor, rngs: Rngs) -> StageInputs:
        return self._create_coordinate_inputs(len(images), images.device)

    def _create_sampling_inputs(self, low_resolution: torch.Tensor | None, rngs: Rngs) -> StageInputs:
        return self._create_coordinate_inputs(len(rngs), get_device().torch_device)

    def _create_coordinate_inputs(self, batch_size: int, device: torch.device) -> StageInputs:
        x_coordinates = torch.linspace(-1, 1, self.size, device=device).expand(batch_size, 1, self.size, -1)
        return StageInputs(
            offset=torch.zeros(batch_size, 3, self.size, self.size, device=device),
            extra_channels=torch.cat([x_coordinates, x_coordinates.mT], 1),
            extra_labels=torch.zeros(batch_size, 0, device=device),
        )

    def _crop_training_images(self, images: torch.Tensor, rngs: Rngs) -> torch.Tensor:
        """The base model trains on whole images."""
        return images


class Upsampler(PixelStage):
    """Super-resolution from `input_size` to `size` px.

    Noise conditioning augmentation (Ho et al., 2021) makes it robust to artifacts of the base model: the input is
    noised, and the network is conditioned on that noise level.
    """

    settings: UpsamplerSettings
    extra_channel_count = 3  # the upsampled input
    extra_label_count = 1  # the input's noise level
    supports_conditional_mean = False

    def __init__(
        self,
        settings: UpsamplerSettings,
        *,
        input_size: int,
        size: int,
        label_channel_count: int,
        vector_width: int,
        token_width: int,
    ) -> None:
        super().__init__(
            settings,
            size=size,
            label_channel_count=label_channel_count,
            vector_width=vector_width,
            token_width=token_width,
        )
        self.input_size = input_size
        self.input_sigmas = get_cosine_sigmas(_INPUT_NOISE_TIMESTEPS + 1)

    def _create_training_inputs(self, images: torch.Tensor, rngs: Rngs) -> StageInputs:
        noise_levels = sample_uniform(rngs) * self.settings.max_noise_level
        return self._noise_and_upsample(downsample_images(images, self.input_size), noise_levels, rngs)

    def _create_sampling_inputs(self, low_resolution: torch.Tensor | None, rngs: Rngs) -> StageInputs:
        assert low_resolution is not None
        noise_levels = torch.full((len(low_resolution), 1), self.settings.sampling_noise_level)
        return self._noise_and_upsample(low_resolution, noise_levels, rngs)

    def _noise_and_upsample(self, images: torch.Tensor, noise_levels: torch.Tensor, rngs: Rngs) -> StageInputs:
        """`noise_levels` (n, 1) are times in the cosine schedule, from 0 to 1."""
        timesteps = (noise_levels * _INPUT_NOISE_TIMESTEPS).round().long()
        sigma = move_tensor(self.input_sigmas[timesteps], images.device)[..., None, None]
        # The division by sqrt(1 + sigma²) gives the variance-preserving form of the noisy image.
        noisy = (images + sample_noise(rngs, images) * sigma) * (1 + sigma**2).rsqrt()
        upsampled = F.interpolate(noisy, (self.size, self.size), mode="bilinear")
        return StageInputs(
            offset=upsampled if self.settings.prediction == "spectral" else torch.zeros_like(upsampled),
            extra_channels=upsampled * 2,
            extra_labels=move_tensor(noise_levels, images.device) * 2 / max(self.settings.max_noise_level, 1e-3),
        )

    def _crop_training_images(self, images: torch.Tensor, rngs: Rngs) -> torch.Tensor:
        """Take one random crop per image, aligned with both the low-resolution pixels and the network's patches."""
        crop_size = min(self.size, self.settings.crop_size)
        stride = math.lcm(self.size // self.input_size, self.settings.patch_size)
        position_count = (self.size - crop_size) // stride + 1
        return crop_images(images, (sample_uniform(rngs, 2) * position_count).long() * stride, crop_size).contiguous()


def downsample_images(images: torch.Tensor, size: int) -> torch.Tensor:
    """Resize square float images (n, channels, s, s) to `size`, by average pooling if `size` divides s."""
    if images.shape[-1] % size:
        return F.interpolate(images, (size, size), mode="bilinear", antialias=True)
    return F.avg_pool2d(images, images.shape[-1] // size)


def _select_calibration_images(image_count: int, max_count: int) -> tuple[list[int], Rngs]:
    """Return evenly spaced indices and a fixed RNG for each."""
    indices = torch.linspace(0, image_count - 1, min(max_count, image_count)).round().long().tolist()
    return indices, [create_rng("calibration", index) for index in indices]


def _apply_flips(images: torch.Tensor, flips: torch.Tensor) -> torch.Tensor:
    """Apply to each image the entries of `_FLIPS` that its row of `flips`, bool (n, 3), selects."""
    for flip, is_selected in zip(_FLIPS, flips.T, strict=True):
        images = torch.where(is_selected[:, None, None, None], flip(images), images)
    return images.contiguous()
