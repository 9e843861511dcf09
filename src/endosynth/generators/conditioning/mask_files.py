"""The masks that a user passes to `generate`: files or arrays."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.errors import InputError
from endosynth.generators.conditioning.masks import fill_from_nearest
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.imaging.resize import MIN_IMAGE_SIZE, resize_long_side
from endosynth.io.annotations import VOC_VOID_COLOR
from endosynth.io.images import InvalidFileError, decode_image

_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp"}
_CLASS_ID_LIMIT = 16  # smaller values are taken as class IDs, not as gray levels

MaskInput = str | Path | np.ndarray | torch.Tensor


def create_mask_readers(masks: MaskInput, conditioning: ConditioningSpec, size: int) -> list[Callable[[], np.ndarray]]:
    """Return a function for each mask in a file, a directory, or an array (height, width) or (count, height, width)."""
    if not conditioning.mask_classes:
        raise InputError("The model was trained without masks, so it cannot be conditioned on one. Remove --mask.")
    if isinstance(masks, str | Path):
        return [partial(read_mask_file, path, conditioning, size) for path in list_mask_files(Path(masks))]
    if not isinstance(masks, np.ndarray | torch.Tensor):
        raise InputError(f"The masks must be a path, an array or a tensor, not {type(masks).__name__}.")
    values = masks.detach().cpu().numpy() if isinstance(masks, torch.Tensor) else masks
    has_valid_shape = values.ndim in (2, 3) and values.size > 0 and min(values.shape[-2:]) >= MIN_IMAGE_SIZE
    if not has_valid_shape or values.dtype.kind not in "biuf":
        raise InputError(
            f"The masks have the shape {values.shape} and the type {values.dtype}. "
            "Pass class IDs of shape (height, width) or (count, height, width)."
        )
    return [
        partial(_convert_mask, mask, f"Mask {index}", conditioning, size)
        for index, mask in enumerate(values.reshape(-1, *values.shape[-2:]))
    ]


def list_mask_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the image files in that directory, sorted by name."""
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")]
    if not files:
        raise InputError(f"{path} contains no masks. Pass --mask a PNG file, or the directory that contains the files.")
    return sorted(files)


def read_mask_file(path: Path, conditioning: ConditioningSpec, size: int) -> np.ndarray:
    """Return uint8 class IDs, resized so that the long side is `size`.

    The file contains class IDs or, for a model with one foreground class, a white shape on black.
    """
    try:
        values = decode_image(path, str(path))
    except InvalidFileError as error:
        raise InputError(str(error)) from None
    return _convert_mask(values, str(path), conditioning, size)


def _convert_mask(values: np.ndarray, source: str, conditioning: ConditioningSpec, size: int) -> np.ndarray:
    class_count = len(conditioning.mask_classes)
    legend = ", ".join(f"{class_id} {name}" for class_id, name in enumerate(conditioning.mask_classes))
    if values.ndim == 3:
        if class_count > 2 and np.ptp(values, axis=2).any():
            raise InputError(
                f"{source} is a color image, so its classes are ambiguous. Save it as grayscale class IDs: {legend}."
            )
        is_annotated = (values != VOC_VOID_COLOR).any(axis=2)
        values = values.max(axis=2) * is_annotated
    if class_count == 2 and not _contains_class_ids(values):
        values = values > values.max() / 2
    if unknown_values := set(np.unique(values).tolist()) - {*range(class_count), IGNORE_INDEX}:
        raise InputError(
            f"{source} contains the value {min(unknown_values)}. Save it with the model's class IDs: {legend}."
        )
    mask = resize_long_side(values.astype(np.uint8), size)
    return fill_from_nearest(mask, mask == IGNORE_INDEX)


def _contains_class_ids(values: np.ndarray) -> bool:
    return bool((values == 1).any() and ((values < _CLASS_ID_LIMIT) | (values == IGNORE_INDEX)).all())
