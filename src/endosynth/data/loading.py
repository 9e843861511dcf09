"""Loading a dataset as tensors of one size. Large ones are memory-mapped, so read them by rows or in chunks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from endosynth.data.dataset import Dataset
from endosynth.imaging.resize import letterbox_image, resize_image
from endosynth.io.atomic import hash_bytes
from endosynth.parallel import parallel_map
from endosynth.progress import track
from endosynth.training.memory_map import TensorSpec, create_tensors, prefetch_rows


@dataclass(frozen=True)
class Frames:
    images: torch.Tensor  # uint8 (n, 3, height, width), channels-last
    masks: torch.Tensor | None  # uint8 (n, height, width) of class IDs; padding is background
    shapes: list[tuple[int, int]]  # each frame's (height, width) before resizing

    def __len__(self) -> int:
        return len(self.images)

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start reading the frames at `indices` in the background."""
        for index in indices:
            prefetch_rows(self.images, [index])
            if self.masks is not None:
                prefetch_rows(self.masks, [index])


def get_frames_key(dataset: Dataset, size: int | tuple[int, int]) -> str:
    """Return a key that identifies the resized frames of `dataset` during one command."""
    file_names = dataset.table.filter(["file_name", "mask_file_name"]).to_numpy().tolist()
    return hash_bytes(repr((str(dataset.root.resolve()), file_names, dataset.info.mask_classes, size)).encode())


def load_frames(dataset: Dataset, size: int | tuple[int, int], *, masks: bool = True) -> Frames:
    """Decode and resize every frame of `dataset`.

    Args:
        dataset: The frames to load.
        size: An integer to letterbox the frames into squares, or (height, width) to stretch them.
        masks: Whether to load the masks, if the dataset has any.
    """
    shape = (size, size) if isinstance(size, int) else size
    has_masks = masks and bool(dataset.info.mask_classes)
    specs = [
        TensorSpec((len(dataset), *shape, 3), torch.uint8),
        TensorSpec((len(dataset) if has_masks else 0, *shape), torch.uint8),
        TensorSpec((len(dataset), 2), torch.int64),
    ]

    def resize_pixels(pixels: np.ndarray) -> np.ndarray:
        return letterbox_image(pixels, size) if isinstance(size, int) else resize_image(pixels, size)

    def decode_frames(images: torch.Tensor, class_ids: torch.Tensor, shapes: torch.Tensor) -> None:
        def decode_frame(index: int) -> None:
            image = dataset.read_image(index)
            images.numpy()[index] = resize_pixels(image)
            shapes.numpy()[index] = image.shape[:2]
            if has_masks:
                class_ids.numpy()[index] = resize_pixels(dataset.read_mask(index))

        for _ in track(parallel_map(decode_frame, range(len(dataset))), "Loading frames", len(dataset)):
            pass

    images, class_ids, shapes = create_tensors(specs, decode_frames, get_frames_key(dataset, size))
    return Frames(
        images=images.permute(0, 3, 1, 2),
        masks=class_ids if has_masks else None,
        shapes=[(height, width) for height, width in shapes.tolist()],
    )
