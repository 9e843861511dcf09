"""The settings that override what the layout readers infer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

DISABLED = "none"  # the value of --group-column and --group-pattern that turns their inference off

# Layouts that say what the directory names mean. `images` ignores all but structural names and group IDs.
CLASS_DIRECTORIES = "class-directories"
PATIENT_DIRECTORIES = "patient-directories"
CENTER_DIRECTORIES = "center-directories"
ALPHA_MASKS = "alpha-masks"
DIRECTORY_LAYOUTS = ("images", CLASS_DIRECTORIES, PATIENT_DIRECTORIES, CENTER_DIRECTORIES, ALPHA_MASKS)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Except for `strict`, each field is documented as a parameter of `endosynth.prepare`."""

    layout: str | None = None
    patient_folders: bool = False
    group_column: str | None = None
    group_pattern: str | None = None
    class_map: Mapping[str, str] = field(default_factory=dict)
    strict: bool = True  # whether ambiguous metadata is an error; off for images that are never split by patient

    @property
    def group_regex(self) -> str | None:
        """`group_pattern` if it is a regular expression; None if it is unset or `DISABLED`."""
        return None if self.group_pattern == DISABLED else self.group_pattern

    @property
    def has_patient_directories(self) -> bool:
        return self.patient_folders or self.layout == PATIENT_DIRECTORIES
