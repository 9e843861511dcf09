"""Sampling a class-balanced set of images. The selection never depends on an image's appearance."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from endosynth.data.dataset import IGNORE_INDEX, SEPARATOR, Dataset
from endosynth.data.leakage import find_known_frames, get_declared_frames, get_seen_frames, get_training_frames
from endosynth.errors import InputError
from endosynth.io.names import normalize_name
from endosynth.readers.design import GRID_TILE_COUNT, ImageClass, ScreenLayout

DEFAULT_IMAGES_PER_CLASS = 50
_MAX_MASKS_READ = 100  # per generated dataset, to check that its images show lesions
_CLASS_BY_ORIGIN: dict[str, ImageClass] = {
    "synthetic": "synthetic",
    "edited": "synthetic",
    "pseudosynthetic": "pseudosynthetic",
}


@dataclass(frozen=True)
class ImagePool:
    """The candidate images of one class and one generator."""

    truth: ImageClass
    generator: str
    images: Dataset
    needs_transform: bool = False  # the images are real frames that still have to be made pseudosynthetic


def is_from_starter(generated: Dataset) -> bool:
    """Return whether the generator saw only public frames whose hashes it records, and none of a user's dataset."""
    lineage = generated.info.lineage
    has_public_hashes = all(record.public and any(record.train.values()) for record in lineage)
    return bool(lineage) and has_public_hashes and not generated.info.trained_on


def select_unseen_frames(
    real: Dataset, generated_sets: Mapping[str, Dataset], splits: Sequence[str], *, assume_unseen: bool
) -> Dataset:
    """Return the real frames of `splits`, without the groups that a generator trained on or derived images from."""
    is_seen = np.zeros(len(real), bool)
    for name, generated in generated_sets.items():
        is_starter = is_from_starter(generated)
        if not (assume_unseen or is_starter) and set(generated.info.trained_on).isdisjoint(real.get_fingerprints()):
            raise InputError(
                f"The images of {name} do not record that their generator was trained on this real dataset, so it is "
                "unknown which real frames it never saw. Pass the prepared dataset that it was trained on, or pass "
                "held-out real frames together with --unseen."
            )
        lineage = generated.info.lineage
        lineage_frames = get_seen_frames(lineage) if is_starter else get_training_frames(lineage)
        is_seen |= find_known_frames(real, {**get_declared_frames(generated.info), **lineage_frames}, real)
        parent_names = {name for names in generated.get_values("source") for name in names}
        is_seen |= _match_names(real, list(parent_names))
    groups = _get_groups(real)
    is_held_out = real.table["split"].isin(splits) & real.table["origin"].isin(["real", ""])
    return real.select(is_held_out & ~groups.isin(groups[is_seen]))


def select_comparable_frames(real: Dataset, generated_sets: Mapping[str, Dataset]) -> Dataset:
    """If every generated image is a starter's and shows a lesion, return the real frames that show one as well.

    Such images have no labels to match, so readers could otherwise recognize a healthy frame as real. Real frames
    without masks or a label for the lesion are returned unchanged.
    """
    sets = list(generated_sets.values())
    if not all(is_from_starter(images) and images.info.mask_classes and not images.info.classes for images in sets):
        return real
    if not all(_has_lesion(images, index) for images in sets for index in range(min(len(images), _MAX_MASKS_READ))):
        return real
    if real.info.mask_classes:
        return real.select(np.array([_has_lesion(real, index) for index in range(len(real))], bool))
    lesion_names = {normalize_name(name) for images in sets for name in images.info.mask_classes[1:]}
    labels = [label for label in real.info.classes if normalize_name(label).removesuffix("s") in lesion_names]
    return real.select(real.get_label_matrix(labels).any(axis=1)) if labels else real


def build_pools(
    real: Dataset, unseen: Dataset, generated_sets: Mapping[str, Dataset], layout: ScreenLayout
) -> list[ImagePool]:
    """Return the pools that `layout` needs, the real one first. `unseen` is the held-out subset of `real`."""
    pools = [pool for name, generated in generated_sets.items() for pool in _split_by_class(name, generated)]
    synthetic = [pool for pool in pools if pool.truth == "synthetic"]
    pseudosynthetic = [pool for pool in pools if pool.truth == "pseudosynthetic"]
    if layout != "three-way":
        selected = synthetic or pseudosynthetic
        unused_names = {pool.generator for pool in pools} - {pool.generator for pool in selected}
        if unused_names:
            raise InputError(
                f"{generated_sets[min(unused_names)].root} contains only transformed real frames, but the other sets "
                "are synthetic. Use --design three-way, or omit this set."
            )
        return [ImagePool("real", "", unseen), *selected]
    if not synthetic:
        raise InputError("A three-way study needs synthetic images, but all of these are transformed real frames.")
    if not pseudosynthetic:
        parents, unseen = _reserve_parent_frames(real, unseen)
        pseudosynthetic = [ImagePool("pseudosynthetic", "", parents, needs_transform=True)]
    return [ImagePool("real", "", unseen), *pseudosynthetic, *synthetic]


def get_capacity_by_class(pools: Sequence[ImagePool]) -> dict[ImageClass, int]:
    """Return the maximum image count of each class, given that its generators contribute equally."""
    capacities = {}
    for truth in list_classes(pools):
        sizes = [len(pool.images) for pool in pools if pool.truth == truth]
        capacities[truth] = len(sizes) * min(sizes)
    return capacities


