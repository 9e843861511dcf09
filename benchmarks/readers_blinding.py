"""Whether a classifier can tell a reader study's classes apart by anything other than the images' content.

python benchmarks/readers_blinding.py PREPARED_DATA GENERATED_IMAGES [--per-class 100]

Each feature set is scored on the study's images and, as a positive control, on the files that they were made from.
"""

import argparse
import io
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from endosynth import readers
from endosynth.readers.design import ReaderStudy, get_image_path
from endosynth.stats.proportions import estimate_proportion

HEADER_BYTES = 41  # the PNG signature, the IHDR chunk, and the length and type of the next chunk
EDGE_BANDS = ((0, 1), (1, 2), (2, 4), (4, 8))  # distances from the border, in pixels


def decode_gray(content: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), np.float32).max(axis=2)


def extract_container_features(content: bytes) -> np.ndarray:
    """Return the outline at 32 × 32, the image size, the file length and the file header."""
    gray = decode_gray(content)
    outline = cv2.resize((gray > 0).astype(np.float32), (32, 32), interpolation=cv2.INTER_AREA)
    return np.concatenate([outline.ravel(), gray.shape, [len(content)], list(content[:HEADER_BYTES])])


def extract_edge_features(content: bytes) -> np.ndarray:
    """Return the brightness of thin bands along the border, each relative to the next band."""
    gray = decode_gray(content)
    distances = cv2.distanceTransform(np.pad(gray > 0, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    means = np.array([gray[(distances > low) & (distances <= high)].mean() for low, high in EDGE_BANDS])
    return means[:-1] / means[1:]


def extract_detail_features(content: bytes) -> np.ndarray:
    """Return the energy of fine detail at three scales, near the center. It belongs to the content, and is kept."""
    gray = decode_gray(content)
    height, width = gray.shape
    center = gray[height // 5 : height // 2, width // 3 : 2 * width // 3]
    energies = np.array([np.abs(center - cv2.GaussianBlur(center, (0, 0), sigma)).mean() for sigma in (0.5, 1, 2)])
    return np.concatenate([energies, energies[:-1] / np.maximum(energies[1:], 1e-6)])


def measure_accuracy(features: list[np.ndarray], is_real: np.ndarray, groups: list[str]) -> str:
    """Return the 5-fold cross-validated accuracy of a random forest, with its Wilson interval."""
    forest = RandomForestClassifier(100, class_weight="balanced", random_state=0)
    folds = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    predictions = cross_val_predict(forest, np.stack(features), is_real, groups=groups, cv=folds)
    accuracy = estimate_proportion(int((predictions == is_real).sum()), len(is_real))
    return f"{accuracy.value:.1%} ({accuracy.low:.1%} to {accuracy.high:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path)
    parser.add_argument("generated", type=Path)
    parser.add_argument("--per-class", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory) / "study"
        readers.create(arguments.real, directory, synthetic=arguments.generated, per_class=arguments.per_class)
        study = ReaderStudy.open(directory)
        blinded = [get_image_path(directory, item.id).read_bytes() for item in study.items]
    originals = [
        ((arguments.real if item.truth == "real" else arguments.generated) / item.source).read_bytes()
        for item in study.items
    ]
    is_real = np.array([item.truth == "real" for item in study.items])
    groups = [item.patient or item.id for item in study.items]
    print(study.count_images_by_class(), study.outline)
    print("| Features | Input files | Study images |\n|---|---|---|")
    for name, extract_features in {
        "Outline, size and encoding": extract_container_features,
        "Brightness at the edge": extract_edge_features,
        "Fine detail": extract_detail_features,
    }.items():
        cells = [
            measure_accuracy(list(map(extract_features, files)), is_real, groups) for files in (originals, blinded)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
