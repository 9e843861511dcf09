"""Saving and loading tensors as safetensors files. Nothing is unpickled."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from endosynth.errors import InputError
from endosynth.io.atomic import atomic_write
from endosynth.io.records import FORMAT_VERSION, check_format_version
from endosynth.migration import checkpoints, downstream, engines, generators

Tensors = dict[str, torch.Tensor]

_V1_TENSOR_RENAMES = (
    *checkpoints.TENSOR_RENAMES,
    *generators.TENSOR_RENAMES,
    *engines.TENSOR_RENAMES,
    *downstream.TENSOR_RENAMES,
)


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write `tensors` atomically, with the format version in the file's metadata."""
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as temporary_path:
        # safetensors creates files that only their owner can read. Restore the mode that the umask gives.
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(cpu_tensors, temporary_path, metadata={"format_version": str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from None
        temporary_path.chmod(default_mode)


def load_tensors(path: Path, *, migrate: bool = True) -> Tensors:
    """Read all tensors onto the CPU, renaming those of a format version 1 file.

    Pass `migrate=False` for third-party weights, whose tensor names must not change.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it, or delete it and run again.") from None
    if not migrate:
        return tensors
    version = metadata.get("format_version", "1")
    if version.isdecimal():
        check_format_version(int(version), path)
    if version == "1":
        return {_migrate_tensor_name(name): tensor for name, tensor in tensors.items()}
    return tensors


def add_prefix(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Return `tensors` with each name changed to "{prefix}.{name}"."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """Return the tensors whose names start with "{prefix}.", with that prefix removed."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def _migrate_tensor_name(name: str) -> str:
    for pattern, replacement in _V1_TENSOR_RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
