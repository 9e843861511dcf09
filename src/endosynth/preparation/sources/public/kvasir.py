"""The bounding box file of Kvasir-SEG and of the segmented images of HyperKvasir."""

import json
from pathlib import PurePosixPath
from typing import Any

from endosynth.io.annotations import LabeledBox
from endosynth.io.file_tree import FileTree, translate_parse_errors
from endosynth.preparation.sources.records import SourceDataset


def apply_kvasir_boxes(tree: FileTree, source: SourceDataset) -> list[PurePosixPath]:
    """Set the boxes of the records in `source` from any box file, and return the files that were read."""
    records_by_stem = {record.path.stem: record for record in source.records}
    files = [file for file, _ in tree.match_paths(r"(.*/)?([^/]*bboxes|bounding-boxes)\.json")]
    for file in files:
        with translate_parse_errors(tree.root / file, "Kvasir-SEG boxes"):
            for stem, annotation in json.loads((tree.root / file).read_bytes()).items():
                if stem in records_by_stem:
                    records_by_stem[stem].boxes = _parse_boxes(annotation)
    return files


def _parse_boxes(annotation: dict[str, Any]) -> tuple[LabeledBox, ...]:
    width = annotation["width"]
    height = annotation["height"]
    return tuple(
        LabeledBox(
            str(box["label"]), box["xmin"] / width, box["ymin"] / height, box["xmax"] / width, box["ymax"] / height
        )
        for box in annotation["bbox"]
    )
