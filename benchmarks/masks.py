"""Are generated masks new shapes? `python benchmarks/masks.py KVASIR_SEG [--sheet FILE]`

The masks of Kvasir-SEG are split into two halves of equal size, since a larger set contains closer neighbors by
chance. Masks are sampled from one half, and each is compared with its nearest neighbor (by IoU) in both halves.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from PIL import Image

from endosynth.generators.conditioning.bank import compress_label_map
from endosynth.generators.conditioning.mask_sampler import MaskSampler
from endosynth.generators.conditioning.masks import (
    OUTSIDE_FOV,
    compute_foreground_fraction,
    create_label_map,
    get_foreground,
    touches_fov_edge,
)
from endosynth.generators.conditioning.tensors import choose_random
from endosynth.imaging.resize import letterbox_image, resize_image, resize_long_side
from endosynth.training.rng import create_rng

SIZE = 256
COMPARISON_SHAPE = (96, 96)
SAMPLE_COUNT = 1000
COPY_IOU = 0.8
SHEET_COLUMNS = 14


def read_label_maps(directory: Path) -> list[np.ndarray]:
    label_maps = []
    for path in sorted((directory / "images").glob("*.jpg")):
        with Image.open(path) as image, Image.open(directory / "masks" / path.name) as mask:
            image.draft("RGB", (SIZE, SIZE))
            pixels = resize_long_side(np.array(image), SIZE)
            class_ids = (np.array(mask.convert("L")) > 127).astype(np.uint8)
        label_maps.append(create_label_map(pixels, resize_image(class_ids, pixels.shape[:2])))
    return label_maps


def compute_nearest_iou(queries: list[np.ndarray], references: list[np.ndarray]) -> np.ndarray:
    first, second = (
        np.array([get_foreground(resize_image(label_map, COMPARISON_SHAPE)).ravel() for label_map in maps], np.float32)
        for maps in (queries, references)
    )
    intersections = first @ second.T
    return (intersections / (first.sum(1)[:, None] + second.sum(1) - intersections).clip(1)).max(1)


def describe_masks(label_maps: list[np.ndarray]) -> str:
    quantiles = np.quantile(list(map(compute_foreground_fraction, label_maps)), [0.1, 0.5, 0.9])
    edge_fraction = np.mean(list(map(touches_fov_edge, label_maps)))
    return f"area deciles 1, 5 and 9: {quantiles.round(3)}; touching the edge: {edge_fraction:.0%}"


def render_rows(label_maps: list[np.ndarray]) -> np.ndarray:
    tiles = [
        letterbox_image(np.where(label_map == OUTSIDE_FOV, 0, 70 + 185 * (label_map > 0)).astype(np.uint8), 96)
        for label_map in label_maps[: 3 * SHEET_COLUMNS]
    ]
    return np.vstack([np.hstack(tiles[start : start + SHEET_COLUMNS]) for start in range(0, len(tiles), SHEET_COLUMNS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kvasir_seg", type=Path)
    parser.add_argument("--sheet", type=Path, help="Write three rows each of real, moved and blended masks.")
    arguments = parser.parse_args()
    label_maps = read_label_maps(arguments.kvasir_seg)
    halves = (label_maps[0::2], label_maps[1::2])
    print(f"real: {describe_masks(label_maps)}")
    real_iou = compute_nearest_iou(*halves)
    print(f"  nearest in the other half: mean IoU {real_iou.mean():.3f}, {(real_iou > COPY_IOU).mean():.1%} above 0.8")
    sheet_rows = [render_rows(halves[1])]
    for name, method in (("move", MaskSampler.sample_moved), ("blend", MaskSampler.sample_blended)):
        samples, train_iou, held_out_iou = [], [], []
        cpu_seconds = 0.0
        # Each half is the training set once, which cancels any difference between the halves.
        for half_index, (train, held_out) in enumerate((halves, halves[::-1])):
            sampler = MaskSampler([compress_label_map(label_map) for label_map in train])
            rngs = [create_rng(half_index, index) for index in range(SAMPLE_COUNT // 2)]
            start_time = time.process_time()
            generated = [method(sampler, choose_random(range(len(train)), rng), rng) for rng in rngs]
            cpu_seconds += time.process_time() - start_time
            samples += generated
            train_iou += compute_nearest_iou(generated, train).tolist()
            held_out_iou += compute_nearest_iou(generated, held_out).tolist()
        print(f"{name}: {describe_masks(samples)}; {1000 * cpu_seconds / SAMPLE_COUNT:.1f} ms per mask")
        for reference, iou in (("training", np.array(train_iou)), ("held-out", np.array(held_out_iou))):
            print(f"  nearest {reference} mask: mean IoU {iou.mean():.3f}, {(iou > COPY_IOU).mean():.1%} above 0.8")
        print(f"  closer to a training mask: {np.greater(train_iou, held_out_iou).mean():.1%} (50% is ideal)")
        sheet_rows.append(render_rows(samples))
    if arguments.sheet:
        Image.fromarray(np.vstack(sheet_rows)).save(arguments.sheet)


if __name__ == "__main__":
    main()
