"""The description of an input dataset that every layout reader returns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

import numpy as np

from endosynth.data.dataset import Dataset
from endosynth.io.annotations import LabeledBox
from endosynth.io.file_tree import FileTree

Grouping = Literal["patient", "case", "video", "inferred", "none"]
type MaskReader = Callable[[tuple[int, int]], np.ndarray]  # (height, width) of the image -> uint8 class IDs

UNKNOWN_CENTER = "unknown"

_GROUPINGS_WEAKEST_FIRST: tuple[Grouping, ...] = ("none", "inferred", "video", "case", "patient")


@dataclass(slots=True)
class SourceRecord:
    """An input image with its annotations, or a video or DICOM file whose frames all share those annotations."""

    name: str  # the path relative to the user's input
    path: Path
    mask_reader: MaskReader | None = None
    mask_path: Path | None = None  # a mask file; `attach_mask_readers` sets `mask_reader` from it
    labels: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    boxes: tuple[LabeledBox, ...] = ()
    group: str = ""
    linked_ids: tuple[str, ...] = ()  # the record also joins the group of every record that has one of these IDs
    split: str = ""
    center: str = ""
    fold: int | None = None  # the official cross-validation fold
    columns: dict[str, str] = field(default_factory=dict)  # additional columns of metadata.csv
    pixels: np.ndarray | None = None  # set for a decoded frame of a video or DICOM file
    annotate_frame: Callable[["SourceRecord", int], "SourceRecord"] | None = None  # labels a video frame by its index

    @classmethod
    def from_file(cls, tree: FileTree, file: PurePosixPath, **fields: Any) -> Self:
        """Create the record of a file in `tree`. `fields` are any fields other than `name` and `path`."""
        return cls(tree.get_display_name(file), tree.root / file, **fields)


@dataclass
class SourceDataset:
    """The records of one input dataset, and the problems that were detected while listing them."""

    layout: str  # the layout name shown to the user
    records: list[SourceRecord] = field(default_factory=list)
    grouping: Grouping = "none"  # what `SourceRecord.group` identifies
    mask_classes: tuple[str, ...] = ()  # indexed by class ID, background first
    box_classes: tuple[str, ...] = ()  # indexed by the class ID of the input's format; may include unused classes
    problems: list[str] = field(default_factory=list)  # errors that stop `prepare` unless --skip-bad is set
    excluded: list[tuple[str, str]] = field(default_factory=list)  # (file name, reason) of each skipped file
    notes: list[str] = field(default_factory=list)  # inferences to show the user; may contain patient identifiers
    has_group_column: bool = False  # a table has the column that --group-column names
    prompts_from_masks: bool = False  # build each frame's prompt from the classes in its mask

    # These fields are set by `prepare`, not by the layout reader.
    name: str = ""  # unique among the sources of one job
    original_name: str = ""  # the directory or file name, which need not be unique
    is_test: bool = False

    # These fields describe an input that is already an endosynth dataset.
    is_prepared: bool = False
    dataset: Dataset | None = None
    is_uncleaned: bool = False  # it was prepared with cleaning disabled
    had_cutouts: bool = False  # its cutouts were dropped, and are recreated from the new training split
    is_phantom: bool = False


def get_weakest_grouping(groupings: Iterable[Grouping]) -> Grouping:
    """Return the grouping that protects least against leakage, which is what holds for a mix of `groupings`."""
    return min(groupings, key=_GROUPINGS_WEAKEST_FIRST.index, default="none")
