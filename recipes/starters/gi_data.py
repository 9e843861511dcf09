"""The training data of `starter:gi`: six classes from Kvasir-SEG, Kvasir v1 and MEDVQA-GI, with masks and prompts."""

import csv
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd

import endosynth
from endosynth.data.dataset import IGNORE_INDEX, SEPARATOR, Dataset, write_png

IMAGE_SIZE = 256
POLYP = "polyp"
POLYP_REPEATS = 2  # polyps are a fifth of the frames, but the class that is generated most
KVASIR_LABELS = {
    "normal-cecum": "normal colon",
    "normal-z-line": "z-line",
    "normal-pylorus": "pylorus",
    "ulcerative-colitis": "ulcerative colitis",
    "esophagitis": "oesophagitis",
}
PARIS_SHAPES = {"is": "sessile", "ip": "pedunculated", "iia": "flat"}
POLYP_SIZES = {
    "< 5mm": ("diminutive", "under 5 mm"),
    "5-10mm": ("small", "5-10 mm"),
    "11-20mm": ("medium", "11-20 mm"),
    ">20mm": ("large", "over 20 mm"),
}
# Only 2% of Kvasir-SEG's polyps cover under 2% of the view, so copies of those in this range are shrunk further.
SHRINKABLE_AREAS = (0.015, 0.14)
SHRUNK_AREA = 0.008
SHRINK_RADIUS = 0.165  # as a fraction of the image size
MIN_TWIN_CORRELATION = 0.97


class SourceFrame(NamedTuple):
    path: Path
    label: str
    prompts: list[str]
    mask_path: Path | None = None
    split: str = "train"


def build_gi_dataset(data_directory: Path, output_directory: Path) -> Dataset:
    """Kvasir-SEG's held-out frames are the test split, so `prepare` excludes every frame that overlaps one."""
    input_directory = output_directory / "input"
    write_input_directory(list(iterate_source_frames(data_directory)), input_directory)
    result = endosynth.prepare(
        input_directory, output_directory / "prepared", size=IMAGE_SIZE, filter=False, group_pattern="none"
    )
    dataset = Dataset.open(result.path).copy_to(output_directory / "training")
    polyps = dataset.select((dataset.table["label"] == POLYP) & (dataset.table["split"] == "train"))
    tables = [dataset.table, *[polyps.table] * (POLYP_REPEATS - 1), write_small_polyps(polyps)]
    info = dataset.info.model_copy(update={"mask_classes": ("background", POLYP)})
    return Dataset.create(dataset.root, info, pd.concat(tables))


def iterate_source_frames(data_directory: Path) -> Iterator[SourceFrame]:
    annotations = pd.read_csv(data_directory / "answers/medvqa-gi-labels.csv", index_col="filename")
    medvqa_directory = data_directory / "medvqa-gi"
    kvasir_seg = data_directory / "kvasir-seg"
    polyp_paths = sorted((kvasir_seg / "images").iterdir())
    held_out_names = {Path(line).stem for line in (kvasir_seg / "Data-split/val.txt").read_text().split()}
    shared_names = list(annotations.index[annotations["in_kvasir_seg"] == 1])
    descriptions = find_polyp_descriptions(polyp_paths, medvqa_directory, shared_names)
    for path in polyp_paths:
        split = "test" if path.stem in held_out_names else "train"
        prompts = list_polyp_prompts(descriptions.get(path, ""))
        yield SourceFrame(path, POLYP, prompts, kvasir_seg / "masks" / path.name, split)
    for directory_name, label in KVASIR_LABELS.items():
        for path in sorted((data_directory / "kvasir-v1" / directory_name).iterdir()):
            yield SourceFrame(path, label, [label])
    # MEDVQA-GI's other polyps have no mask.
    for name, row in annotations.query("no_polyps == 1 and polyp == 0 and in_kvasir_seg == 0").iterrows():
        label = get_medvqa_label(row)
        if label:
            yield SourceFrame(medvqa_directory / "images" / name, label, [label])


def get_medvqa_label(row: pd.Series) -> str | None:
    if row["ulcerative_colitis"]:
        return "ulcerative colitis"
    if row["oesophagitis"]:
        return "oesophagitis"
    return "normal colon" if row["no_findings"] and not row["gastroscopy"] else None


