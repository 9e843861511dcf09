"""The on-disk format of real, augmented and synthetic datasets: a Hugging Face imagefolder with masks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
from PIL import Image

from endosynth.data.decode_cache import get_or_decode
from endosynth.data.provenance import Lineage, Provenance, UnknownProvenance
from endosynth.errors import InputError
from endosynth.io.atomic import hash_bytes, write_file
from endosynth.io.png import decode_plain_png, encode_png
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.io.spreadsheets import escape_formula, unescape_formula
from endosynth.migration.datasets import migrate_dataset_info
from endosynth.schema import FrozenModel

INFO_FILE = "dataset.json"
TABLE_FILE = "metadata.csv"
COLUMNS = ("file_name", "mask_file_name", "label", "text", "group", "split", "origin", "source")
SEPARATOR = "|"  # between multiple labels, prompts or sources in one cell
IGNORE_INDEX = 255  # the mask value of unannotated pixels
MODEL_LABELED = "model-labelled"  # a value of the `mask_origin` column; the others are "given" and "from-label"
DERIVED_ORIGINS = ("edited", "pseudosynthetic")  # values of the `origin` column for images that contain real pixels
_ORIGINS = ("real", "pseudosynthetic", "edited", "synthetic")
_MIN_BOXED_IMAGE_FRACTION = 0.5  # for detection to rank above classification as the default task

Split = Literal["train", "val", "test"]
Task = Literal["segmentation", "classification", "detection"]
TaskName = Literal[Task, "triplets"]  # distinguishes action triplets from other labels


class DatasetInfo(FrozenModel):
    """The content of `dataset.json`."""

    format_version: int = FORMAT_VERSION
    classes: tuple[str, ...] = ()  # the values of the `label` column
    mask_classes: tuple[str, ...] = ()  # class names by mask value, background first; empty if there are no masks
    box_classes: tuple[str, ...] = ()  # box class names by the input's class ID, including classes with no box
    grouping: Literal["patient", "case", "video", "inferred", "none"] = "none"  # what the `group` column identifies
    phantom: bool = False  # the images are rendered, not recorded
    trained_on: tuple[str, ...] = ()  # generated datasets: fingerprints of the generator's training frames
    lineage: Lineage = ()  # generated datasets: the training data of the generator and its ancestors
    made_by: Provenance = UnknownProvenance()

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_dataset_info(content)


class DataSummary(FrozenModel):
    """The description of a real dataset in a report. It contains no patient identifiers."""

    task: Task | None
    classes: tuple[str, ...]
    mask_classes: tuple[str, ...]
    grouping: str
    phantom: bool
    images: dict[str, int]  # image count by split
    groups: dict[str, int]  # group count by split


@dataclass(frozen=True)
class Dataset:
    """All rows of a dataset directory, or a subset. Every cell of `table` is a string, empty if missing."""

    root: Path
    info: DatasetInfo
    table: pd.DataFrame
    _has_mask_cache: dict[Path, bool] = field(default_factory=dict, compare=False, repr=False)  # shared by subsets

    @classmethod
    def open(cls, root: Path) -> Self:
        info = read_record(root / INFO_FILE, DatasetInfo)
        with _translate_read_errors(root / TABLE_FILE):
            table = pd.read_csv(root / TABLE_FILE, dtype=str, keep_default_na=False)
        return cls(root, info, _validate_table(table, root / TABLE_FILE).map(unescape_formula))

    @classmethod
    def create(cls, root: Path, info: DatasetInfo, rows: Sequence[Mapping[str, str]] | pd.DataFrame) -> Self:
        """Write the metadata for images that are already in `root`.

        `dataset.json` is written last, so it marks the dataset as complete.
        """
        table = _normalize_table(pd.DataFrame(rows))
        stored_table = table if info.mask_classes else table.drop(columns="mask_file_name")
        write_file(root / TABLE_FILE, stored_table.map(escape_formula).to_csv(index=False, lineterminator="\n"))
        write_record(root / INFO_FILE, info)
        return cls(root, info, table)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def task(self) -> Task | None:
        """The default task, with triplets reported as classification."""
        default_task = next(iter(self.list_tasks()), None)
        return "classification" if default_task == "triplets" else default_task

    def list_tasks(self) -> list[TaskName]:
        """Return the tasks that the annotations support, with the default task first."""
        tasks: list[TaskName] = []
        if self.info.mask_classes:
            tasks.append("segmentation")
        has_labels = len(self.info.classes) > 1
        if has_labels and all(name.count(",") == 2 for name in self.info.classes):  # "instrument,verb,target"
            tasks.append("triplets")
        # A few boxes in a classification dataset do not make detection its default task.
        has_boxes = bool(self.info.box_classes) and "boxes" in self.table
        if has_boxes and (self.table["boxes"] != "").mean() >= _MIN_BOXED_IMAGE_FRACTION:
            tasks.append("detection")
        if has_labels:
            tasks.append("classification")
        if (has_boxes or self.info.mask_classes) and "detection" not in tasks:
            tasks.append("detection")
        return tasks

    def select(self, rows: Any) -> Self:
        """Return the subset given by `rows`: a boolean mask or integer indices."""
        return replace(self, table=self.table.iloc[np.asarray(rows)].reset_index(drop=True))

    def select_evenly(self, max_count: int) -> Self:
        """Return at most `max_count` evenly spaced images."""
        return self.select(np.linspace(0, len(self) - 1, min(len(self), max_count)).astype(int))

    def split(self, *names: Split) -> Self:
        """Return the subset in the named splits."""
        return self.select(self.table["split"].isin(names))

    def get_values(self, column: str) -> list[list[str]]:
        """Return each row's list of values in a multi-valued column: "label", "text" or "source"."""
        return [cell.split(SEPARATOR) if cell else [] for cell in self.table[column]]

    def get_label_matrix(self, classes: Sequence[str] | None = None) -> np.ndarray:
        """Return boolean multi-hot labels (n, len(classes)). `classes` defaults to `info.classes`."""
        class_names = self.info.classes if classes is None else classes
        matrix = [[name in labels for name in class_names] for labels in self.get_values("label")]
        return np.array(matrix, dtype=bool).reshape(len(self), len(class_names))

    def get_groups(self) -> np.ndarray:
        """Return each image's group ID. An image without a group forms a group of one, named after its file."""
        return self.table["group"].where(self.table["group"] != "", self.table["file_name"]).to_numpy()

    def read_image(self, index: int) -> np.ndarray:
        """Return an RGB image, uint8 (height, width, 3)."""
        return read_dataset_image(self.root / self.table["file_name"].iat[index])

    def read_mask(self, index: int) -> np.ndarray:
        """Return a mask of class IDs, uint8 (height, width)."""
        return read_dataset_image(self.root / self.table["mask_file_name"].iat[index], "L")

    def has_mask(self) -> np.ndarray:
        """Return whether each image is annotated, as boolean (n,). An unannotated mask is all `IGNORE_INDEX`."""
        paths = [self.root / name for name in self.table["mask_file_name"]]
        for index, path in enumerate(paths):
            if path not in self._has_mask_cache:
                self._has_mask_cache[path] = bool((self.read_mask(index) != IGNORE_INDEX).any())
        return np.array([self._has_mask_cache[path] for path in paths], dtype=bool)

    def count_model_labeled(self) -> int:
        """Return the number of masks that a model predicted."""
        return list(self.table.get("mask_origin", ())).count(MODEL_LABELED)

    def get_fingerprints(self) -> list[str]:
        """Return each image's fingerprint: the hash of the original frame that `prepare` recorded.

        If none is recorded, it is the hash of the stored file.
        """
        recorded = self.table.get("fingerprint", [""] * len(self))
        return [
            fingerprint or self._hash_file(name)
            for fingerprint, name in zip(recorded, self.table["file_name"], strict=True)
        ]

    def compute_file_hashes(self) -> list[str]:
        """Return a hash of each stored image file. Unlike a fingerprint, it changes with resizing and cleaning."""
        return [self._hash_file(name) for name in self.table["file_name"]]

    def compute_digest(self) -> str:
        """Return a hash of the table, the images and the masks. It does not depend on `root` or `info`."""
        file_hashes = [self._hash_file(name) for name in self._list_file_names()]
        return hash_bytes("".join([self.table.to_csv(lineterminator="\n"), *file_hashes]).encode())

    def summarize(self) -> DataSummary:
        tables = {name: self.table[self.table["split"] == name] for name in get_args(Split)}
        return DataSummary(
            task=self.task,
            classes=self.info.classes,
            mask_classes=self.info.mask_classes,
            grouping=self.info.grouping,
            phantom=self.info.phantom,
            images={name: len(table) for name, table in tables.items()},
            groups={name: table["group"].nunique() for name, table in tables.items()},
        )

    def copy_to(self, directory: Path) -> Self:
        """Write these rows and their files as a new dataset, or open the dataset that is already in `directory`."""
        if not is_dataset(directory):
            for name in self._list_file_names():
                write_file(directory / name, (self.root / name).read_bytes())
            self.create(directory, self.info, self.table)
        return self.open(directory)

    def _list_file_names(self) -> list[str]:
        return [*self.table["file_name"], *filter(None, self.table["mask_file_name"])]

    def _hash_file(self, name: str) -> str:
        with _translate_read_errors(self.root / name):
            return hash_bytes((self.root / name).read_bytes())


