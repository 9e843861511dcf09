"""Large tensors in memory-mapped files, so that the size of a dataset is limited by the disk and not by RAM.

The operating system keeps as many pages in memory as fit, and the processes of one machine share them.
"""

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from threading import Lock
from typing import BinaryIO, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import DTypeLike

from endosynth.errors import InputError
from endosynth.io.atomic import atomic_write, hash_bytes

MAX_IN_MEMORY_BYTES = 64 << 20  # smaller tensors are not worth a file
_ARENA_ALIGNMENT = 16  # bytes


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


# Globals, not ContextVars, so that worker threads share them.
_private_directory: Path | None = None
_shared_directory: Path | None = None
_maps_by_address: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()


@contextmanager
def store_memory_maps(directory: Path, shared_directory: Path | None = None) -> Iterator[None]:
    """Within the block, map unnamed files on the disk of `directory`. Nested blocks keep the outermost setting.

    With `shared_directory`, tensors that have a key are named files there. The caller must delete that directory.
    """
    global _private_directory, _shared_directory
    if _private_directory is not None:
        yield
        return
    _private_directory = directory
    _shared_directory = shared_directory
    try:
        yield
    finally:
        _private_directory = None
        _shared_directory = None


def allocate_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialized CPU tensor, which is memory-mapped if it is large."""
    (tensor,) = create_tensors([TensorSpec(tuple(shape), dtype)], lambda _: None)
    return tensor


def allocate_array(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized NumPy array, which is memory-mapped if it is large."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, allocate_tensor([byte_count], torch.uint8).numpy())


def select_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Like `array[indices]` for non-negative `indices`, but with the storage of `allocate_array`."""
    rows = allocate_array((len(indices), *array.shape[1:]), array.dtype)
    return np.take(array, indices, axis=0, out=rows, mode="clip")  # the default mode buffers the result in RAM


class ArrayArena:
    """Thread-safe storage for many small arrays. After the first block, all blocks are memory-mapped."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._free_space = np.empty(MAX_IN_MEMORY_BYTES, np.uint8)

    def store(self, array: np.ndarray) -> np.ndarray:
        """Return a contiguous copy of `array` in the arena."""
        byte_count = math.ceil(array.nbytes / _ARENA_ALIGNMENT) * _ARENA_ALIGNMENT
        with self._lock:
            if byte_count > len(self._free_space):
                self._free_space = allocate_array([byte_count + 2 * MAX_IN_MEMORY_BYTES], np.uint8)
            stored = np.ndarray(array.shape, array.dtype, self._free_space)
            self._free_space = self._free_space[byte_count:]
        stored[...] = array
        return stored


def create_tensors(specs: Sequence[TensorSpec], fill: Callable[..., object], key: str = "") -> list[torch.Tensor]:
    """Return CPU tensors, memory-mapped if they are large, whose values `fill(*tensors)` has written.

    `key` identifies the values. Of the processes that request the same key, only the first calls `fill`, and all map
    the same file. Such tensors must not be modified.
    """
    if sum(spec.byte_count for spec in specs) <= MAX_IN_MEMORY_BYTES:
        tensors = [torch.empty(spec.shape, dtype=spec.dtype) for spec in specs]
        fill(*tensors)
        return tensors
    if not key or _shared_directory is None:
        directory = _private_directory or Path(tempfile.gettempdir())
        with tempfile.TemporaryFile(dir=directory) as file:  # deleted when it is unmapped, even after a crash
            return _fill_file(file, directory, specs, fill)
    _shared_directory.mkdir(exist_ok=True)
    path = _shared_directory / hash_bytes(repr((key, specs)).encode())
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with atomic_write(path) as temporary_path, temporary_path.open("w+b") as file:
                _fill_file(file, _shared_directory, specs, fill)
                os.fsync(file.fileno())  # other machines may read it
    with path.open("r+b") as file:
        return _map_tensors(file, specs)


def concatenate_chunks(chunks: Iterable[torch.Tensor], count: int, key: str = "") -> torch.Tensor:
    """Like `torch.cat` of chunks with `count` rows in total, but with the storage and `key` of `create_tensors`."""
    remaining_chunks = iter(chunks)
    first_chunk = next(remaining_chunks)

    def copy_chunks(result: torch.Tensor) -> None:
        start = 0
        for chunk in chain([first_chunk], remaining_chunks):
            result[start : start + len(chunk)].copy_(chunk)
            start += len(chunk)

    (result,) = create_tensors([TensorSpec((count, *first_chunk.shape[1:]), first_chunk.dtype)], copy_chunks, key)
    return result


def prefetch_rows(tensor: torch.Tensor, indices: Iterable[int]) -> None:
    """Ask the operating system to read these rows in the background, if `tensor` is memory-mapped."""
    memory_map = _maps_by_address.get(tensor.untyped_storage().data_ptr())
    if memory_map is None or not hasattr(mmap, "MADV_WILLNEED"):
        return
    row_bytes = tensor.stride(0) * tensor.element_size()
    for index in indices:
        start = int(tensor.storage_offset()) * tensor.element_size() + index * row_bytes
        page_offset = start % mmap.PAGESIZE
        memory_map.madvise(mmap.MADV_WILLNEED, start - page_offset, row_bytes + page_offset)


def _get_file_offsets(specs: Sequence[TensorSpec]) -> list[int]:
    """Return the aligned start of each tensor, followed by the file size."""
    alignment = mmap.ALLOCATIONGRANULARITY
    return [0, *accumulate(math.ceil(spec.byte_count / alignment) * alignment for spec in specs)]


def _fill_file(
    file: BinaryIO, directory: Path, specs: Sequence[TensorSpec], fill: Callable[..., object]
) -> list[torch.Tensor]:
    file_size = _get_file_offsets(specs)[-1]
    free_bytes = shutil.disk_usage(directory).free
    if file_size > free_bytes:
        raise InputError(
            f"The frames or their features need another {file_size / 1e9:.1f} GB in {directory}, but "
            f"{free_bytes / 1e9:.1f} GB are free. Free some disk space, choose another --out, or lower `size` in the "
            "plan."
        )
    if hasattr(os, "posix_fallocate"):  # writing to a sparse map on a full disk would kill the process with SIGBUS
        os.posix_fallocate(file.fileno(), 0, file_size)
    else:
        file.truncate(file_size)
    tensors = _map_tensors(file, specs)
    fill(*tensors)
    return tensors


def _map_tensors(file: BinaryIO, specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
    tensors = []
    for spec, offset in zip(specs, _get_file_offsets(specs), strict=False):
        if not spec.byte_count:
            tensors.append(torch.empty(spec.shape, dtype=spec.dtype))
            continue
        memory_map = mmap.mmap(file.fileno(), spec.byte_count, offset=offset)
        tensor = torch.frombuffer(memory_map, dtype=spec.dtype).view(spec.shape)  # keeps the map alive
        _maps_by_address[tensor.data_ptr()] = memory_map
        tensors.append(tensor)
    return tensors
