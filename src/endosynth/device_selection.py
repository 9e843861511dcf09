"""The device that the user requested. This module does not import PyTorch; `training.device` resolves the name."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from endosynth.errors import InputError

_DEVICE_PATTERN = re.compile(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?")

_selected_name: str | None = None  # a global, not a ContextVar, so that worker threads share it


def get_requested_device() -> str:
    """Return the name passed to `use_device`, or else ENDOSYNTH_DEVICE, or else "auto"."""
    return _selected_name or _validate_device_name(os.environ.get("ENDOSYNTH_DEVICE") or "auto")


@contextmanager
def use_device(name: str | None) -> Iterator[None]:
    """Compute on "cpu", "cuda", "cuda:N", "mps" or "auto" within the block. None keeps the current selection."""
    global _selected_name
    previous_name = _selected_name
    if name is not None:
        _selected_name = _validate_device_name(str(name))
    try:
        yield
    finally:
        _selected_name = previous_name


def cache_per_device[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Like `functools.cache`, with separate results for each requested device."""

    @cache
    def call_on_device(device_name: str, /, *args: Any, **kwargs: Any) -> R:
        return function(*args, **kwargs)

    @wraps(function)
    def get_cached_result(*args: P.args, **kwargs: P.kwargs) -> R:
        return call_on_device(get_requested_device(), *args, **kwargs)  # type: ignore[arg-type]

    get_cached_result.cache_clear = call_on_device.cache_clear  # type: ignore[attr-defined]
    return get_cached_result


def _validate_device_name(name: str) -> str:
    if not _DEVICE_PATTERN.fullmatch(name):
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    return name
