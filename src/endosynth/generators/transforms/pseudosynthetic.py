"""Augmented copies of real images, each recorded with its source image and its operations."""

import numpy as np
import torch

from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.errors import InputError
from endosynth.generators.base import Generator, TransformedImage
from endosynth.generators.conditioning.tensors import choose_random
from endosynth.generators.transforms.operations import RECIPES, apply_operations
from endosynth.generators.transforms.settings import PseudosyntheticSettings
from endosynth.generators.transforms.source_images import find_real_indices
from endosynth.imaging.resize import resize_long_side

_MAX_ATTEMPTS = 100


class Pseudosynthetic(Generator):
    settings: PseudosyntheticSettings

    def transform(self, dataset: Dataset, label: str | None, rng: torch.Generator) -> TransformedImage:
        indices = find_real_indices(dataset, label)
        numpy_rng = np.random.default_rng(int(torch.randint(2**62, (), generator=rng)))
        sample_operations = RECIPES[self.settings.recipe]
        for _ in range(_MAX_ATTEMPTS):
            index = choose_random(indices, rng)
            operations = sample_operations(numpy_rng)
            mask = None
            if self.conditioning.mask_classes:
                source_mask = resize_long_side(dataset.read_mask(index), self.settings.size)
                mask = apply_operations(operations, source_mask)
                if not _retains_all_classes(source_mask, mask):
                    continue
            return TransformedImage(
                image=apply_operations(operations, resize_long_side(dataset.read_image(index), self.settings.size)),
                mask=mask,
                labels=dataset.select([index]).get_values("label")[0],
                prompt="",  # the source's prompt may describe a position that has changed
                source_indices=(index,),
                operations=operations,
            )
        raise InputError(
            f"The recipe {self.settings.recipe!r} moves the lesions of {dataset.root} out of the image. "
            "Try the other recipe."
        )


def _retains_all_classes(source_mask: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether at least half of each class's area remains. A lesion cropped away would invalidate the label."""
    return bool((2 * _count_class_pixels(mask) >= _count_class_pixels(source_mask)).all())


def _count_class_pixels(mask: np.ndarray) -> np.ndarray:
    return np.bincount(mask.ravel(), minlength=IGNORE_INDEX + 1)[1:IGNORE_INDEX]
