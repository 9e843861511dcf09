"""Selecting the real images that a generator's `transform` method starts from."""

from endosynth.data.dataset import Dataset
from endosynth.errors import InputError


def find_real_indices(dataset: Dataset, label: str | None) -> list[int]:
    """Return the indices of the real images of the class `label`, or of any class if it is None.

    Cutouts are excluded, since they are themselves derived from another image.
    """
    origins_and_labels = zip(dataset.table["origin"].tolist(), dataset.get_values("label"), strict=True)
    indices = [
        index
        for index, (origin, labels) in enumerate(origins_and_labels)
        if origin == "real" and (label is None or label in labels)
    ]
    if not indices:
        subject = f"real training image labeled {label!r}" if label else "real training image"
        raise InputError(f"{dataset.root} has no {subject}.")
    return indices
