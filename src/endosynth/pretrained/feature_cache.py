"""An on-disk cache of per-image features. Features are extracted once and read back in chunks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from endosynth.errors import InputError
from endosynth.io.atomic import hash_bytes
from endosynth.io.output_directory import LOCK_FILE
from endosynth.io.tensors import save_tensors
from endosynth.parallel import parallel_map
from endosynth.progress import track
from endosynth.training.device import get_device

CHUNK_SIZE = 64  # images per cache file, and so the largest batch


@dataclass(frozen=True)
class CachedFeatures:
    """The features of a sequence of images, each of shape (width,) or (token_count, width)."""

    locations: list[tuple[Path, str]]  # for each image, its cache file and its tensor name in that file

    def __len__(self) -> int:
        return len(self.locations)

    def select(self, indices: np.ndarray) -> "CachedFeatures":
        return CachedFeatures([self.locations[index] for index in indices])

    def iterate_chunks(self) -> Iterator[torch.Tensor]:
        """Yield the features in order, as CPU tensors of at most `CHUNK_SIZE` images."""
        for locations in batched(self.locations, CHUNK_SIZE):
            files = {path: _open_cache_file(path) for path in {path for path, _ in locations}}
            with torch.autocast("cpu", enabled=False):  # bfloat16 autocast cannot stack float16 tensors
                chunk = torch.stack([files[path].get_tensor(key) for path, key in locations])
            yield chunk

    @cached_property
    def vectors(self) -> np.ndarray:
        """One float32 vector per image, (n, width). For token features, it is the class token."""
        chunks = (chunk[:, 0] if chunk.ndim == 3 else chunk for chunk in self.iterate_chunks())
        return np.concatenate([chunk.numpy().astype(np.float32) for chunk in chunks])

    @cached_property
    def pooled_tokens(self) -> torch.Tensor:
        """The class token concatenated with the mean patch token, (n, 2 × width). For token features only."""
        return torch.cat(
            [torch.cat([chunk[:, 0].float(), chunk[:, 1:].float().mean(1)], 1) for chunk in self.iterate_chunks()]
        )


def extract_features(
    keys: Sequence[str],
    load_input: Callable[[int], torch.Tensor],
    network: Callable[[torch.Tensor], torch.Tensor],
    *,
    cache_directory: Path,
    extractor_id: tuple[str, ...],
    description: str,
    cpu_batch_size: int = 4,
) -> CachedFeatures:
    """Return the features of each image, running `network` only on images that are not cached yet.

    Args:
        keys: A content hash for each image. Images with equal keys share a cache entry, also across datasets.
        load_input: Returns the preprocessed image at an index of `keys`. It is called from several threads.
        network: Maps a batch of those inputs, on the device, to features (n, ...).
        cache_directory: The cache root, which concurrent commands may share.
        extractor_id: Identifies the weights, the layer and the preprocessing. Each ID has its own cache entries.
        description: The label of the progress bar.
        cpu_batch_size: The batch size on a CPU, where small batches stay in the processor cache.
    """
    device = get_device()
    batch_size = device.get_batch_size(cpu_batch_size)
    # Part of the cache key: "float16", or else whether bfloat16 is used.
    precision = "float16" if device.float16 else device.bfloat16
    directory = cache_directory / hash_bytes(repr((*extractor_id, precision)).encode())
    path_by_key: dict[str, Path] = {}
    for path in sorted(directory.glob("*.safetensors")):
        path_by_key |= dict.fromkeys(_open_cache_file(path).keys(), path)
    missing_index_by_key = {key: index for index, key in enumerate(keys) if key not in path_by_key}
    for chunk_keys in track(list(batched(missing_index_by_key, CHUNK_SIZE)), description):
        inputs = list(parallel_map(load_input, [missing_index_by_key[key] for key in chunk_keys]))
        features: list[torch.Tensor] = []
        with torch.no_grad():
            for batch in batched(inputs, batch_size):
                outputs = network(torch.stack(batch).to(device.torch_device)).cpu()
                features += [output.clone() for output in outputs]  # safetensors rejects shared storage
        path = directory / f"{hash_bytes(repr(list(chunk_keys)).encode())}.safetensors"
        with FileLock(cache_directory / LOCK_FILE):
            save_tensors(path, dict(zip(chunk_keys, features, strict=True)))
        path_by_key |= dict.fromkeys(chunk_keys, path)
    return CachedFeatures([(path_by_key[key], key) for key in keys])


def _open_cache_file(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"The cached features in {path} cannot be read ({error}). Delete it and run again.") from None
