"""Decomposition of surgical action triplets, which are class names of the form `instrument,verb,target`.

A *component* is a subset of the three parts, named by their initials as in Nwoye et al. (2022): `i` is the instrument,
`iv` is the instrument-verb pair, and `ivt` is the whole triplet.
"""

from collections.abc import Sequence

import numpy as np

COMPONENTS = ("ivt", "i", "v", "t", "iv", "it")
PARTS = "ivt"


def decompose_triplets(triplets: Sequence[str], component: str) -> tuple[list[str], np.ndarray]:
    """Return the distinct values of `component`, in order of first occurrence, and their membership matrix.

    The matrix is boolean (triplets, values), and is True where a triplet has a value.
    """
    triplet_values = []
    for triplet in triplets:
        parts = dict(zip(PARTS, triplet.split(","), strict=True))
        triplet_values.append(",".join(parts[initial] for initial in component))
    values = list(dict.fromkeys(triplet_values))
    return values, np.array(triplet_values)[:, None] == np.array(values)


def build_part_matrix(triplets: Sequence[str]) -> np.ndarray:
    """Return a boolean matrix (triplets, parts) whose columns are the instruments, then the verbs, then the targets.

    Each of the three blocks is sorted by name. Placeholders such as `null_verb` have no column.
    """
    blocks = []
    for initial in PARTS:
        values, membership = decompose_triplets(triplets, initial)
        columns = [values.index(value) for value in sorted(values) if not value.startswith("null")]
        blocks.append(membership[:, columns])
    return np.concatenate(blocks, axis=1)
