"""Opening the DATA and IMAGES arguments of commands as validated datasets, converting other layouts if necessary."""

__lazy_modules__ = ["endosynth.preparation.external_images", "endosynth.preparation.prepare"]

import re
from pathlib import Path

from endosynth.data.dataset import Dataset, DatasetInfo, is_dataset
from endosynth.errors import InputError
from endosynth.preparation.external_images import import_images, remove_dataset_watermarks
from endosynth.preparation.prepare import prepare

_OVERRIDE_OPTION = re.compile("--(layout|group-column|class-map)")  # only `prepare` and `run` have these


def open_real_dataset(data: Path, output_directory: Path, seed: int) -> Dataset:
    """Open real data with train, val and test splits. Unprepared data is first prepared into `output_directory`."""
    if not is_dataset(data):
        try:
            prepare(data, output_directory, seed=seed)
        except InputError as error:
            if not _OVERRIDE_OPTION.search(str(error)):
                raise
            raise InputError(f"{error} Run `endosynth prepare` with the option, and pass its output here.") from None
        data = output_directory
    real = Dataset.open(data)
    non_real_rows = real.table[real.table["origin"] != "real"]  # such as cut-outs, which are allowed in training
    if (non_real_rows["origin"] == "synthetic").any() or (non_real_rows["split"] != "train").any():
        raise InputError(f"{data} contains generated images, but real data is required. Pass the real dataset.")
    for split in ("train", "val", "test"):
        if split not in set(real.table["split"]):
            raise InputError(f"{data} has no {split} split. Run `endosynth prepare` on it without --no-split.")
    if (real.table.groupby("group")["split"].nunique() > 1).any():
        raise InputError(
            f"{data} has a group in two splits, which leaks data between them. Split it again with `endosynth prepare`."
        )
    return real


def open_images(path: str | Path, output_directory: Path, reference_info: DatasetInfo | None = None) -> Dataset:
    """Open the images of any generator as a dataset that is comparable with real frames.

    A layout other than endosynth's is cleaned into `output_directory`, with the class names of `reference_info`.
    Watermarks are removed in a copy there, because a model could learn them as a shortcut or a reader could see them.
    """
    path = Path(path)
    if is_dataset(path):
        return remove_dataset_watermarks(Dataset.open(path), output_directory)
    return import_images(path, output_directory, reference_info)


def open_synthetic_dataset(path: Path, output_directory: Path, real: Dataset) -> Dataset:
    """Call `open_images`, and check that the classes of the images correspond to those of `real`."""
    images = open_images(path, output_directory, real.info)
    if not len(images):
        raise InputError(f"{path} contains no images. Check the path.")
    if not _are_mask_classes_compatible(images.info.mask_classes, real.info.mask_classes):
        raise InputError(
            f"The masks of {path} have the classes {images.info.mask_classes}, but the real masks have "
            f"{real.info.mask_classes}. Use the class IDs of the real data."
        )
    if "classification" in real.list_tasks() and not real.info.mask_classes:
        check_labels_are_known(images, real)
    return images


def check_labels_are_known(images: Dataset, real: Dataset) -> None:
    unknown_labels = set(images.info.classes) - set(real.info.classes)
    if unknown_labels:
        raise InputError(
            f"The synthetic images have labels that the real data lacks: {', '.join(sorted(unknown_labels))}. "
            f"Rename them to one of: {', '.join(real.info.classes)}."
        )


def _are_mask_classes_compatible(synthetic_classes: tuple[str, ...], real_classes: tuple[str, ...]) -> bool:
    if not synthetic_classes or not real_classes:
        return True
    if len(synthetic_classes) == len(real_classes) == 2:  # binary masks, whatever the foreground is called
        return True
    return synthetic_classes[1:] == real_classes[1 : len(synthetic_classes)]
