"""A dataset in endosynth's format, used as an input. Its frames, groups and splits are kept."""

import json
from dataclasses import replace
from functools import partial

import numpy as np

from endosynth.data.dataset import INFO_FILE, TABLE_FILE, Dataset
from endosynth.io.annotations import LabeledBox
from endosynth.io.file_tree import FileTree, translate_parse_errors
from endosynth.preparation.sources.records import SourceDataset, SourceRecord

# Columns that `prepare` writes from the fields of a record. All other columns are copied.
_REWRITTEN_COLUMNS = frozenset(
    {"file_name", "mask_file_name", "label", "text", "group", "split", "source", "centre", "boxes", "fold"}
)


def read_prepared_dataset(tree: FileTree) -> SourceDataset | None:
    if not {INFO_FILE, TABLE_FILE} <= {str(file) for file in tree.files}:
        return None
    dataset = Dataset.open(tree.root)
    info = dataset.info
    if info.made_by.has_cutouts:
        # A cutout refers to its parent's file name and must be in the training split. Both may change now.
        dataset = dataset.select(dataset.table["origin"] != "pseudosynthetic")
    dataset = replace(dataset, table=dataset.table.assign(fingerprint=dataset.get_fingerprints()))
    with translate_parse_errors(tree.root / TABLE_FILE, "a dataset table"):
        records = _create_records(dataset)
    return SourceDataset(
        layout="endosynth",
        records=records,
        grouping=info.grouping,
        mask_classes=info.mask_classes,
        box_classes=info.box_classes,
        is_prepared=True,
        dataset=dataset,
        is_uncleaned=info.made_by.is_uncleaned,
        had_cutouts=info.made_by.has_cutouts,
        is_phantom=info.phantom,
    )


def _create_records(dataset: Dataset) -> list[SourceRecord]:
    labels = dataset.get_values("label")
    texts = dataset.get_values("text")
    records = []
    for index, row in enumerate(dataset.table.to_dict("records")):
        has_mask = row["mask_file_name"] and dataset.info.mask_classes
        boxes = json.loads(row.get("boxes") or "[]")
        record = SourceRecord(
            name=row["source"] or row["file_name"],
            path=dataset.root / row["file_name"],
            mask_reader=partial(_read_mask, dataset, index) if has_mask else None,
            labels=tuple(labels[index]),
            texts=tuple(texts[index]),
            boxes=tuple(LabeledBox(label, *map(float, edges)) for label, *edges in boxes),
            group=row["group"],
            split=row["split"],
            center=row.get("centre", ""),
            fold=int(row["fold"]) if row.get("fold") else None,
            columns={name: value for name, value in row.items() if name not in _REWRITTEN_COLUMNS},
        )
        records.append(record)
    return records


def _read_mask(dataset: Dataset, index: int, _shape: tuple[int, int]) -> np.ndarray:
    return dataset.read_mask(index)
