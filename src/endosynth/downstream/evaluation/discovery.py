"""Finding the predictions of each arm and seed in the paths that the user gave."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import ValidationError

from endosynth.downstream.comparison.arms import ARMS
from endosynth.downstream.evaluation.prediction_files import (
    PREDICTIONS_DIRECTORY,
    TABLE_FILE,
    VALIDATION_FILE,
    ValidationRecord,
    read_archive,
)
from endosynth.downstream.settings import BASELINE_ARM
from endosynth.errors import InputError
from endosynth.io.run_directory import RunDirectory

RATIO_ARM_PATTERN = re.compile(r"real_plus_([1-9][0-9]*)_percent")

# The subdirectories of one model's output, in `predict` and in Ultralytics.
_CONTENT_DIRECTORIES = ("masks", "labels")
_LAYOUT_HINT = f"Name each directory after its arm, such as {BASELINE_ARM}, with one subdirectory for each seed."


@dataclass(frozen=True)
class PredictionFiles:
    """The files of one arm and seed, by name."""

    path: Path
    contents: dict[str, bytes]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a directory or a zip archive, at its top level and in `masks/` and `labels/`."""
        if path.is_dir():
            paths = [file for name in ("", *_CONTENT_DIRECTORIES) for file in sorted((path / name).glob("*"))]
            return cls(path, {file.name: file.read_bytes() for file in paths if _is_prediction_file(file.name)})
        try:
            entries = {PurePosixPath(name): content for name, content in read_archive(path).items()}
        except zipfile.BadZipFile as error:
            raise InputError(f"{path} cannot be read ({error}). Create the archive again.") from None
        entries = {entry: content for entry, content in entries.items() if entry.parent.name != "previews"}
        contents = {entry.name: content for entry, content in entries.items() if _is_prediction_file(entry.name)}
        if len(contents) < sum(_is_prediction_file(entry.name) for entry in entries):
            raise InputError(f"{path} has two files of the same name. Put only one seed's predictions in it.")
        return cls(path, contents)

    def select(self, suffix: str) -> dict[str, bytes]:
        """Return the files with `suffix`, by stem."""
        return {name.removesuffix(suffix): content for name, content in self.contents.items() if name.endswith(suffix)}

    def get_validation_record(self) -> ValidationRecord:
        try:
            return ValidationRecord.model_validate_json(self.contents.get(VALIDATION_FILE, b"{}"))
        except ValidationError:
            raise InputError(
                f'{self.path / VALIDATION_FILE} is invalid. Write {{"score": 0.8}}, or delete it.'
            ) from None


def find_predictions(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Return the directory or archive of each seed, by arm. Seeds are paired by their order of name."""
    seeds_by_arm: dict[str, list[Path]] = {}
    for path in paths:
        for directory in _find_arm_directories(path):
            if directory.name in seeds_by_arm:
                raise InputError(f"The arm {directory.name} is given twice. {_LAYOUT_HINT}")
            seeds_by_arm[directory.name] = _list_seeds(directory)
    if BASELINE_ARM not in seeds_by_arm:
        raise InputError(f"There are no predictions of {BASELINE_ARM}, the baseline for all arms. {_LAYOUT_HINT}")
    if len({len(seeds) for seeds in seeds_by_arm.values()}) > 1:
        counts = ", ".join(f"{arm}: {len(seeds)}" for arm, seeds in seeds_by_arm.items())
        raise InputError(f"The arms have different numbers of seeds ({counts}). Train each with the same seeds.")
    return {arm: seeds_by_arm[arm] for arm in (*ARMS, *sorted(seeds_by_arm)) if arm in seeds_by_arm}


def _find_arm_directories(path: Path) -> list[Path]:
    if not path.is_dir():
        raise InputError(f"{path} is not a directory. {_LAYOUT_HINT}")
    if _is_arm_name(path.resolve().name) and not _is_arm_name(path.name):
        path = path.resolve()  # such as "."
    if _is_arm_name(path.name):
        return [path]
    candidates = (path / PREDICTIONS_DIRECTORY, RunDirectory(path).comparison / PREDICTIONS_DIRECTORY, path)
    parent = next(candidate for candidate in candidates if candidate.is_dir())
    directories = [child for child in sorted(parent.glob("[!.]*")) if child.is_dir()]
    unknown_names = [directory.name for directory in directories if not _is_arm_name(directory.name)]
    if unknown_names or not directories:
        problem = f"the directory {unknown_names[0]}, which is not an arm" if unknown_names else "no directories"
        raise InputError(f"{parent} has {problem}. {_LAYOUT_HINT} The arms are: {', '.join(ARMS)}.")
    return directories


def _list_seeds(arm_directory: Path) -> list[Path]:
    children = sorted(arm_directory.glob("[!.]*"), key=lambda child: (len(child.name), child.name))
    if any(child.name in _CONTENT_DIRECTORIES or _is_prediction_file(child.name) for child in children):
        return [arm_directory]
    return [child for child in children if child.is_dir() or child.suffix == ".zip"] or [arm_directory]


def _is_arm_name(name: str) -> bool:
    return name in ARMS or bool(RATIO_ARM_PATTERN.fullmatch(name))


def _is_prediction_file(name: str) -> bool:
    return not name.startswith(".") and (name in (TABLE_FILE, VALIDATION_FILE) or name.endswith((".png", ".txt")))
