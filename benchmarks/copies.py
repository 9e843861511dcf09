"""Measure the copy check: its recall on planted copies and lesions, its false positives, and its speed.

python benchmarks/copies.py accuracy PREPARED [--frames N] [--count 150]
python benchmarks/copies.py speed IMAGES PREPARED [--count 10000] [--no-masks]  # each set is resized to the count
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from endosynth.auditing.privacy.copies import (
    MAX_COPY_THRESHOLD,
    MIN_COPY_THRESHOLD,
    calibrate_copy_threshold,
    find_matches,
    index_dataset,
)
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.imaging.resize import limit_image_size
from endosynth.io.atomic import write_file


def compress_jpeg(image, quality):
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)[..., ::-1]


def crop_randomly(image, rng):
    height, width = (round(length * rng.uniform(0.6, 0.7)) for length in image.shape[:2])
    top, left = rng.integers(np.subtract(image.shape[:2], (height, width)) + 1)
    return cv2.resize(image[top : top + height, left : left + width], image.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def rotate_randomly(image, rng):
    matrix = cv2.getRotationMatrix2D((image.shape[1] / 2, image.shape[0] / 2), rng.uniform(0, 360), 1)
    return cv2.warpAffine(image, matrix, image.shape[1::-1])


TRANSFORMS = {
    "crop": crop_randomly,
    "flip": lambda image, rng: cv2.flip(image, int(rng.integers(2))),
    "rotation": rotate_randomly,
    "color": lambda image, rng: (image * rng.choice([0.8, 1.2], 3)).clip(0, 255).astype(np.uint8),
    "blur": lambda image, _: cv2.GaussianBlur(image, (0, 0), max(image.shape) / 256),
    "half size": lambda image, _: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    "JPEG 50": lambda image, _: compress_jpeg(image, 50),
}
COPY_TYPES = [*TRANSFORMS, *["mixture"] * 4, *["all"] * 4]


def transform_image(image, copy_type, rng):
    """Apply the transform named `copy_type`, "all" transforms, or a random "mixture" of them."""
    for name, transform in TRANSFORMS.items():
        if copy_type in (name, "all") or (copy_type == "mixture" and rng.random() < 0.5):
            image = transform(image, rng)
    return image


def warp_elastically(image, deviation, rng):
    """Displace a 6 × 6 grid by `deviation` pixels (standard deviation), at a size of at most 320 pixels."""
    image = limit_image_size(image, 320)
    offsets = cv2.resize(rng.normal(0, deviation, (6, 6, 2)), image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    grid = np.indices(image.shape[:2])[::-1].transpose(1, 2, 0) + offsets
    return cv2.remap(image, grid.astype(np.float32), None, cv2.INTER_LINEAR)


def paste_lesion(source, mask, target, rng):
    """Blend the largest lesion of `source` into `target` with a random similarity transform. Return image and mask."""
    foreground = ((mask > 0) & (mask != IGNORE_INDEX)).astype(np.uint8)
    _, component_map, component_stats, centroids = cv2.connectedComponentsWithStats(foreground)
    largest = 1 + component_stats[1:, cv2.CC_STAT_AREA].argmax()
    size = target.shape[1::-1]
    matrix = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), rng.uniform(0.8, 1.2) * max(size) / max(mask.shape))
    matrix[:, 0] *= rng.choice([-1, 1])
    matrix[:, 2] = rng.uniform(0.35, 0.65, 2) * size - matrix[:, :2] @ centroids[largest]
    lesion = cv2.warpAffine(source, matrix, size)
    coverage = cv2.warpAffine((component_map == largest).astype(np.float32), matrix, size)
    coverage *= target.any(axis=2)
    pasted_mask = (coverage > 0.5).view(np.uint8)
    if rng.random() < 0.5:  # match the target's color
        target_color = np.add(cv2.mean(target, pasted_mask)[:3], 1)
        lesion_color = np.add(cv2.mean(lesion, pasted_mask)[:3], 1)
        lesion = (lesion * (target_color / lesion_color)).clip(0, 255)
    alpha = (coverage * cv2.GaussianBlur(coverage, (0, 0), max(size) / 256))[..., None]
    blended = (alpha * lesion + (1 - alpha) * target).round().astype(np.uint8)
    return compress_jpeg(blended, 90), pasted_mask


def write_dataset(directory, info, samples):
    """Write `samples`, which are pairs of an image and its mask or None."""
    rows = []
    for index, (image, mask) in enumerate(samples):
        row = {"file_name": f"images/{index}.png", "mask_file_name": ""}
        write_file(directory / row["file_name"], cv2.imencode(".png", image[..., ::-1])[1].tobytes())
        if mask is not None:
            row["mask_file_name"] = f"masks/{index}.png"
            write_file(directory / row["mask_file_name"], cv2.imencode(".png", mask)[1].tobytes())
        rows.append(row)
    return Dataset.create(directory, info, rows)


def split_groups_in_half(groups, rng):
    """Return two index arrays of about equal length that share no group."""
    halves = [[], []]
    for group in rng.permutation(np.unique(groups)):
        min(halves, key=len).extend(np.flatnonzero(groups == group))
    return [np.array(indices) for indices in halves]


def measure_accuracy(dataset, count, directory):
    """Search each half of the groups for the other, then the first half for copies of it and for its pasted lesions."""
    rng = np.random.default_rng(0)
    groups = dataset.table["group"].to_numpy()
    full_index = index_dataset(dataset)
    first_indices, second_indices = split_groups_in_half(groups, rng)
    first = full_index.select(first_indices)
    second = full_index.select(second_indices)

    negative_searches = {"other patients": [(second, first), (first, second)]}
    if dataset.info.mask_classes:
        negative_searches["other patients, no masks"] = [(second.drop_masks(), first), (first.drop_masks(), second)]
    similarities = {
        name: np.concatenate([find_matches(query, reference).similarity for query, reference in searches])
        for name, searches in negative_searches.items()
    }

    source_indices = rng.permutation(np.resize(first_indices, max(count, len(first_indices))))[:count]
    copy_types = np.resize(COPY_TYPES, count)
    copies = (
        (transform_image(dataset.read_image(index), copy_type, rng), None)
        for index, copy_type in zip(source_indices, copy_types, strict=True)
    )
    positives = {"copies": (index_dataset(write_dataset(directory / "copies", dataset.info, copies)), source_indices)}
    lesion_indices = [index for index in first_indices if full_index.lesions[index]]
    if lesion_indices:
        lesion_sources = np.resize(rng.permutation(lesion_indices), count)
        pasted = (
            paste_lesion(dataset.read_image(source), dataset.read_mask(source), dataset.read_image(target), rng)
            for source, target in zip(lesion_sources, rng.choice(second_indices, count), strict=True)
        )
        pasted_index = index_dataset(write_dataset(directory / "pasted", dataset.info, pasted))
        positives["pasted lesions"] = (pasted_index, lesion_sources)
        positives["pasted lesions, no masks"] = (pasted_index.drop_masks(), lesion_sources)
    warped = ((warp_elastically(dataset.read_image(index), 8, rng), None) for index in source_indices)
    positives["8 px warp"] = (index_dataset(write_dataset(directory / "warped", dataset.info, warped)), source_indices)
    for name, (query, sources) in positives.items():
        matches = find_matches(query, first)
        is_right_patient = groups[first_indices][matches.nearest] == groups[sources]
        similarities[name] = np.where(is_right_patient, matches.similarity, 0)

    thresholds = (MIN_COPY_THRESHOLD, MAX_COPY_THRESHOLD)  # an audit's threshold is between these
    counts = {
        name: {"images": len(values)} | {f"flagged at {limit}": (values >= limit).sum() for limit in thresholds}
        for name, values in similarities.items()
    }
    print(pd.DataFrame(counts).T)
    print("copies missed:", *copy_types[similarities["copies"] < MIN_COPY_THRESHOLD])
    for name in negative_searches:
        highest = np.sort(similarities[name])[-5:].round(2)
        threshold = calibrate_copy_threshold(similarities[name])
        print(f"{name}: highest similarities {highest}, which would set the threshold to {threshold:.2f}")


def iterate_samples(dataset, count):
    """Yield `count` images and masks. Repeats get a random elastic deformation, so that all frames are distinct."""
    rng = np.random.default_rng(0)
    for index in range(count):
        image = dataset.read_image(index % len(dataset))
        mask = dataset.read_mask(index % len(dataset))
        if index >= len(dataset):
            control_points = rng.normal(0, max(mask.shape) / 25, (7, 7, 2))
            displacement = cv2.resize(control_points, mask.shape[::-1], interpolation=cv2.INTER_CUBIC)
            grid = (np.indices(mask.shape)[::-1].transpose(1, 2, 0) + displacement).astype(np.float32)
            image = cv2.remap(image, grid, None, cv2.INTER_LINEAR)
            mask = cv2.remap(mask, grid, None, cv2.INTER_NEAREST)
        yield image, mask


def measure_speed(images, real, count, use_masks, directory):
    images = write_dataset(directory / "generated", images.info, iterate_samples(images, count or len(images)))
    real = write_dataset(directory / "real", real.info, iterate_samples(real, count or len(real)))
    if not use_masks:
        images.table["mask_file_name"] = ""
    start_time = time.process_time()
    query = index_dataset(images)
    reference = index_dataset(real)
    indexed_time = time.process_time()
    similarity = find_matches(query, reference).similarity
    search_seconds = time.process_time() - indexed_time
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{len(images):,} against {len(real):,}: {indexed_time - start_time:.0f} CPU-s to index, "
        f"{search_seconds:.0f} to search; {peak_gb:.2f} GB"
    )
    print(f"similarity: median {np.median(similarity):.2f}, maximum {similarity.max():.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=("accuracy", "speed"))
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--count", type=int)
    parser.add_argument("--frames", type=int, help="for accuracy: use only this many evenly spaced frames")
    parser.add_argument("--no-masks", action="store_true", help="for speed: ignore the masks of IMAGES")
    options = parser.parse_args()
    datasets = [Dataset.open(path) for path in options.sets]
    if options.check == "speed":
        images, real = datasets
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_speed(images, real, options.count, not options.no_masks, Path(temporary_directory))
        return
    for dataset in datasets:
        frame_count = min(options.frames or len(dataset), len(dataset))
        subset = dataset.select(np.linspace(0, len(dataset) - 1, frame_count).astype(int))
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_accuracy(subset, options.count or 150, Path(temporary_directory))


if __name__ == "__main__":
    main()
