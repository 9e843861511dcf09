"""Memoization of frozen DINOv2 tokens on disk, because many tests, workers and subprocesses embed the same frames.

The audit's tokens are stored per image. Their rounding then does not depend on the batch, so a test of that property
must call the functions of `endosynth.pretrained`, or disable the memo.
"""

import hashlib
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from endosynth.auditing import encoders
from endosynth.pretrained import dinov2
from endosynth.training.device import get_device

DIRECTORY_VARIABLE = "ENDOSYNTH_TEST_FEATURE_MEMO"  # the memo is disabled while this environment variable is unset
AUDIT_FUNCTION_NAMES = ("extract_dinov2_tokens", "extract_dinov2_class_token", "extract_int8_tokens")


def install_feature_memo():
    dinov2.compute_dinov2_tokens = memoize_batches(dinov2.compute_dinov2_tokens)
    for name in AUDIT_FUNCTION_NAMES:
        setattr(encoders, name, memoize_images(getattr(encoders, name)))


@contextmanager
def disable_feature_memo():
    with patch.dict(os.environ):
        os.environ.pop(DIRECTORY_VARIABLE, None)
        yield


def memoize_batches(compute_tokens):
    def load_or_compute_tokens(model, images, layers):
        if not can_memoize(images) or model is not dinov2.load_frozen_dinov2():
            return compute_tokens(model, images, layers)
        path = get_entry_path(images, images.stride(), tuple(layers), torch.is_autocast_enabled("cpu"))
        if not path.exists():
            save_entry(path, compute_tokens(model, images, layers))
        return load_entry(path)

    return load_or_compute_tokens


def memoize_images(extract_tokens):
    def load_or_extract_tokens(images, **options):
        if not can_memoize(images):
            return extract_tokens(images, **options)
        paths = [get_entry_path(image, extract_tokens.__name__, options, get_device().bfloat16) for image in images]
        missing_indices = [index for index, path in enumerate(paths) if not path.exists()]
        if missing_indices:
            with disable_feature_memo():  # do not store the batch as well
                new_tokens = extract_tokens(images[missing_indices], **options)
            for index, tokens in zip(missing_indices, new_tokens, strict=True):
                save_entry(paths[index], tokens)
        return torch.stack([load_entry(path) for path in paths])

    return load_or_extract_tokens


def can_memoize(images):
    is_plain_call = type(images) is torch.Tensor and images.is_cpu and not torch.is_grad_enabled()
    return is_plain_call and DIRECTORY_VARIABLE in os.environ


def get_entry_path(pixels, *options):
    key = hashlib.sha256(repr((pixels.shape, options)).encode() + pixels.float().numpy().tobytes()).hexdigest()
    return Path(os.environ[DIRECTORY_VARIABLE], key)


def save_entry(path, tokens):
    """Write atomically. An existing entry is kept, so that all processes read the same tokens."""
    partial_path = path.with_suffix(f".{os.getpid()}")
    save_file({"tokens": tokens.contiguous()}, partial_path)
    with suppress(FileExistsError):
        path.hardlink_to(partial_path)
    partial_path.unlink()


def load_entry(path):
    return load_file(path)["tokens"].clone()
