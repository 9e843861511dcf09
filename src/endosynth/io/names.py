"""Normalization of the names, IDs and labels that users type into file names and spreadsheets."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import PurePosixPath

HEALTHY_LABEL_PATTERN = r"(normal|healthy)\w*|negative|none|nothing|background"  # matches normalized labels
NEGATION_PATTERN = "no|non|not|without"
# How R, pandas, databases and spreadsheets write a missing value.
MISSING_VALUE_PATTERN = r"#?n/?a|nan|null|\\n"
# A long ID that a spreadsheet converted to scientific notation, or a formula error such as #REF!.
CORRUPTED_ID_PATTERN = r"\d[.,]\d+e[+-]?\d+|#[a-z/0]+[!?]"

_UNKNOWN_ID = re.compile(r"|na|nan|null|none|unknown|anon(ymous|ymi[sz]ed)?")
_SPLIT_BY_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


def normalize_name(name: str) -> str:
    """Fold case and remove punctuation and spaces, so that `Patient ID` and `patient_id` both give `patientid`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def normalize_id(value: str) -> str:
    """Normalize an ID like a name, and undo spreadsheet number formatting, so that `007`, `7` and `7.0` are equal."""
    without_decimals = re.sub(r"(?<=\d)[.,]0+$", "", value)
    without_leading_zeros = re.sub(r"(?<!\d)0+(?=\d)", "", normalize_name(without_decimals))
    return without_leading_zeros or value


def is_known_id(value: str) -> bool:
    """Return False for a blank ID and for placeholders such as `unknown`, `N/A` and `anonymous`."""
    return not _UNKNOWN_ID.fullmatch(normalize_name(value))


def split_camel_case(name: str) -> str:
    """Convert `SpecimenBag` to `Specimen Bag`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def deduplicate_names(names: Iterable[str]) -> tuple[str, ...]:
    """Remove empty and repeated names, keeping the order of first occurrence."""
    return tuple(dict.fromkeys(name for name in names if name))


def decode_file_name(name: str | PurePosixPath) -> str:
    """Return a file name as valid Unicode, with U+FFFD in place of undecodable bytes."""
    return os.fsencode(name).decode(errors="replace")


def is_negative_label(label: str) -> bool:
    """Return whether `label` reads as the negative class of a binary task, such as `no_polyp`, `normal` or `benign`.

    Images of the negative class may still contain a lesion.
    """
    words = re.findall(r"[^\W_]+", split_camel_case(label).casefold())
    if re.match(rf"({NEGATION_PATTERN})\b|non.{{4}}|0$", " ".join(words)):
        return True
    return any(re.fullmatch(f"{HEALTHY_LABEL_PATTERN}|benign", word) for word in words)


def parse_split_name(name: str) -> str:
    """Return the split ("train", "val" or "test") that `name` is a synonym of, or ""."""
    return _SPLIT_BY_NAME.get(normalize_name(name), "")


def parse_split_from_stem(stem: str) -> str:
    """Return the split that a file stem such as `test`, `train_labels` or `list-val` refers to, or ""."""
    affixes = "(?:list|labels?|set|split|files|ids|images|data)*"
    match = re.fullmatch(f"{affixes}({'|'.join(_SPLIT_BY_NAME)}){affixes}", normalize_name(stem))
    return _SPLIT_BY_NAME[match[1]] if match else ""


def find_split_in_path(parts: tuple[str, ...]) -> str:
    """Return the last split mentioned in the parts of a path such as `annotations/instances_val2017.json`, or ""."""
    words = re.findall(r"[a-z]+", " ".join(parts).lower())
    return next(filter(None, map(parse_split_name, reversed(words))), "")
