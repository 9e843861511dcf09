"""nnU-Net v2's raw dataset layout, for two-dimensional RGB images."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from endosynth.data.dataset import IGNORE_INDEX, write_png
from endosynth.io.atomic import write_file

_RESERVED_LABELS = ("background", "ignore")


def get_nnunet_image_path(case_id: str, *, is_test: bool = False) -> str:
    return f"{'imagesTs' if is_test else 'imagesTr'}/{case_id}_0000.png"


class NnunetLabelWriter:
    """Writes `labelsTr/` and `dataset.json`. The caller writes the images."""

    def __init__(self, directory: Path, mask_classes: Sequence[str]) -> None:
        self._directory = directory
        self._mask_classes = mask_classes
        self._case_count = 0
        self._has_ignored_pixels = False

    def write_mask(self, case_id: str, mask: np.ndarray) -> None:
        is_ignored = mask == IGNORE_INDEX
        ignore_label = np.uint8(len(self._mask_classes))  # nnU-Net requires the ID after the last class
        write_png(self._directory / "labelsTr" / f"{case_id}.png", np.where(is_ignored, ignore_label, mask))
        self._has_ignored_pixels |= bool(is_ignored.any())
        self._case_count += 1

    def write_description(self, description: str) -> None:
        labels = {"background": 0}
        for class_id, name in enumerate(self._mask_classes[1:], 1):
            labels[f"{name} {class_id}" if name in (*_RESERVED_LABELS, *labels) else name] = class_id
        if self._has_ignored_pixels:
            labels["ignore"] = len(self._mask_classes)
        document = {
            "description": description,
            "channel_names": {"0": "R", "1": "G", "2": "B"},
            "labels": labels,
            "numTraining": self._case_count,
            "file_ending": ".png",
            "overwrite_image_reader_writer": "NaturalImage2DIO",
        }
        write_file(self._directory / "dataset.json", json.dumps(document, indent=2))
