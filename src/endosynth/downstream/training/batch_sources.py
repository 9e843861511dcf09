"""Sources of training batches: images augmented on every step, or augmented and embedded once for a probe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import torch
from torch.nn import functional as F

from endosynth.data.loading import Frames
from endosynth.downstream.detection.transforms import flip_boxes, warp_boxes
from endosynth.downstream.models.probes import GUIDE_PIXELS_PER_PATCH, create_guide_images
from endosynth.pretrained.dinov2 import embed_images
from endosynth.pretrained.dinov2_int8 import extract_int8_layers
from endosynth.pretrained.int8_linear import is_int8_preferred
from endosynth.training.augmentation import Augmentation, augment_batch, augment_images, sample_affine_matrices
from endosynth.training.device import get_device
from endosynth.training.memory_map import allocate_tensor

NO_AUGMENTATION = Augmentation()
_AUGMENTATION_BATCH_SIZE = 32


class Batch(NamedTuple):
    images: torch.Tensor  # float (n, 3, h, w) in 0..1; for a probe, the guide images
    tokens: torch.Tensor  # for a probe, float (n, 1 + patches, width); otherwise empty, (n, 0)
    targets: torch.Tensor  # class IDs (n, h, w), float boxes (n, boxes, 5), or multi-hot labels (n, classes)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*batches, strict=True)))

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        """The positional arguments of the network."""
        return (self.images, self.tokens) if self.tokens.numel() else (self.images,)

    @property
    def has_masks(self) -> bool:
        return self.targets.ndim == 3 and not self.has_boxes

    @property
    def has_boxes(self) -> bool:
        return self.targets.ndim == 3 and self.targets.is_floating_point()


class BatchSource(Protocol):
    def get_batch(self, indices: torch.Tensor, rng: torch.Generator) -> Batch: ...


@dataclass(frozen=True)
class AugmentedBatchSource:
    frames: Frames
    labels: torch.Tensor  # multi-hot (n, classes); the targets if `frames` has no masks
    augmentation: Augmentation
    boxes: torch.Tensor | None = None  # padded (n, boxes, 5); if given, they are the targets

    def get_batch(self, indices: torch.Tensor, rng: torch.Generator) -> Batch:
        device = get_device()
        self.frames.prefetch(indices.tolist())  # reads the rows concurrently
        masks = None if self.frames.masks is None else device.move_tensor(self.frames.masks[indices])
        images = device.to_float_images(self.frames.images[indices])
        if self.boxes is not None:
            return self._create_box_batch(images, self.boxes[indices], rng)
        if self.augmentation != NO_AUGMENTATION:
            images, masks = augment_batch(images, masks, self.augmentation, rng)
        targets = device.move_tensor(self.labels[indices]) if masks is None else masks
        return Batch(images, images.new_empty(len(indices), 0), targets)

    def _create_box_batch(self, images: torch.Tensor, boxes: torch.Tensor, rng: torch.Generator) -> Batch:
        if self.augmentation != NO_AUGMENTATION:
            matrices = sample_affine_matrices(images.shape, self.augmentation, rng)
            images = augment_images(images, matrices, self.augmentation, rng)
            boxes = warp_boxes(boxes, matrices)
        return Batch(images, images.new_empty(len(images), 0), get_device().move_tensor(boxes))


@dataclass(frozen=True)
class CachedFeatureSource:
    views: list[Batch]  # each holds one augmented copy of every image, as uint8 images and float16 tokens
    flip_axes: tuple[int, ...]  # the axes along which a batch with masks or boxes is flipped at random

    @classmethod
    def from_images(
        cls,
        source: AugmentedBatchSource,
        view_count: int,
        rng: torch.Generator,
        cache_directory: Path | None,
        layers: Sequence[int] = (),
    ) -> Self:
        augmentation = source.augmentation
        flip_axes: tuple[int, ...] = ()
        if augmentation.flips:
            flip_axes = (-2, -1)
        elif augmentation.mirror:
            flip_axes = (-1,)
        if not augmentation.degrees and (source.frames.masks is not None or source.boxes is not None):
            # `get_batch` applies the flips, so one unaugmented view is enough.
            source = replace(source, augmentation=NO_AUGMENTATION)
        if source.augmentation == NO_AUGMENTATION:
            view_count = 1
        return cls([_embed_view(source, rng, cache_directory, layers) for _ in range(view_count)], flip_axes)

    def get_batch(self, indices: torch.Tensor, rng: torch.Generator) -> Batch:
        device = get_device()
        view_indices = torch.randint(len(self.views), (len(indices),), generator=rng).tolist()
        samples = [
            [tensor[index] for tensor in self.views[view_index]]
            for index, view_index in zip(indices.tolist(), view_indices, strict=True)
        ]
        with torch.autocast("cpu", enabled=False):  # bfloat16 autocast on the CPU cannot stack float16 tensors
            batch = Batch(*(device.move_tensor(torch.stack(tensors)) for tensors in zip(*samples, strict=True)))
        if self.flip_axes and (batch.has_masks or batch.has_boxes):
            batch = _flip_batch(batch, [axis for axis in self.flip_axes if torch.rand((), generator=rng) < 0.5])
        return Batch(device.to_float_images(batch.images), batch.tokens.float(), batch.targets)


def _flip_batch(batch: Batch, axes: list[int]) -> Batch:
    """Flip the guide images, the targets and the grid of patch tokens. This multiplies the cached views at no cost."""
    grid_size = batch.images.shape[-1] // GUIDE_PIXELS_PER_PATCH
    patch_order = torch.arange(1, 1 + grid_size**2).view(grid_size, grid_size).flip(axes).flatten()
    token_order = F.pad(patch_order, (1, 0))  # the class token stays first
    targets = flip_boxes(batch.targets, axes) if batch.has_boxes else batch.targets.flip(axes)
    return Batch(batch.images.flip(axes), batch.tokens[:, get_device().move_tensor(token_order)], targets)


def _embed_view(
    source: AugmentedBatchSource, rng: torch.Generator, cache_directory: Path | None, layers: Sequence[int]
) -> Batch:
    """Augment every image once, and return its guide image, its DINOv2 tokens and its target on the CPU."""
    count, _, height, size = source.frames.images.shape
    images = allocate_tensor((count, height, size, 3), torch.uint8).permute(0, 3, 1, 2)
    for start in range(0, count, _AUGMENTATION_BATCH_SIZE):
        rows = slice(start, min(count, start + _AUGMENTATION_BATCH_SIZE))
        batch = source.get_batch(torch.arange(rows.start, rows.stop), rng)
        batch_guides = _quantize_images(create_guide_images(batch.images))
        batch_targets = batch.targets
        if batch.has_masks:
            batch_targets = F.interpolate(batch.targets[:, None], batch_guides.shape[-1], mode="nearest-exact")[:, 0]
        if start == 0:
            guide_images = allocate_tensor((count, *batch_guides.shape[1:]), batch_guides.dtype)
            targets = allocate_tensor((count, *batch_targets.shape[1:]), batch_targets.dtype)
        images[rows] = _quantize_images(batch.images)
        guide_images[rows] = batch_guides
        targets[rows] = batch_targets.cpu()
    # Rounding errors are far smaller than the augmentation. Evaluated images get the exact tokens of a saved predictor.
    is_int8 = bool(layers) and source.augmentation != NO_AUGMENTATION and is_int8_preferred()
    extractor = extract_int8_layers if is_int8 else None
    tokens = embed_images(
        images, size, patches=True, layers=layers, cache_directory=cache_directory, extractor=extractor
    )
    return Batch(guide_images, tokens, targets)


def _quantize_images(images: torch.Tensor) -> torch.Tensor:
    """Convert images in 0..1 to uint8 on the CPU."""
    return (images * 255).round().byte().cpu()
