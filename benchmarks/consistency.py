"""Measure the label and mask checks on real frames that they were not fitted on.

python benchmarks/consistency.py shuffled PREPARED [--frames 256 64 96] [--cache DIR]
python benchmarks/consistency.py masks PREPARED [--healthy PREPARED] [--fit-frames 40] [--repeats 3] [--cache DIR]

`shuffled` counts the test frames that are rejected with their true annotations and with shuffled ones.
`masks` cross-validates over groups. It counts the correct masks that are rejected in each third of lesion size, and
the discs that are rejected, beside a lesion and on the lesion-free frames of --healthy.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from endosynth.auditing.encoders import create_dinov2_encoder
from endosynth.auditing.features import extract_features
from endosynth.auditing.label_consistency import EmbeddedDataset, can_check_masks, check_label_consistency
from endosynth.auditing.realism.prompt_alignment import fit_joint_embedding, measure_prompt_alignment
from endosynth.auditing.set_metrics import EncodedSet
from endosynth.data.dataset import Dataset, write_png
from endosynth.data.decode_cache import cache_decoded_images

FOLD_COUNT = 4
ANNOTATION_COLUMNS = ["mask_file_name", "label", "text"]


def sample_splits(dataset, counts, rng):
    """Return random frames: up to `counts` of the training, validation and test splits."""
    indices = [
        rng.permutation(np.flatnonzero(dataset.table["split"] == split))[:count]
        for split, count in zip(("train", "val", "test"), counts, strict=True)
    ]
    return dataset.select(np.sort(np.concatenate(indices)))


def measure_rejections(dataset, counts, cache_directory):
    rng = np.random.default_rng(0)
    dataset = sample_splits(dataset, counts, rng)
    encoder = create_dinov2_encoder(patches=can_check_masks(dataset, dataset), allow_int8=True)
    features = extract_features(dataset, encoder, cache_directory)
    encoded = EncodedSet.from_vectors(dataset, features.vectors, dataset)
    train = encoded.select_splits("train").get_prompted_features()
    test = encoded.select_splits("test").get_prompted_features()
    embedding = fit_joint_embedding(train)

    is_test = (dataset.table["split"] == "test").to_numpy()
    shuffled = dataset.table.copy()
    shuffled.loc[is_test, ANNOTATION_COLUMNS] = rng.permutation(shuffled.loc[is_test, ANNOTATION_COLUMNS].to_numpy())
    for name, table in (("true", dataset.table), ("shuffled", shuffled)):
        annotated = replace(dataset, table=table)
        checks = check_label_consistency(EmbeddedDataset(annotated, features), EmbeddedDataset(dataset, features), rng)
        for kind, (agreement, summary) in checks.items():
            rejected_count = (agreement[is_test] < summary.threshold).sum()
            print(f"{name} {kind}s: {rejected_count} of {is_test.sum()} label-mismatch, below {summary.threshold:.2f}")
        if embedding:
            evaluated = replace(encoded, dataset=annotated).select_splits("test").get_prompted_features()
            print(f"{name} prompts: {measure_prompt_alignment(embedding, evaluated, train, test, rng).score}")


def sample_disc_mask(image, lesion_mask, area_fractions, rng):
    """Return the mask of a disc in the view that misses the lesion, or None. Its area is that of a random lesion."""
    height, width = image.shape[:2]
    is_lit = image.max(axis=2) > 15
    for _ in range(100):
        radius = round(np.sqrt(rng.choice(area_fractions) * height * width / np.pi))
        center = rng.integers((width, height)).tolist()
        disc = cv2.circle(np.zeros((height, width), np.uint8), center, radius, 1, cv2.FILLED)
        if is_lit[disc > 0].sum() > 0.9 * np.pi * radius**2 and not lesion_mask[disc > 0].any():
            return disc * is_lit
    return None


def create_pairs(dataset, healthy, directory, rng):
    """Return a dataset of correct and wrong pairs. `kind` names each pair, and `frame` is its index in `dataset`."""
    areas = np.array([(dataset.read_mask(index) == 1).mean() for index in range(len(dataset))])
    thirds = np.searchsorted(np.quantile(areas[areas > 0], [1 / 3, 2 / 3]), areas)
    rows = []

    def add_pair(kind, source, index, mask):
        if mask is not None:
            mask_name = f"{len(rows)}.png"
            write_png(directory / mask_name, mask)
            file_name = str((source.root / source.table["file_name"].iat[index]).resolve())
            frame = index if source is dataset else -1
            rows.append({"file_name": file_name, "mask_file_name": mask_name, "kind": kind, "frame": frame})

    for index in np.flatnonzero(areas):
        mask = dataset.read_mask(index)
        add_pair(f"correct, {('small', 'medium', 'large')[thirds[index]]}", dataset, index, mask)
        disc = sample_disc_mask(dataset.read_image(index), mask, areas[areas > 0], rng)
        add_pair("disc beside the lesion", dataset, index, disc)
        add_pair("empty mask on a lesion", dataset, index, np.zeros_like(mask))
    for index in range(len(healthy)) if healthy else ():
        image = healthy.read_image(index)
        empty_mask = np.zeros(image.shape[:2], np.uint8)
        add_pair("disc on a healthy frame", healthy, index, sample_disc_mask(image, empty_mask, areas[areas > 0], rng))
        add_pair("correct, healthy frame", healthy, index, empty_mask)
    return Dataset.create(directory, dataset.info.model_copy(update={"classes": ()}), rows)


def measure_mask_rejections(dataset, healthy, fit_frame_count, repeat_count, cache_directory, directory):
    rng = np.random.default_rng(0)
    encoder = create_dinov2_encoder(patches=True, allow_int8=True)
    features = extract_features(dataset, encoder, cache_directory)
    pairs = create_pairs(dataset, healthy, directory, rng)
    pair_features = extract_features(pairs, encoder, cache_directory)
    frame_indices = pairs.table["frame"].astype(int).to_numpy()
    group_ids = pd.factorize(dataset.get_groups())[0]
    rejections = defaultdict(list)
    for _ in range(repeat_count):
        folds = rng.permutation(group_ids.max() + 1)[group_ids] % FOLD_COUNT
        pair_folds = np.where(frame_indices >= 0, folds[frame_indices], rng.integers(FOLD_COUNT, size=len(pairs)))
        for fold in range(FOLD_COUNT):
            fitted = rng.permutation(np.flatnonzero(folds != fold))[:fit_frame_count]
            real = dataset.select(fitted)
            real.table["split"] = np.where(np.arange(len(real)) % 8, "train", "val")
            scored = np.flatnonzero(pair_folds == fold)
            agreement, summary = check_label_consistency(
                EmbeddedDataset(pairs.select(scored), pair_features.select(scored)),
                EmbeddedDataset(real, features.select(fitted)),
                rng,
            )["mask"]
            for kind, value in zip(pairs.table["kind"].iloc[scored], agreement, strict=True):
                rejections[kind].append(value < summary.threshold)
    for kind, values in sorted(rejections.items()):
        print(f"{kind}: {np.mean(values):.1%} of {len(values) // repeat_count} rejected")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=("shuffled", "masks"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, nargs=3, default=[256, 64, 96], help="frames of train, val and test")
    parser.add_argument("--healthy", type=Path, help="prepared frames without a lesion")
    parser.add_argument("--fit-frames", type=int, help="the maximum number of frames that the check is fitted on")
    parser.add_argument("--repeats", type=int, default=1, help="the number of cross-validations")
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    dataset = Dataset.open(options.data)
    with tempfile.TemporaryDirectory() as directory_name, cache_decoded_images(Path(directory_name)):
        directory = Path(directory_name)
        cache_directory = options.cache or directory / "features"
        if options.check == "shuffled":
            measure_rejections(dataset, options.frames, cache_directory)
        else:
            healthy = Dataset.open(options.healthy) if options.healthy else None
            measure_mask_rejections(dataset, healthy, options.fit_frames, options.repeats, cache_directory, directory)


if __name__ == "__main__":
    main()
