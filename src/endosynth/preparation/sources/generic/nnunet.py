"""nnU-Net's raw layout in 2D: `imagesTr/CASE_0000.png`, `labelsTr/CASE.png` and `dataset.json`.

The test split is in `imagesTs/` and `labelsTs/`.
"""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.errors import InputError
from endosynth.io.annotations import BACKGROUND
from endosynth.io.file_tree import FileTree, translate_parse_errors
from endosynth.io.images import InvalidFileError, check_image_size
from endosynth.preparation.sources.records import SourceDataset, SourceRecord


def read_nnunet(tree: FileTree) -> SourceDataset | None:
    matches = tree.match_paths(r"images(?P<subset>Tr|Ts)/(?P<case>[^/]+)_\d{4}\.(?:png|bmp|tiff?|jpe?g)")
    if not matches:
        return None
    files_by_case = defaultdict(list)
    for file, match in matches:
        files_by_case[match["subset"].lower(), match["case"]].append(file)
    label_matches = tree.match_paths(r"labels(Tr|Ts)/([^/]+)\.(?:png|bmp|tiff?)")
    label_files = {(match[1].lower(), match[2]): file for file, match in label_matches}
    mask_classes, ignore_id = _read_labels(tree.root / "dataset.json")
    source = SourceDataset("nnU-Net", mask_classes=mask_classes)
    for (subset, case), files in files_by_case.items():
        if len(files) > 1:
            raise InputError(
                f"{tree.root / files[1]} is a separate channel of {files[0].name}. Merge the channels of each case "
                "into one RGB file, CASE_0000.png."
            )
        record = SourceRecord.from_file(tree, files[0], split="test" if subset == "ts" else "")
        label_file = label_files.get((subset, case))
        if label_file:
            name = tree.get_display_name(label_file)
            record.mask_reader = partial(_read_label_map, tree.root / label_file, name, len(mask_classes), ignore_id)
            source.records.append(record)
        elif subset == "ts":  # test labels are optional in nnU-Net
            source.excluded.append((record.name, "not annotated"))
        else:
            source.problems.append(f"{record.name} has no mask. Add labelsTr/{case}.png.")
    return source


def _read_labels(path: Path) -> tuple[tuple[str, ...], int | None]:
    """Return the class names by ID, and the ID of the label `ignore`."""
    with translate_parse_errors(path, "an nnU-Net dataset description"):
        labels = json.loads(path.read_bytes())["labels"]
        if all(key.isdecimal() for key in labels):  # version 1 maps IDs to names
            labels = {name: key for key, name in labels.items()}
        if any(isinstance(value, list) for value in labels.values()):
            raise ValueError("overlapping regions are not supported; give each label one ID")
        ignore_id = int(labels.pop("ignore")) if "ignore" in labels else None
        names = {int(class_id): name for name, class_id in labels.items()}
        if not 0 < max(names) < IGNORE_INDEX:
            raise ValueError(f"the largest label ID must be from 1 to {IGNORE_INDEX - 1}")
        foreground_names = [names.get(class_id, f"class_{class_id}") for class_id in range(1, max(names) + 1)]
        return (BACKGROUND, *foreground_names), ignore_id


def _read_label_map(
    path: Path, name: str, class_count: int, ignore_id: int | None, _shape: tuple[int, int]
) -> np.ndarray:
    try:
        with Image.open(path) as image:  # unlike `decode_image`, this returns the indices of a palette image
            check_image_size(name, *image.size)
            values = np.atleast_3d(np.array(image))[..., 0].astype(np.int64)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidFileError(f"{name} cannot be read ({error}). Replace it with an intact copy.") from None
    is_ignored = values == ignore_id
    is_unknown = ~is_ignored & ((values < 0) | (values >= class_count))
    if is_unknown.any():
        raise InvalidFileError(f"{name} has the value {values[is_unknown][0]}. Add it to the labels in dataset.json.")
    return np.where(is_ignored, IGNORE_INDEX, values).astype(np.uint8)
