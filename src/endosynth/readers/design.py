"""The definition of a reader study: its questions, its images and the files in its directory."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, StringConstraints, model_validator

from endosynth.errors import InputError
from endosynth.io.records import FORMAT_VERSION, read_record
from endosynth.migration.readers import migrate_reader_secrets, migrate_reader_study
from endosynth.schema import FrozenModel

STUDY_FILE = "study.json"
SECRETS_FILE = "secrets.json"
IMAGE_DIRECTORY = "images"

ScreenLayout = Literal["binary", "three-way", "grid"]
ImageClass = Literal["real", "pseudosynthetic", "synthetic"]
CLASSES: tuple[ImageClass, ...] = ("real", "pseudosynthetic", "synthetic")
GRID_TILE_COUNT = 9
MAX_RATING = 5  # confidence and ratings are integers from 1 to this value
MAX_READER_COUNT = 2000
MAX_NOTE_LENGTH = 1000
MAX_REASON_LENGTH = 300
ROLES = ("Gastroenterologist", "Surgeon", "Resident or fellow", "Nurse", "Student", "Other")
EXPERIENCE_LEVELS = ("Under 5 years", "5 to 10 years", "Over 10 years")
DEFAULT_CONSENT = (
    "You will see endoscopic images and say which you think are real. Your answers, the time they take, your role and "
    "your experience are stored for research. Your name and address are not. Taking part is voluntary, and you can "
    "stop at any time. Some images come from patients: do not copy or pass on any of them, or this link."
)

RatingName = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^\w[\w -]{0,39}$")]


class Design(FrozenModel):
    """The questions of a study. All of these values may be sent to readers."""

    layout: ScreenLayout = "binary"
    confidence: bool = False
    ratings: Annotated[tuple[RatingName, ...], Field(max_length=6)] = ()
    notes: bool = False
    time_limit: Annotated[float, Field(ge=0.5, le=600)] | None = None  # display time of each screen, in seconds
    attention_check: bool = False
    consent: Annotated[str, Field(min_length=1, max_length=20_000)] = DEFAULT_CONSENT

    @model_validator(mode="after")
    def _validate_ratings(self) -> Self:
        if self.ratings and self.layout == "grid":
            raise ValueError("a rating applies to one image, but a grid has nine. Remove --rating, or change --design")
        if len(set(self.ratings)) < len(self.ratings) or "confidence" in self.ratings:
            raise ValueError("pass each --rating once, and use --confidence to ask for confidence")
        return self


class StudyImage(FrozenModel):
    """One image and its ground truth. None of these values may be sent to readers."""

    id: str
    truth: ImageClass  # for an attention check, the answer that it requests
    is_attention_check: bool = False
    generator: str = ""
    site: str = ""
    patient: str = ""  # the `group` of the real frame that the image shows or derives from
    source: str = ""  # the `file_name` in the dataset that the image was sampled from


class LinkedRun(FrozenModel):
    """The run whose report includes the results of the study."""

    directory: str  # relative to the study directory, so that both can be moved together
    synthetic_digest: str


class OutlineSummary(FrozenModel):
    """The outline that all images of a study are masked with."""

    width: int  # of the bounding box, in pixels
    height: int
    visible_fraction: float  # the median fraction of an image's field of view that is inside the outline
    filled_fraction: float  # the mean fraction of the outline that an image does not cover, and that is mirrored


class ReaderStudy(FrozenModel):
    """The content of `study.json`."""

    format_version: int = FORMAT_VERSION
    design: Design
    classes: tuple[ImageClass, ...]  # the possible answers, "real" first
    items: tuple[StudyImage, ...]
    image_size: int  # the longer side, in pixels
    outline: OutlineSummary | None = None  # None in studies of version 0.1.0, whose images are square crops
    phantom: bool = False
    uses_test: bool = False
    uses_starter: bool = False  # a generator was trained on public data only
    run: LinkedRun | None = None

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_reader_study(content)

    @classmethod
    def open(cls, directory: Path) -> Self:
        if not (directory / STUDY_FILE).is_file():
            raise InputError(f"{directory} contains no reader study. Create one with `endosynth readers create`.")
        return read_record(directory / STUDY_FILE, cls)

    @property
    def image_shape(self) -> tuple[int, int]:
        """The height and width of the images, in pixels."""
        return (self.outline.height, self.outline.width) if self.outline else (self.image_size, self.image_size)

    def count_images_by_class(self) -> dict[str, int]:
        counts = Counter(item.truth for item in self.items if not item.is_attention_check)
        return {truth: counts[truth] for truth in self.classes}

    def count_images_by_generator(self) -> dict[str, int]:
        return dict(Counter(sorted(item.generator for item in self.items if item.generator)))

    def sample_screens(self, rng: np.random.Generator) -> list[list[str]]:
        """Return one reader's random order, as the image IDs on each screen. Grids are not balanced by class."""
        screens = self._shuffle_into_screens([item for item in self.items if not item.is_attention_check], rng)
        checks = self._shuffle_into_screens([item for item in self.items if item.is_attention_check], rng)
        for check in checks:
            index = int(rng.integers(1, len(screens) + 1))  # never the first screen, where every reader is attentive
            screens.insert(index, check)
        return screens

    def _shuffle_into_screens(self, items: list[StudyImage], rng: np.random.Generator) -> list[list[str]]:
        tile_count = GRID_TILE_COUNT if self.design.layout == "grid" else 1
        return rng.permutation([item.id for item in items]).reshape(-1, tile_count).tolist()


class Secrets(FrozenModel):
    """The content of `secrets.json`. The tokens are independent of the study's seed."""

    format_version: int = FORMAT_VERSION
    invitation: str
    organizer: str

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_reader_secrets(content)

    @property
    def invitation_path(self) -> str:
        return f"/join/{self.invitation}"

    @property
    def organizer_path(self) -> str:
        return f"/organiser/{self.organizer}"  # links that were handed out use this spelling


def get_image_path(study_directory: Path, image_id: str) -> Path:
    return study_directory / IMAGE_DIRECTORY / f"{image_id}.png"
