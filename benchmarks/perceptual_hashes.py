"""Recall and false alarms of the leak check, against the perceptual hashes that `starter:0.1` holds.

    python benchmarks/perceptual_hashes.py DATA [--frames 40] [--stride 1]

Kvasir-SEG frames that it was trained on are transformed, then cleaned as `prepare` cleans a single frame.
The unrelated datasets have no frame in common with Kvasir-SEG. Their frames are checked without cleaning, so that
shared overlays count against the check.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from endosynth.data.leakage import get_seen_frames, match_perceptual_hashes
from endosynth.generators.saved_model import read_model_card
from endosynth.imaging.resize import limit_image_size
from endosynth.io.atomic import hash_bytes
from endosynth.io.images import read_image
from endosynth.preparation.cleaning import clean_frame

UNRELATED_PATTERNS = {
    "Kvasir v1": "kvasir-v1/*/*.jpg",
    "CP-CHILD-B": "cp-child-b/*/*/*.jpg",
    "CVC-ClinicDB": "cvc-clinicdb/Original/*",
    "CholecT50": "cholect50/videos/*/*",
}


def reencode_image(image, max_size, quality):
    buffer = io.BytesIO()
    Image.fromarray(limit_image_size(image, max_size)).save(buffer, "JPEG", quality=quality)
    return np.array(Image.open(buffer))


def crop_edges(image, fraction):
    rows, columns = (round(fraction * length) for length in image.shape[:2])
    return image[rows:-rows, columns:-columns]


def rotate_image(image, angle):
    return np.array(Image.fromarray(image).rotate(angle, Image.Resampling.BILINEAR))


TRANSFORMS = {
    "unchanged": lambda image: image,
    "128 px, JPEG 50": lambda image: reencode_image(image, 128, 50),
    "mirrored": lambda image: image[:, ::-1],
    "rotated by 90 degrees": np.rot90,
    "rotated by 15 degrees": lambda image: rotate_image(image, 15),
    "5% cropped from each edge": lambda image: crop_edges(image, 0.05),
    "mirrored, 5% cropped from each edge": lambda image: crop_edges(image, 0.05)[:, ::-1],
    "10% cropped from each edge": lambda image: crop_edges(image, 0.1),
}


def load_seen_frames(data_directory, fingerprints, frame_count):
    """Return the last frames of Kvasir-SEG, in file name order, whose fingerprints the starter holds."""
    images = []
    for path in sorted(data_directory.glob("kvasir-seg/images/*"), reverse=True):
        image = read_image(path, path.name)
        if hash_bytes(image.tobytes()) in fingerprints:
            images.append(image)
        if len(images) == frame_count:
            break
    return images


def print_matches(name, load_image, image_count, references):
    print(f"{name}: {match_perceptual_hashes(load_image, image_count, references).sum()} of {image_count}", flush=True)


def measure_recall(name, originals, references):
    def load_image(index):
        transformed = np.ascontiguousarray(TRANSFORMS[name](originals[index]))
        return clean_frame(transformed, None, (), 512).image

    print_matches(name, load_image, len(originals), references)


def measure_files(name, paths, references):
    print_matches(name, lambda index: read_image(paths[index], paths[index].name), len(paths), references)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, default=40, help="the number of frames to transform")
    parser.add_argument("--stride", type=int, default=1, help="use every n-th frame of the unrelated datasets")
    arguments = parser.parse_args()
    seen_frames = get_seen_frames(read_model_card("starter:0.1").lineage)
    references = list(seen_frames.values())
    originals = load_seen_frames(arguments.data, seen_frames, arguments.frames)
    for name in TRANSFORMS:
        measure_recall(name, originals, references)

    paths_by_dataset = {name: sorted(arguments.data.glob(pattern)) for name, pattern in UNRELATED_PATTERNS.items()}
    labels = pd.read_csv(arguments.data / "answers/medvqa-gi-labels.csv")
    unrelated_names = labels["filename"][labels["in_kvasir_seg"] == 0]
    paths_by_dataset["MEDVQA-GI"] = [arguments.data / "medvqa-gi/images" / name for name in unrelated_names]
    for name, paths in paths_by_dataset.items():
        measure_files(f"false alarms, {name}", paths[1 :: arguments.stride], references)


if __name__ == "__main__":
    main()
