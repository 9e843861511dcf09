"""A PyTorch dataset that generates its images on demand."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from endosynth.arguments import check_arguments
from endosynth.data.torch_dataset import ImageDataset, Item, ItemFormat, Target, Transform
from endosynth.errors import InputError
from endosynth.generators.conditioning.mask_files import MaskInput
from endosynth.generators.generation.pipeline import ImageGenerator, load_generator
from endosynth.generators.generation.request import BALANCED_MIX
from endosynth.generators.generation.sampler import GeneratedSample, ImageSampler


class SyntheticDataset(torch.utils.data.Dataset[Item]):
    """Generates items in the format of `load_dataset`. Item i is image i of `generator.sample(length, seed=seed)`.

    Args:
        generator: The result of `load_generator`, or anything that it accepts.
        length: The number of images in an epoch.
        like: A dataset from `load_dataset`, to be mixed with this one. Its size, target and class indices are used.
        size: The size of the square images. By default the model's.
        target: "mask", "boxes" or "label". The default is the first of these that the model generates.
        transform: Applied to each item, such as a `torchvision.transforms.v2` pipeline.
        label, prompt, masks, mix, lesion_area, guidance, steps, seed: As in `ImageGenerator.sample`.
    """

    @check_arguments
    def __init__(
        self,
        generator: ImageGenerator | str | Path,
        length: int,
        *,
        like: ImageDataset | None = None,
        size: int | None = None,
        target: str | None = None,
        transform: Transform | None = None,
        label: str | None = None,
        prompt: str | Sequence[str] | None = None,
        masks: MaskInput | None = None,
        mix: str = BALANCED_MIX,
        lesion_area: str | Sequence[float] | None = None,
        guidance: float | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self.generator = generator if isinstance(generator, ImageGenerator) else load_generator(generator)
        self.transform = transform
        self.item_format = _select_item_format(self.generator, like, size, target)
        self._options: dict[str, Any] = {
            "count": length,
            "label": label,
            "mix": mix,
            "lesion_area": lesion_area,
            "size": self.item_format.size,
            "guidance": guidance,
            "steps": steps,
            "seed": seed,
        }
        self._prompt = prompt
        self._masks = masks
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see `set_epoch`
        self._sampler: ImageSampler | None = None
        self._get_sampler()  # rejects invalid options here, instead of in a worker

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names by index."""
        return self.item_format.classes

    @check_arguments
    def set_epoch(self, epoch: int) -> None:
        """Generate all subsequent items with the seed `seed + epoch`."""
        if epoch < 0:
            raise InputError(f"Invalid epoch {epoch}. Pass 0 or more.")
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._options["count"]

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Generate several items as one batch. `DataLoader` calls this."""
        all_indices = range(len(self))  # resolves negative indices, and converts NumPy's, which would alter the seed
        samples = self.generator.sample_indices(self._get_sampler(), [all_indices[index] for index in indices])
        return [self._create_item(sample) for sample in samples]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sampler": None}  # it refers to the networks, which each worker loads itself

    def _get_sampler(self) -> ImageSampler:
        if self._sampler is None:
            self._sampler = self.generator.create_sampler(self._options, prompt=self._prompt, masks=self._masks)
        request = self._sampler.request
        return replace(self._sampler, request=request.model_copy(update={"seed": request.seed + int(self._epoch)}))

    def _create_item(self, sample: GeneratedSample) -> Item:
        generator_classes = _get_classes_by_target(self.generator).get(self.item_format.target, ())
        names = _match_classes(generator_classes, self.item_format)
        mask = sample.mask
        if self.item_format.target == "mask":
            mask_values = np.arange(256, dtype=np.uint8)
            mask_values[: len(generator_classes)] = [self.classes.index(names[name]) for name in generator_classes]
            mask = mask_values[mask]
        labels = [names.get(name, name) for name in sample.labels]
        boxes = [box._replace(label=names.get(box.label, box.label)) for box in sample.boxes or ()]
        item = self.item_format.create_item(sample.image, mask, labels, boxes)
        return self.transform(item) if self.transform else item


def _get_classes_by_target(generator: ImageGenerator) -> dict[Any, tuple[str, ...]]:
    return {"mask": generator.mask_classes, "boxes": generator.box_classes, "label": generator.classes}


def _select_item_format(
    generator: ImageGenerator, like: ImageDataset | None, size: int | None, target: str | None
) -> ItemFormat:
    classes_by_target: dict[Target, tuple[str, ...]] = _get_classes_by_target(generator)
    labels = generator.model.condition_bank.labels
    if like is None:
        size = generator.size if size is None else size
        return ItemFormat.select(classes_by_target, target, size=size, labels=labels, source="The model")
    if not isinstance(like, ImageDataset):
        raise InputError(f"The argument `like` must be a dataset from `load_dataset`, not {type(like).__name__}.")
    if size is not None or target is not None:
        raise InputError("`like` determines `size` and `target`. Pass them to `load_dataset` instead.")
    item_format = like.item_format
    if item_format.target:
        generator_format = ItemFormat.select(
            classes_by_target, item_format.target, size=item_format.size, labels=labels, source="The model"
        )
        _match_classes(generator_format.classes, item_format)
    return item_format


def _match_classes(generator_classes: tuple[str, ...], item_format: ItemFormat) -> dict[str, str]:
    """Map the model's class names to those of `item_format`, ignoring case. A sole foreground class has any name."""
    classes = item_format.classes
    # The length of a class list with one foreground class. Mask classes include the background.
    single_class_length = {"mask": 2, "boxes": 1}.get(item_format.target or "")
    if generator_classes == classes or len(generator_classes) == len(classes) == single_class_length:
        return dict(zip(generator_classes, classes, strict=True))
    names = {name.casefold(): name for name in classes}
    if unknown_classes := [name for name in generator_classes if name.casefold() not in names]:
        raise InputError(
            f"The model generates classes that `like` lacks: {', '.join(unknown_classes)}. It has: "
            f"{', '.join(classes)}. Rename them with `prepare --class-map`, or fine-tune the model on that data."
        )
    return {name: names[name.casefold()] for name in generator_classes}
