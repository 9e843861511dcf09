"""DINOv2-small (Oquab et al., 2023): frozen for the audit and the probes, trainable for fine-tuned models."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from endosynth.device_selection import cache_per_device
from endosynth.errors import InputError
from endosynth.io.atomic import hash_bytes
from endosynth.pretrained.feature_cache import extract_features
from endosynth.pretrained.hub import load_frozen_timm_model, load_timm_model
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.progress import track
from endosynth.training.device import get_device
from endosynth.training.memory_map import allocate_tensor

DINOV2_MODEL = "vit_small_patch14_dinov2.lvd142m"  # the timm model name
DINOV2_WEIGHTS = f"timm/{DINOV2_MODEL}"  # the Hub repository
DINOV2_PATCH_SIZE = 14
DINOV2_WIDTH = 384

type TokenExtractor = Callable[[torch.Tensor, Sequence[int]], torch.Tensor]

_CPU_BATCH_SIZE = 8
_PROGRESS_DESCRIPTION = "Embedding images"


def create_dinov2(shape: tuple[int, int], *, pretrained: bool = True) -> Any:
    """Return a trainable timm vision transformer whose position embeddings are resized for `shape` (height, width)."""
    return load_timm_model(DINOV2_MODEL, pretrained, img_size=shape, dynamic_img_size=True)


@cache_per_device
def load_frozen_dinov2() -> Any:
    """Return the shared frozen model, on the device."""
    return load_frozen_timm_model(DINOV2_MODEL)


@torch.no_grad()
def extract_dinov2_tokens(images: torch.Tensor, layers: Sequence[int] = ()) -> torch.Tensor:
    """Map `images` (n, 3, h, w) in [0, 1], on the device, to float32 tokens (n, 1 + patch_count, 384).

    The class token is first. `h` and `w` must be multiples of 14. With `layers`, the result is instead the outputs
    of those blocks, counting from 1, concatenated without normalization: (n, 1 + patch_count, len(layers) × 384).
    """
    model = load_frozen_dinov2()
    with get_device().autocast():
        return compute_dinov2_tokens(model, images, layers)


@torch.no_grad()
def extract_dinov2_class_token(images: torch.Tensor) -> torch.Tensor:
    """Return `extract_dinov2_tokens(images)[:, :1]`, without running the last block's MLP on the patch tokens."""
    model = load_frozen_dinov2()
    last_block = model.blocks[-1]
    with get_device().autocast():
        tokens = model.blocks[:-1](_embed_patches(model, images))
        class_token = tokens[:, :1] + last_block.ls1(last_block.attn(last_block.norm1(tokens))[:, :1])
        class_token = class_token + last_block.ls2(last_block.mlp(last_block.norm2(class_token)))
        return model.norm(class_token).float()


def compute_dinov2_tokens(model: Any, images: torch.Tensor, layers: Sequence[int]) -> torch.Tensor:
    """Like `extract_dinov2_tokens`, for any copy of the model and without selecting a precision."""
    tokens = _embed_patches(model, images)
    if not layers:
        return model.norm(model.blocks(tokens)).float()
    return concatenate_block_outputs(model.blocks, tokens, layers)


def concatenate_block_outputs(
    blocks: Sequence[Callable[[torch.Tensor], torch.Tensor]], tokens: torch.Tensor, layers: Sequence[int]
) -> torch.Tensor:
    """Apply `blocks` in order, and concatenate the float32 outputs of `layers`, which count from 1."""
    outputs = []
    for layer, block in enumerate(blocks[: max(layers)], 1):
        tokens = block(tokens)
        if layer in layers:
            outputs.append(tokens.float())
    return torch.cat(outputs, 2)