def list_classes(pools: Sequence[ImagePool]) -> tuple[ImageClass, ...]:
    return tuple(dict.fromkeys(pool.truth for pool in pools))


def choose_class_size(pools: Sequence[ImagePool], layout: ScreenLayout, requested_size: int | None) -> int:
    """Validate `requested_size`, the image count of each class, or choose a default if it is None."""
    multiple = GRID_TILE_COUNT if layout == "grid" else 1
    max_pools_per_class = max(Counter(pool.truth for pool in pools).values())
    min_size = 2 * max_pools_per_class
    min_size += -min_size % multiple  # round up to a multiple
    if requested_size is not None and (requested_size < min_size or requested_size % multiple):
        grid_rule = f" and a multiple of {multiple}, to fill whole grids" if layout == "grid" else ""
        raise InputError(f"--per-class {requested_size} is not valid. It must be at least {min_size}{grid_rule}.")

    limiting_class, capacity = min(get_capacity_by_class(pools).items(), key=lambda entry: entry[1])
    required_size = requested_size or min_size
    if capacity < required_size:
        is_real = limiting_class == "real"
        description = "held-out real" if is_real else limiting_class
        remedy = "Add the test split with --use-test, or provide more frames" if is_real else "Generate more"
        if capacity >= min_size:
            remedy += ", or lower --per-class"
        raise InputError(f"The study needs {required_size} {description} images, but has {capacity}. {remedy}.")
    return requested_size or max(min_size, min(capacity, DEFAULT_IMAGES_PER_CLASS) // multiple * multiple)


def sample_images(pools: Sequence[ImagePool], per_class: int, rng: np.random.Generator) -> list[tuple[ImagePool, int]]:
    """Return (pool, index) pairs. Generated images match the labels of the real ones, so that a finding is no cue."""
    real_pool, *generated_pools = pools
    real_indices = _shuffle_across_groups(real_pool.images, rng)[:per_class]
    samples = [(real_pool, index) for index in real_indices]
    labels = rng.permutation(real_pool.images.table["label"].to_numpy()[real_indices])
    for truth in list_classes(generated_pools):
        class_pools = [pool for pool in generated_pools if pool.truth == truth]
        for pool_index, pool in enumerate(class_pools):
            indices = _sample_matching_labels(pool, labels[pool_index :: len(class_pools)], rng)
            samples += [(pool, index) for index in indices]
    return samples


def get_patient(pool: ImagePool, index: int, real: Dataset) -> str:
    """Return the group of the real frame that an image shows or derives from, or "" if it is fully synthetic."""
    row = pool.images.table.iloc[index]
    if pool.truth == "real" or pool.needs_transform:
        return row["group"] or row["file_name"]
    if row["origin"] == "synthetic":
        return ""
    parent_names = row["source"].split(SEPARATOR) if row["source"] else []
    parent_groups = _get_groups(real)[_match_names(real, parent_names)]
    return next(iter(parent_groups), row["source"] or row["file_name"])


def _has_lesion(dataset: Dataset, index: int) -> bool:
    mask = dataset.read_mask(index)
    return bool(((mask > 0) & (mask != IGNORE_INDEX)).any())


def _split_by_class(name: str, generated: Dataset) -> list[ImagePool]:
    classes = generated.table["origin"].map(_CLASS_BY_ORIGIN)
    if classes.isna().all():
        raise InputError(f"{generated.root} contains no generated image. Pass a generator's output to --synthetic.")
    return [ImagePool(truth, name, generated.select(classes == truth)) for truth in classes.dropna().unique()]


def _reserve_parent_frames(real: Dataset, unseen: Dataset) -> tuple[Dataset, Dataset]:
    """Return frames to transform and frames to show as real, from different groups, so that no scene appears twice."""
    unseen_groups = _get_groups(unseen)
    parents = real.select((real.table["split"] == "train") & ~_get_groups(real).isin(unseen_groups))
    if len(parents):
        return parents, unseen
    is_parent = unseen_groups.isin(unseen_groups.unique()[::2])  # every second group
    return unseen.select(is_parent), unseen.select(~is_parent)


def _match_names(real: Dataset, names: Sequence[str]) -> np.ndarray:
    """Return a boolean array of the frames whose `file_name` or `source` is in `names`."""
    return real.table[["file_name", "source"]].isin(names).any(axis=1).to_numpy()


def _get_groups(dataset: Dataset) -> pd.Series:
    return pd.Series(dataset.get_groups())


def _shuffle_across_groups(dataset: Dataset, rng: np.random.Generator) -> list[int]:
    """Return all indices in a random order in which every group's first frame precedes any group's second."""
    groups = _get_groups(dataset).iloc[rng.permutation(len(dataset))]
    return groups.groupby(groups).cumcount().sort_values(kind="stable").index.tolist()


def _sample_matching_labels(pool: ImagePool, labels: np.ndarray, rng: np.random.Generator) -> list[int]:
    """Return a random index for each of `labels`. Other images fill in for labels that the pool has run out of."""
    if pool.needs_transform:
        order = _shuffle_across_groups(pool.images, rng)
    else:
        order = rng.permutation(len(pool.images)).tolist()
    remaining_counts = Counter(labels)
    pool_labels = pool.images.table["label"].tolist()
    matching = []
    others = []
    for index in order:
        if remaining_counts[pool_labels[index]] > 0:
            remaining_counts[pool_labels[index]] -= 1
            matching.append(index)
        else:
            others.append(index)
    return (matching + others)[: len(labels)]
