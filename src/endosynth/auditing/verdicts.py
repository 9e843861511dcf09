"""The verdict of each image, and its storage in `images.csv`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from endosynth.data.dataset import SEPARATOR, Dataset
from endosynth.data.origins import get_input_names
from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.io.spreadsheets import escape_formula, read_sheet, unescape_formula
from endosynth.migration.audits import migrate_image_verdict

IMAGES_FILE = "images.csv"
VERDICTS = ("keep", "derived", "label-mismatch", "faulty", "copy")
USABLE_VERDICTS = ("keep", "derived")  # images with these verdicts may be used for training
SCORE_DECIMALS = 4

_REQUIRED_COLUMNS = {"file_name", "verdict", "fault", "parents", "rare_prompt"}
_AGREEMENT_SUFFIX = "_agreement"


@dataclass(frozen=True)
class ImageVerdict:
    """The audit of one image: a row of `images.csv`."""

    file_name: str  # relative to the directory that the user gave
    verdict: str  # one of VERDICTS
    nearest: str  # the file name of the copied or most similar real frame
    similarity: float  # to `nearest`; the column is named `likeness`
    fault: str  # the name of the image's defect, or ""
    agreements: dict[str, float]  # by "mask", "box", "label" or "triplet"; NaN if the image has no such annotation
    parents: tuple[str, ...]  # the fingerprints of the real frames that the image declares as its sources
    rare_prompt: bool

    @property
    def is_usable(self) -> bool:
        """Whether the image may be used for training."""
        return self.verdict in USABLE_VERDICTS

    @property
    def mean_agreement(self) -> float:
        """The mean agreement over the image's annotations, or NaN if none was checked."""
        values = [value for value in self.agreements.values() if not math.isnan(value)]
        return sum(values) / len(values) if values else math.nan


def decide_image_verdict(*, is_copy: bool, is_faulty: bool, is_mismatch: bool, is_derived: bool) -> str:
    """Return the most serious verdict that applies."""
    if is_copy:
        return "copy"
    if is_faulty:
        return "faulty"
    if is_mismatch:
        return "label-mismatch"
    return "derived" if is_derived else "keep"


def write_image_verdicts(directory: Path, verdicts: Sequence[ImageVerdict]) -> None:
    rows = [
        {
            "file_name": escape_formula(image.file_name),
            "verdict": image.verdict,
            "nearest": image.nearest,
            "likeness": image.similarity,
            "fault": image.fault,
            **{kind + _AGREEMENT_SUFFIX: value for kind, value in image.agreements.items()},
            "parents": SEPARATOR.join(image.parents),
            "rare_prompt": image.rare_prompt,
        }
        for image in verdicts
    ]
    content = pd.DataFrame(rows).to_csv(index=False, float_format=f"%.{SCORE_DECIMALS}f", lineterminator="\n")
    write_file(directory / IMAGES_FILE, content)


def read_image_verdicts(directory: Path, images: Dataset) -> list[ImageVerdict]:
    """Read the verdicts in the order of `images`. The file may have been sorted and saved in a spreadsheet program."""
    path = directory / IMAGES_FILE
    sheet = read_sheet(path, lambda heading: heading == "verdict")
    verdicts = []
    if sheet and _REQUIRED_COLUMNS.issubset(sheet.header):
        verdicts = [_parse_row(dict(zip(sheet.header, cells, strict=True))) for _, cells in sheet.rows]

    expected_names = get_input_names(images).str.strip().tolist()
    listed_names = [image.file_name for image in verdicts]
    if listed_names == expected_names:
        return verdicts
    if sorted(listed_names) != sorted(expected_names):
        raise InputError(f"Rows or columns of {path} are missing or repeated. Audit the images again.")
    verdicts_by_name = dict(zip(listed_names, verdicts, strict=True))
    if len(verdicts_by_name) < len(verdicts):
        raise InputError(f"Rows of {path} were reordered, and some images share a name. Audit the images again.")
    return [verdicts_by_name[name] for name in expected_names]


def _parse_row(row: Mapping[str, str]) -> ImageVerdict:
    return ImageVerdict(
        file_name=unescape_formula(row["file_name"]),
        verdict=migrate_image_verdict(row["verdict"].lower()),
        nearest=row.get("nearest", ""),
        similarity=_parse_number(row.get("likeness", "")),
        fault=row["fault"],
        agreements={
            heading.removesuffix(_AGREEMENT_SUFFIX): _parse_number(cell)
            for heading, cell in row.items()
            if heading.endswith(_AGREEMENT_SUFFIX)
        },
        parents=tuple(row["parents"].split(SEPARATOR)) if row["parents"] else (),
        rare_prompt=row["rare_prompt"].lower() not in ("false", "0"),  # an unrecognized value keeps the prompt private
    )


def _parse_number(cell: str) -> float:
    """Parse a number with a decimal point or comma. Return NaN for anything else."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
