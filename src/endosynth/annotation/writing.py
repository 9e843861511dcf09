"""Resumable writing of an annotated dataset."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from endosynth.annotation.annotator import Annotator
from endosynth.data.dataset import IGNORE_INDEX, MODEL_LABELED, TABLE_FILE, Dataset, write_png
from endosynth.data.provenance import AnnotateProvenance, MaskCounts
from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.io.output_directory import record_inputs
from endosynth.progress import track

# The other values of the `mask_origin` column. It is empty for a mask that is entirely unknown.
_GIVEN = "given"
_FROM_LABEL = "from-label"


def write_annotated_dataset(
    annotator: Annotator, inputs: Mapping[str, Any], output_directory: Path, work_directory: Path
) -> None:
    """Copy the annotator's dataset to `output_directory`, with a mask for every frame.

    `inputs` holds the settings and input digests. Frames that `work_directory` records as finished are skipped.
    """
    dataset = annotator.dataset
    rows = dataset.table.to_dict("records")
    for row in rows:
        row["mask_file_name"] = row["mask_file_name"] or _get_mask_file_name(row["file_name"])
    _check_unique_file_names(rows, dataset.root / TABLE_FILE)
    annotator.check_inputs()
    record_inputs(output_directory, inputs)
    for index, row in enumerate(track(rows, "Predicting masks")):
        frame_record = work_directory / "frames" / f"{index}.json"  # written last, so it marks the frame as finished
        if not frame_record.exists():
            write_file(frame_record, json.dumps(_write_frame(annotator, index, row, output_directory)))
        row |= json.loads(frame_record.read_bytes())
    # The masks carry information about the segmenter's training frames, which `compare` checks for test leakage.
    trained_on = {*dataset.info.made_by.get_annotator_fingerprints(), *annotator.trained_on}
    annotation = AnnotateProvenance(**inputs, masks=_count_masks(rows), trained_on=tuple(sorted(trained_on)))
    provenance = dataset.info.made_by.model_copy(update={"annotate": annotation})
    info = dataset.info.model_copy(update={"mask_classes": annotator.classes.names, "made_by": provenance})
    Dataset.create(output_directory, info, rows)


def _get_mask_file_name(image_file_name: str) -> str:
    return f"masks/{image_file_name.removeprefix('images/').removesuffix('.png')}.png"


def _check_unique_file_names(rows: Sequence[Mapping[str, str]], table_path: Path) -> None:
    name_counts = Counter(row[column] for row in rows for column in ("file_name", "mask_file_name"))
    name, count = name_counts.most_common(1)[0]
    if count > 1:
        raise InputError(f"{table_path} uses the file name {name} more than once. Give each file a unique name.")


def _write_frame(annotator: Annotator, index: int, row: Mapping[str, str], output_directory: Path) -> dict[str, str]:
    """Write one image and its mask, and return the new cells of its row."""

    def copy_file(name: str) -> None:
        # A byte-for-byte copy preserves the fingerprint.
        write_file(output_directory / name, (annotator.dataset.root / name).read_bytes())

    method = annotator.methods[index]
    cells = {"mask_origin": "", "mask_method": "", "mask_confidence": ""}
    if method == "kept":
        copy_file(row["mask_file_name"])
        cells = {column: row.get(column, "") for column in cells}
        cells["mask_origin"] = cells["mask_origin"] or _GIVEN
    else:
        mask, confidence = annotator.predict_mask(index)
        write_png(output_directory / row["mask_file_name"], mask)
        if method == "label":
            cells["mask_origin"] = _FROM_LABEL
        elif (mask != IGNORE_INDEX).any():
            cells["mask_origin"] = MODEL_LABELED
            cells["mask_method"] = method
        if confidence is not None:
            cells["mask_confidence"] = f"{confidence:.3f}"
    copy_file(row["file_name"])
    return cells


def _count_masks(rows: Sequence[Mapping[str, str]]) -> MaskCounts:
    origin_counts = Counter(row["mask_origin"] for row in rows)
    model_labeled_rows = [row for row in rows if row["mask_origin"] == MODEL_LABELED]
    return MaskCounts(
        model_labelled=len(model_labeled_rows),
        model_labelled_in_test=sum(row["split"] == "test" for row in model_labeled_rows),
        by_method=Counter(row["mask_method"] for row in model_labeled_rows),
        given=origin_counts[_GIVEN],
        from_label=origin_counts[_FROM_LABEL],
        missing=origin_counts[""],
    )
