"""The validated settings of `prepare`."""

import re
from typing import Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from endosynth.io.file_tree import MAX_UNPACKED_GB
from endosynth.preparation.sources.options import ReadOptions
from endosynth.schema import FrozenModel

DEFAULT_SIZE = 512  # frames of an already prepared dataset keep their size instead

_OVERRIDE_FIELDS = ("layout", "group_column", "group_pattern", "class_map", "crop")
_CLASS_MAP_ENTRY = re.compile(r"([^=]+)=([^=,]+)(?:,|$)")  # OLD may contain commas, as action triplets do


class PrepareSettings(FrozenModel):
    """Each field is documented as a parameter of `endosynth.prepare`."""

    seed: int = Field(default=0, ge=0)
    size: int | None = Field(default=None, ge=32, le=4096)
    fps: float = Field(default=1.0, gt=0)
    clean: bool = True
    filter: bool = True
    split: bool = True
    folds: int | None = Field(default=None, ge=2)
    fold: int | None = Field(default=None, ge=1)
    hold_out: str | None = None
    patient_folders: bool = False
    cutouts: bool = False
    skip_bad: bool = False
    max_unpacked_gb: float = Field(default=MAX_UNPACKED_GB, gt=0)
    layout: str | None = None
    group_column: str | None = Field(default=None, min_length=1)
    group_pattern: str | None = Field(default=None, min_length=1)
    class_map: dict[str, str] | None = None
    crop: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None

    def to_job(self) -> dict[str, Any]:
        """Return the settings for a job file. Unset overrides are omitted, as in job files of format version 1."""
        return self.model_dump(exclude={name for name in _OVERRIDE_FIELDS if getattr(self, name) is None})

    def to_read_options(self, *, strict: bool) -> ReadOptions:
        return ReadOptions(
            layout=self.layout,
            patient_folders=self.patient_folders,
            group_column=self.group_column,
            group_pattern=self.group_pattern,
            class_map=self.class_map or {},
            strict=strict,
        )

    @field_validator("crop", mode="before")
    @classmethod
    def _parse_crop(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if not re.fullmatch(r"(\s*\d+\s*,){3}\s*\d+\s*", value):
            raise ValueError(f"--crop {value} must be four pixel coordinates: LEFT,TOP,RIGHT,BOTTOM.")
        return tuple(map(int, value.split(",")))

    @field_validator("crop")
    @classmethod
    def _check_crop(cls, crop: tuple[int, int, int, int] | None) -> tuple[int, int, int, int] | None:
        if crop is None:
            return None
        left, top, right, bottom = crop
        if right <= left or bottom <= top:
            raise ValueError("--crop needs RIGHT > LEFT and BOTTOM > TOP, all measured from the top-left corner.")
        return crop

    @field_validator("class_map", mode="before")
    @classmethod
    def _parse_class_map(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        entries = [(old.strip(), new.strip()) for old, new in _CLASS_MAP_ENTRY.findall(value)]
        unparsed_text = _CLASS_MAP_ENTRY.sub("", value)
        has_duplicate_name = len(dict(entries)) < len(entries)
        if unparsed_text or has_duplicate_name:
            raise ValueError(f"--class-map {value} must have the form OLD=NEW,OLD=NEW and name each OLD once.")
        return dict(entries)

    @field_validator("class_map")
    @classmethod
    def _check_class_map(cls, class_map: dict[str, str] | None) -> dict[str, str] | None:
        if class_map and not all(name.strip() for name in class_map.values()):
            raise ValueError("--class-map has an empty name. To remove a class, map it to `background` or `ignore`.")
        return class_map or None

    @field_validator("group_pattern")
    @classmethod
    def _check_group_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"--group-pattern {pattern} is not a regular expression ({error}).") from None
        return pattern

    @model_validator(mode="after")
    def _check_split_options(self) -> Self:
        if self.fold and self.fold > (self.folds or 0):
            raise ValueError(f"--fold {self.fold} selects one of the --folds. Set --folds to at least {self.fold}.")
        split_options = [bool(self.folds), bool(self.hold_out), not self.split]
        if split_options.count(True) > 1:
            raise ValueError("Pass only one of --folds, --hold-out and --no-split.")
        return self
