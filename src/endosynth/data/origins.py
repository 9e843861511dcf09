"""Where the images of a generated dataset come from, according to its metadata table."""

from collections import defaultdict

import numpy as np
import pandas as pd

from endosynth.data.dataset import DERIVED_ORIGINS, Dataset


def get_origin_categories(images: Dataset) -> np.ndarray:
    """Return "edited" for each image that contains real pixels, and "synthetic" for each other image."""
    return np.where(images.table["origin"].isin(DERIVED_ORIGINS), "edited", "synthetic")


def get_input_names(images: Dataset) -> pd.Series:
    """Return the path of each image relative to the user's input directory."""
    column = "input_name" if "input_name" in images.table else "file_name"
    return images.table[column]


def find_parent_indices(images: Dataset, real: Dataset) -> list[list[int]]:
    """Return, for each of `images`, the indices of the `real` frames that its `source` column says it derives from.

    A frame in a hidden directory, such as an unlabeled one, is identified only by its `file_name`.
    """
    indices_by_name = defaultdict(list)
    is_hidden = real.table["file_name"].str.match(r"\.\w+/")
    for names in (real.table["source"].mask(is_hidden, ""), real.table["file_name"]):
        for index, name in enumerate(names):
            indices_by_name[name].append(index)
    has_parents = images.table["origin"].isin(DERIVED_ORIGINS)
    return [
        [index for name in names for index in indices_by_name.get(name, [])] if is_derived else []
        for names, is_derived in zip(images.get_values("source"), has_parents, strict=True)
    ]
