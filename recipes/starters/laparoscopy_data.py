"""The training data of `starter:laparoscopy`: m2cai16-tool-locations, with instrument names as labels and prompts."""

from pathlib import Path

import endosynth
from endosynth.data.dataset import Dataset

IMAGE_SIZE = 320
# Five operations are too few to hold any out, so the splits take turns by clip. They are not independent.
CLIP_LENGTH = 10
SPLIT_CYCLE = ("val", *["train"] * 7, "test", *["train"] * 7)
CLASS_MAP = {
    **{name: name.lower() for name in ("Grasper", "Bipolar", "Hook", "Scissors", "Clipper", "Irrigator")},
    "SpecimenBag": "specimen bag",
}


def build_laparoscopy_dataset(data_directory: Path, output_directory: Path) -> Dataset:
    source = data_directory / "m2cai16-tool-locations"
    result = endosynth.prepare(
        source, output_directory / "prepared", size=IMAGE_SIZE, class_map=CLASS_MAP, filter=False
    )
    prepared = Dataset.open(result.path)
    table = prepared.table.copy()
    clip_indices = table.index // CLIP_LENGTH
    table["group"] = [f"clip-{index}" for index in clip_indices]
    table["split"] = [SPLIT_CYCLE[index % len(SPLIT_CYCLE)] for index in clip_indices]
    table["text"] = [", ".join(labels) for labels in prepared.get_values("label")]
    copy = prepared.copy_to(output_directory / "training")
    return Dataset.create(copy.root, copy.info, table)
