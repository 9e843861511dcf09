"""Subgroups of the test frames: by lesion size, by class, or by a column of the dataset's table."""

import numpy as np
import pandas as pd

from endosynth.data.dataset import COLUMNS, IGNORE_INDEX, Dataset
from endosynth.errors import InputError
from endosynth.io.names import normalize_name

type Subgroups = dict[str, np.ndarray]  # a boolean selection of frames for each level of a variable

_LESION_SIZE = "lesion_size"
_MAX_LEVEL_COUNT = 12
_MAX_AREA_FRACTIONS = {"none": 0.0, "under 2%": 0.02, "2 to 10%": 0.1, "over 10%": 1.0}


def find_subgroups(test: Dataset, variable: str) -> Subgroups:
    """Divide `test` by `variable`. A level with only one group is omitted, because it has no confidence interval."""
    groups = test.table["group"]
    levels = _split_by_variable(test, variable)
    return {level: is_member for level, is_member in levels.items() if groups[is_member].nunique() > 1}


def _split_by_variable(test: Dataset, variable: str) -> Subgroups:
    name = normalize_name(variable)
    if name == normalize_name(_LESION_SIZE) and test.info.mask_classes:
        return _split_by_lesion_size(test)
    if name in ("class", "label") and test.info.classes:
        return _split_by_class(test)
    return _split_by_column(test, variable)


def _split_by_lesion_size(test: Dataset) -> Subgroups:
    masks = map(test.read_mask, range(len(test)))
    area_fractions = [((mask > 0) & (mask != IGNORE_INDEX)).mean() for mask in masks]
    bin_indices = np.searchsorted(list(_MAX_AREA_FRACTIONS.values()), area_fractions)
    has_mask = test.has_mask()
    return {level: (bin_indices == index) & has_mask for index, level in enumerate(_MAX_AREA_FRACTIONS)}


def _split_by_class(test: Dataset) -> Subgroups:
    labels = test.get_label_matrix()
    most_frequent_ids = np.argsort(-labels.sum(0), kind="stable")[:_MAX_LEVEL_COUNT]
    return {test.info.classes[class_id]: labels[:, class_id] for class_id in np.sort(most_frequent_ids)}


def _split_by_column(test: Dataset, variable: str) -> Subgroups:
    """Numeric columns with many values are cut into tertiles. Other values are compared case-insensitively."""
    column = _find_column(test, variable)
    cells = test.table[column].str.strip()
    if column == "centre":
        return {center: (cells == center).to_numpy() for center in sorted(set(cells))}
    numbers = pd.to_numeric(cells[cells != ""].str.replace(",", "."), errors="coerce")
    if numbers.notna().all() and numbers.nunique() > _MAX_LEVEL_COUNT / 2:
        tertiles = numbers.groupby(pd.qcut(numbers, 3, duplicates="drop"), observed=True)
        return {f"{values.min():g} to {values.max():g}": cells.index.isin(values.index) for _, values in tertiles}
    keys = cells.str.casefold()
    if keys.nunique() > _MAX_LEVEL_COUNT:
        raise InputError(
            f"--by {variable} has {keys.nunique():,} distinct values, but the limit is {_MAX_LEVEL_COUNT}. "
            "Merge some of them."
        )
    subgroups = {}
    for key in sorted(set(keys)):
        is_member = (keys == key).to_numpy()
        level = cells[is_member].iat[0] or "(blank)"
        subgroups[level] = is_member
    return subgroups


def _find_column(test: Dataset, variable: str) -> str:
    columns = {normalize_name(column): column for column in test.table if (test.table[column] != "").any()}
    name = normalize_name(variable).replace("center", "centre")
    if name in columns:
        return columns[name]
    choices = []
    if test.info.mask_classes:
        choices.append(_LESION_SIZE)
    if test.info.classes:
        choices.append("class")
    choices += [column for column in columns.values() if column not in (*COLUMNS, "boxes")]
    raise InputError(
        f"--by {variable} is not available for the test frames. Choose from: {', '.join(choices) or 'none'}."
    )
