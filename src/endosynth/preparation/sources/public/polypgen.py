"""PolypGen (Ali et al., 2023): still images from six centers, and sequences with and without polyps.

`bbox_image*` (frames with boxes overlaid) and `imagesAll_positive` (a flat copy) are duplicates and are not read.
"""

import re

import numpy as np

from endosynth.io.annotations import BACKGROUND
from endosynth.io.file_tree import FileTree
from endosynth.preparation.sources.generic.class_lists import ClassList
from endosynth.preparation.sources.generic.mask_encoding import attach_mask_readers
from endosynth.preparation.sources.records import UNKNOWN_CENTER, SourceDataset, SourceRecord

_CENTER_OR_SEQUENCE = r"(?:data_(C\d+)|sequenceData/positive/(seq\d+))"
_C6_SEQUENCES = range(16, 24)  # the other positive sequences are from C1, C2, C4 or C5


def read_polypgen(tree: FileTree) -> SourceDataset | None:
    positives = tree.match_paths(rf"{_CENTER_OR_SEQUENCE}/images_[^/]+/([^/]+)\.(?:jpe?g|png)")
    negatives = tree.match_paths(r"sequenceData/negativeOnly/([^/]+)/(?:[^/]+/)?[^/]+\.(?:jpe?g|png)")
    if not positives and not negatives:
        return None
    mask_matches = tree.match_paths(rf"{_CENTER_OR_SEQUENCE}/masks_[^/]+/([^/]+)_mask\.(?:jpe?g|png)")
    mask_paths = {match.groups(): tree.root / file for file, match in mask_matches}
    source = SourceDataset("PolypGen", grouping="video", mask_classes=(BACKGROUND, "polyp"))
    for file, match in positives:
        center, sequence, stem = match.groups()
        # One image is published as `C3_EndoCV2021_00489].jpg`. Some copies have `_` in place of `]`.
        mask_path = mask_paths.get((center, sequence, stem)) or mask_paths.get((center, sequence, stem.rstrip("]_")))
        if not mask_path:
            source.problems.append(f"{tree.get_display_name(file)} has no mask. Add {file.stem}_mask.jpg.")
            continue
        record = SourceRecord.from_file(tree, file, mask_path=mask_path, center=center or _parse_center(stem))
        if sequence:
            record.group = f"polypgen-{sequence}"
            if int(sequence[len("seq") :]) in _C6_SEQUENCES:
                record.center = "C6"
        source.records.append(record)
    for file, match in negatives:
        record = SourceRecord.from_file(
            tree, file, mask_reader=_create_empty_mask, group=f"polypgen-{match[1]}", center=_parse_center(file.stem)
        )
        source.records.append(record)
    attach_mask_readers(source, ClassList(("polyp",)))
    return source


def _parse_center(stem: str) -> str:
    match = re.search(r"(?:^|_)(C\d+)_", stem)
    return match[1] if match else UNKNOWN_CENTER


def _create_empty_mask(shape: tuple[int, int]) -> np.ndarray:
    return np.zeros(shape, np.uint8)