def is_dataset(directory: Path) -> bool:
    """Return whether `directory` contains a complete dataset."""
    return (directory / INFO_FILE).is_file() and (directory / TABLE_FILE).is_file()


def read_dataset_image(path: Path, mode: str = "RGB") -> np.ndarray:
    """Decode an image or a mask of a dataset in the Pillow `mode`, through the decode cache if it is active."""

    def decode_file() -> np.ndarray:
        pixels = decode_plain_png(path.read_bytes(), mode)
        if pixels is not None:
            return pixels
        with Image.open(path) as image:
            return np.array(image if image.mode == mode else image.convert(mode))

    with _translate_read_errors(path):
        return get_or_decode(path, mode, decode_file)


def write_png(path: Path, pixels: np.ndarray) -> None:
    """Write an RGB image or a mask atomically, with fast compression."""
    write_file(path, encode_png(pixels))


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy the dataset again, or create it again.") from None


def _validate_table(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Check a table that a user may have edited. A misspelled `origin` could let real pixels pass as synthetic."""
    has_misspelled_column = any(name not in COLUMNS and name.strip().lower() in COLUMNS for name in table)
    if "file_name" not in table or has_misspelled_column:
        raise InputError(f"{path} must start with a header such as {','.join(COLUMNS)}. Save it as comma-separated.")
    is_nonempty_row = (table != "").any(axis=1)
    table = _normalize_table(table[is_nonempty_row])
    for column, allowed_values in (("split", get_args(Split)), ("origin", _ORIGINS)):
        invalid_values = set(table[column]) - {"", *allowed_values}
        if invalid_values:
            raise InputError(
                f"{path} has the {column} {min(invalid_values)!r}. Use one of {', '.join(allowed_values)}."
            )
    lacks_file_name = table["file_name"] == ""
    if lacks_file_name.any():
        raise InputError(
            f"{path} has no file_name in row {lacks_file_name.argmax() + 1}. Fill it in, or delete the row."
        )
    return table


def _normalize_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with all standard columns first, and with every cell a string."""
    extra_columns = [column for column in table.columns if column not in COLUMNS]
    table = table.reindex(columns=[*COLUMNS, *extra_columns], fill_value="")
    return table.fillna("").astype(str).reset_index(drop=True)
