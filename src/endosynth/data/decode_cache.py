"""A disk cache of decoded pixels, so that a command decodes each file once without keeping the dataset in memory."""

import os
import shutil
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock

import numpy as np

_MAX_FREE_SPACE_FRACTION = 0.1  # once the cache is full, other files are decoded on every read


class DecodedImageCache:
    """Raw uint8 arrays in an unnamed temporary file, which the operating system deletes even after a crash."""

    def __init__(self, directory: Path) -> None:
        self.file = TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
        self.remaining_bytes = _MAX_FREE_SPACE_FRACTION * shutil.disk_usage(directory).free
        self.lock = Lock()
        self.entries: dict[Hashable, tuple[int, tuple[int, ...]]] = {}  # key -> (file offset, array shape)

    def get(self, key: Hashable) -> np.ndarray | None:
        with self.lock:
            if key not in self.entries:
                return None
            offset, shape = self.entries[key]
            self.file.seek(offset)
            pixels = np.empty(shape, np.uint8)
            return pixels if self.file.readinto(pixels.data) == pixels.nbytes else None

    def put(self, key: Hashable, pixels: np.ndarray) -> None:
        # Write errors are ignored: if the disk is full, the next write of real output reports it.
        with self.lock, suppress(OSError):
            if pixels.nbytes > self.remaining_bytes:
                return
            self.remaining_bytes -= pixels.nbytes
            offset = self.file.seek(0, os.SEEK_END)
            if self.file.write(pixels.data) == pixels.nbytes:
                self.entries[key] = (offset, pixels.shape)

    def close(self) -> None:
        with self.lock:
            self.remaining_bytes = 0
            self.entries = {}
            self.file.close()


_active_cache: DecodedImageCache | None = None  # a global, not a ContextVar, so that worker threads share it


@contextmanager
def cache_decoded_images(directory: Path) -> Iterator[None]:
    """Cache decoded pixels within the block, on the disk of `directory`. Nested blocks share the outermost cache."""
    global _active_cache
    if _active_cache is not None:
        yield
        return
    cache = DecodedImageCache(directory)
    _active_cache = cache
    try:
        yield
    finally:
        _active_cache = None
        cache.close()


def get_or_decode(path: Path, mode: str, decode: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the cached pixels of `path` in the Pillow `mode`, or call `decode`. The caller may modify the result.

    `decode` must return a contiguous uint8 array.
    """
    cache = _active_cache
    if cache is None:
        return decode()
    file_status = path.stat()
    key = (str(path.absolute()), mode, file_status.st_mtime_ns, file_status.st_size)
    pixels = cache.get(key)
    if pixels is None:
        pixels = decode()
        cache.put(key, pixels)
    return pixels
