"""The latent diffusion loss (Rombach et al., 2022), for text-to-image and inpainting checkpoints."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDPMScheduler
from torch.nn import functional as F

from endosynth.generators.stable_diffusion.settings import FinetuningSettings, TimestepDistribution
from endosynth.training.device import get_device, is_float32_forced, move_tensor
from endosynth.training.distributed import get_rank_slice


@dataclass(frozen=True)
class FinetuningBatch:
    images: torch.Tensor  # (n, 3, size, size) in 0..1
    inpainting_masks: torch.Tensor  # (n, 1, size, size); 1 where an inpainting checkpoint generates pixels
    prompts: list[str]


def sample_timesteps(
    count: int, train_timesteps: int, distribution: TimestepDistribution, rng: torch.Generator
) -> torch.Tensor:
    """Sample `count` timesteps. Logit-normal sampling emphasizes intermediate noise levels (Esser et al., 2024)."""
    if distribution == "uniform":
        fractions = torch.rand(count, generator=rng)
    else:
        fractions = torch.randn(count, generator=rng).sigmoid()
    return (fractions * train_timesteps).long().clamp(max=train_timesteps - 1)


def compute_denoising_loss(
    pipeline: Any,
    batch: FinetuningBatch,
    settings: FinetuningSettings,
    rng: torch.Generator,
    *,
    split_across_ranks: bool = True,
) -> torch.Tensor:
    """Return the mean loss on this rank's slice of `batch`, or on all of it if `split_across_ranks` is False."""
    device = get_device().torch_device
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    batch_size = len(batch.prompts)
    rank_slice = get_rank_slice(batch_size) if split_across_ranks else slice(None)
    latent_size = batch.images.shape[-1] // pipeline.vae_scale_factor
    latent_channels = pipeline.vae.config.latent_channels
    is_inpainting = pipeline.unet.config.in_channels > latent_channels

    timesteps = sample_timesteps(batch_size, scheduler.config.num_train_timesteps, settings.timestep_distribution, rng)
    timesteps = move_tensor(timesteps[rank_slice], device)
    noises = torch.randn(3, batch_size, latent_channels, latent_size, latent_size, generator=rng)
    posterior_noise, diffusion_noise, masked_posterior_noise = move_tensor(noises[:, rank_slice], device)
    images = move_tensor(batch.images[rank_slice], device) * 2 - 1
    masks = move_tensor(batch.inpainting_masks[rank_slice], device)

    with _select_autocast(settings):
        with torch.no_grad():
            prompt_embeddings, _ = pipeline.encode_prompt(
                batch.prompts[rank_slice], device, num_images_per_prompt=1, do_classifier_free_guidance=False
            )
            latents = _encode_images(pipeline.vae, images, posterior_noise)
            inputs = [scheduler.add_noise(latents, diffusion_noise, timesteps)]
            if is_inpainting:
                inputs.append(F.interpolate(masks, latent_size))
                inputs.append(_encode_images(pipeline.vae, images * (1 - masks), masked_posterior_noise))
        prediction = pipeline.unet(torch.cat(inputs, 1), timesteps, prompt_embeddings).sample

    if scheduler.config.prediction_type == "epsilon":
        target = diffusion_noise
    else:
        target = scheduler.get_velocity(latents, diffusion_noise, timesteps)
    squared_errors = (prediction.float() - target).square()
    if not is_inpainting:
        return squared_errors.mean()
    # Only the masked region depends on the prompt. It is small, so it gets as much total weight as the whole image.
    latent_masks = F.adaptive_avg_pool2d(masks, latent_size)
    mask_fractions = latent_masks.mean((2, 3), keepdim=True).clamp_min(latent_size**-2)
    return (squared_errors * (1 + latent_masks / mask_fractions) / 2).mean()


def _select_autocast(settings: FinetuningSettings) -> AbstractContextManager[Any]:
    """Return the autocast context of `settings.precision`. ENDOSYNTH_FLOAT32=1 overrides the setting."""
    device = get_device()
    if settings.precision == "float32" or is_float32_forced():
        return torch.autocast(device.torch_device.type, enabled=False)
    if settings.precision == "auto" or (device.is_accelerator and not device.bfloat16):
        return device.autocast()
    return torch.autocast(device.torch_device.type, torch.bfloat16)


def _encode_images(vae: Any, images: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Sample scaled latents from the VAE posterior with the given standard normal `noise`."""
    posterior = vae.encode(images).latent_dist
    return (posterior.mean.float() + posterior.std.float() * noise) * vae.config.scaling_factor