def find_polyp_descriptions(polyp_paths: list[Path], medvqa_directory: Path, names: list[str]) -> dict[Path, str]:
    """Return MEDVQA-GI's prompts, joined, for the Kvasir-SEG frames that it contains under `names`."""
    prompts_by_name = defaultdict(list)
    with (medvqa_directory / "prompt-gt.csv").open(newline="") as file:
        for prompt, name in csv.reader(file, delimiter=";"):
            prompts_by_name[name].append(prompt.lower())
    medvqa_thumbnails = np.stack([read_thumbnail(medvqa_directory / "images" / name) for name in names])
    correlations = medvqa_thumbnails @ np.stack([read_thumbnail(path) for path in polyp_paths]).T
    return {
        polyp_paths[row.argmax()]: " ".join(prompts_by_name[name])
        for name, row in zip(names, correlations, strict=True)
        if row.max() > MIN_TWIN_CORRELATION
    }


def read_thumbnail(path: Path) -> np.ndarray:
    """Return a 24 × 24 grayscale thumbnail as a vector with zero mean and unit length."""
    image = cv2.imread(str(path), cv2.IMREAD_REDUCED_GRAYSCALE_4)
    vector = cv2.resize(image, (24, 24), interpolation=cv2.INTER_AREA).ravel().astype(np.float32)
    vector -= vector.mean()
    return vector / np.linalg.norm(vector)


def list_polyp_prompts(description: str) -> list[str]:
    """Return short prompts for the shape and size in `description`, unless it names several."""
    shapes = {PARIS_SHAPES[code] for code in re.findall(r"paris (iia|is|ip)\b", description)}
    sizes = [size for text, size in POLYP_SIZES.items() if text in description]
    prompts = [POLYP]
    if len(shapes) == 1:
        prompts.append(f"{shapes.pop()} {POLYP}")
    if len(sizes) == 1:
        adjective, diameter = sizes[0]
        prompts += [f"{adjective} {prompt}, {diameter}" for prompt in prompts]
    return prompts


def write_input_directory(frames: list[SourceFrame], directory: Path) -> None:
    """Write the frames with binary masks, empty for those without a polyp, and a table of their labels."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for index, frame in enumerate(frames):
        image_name = f"images/{index:05d}.jpg"
        mask_name = f"masks/{index:05d}.png"
        shutil.copyfile(frame.path, directory / image_name)
        gray = cv2.imread(str(frame.mask_path or frame.path), cv2.IMREAD_GRAYSCALE)
        is_polyp = gray > 127 if frame.mask_path else np.zeros(gray.shape, bool)
        write_png(directory / mask_name, is_polyp * np.uint8(255))
        prompts = SEPARATOR.join(frame.prompts)
        rows.append(
            {"file": image_name, "mask": mask_name, "label": frame.label, "prompt": prompts, "split": frame.split}
        )
    pd.DataFrame(rows).to_csv(directory / "table.csv", index=False)


def write_small_polyps(polyps: Dataset) -> pd.DataFrame:
    """Write warped copies of the frames with small polyps into the same dataset, and return their rows."""
    rows = []
    for index, row in polyps.table.iterrows():
        image = polyps.read_image(index)
        is_polyp = (polyps.read_mask(index) > 0) & (polyps.read_mask(index) != IGNORE_INDEX)
        area = is_polyp.sum() / image.any(2).sum()
        if not SHRINKABLE_AREAS[0] < area < SHRINKABLE_AREAS[1]:
            continue
        factor = np.clip((area / SHRUNK_AREA) ** 0.5, 1.6, 3.0)
        image, mask = shrink_around_lesion(image, is_polyp, factor)
        names = {"file_name": f"images/small-{index:05d}.png", "mask_file_name": f"masks/small-{index:05d}.png"}
        write_png(polyps.root / names["file_name"], image)
        write_png(polyps.root / names["mask_file_name"], mask)
        rows.append({**row, **names, "text": POLYP, "fingerprint": ""})
    return pd.DataFrame(rows)


def shrink_around_lesion(image: np.ndarray, is_lesion: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Warp radially: by `factor` at the lesion's center, and less with distance, so that the view keeps its size."""
    height, width = is_lesion.shape
    center = np.argwhere(is_lesion).mean(0)[::-1]
    # Sampling at twice the resolution avoids aliasing where the image shrinks.
    grid = np.stack(np.meshgrid(np.arange(2 * width), np.arange(2 * height)), -1) / 2 - 0.25
    offsets = grid - center
    distances = np.linalg.norm(offsets, axis=-1, keepdims=True) / max(height, width)
    source = (center + offsets * (1 + (factor - 1) * np.exp(-distances / SHRINK_RADIUS))).astype(np.float32)
    channels = np.dstack([image, is_lesion * np.uint8(255)])
    warped = cv2.resize(
        cv2.remap(channels, source, None, cv2.INTER_CUBIC), (width, height), interpolation=cv2.INTER_AREA
    )
    return np.ascontiguousarray(warped[..., :3]), (warped[..., 3] > 127).astype(np.uint8)
