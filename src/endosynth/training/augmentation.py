"""Batched geometric and color augmentation, with an independent random transform for each image."""

import math

import torch
from torch.nn import functional as F

from endosynth.schema import FrozenModel
from endosynth.training.device import move_tensor


class Augmentation(FrozenModel):
    mirror: bool = False  # random horizontal flips
    flips: bool = False  # random horizontal and vertical flips
    degrees: float = 0  # maximum rotation in either direction
    zoom: float = 1  # maximum factor for zooming in or out
    shift: float = 0  # maximum translation, as a fraction of the image size
    color: float = 0  # maximum log-factor of brightness, contrast, saturation and gamma; channel gains use a quarter


CLASSIC = Augmentation(mirror=True, degrees=30, zoom=1.1, shift=0.2)  # as in the endometriosis paper
LIGHT = Augmentation(flips=True)
STRONG = Augmentation(flips=True, degrees=180, zoom=1.55, shift=0.12, color=0.3)


def sample_symmetric_uniform(rng: torch.Generator, *shape: int) -> torch.Tensor:
    """Sample uniformly from [-1, 1), on the device of `rng`."""
    return torch.rand(shape, generator=rng, device=rng.device) * 2 - 1


def make_affine_matrices(
    flips: torch.Tensor, angle: torch.Tensor, zoom: torch.Tensor, shift: torch.Tensor
) -> torch.Tensor:
    """Return matrices (n, 2, 3) for `warp_images`.

    Args:
        flips: (n, 2), -1 to flip the x or y axis and 1 to keep it.
        angle: (n,), rotation in radians.
        zoom: (n,), magnification factor.
        shift: (n, 2), translation as a fraction of half the image size.
    """
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    return torch.cat([rotation * flips[:, None] / zoom[:, None, None], shift[..., None]], 2)


def warp_images(images: torch.Tensor, matrices: torch.Tensor, mode: str = "bilinear") -> torch.Tensor:
    """Resample float `images` (n, c, h, w) with affine `matrices` (n, 2, 3), padding with zeros."""
    with torch.autocast(images.device.type, enabled=False):  # bfloat16 is too coarse for pixel coordinates
        grid = F.affine_grid(move_tensor(matrices, images.device).float(), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, mode=mode, align_corners=False)


def crop_images(images: torch.Tensor, offsets: torch.Tensor, size: int, *, wrap: bool = False) -> torch.Tensor:
    """Take a channels-last square of `size` pixels from each of `images` (n, c, h, w), at its (top, left) `offsets`.

    With `wrap`, coordinates outside a square image wrap around, as in `torch.roll`.
    """
    batch_size, channel_count, _, width = images.shape
    positions = move_tensor(offsets, images.device)[..., None] + torch.arange(size, device=images.device)
    if wrap:
        positions = positions % width
    pixel_indices = (positions[:, 0, :, None] * width + positions[:, 1, None, :]).flatten(1)
    pixels = images.permute(0, 2, 3, 1).flatten(1, 2)
    cropped = pixels.gather(1, pixel_indices[..., None].expand(-1, -1, channel_count))
    return cropped.view(batch_size, size, size, channel_count).permute(0, 3, 1, 2)


def apply_symmetries(images: torch.Tensor, symmetries: torch.Tensor) -> torch.Tensor:
    """Transform each square image (n, c, size, size) by its entry of `symmetries`, on the same device.

    Symmetry k in 0..3 is k quarter turns, and 4..7 transpose the image first.
    """
    symmetries = symmetries.view(-1, 1, 1, 1)
    turns = symmetries % 4
    # Every symmetry equals an optional transpose, then an optional vertical and an optional horizontal flip.
    images = torch.where((symmetries > 3) ^ (turns % 2 == 1), images.mT, images)
    images = torch.where((turns == 1) | (turns == 2), images.flip(-2), images)
    return torch.where(turns >= 2, images.flip(-1), images)


def sample_affine_matrices(shape: torch.Size, augmentation: Augmentation, rng: torch.Generator) -> torch.Tensor:
    """Sample the geometric transforms of `augmentation` for images of `shape` (n, c, h, w), for `warp_images`."""
    batch_size, _, height, width = shape
    is_flip_allowed = torch.tensor([augmentation.mirror or augmentation.flips, augmentation.flips])
    is_flipped = (sample_symmetric_uniform(rng, batch_size, 2) < 0) & is_flip_allowed
    matrices = make_affine_matrices(
        flips=torch.where(is_flipped, -1.0, 1.0),
        angle=sample_symmetric_uniform(rng, batch_size) * math.radians(augmentation.degrees),
        zoom=augmentation.zoom ** sample_symmetric_uniform(rng, batch_size),
        shift=sample_symmetric_uniform(rng, batch_size, 2) * 2 * augmentation.shift,
    )
    # Correct for the aspect ratio, so that a rotation does not shear a non-square image.
    matrices[:, :, :2] *= torch.tensor([[1, height / width], [width / height, 1]])
    return matrices


def augment_images(
    images: torch.Tensor, matrices: torch.Tensor, augmentation: Augmentation, rng: torch.Generator
) -> torch.Tensor:
    """Apply the color jitter of `augmentation` to `images` (n, 3, h, w) in [0, 1], and warp them with `matrices`."""
    if augmentation.color:
        images = _jitter_colors(images, augmentation.color, rng)
    return warp_images(images, matrices).contiguous(memory_format=torch.channels_last)


def augment_batch(
    images: torch.Tensor, masks: torch.Tensor | None, augmentation: Augmentation, rng: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Augment `images` (n, 3, h, w) in [0, 1], and apply the same geometric transforms to `masks` (n, h, w)."""
    matrices = sample_affine_matrices(images.shape, augmentation, rng)
    if masks is not None:
        masks = warp_images(masks[:, None].float(), matrices, "nearest")[:, 0].to(masks.dtype)
    return augment_images(images, matrices, augmentation, rng), masks


def _jitter_colors(images: torch.Tensor, strength: float, rng: torch.Generator) -> torch.Tensor:
    factors = move_tensor((sample_symmetric_uniform(rng, len(images), 7, 1, 1) * strength).exp(), images.device)
    brightness, contrast, saturation, gamma, channel_gains = factors.split([1, 1, 1, 1, 3], 1)
    images = images.mean(1, keepdim=True).lerp(images, saturation)
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, contrast)
    return (images * brightness * channel_gains**0.25).clamp(0, 1) ** gamma
