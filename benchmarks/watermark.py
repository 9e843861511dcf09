"""The watermark's PSNR, its robustness to distortions, and its false positive rate on real frames.

python benchmarks/watermark.py DATA [--marked 300] [--real 100000]

DATA has one directory for each public dataset.
"""

import argparse
import io
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from endosynth.imaging.resize import limit_image_size
from endosynth.imaging.watermark.spread_spectrum import (
    DETECTION_THRESHOLD,
    compute_watermark_score,
    embed_watermark,
    remove_watermark,
)
from endosynth.io.file_tree import IMAGE_SUFFIXES
from endosynth.io.images import read_image

MASK_PATH_KEYWORDS = ("mask", "annot", "ground truth")


def compress_jpeg(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=75, subsampling="4:2:0")
    return np.array(Image.open(buffer))


def scale_image(image, factor):
    height, width = image.shape[:2]
    size = (round(width * factor), round(height * factor))
    return np.array(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def add_random_borders(image, rng):
    border_widths = rng.integers(0, min(image.shape[:2]) // 4, 4).tolist()
    return cv2.copyMakeBorder(image, *border_widths, cv2.BORDER_CONSTANT)


DISTORTIONS = {
    "JPEG 75": lambda image, rng: compress_jpeg(image),
    "half": lambda image, rng: scale_image(image, 0.5),
    "double": lambda image, rng: scale_image(image, 2),
    "0.5-2, JPEG": lambda image, rng: compress_jpeg(scale_image(image, 2 ** rng.uniform(-1, 1))),
    "half, JPEG": lambda image, rng: compress_jpeg(scale_image(image, 0.5)),
    "borders": add_random_borders,
    "borders, JPEG": lambda image, rng: compress_jpeg(add_random_borders(image, rng)),
}


def measure_robustness(paths, size, rng):
    scores_by_distortion = defaultdict(list)
    watermarked_psnrs = []
    restored_psnrs = []
    for path in paths:
        image = limit_image_size(read_image(path, path.name), size)
        watermarked = embed_watermark(image)
        watermarked_psnrs.append(cv2.PSNR(image, watermarked))
        restored_psnrs.append(cv2.PSNR(image, remove_watermark(watermarked)))
        for name, distort in DISTORTIONS.items():
            scores_by_distortion[name].append(compute_watermark_score(distort(watermarked, rng)))
    print(
        f"{size} px, {len(paths)} frames: PSNR min {min(watermarked_psnrs):.1f}, "
        f"median {np.median(watermarked_psnrs):.1f}; "
        f"after removal min {min(restored_psnrs):.1f}, median {np.median(restored_psnrs):.1f}"
    )
    for name, scores in scores_by_distortion.items():
        detection_rate = np.mean(np.array(scores) >= DETECTION_THRESHOLD)
        print(f"  {name:14} {detection_rate:7.1%} detected, median score {np.median(scores):.0f}")


def measure_false_positives(paths):
    scores = []
    cpu_seconds = 0.0
    for path in paths:
        image = read_image(path, path.name)
        start_time = time.process_time()
        scores.append(compute_watermark_score(image))
        cpu_seconds += time.process_time() - start_time
    false_positive_count = sum(score >= DETECTION_THRESHOLD for score in scores)
    print(
        f"{false_positive_count} false positives in {len(paths)} images, max score {max(scores):.2f}; "
        f"{cpu_seconds / len(paths):.4f} s per image"
    )


def is_mask_path(path):
    return any(keyword in str(path).lower() for keyword in MASK_PATH_KEYWORDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--marked", type=int, default=300, help="number of frames to watermark")
    parser.add_argument("--real", type=int, default=100_000, help="number of unmarked images, including masks")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    image_paths = sorted(path for path in arguments.data.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    frame_paths = rng.permutation([path for path in image_paths if not is_mask_path(path)])
    for size in (128, 256, 512):
        measure_robustness(frame_paths[: arguments.marked], size, rng)
    measure_false_positives(image_paths[: arguments.real])


if __name__ == "__main__":
    main()