def embed_images(
    images: torch.Tensor,
    size: int = 224,
    *,
    patches: bool = False,
    layers: Sequence[int] = (),
    cache_directory: Path | None = None,
    extractor: TokenExtractor | None = None,
) -> torch.Tensor:
    """Return DINOv2 features of square uint8 `images` (n, 3, s, s), on the CPU.

    Args:
        images: The images, in [0, 255].
        size: The resolution that the images are resized to; a multiple of 14.
        patches: If True, return all tokens as float16 (n, 1 + patch_count, 384). Otherwise, return the class tokens
            as float32 (n, 384).
        layers: The blocks whose outputs replace the final tokens; see `extract_dinov2_tokens`.
        cache_directory: A feature cache, so that the same `images` are embedded only once.
        extractor: A replacement for `extract_dinov2_tokens`. Its name is part of the cache key.
    """
    if images.dtype != torch.uint8:
        raise InputError(f"Images must be uint8 in [0, 255], but their dtype is {images.dtype}. Convert them to uint8.")

    def embed_batch(batch: torch.Tensor) -> torch.Tensor:
        batch = get_device().to_float_images(batch)
        if batch.shape[-1] != size:
            batch = F.interpolate(batch, (size, size), mode="bicubic", antialias=True).clamp_(0, 1)
        tokens = (extractor or extract_dinov2_tokens)(batch, layers)
        return tokens.half() if patches else tokens[:, 0]

    if cache_directory is None:
        batch_size = get_device().get_batch_size(_CPU_BATCH_SIZE, size)
        starts = track(range(0, len(images), batch_size), _PROGRESS_DESCRIPTION)
        chunks = (embed_batch(images[start : start + batch_size]) for start in starts)
        return _concatenate_features(chunks, len(images), size, patches, layers)
    # Keys cover the whole tensor. Batches, and so rounding, then do not depend on what else has been cached.
    content_hash = hash_bytes(images.permute(0, 2, 3, 1).contiguous().numpy().data)
    extractor_id = (DINOV2_WEIGHTS, f"{size} px", "all tokens" if patches else "class token", *map(str, layers))
    features = extract_features(
        [f"{content_hash}-{index}" for index in range(len(images))],
        lambda index: images[index],
        embed_batch,
        cache_directory=cache_directory,
        extractor_id=(*extractor_id, extractor.__name__) if extractor else extractor_id,
        description=_PROGRESS_DESCRIPTION,
        cpu_batch_size=_CPU_BATCH_SIZE,
    )
    return _concatenate_features(features.iterate_chunks(), len(images), size, patches, layers)


def _concatenate_features(
    chunks: Iterable[torch.Tensor], image_count: int, size: int, patches: bool, layers: Sequence[int]
) -> torch.Tensor:
    """Copy `chunks` into one CPU tensor. Patch tokens are memory-mapped if they are large."""
    width = DINOV2_WIDTH * max(1, len(layers))
    if patches:
        token_count = 1 + (size // DINOV2_PATCH_SIZE) ** 2
        features = allocate_tensor((image_count, token_count, width), torch.float16)
    else:
        features = torch.empty(image_count, width)
    start = 0
    for chunk in chunks:
        features[start : start + len(chunk)] = chunk
        start += len(chunk)
    return features


def _embed_patches(model: Any, images: torch.Tensor) -> torch.Tensor:
    """Return the input of the first block, (n, 1 + patch_count, 384)."""
    patch_tokens = model.patch_embed.proj(normalize_imagenet(images)).flatten(2).transpose(1, 2)
    tokens = torch.cat([model.cls_token.expand(images.shape[0], -1, -1), patch_tokens], 1)
    return tokens + resize_position_embeddings(model.pos_embed, model.patch_embed.grid_size, images)


def resize_position_embeddings(
    embeddings: torch.Tensor, grid_size: tuple[int, int], images: torch.Tensor
) -> torch.Tensor:
    """Resize the `embeddings` of `grid_size` patches to those (1, 1 + patch_count, 384) of `images` (n, 3, h, w).

    The interpolation is not antialiased, as in `transformers.Dinov2Model`. timm's default is antialiased and gives
    different features, which would invalidate stored probes and scores.
    """
    height, width = images.shape[-2:]
    grid = embeddings[:, 1:].unflatten(1, grid_size).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, (height // DINOV2_PATCH_SIZE, width // DINOV2_PATCH_SIZE), mode="bicubic")
    return torch.cat([embeddings[:, :1], grid.flatten(2).transpose(1, 2)], 1)
