"""Where a dataset came from: the command that wrote it (`made_by`), and the real data behind it (`lineage`)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag

from endosynth.schema import FrozenModel


class Credit(FrozenModel):
    """An attribution that the user provides, and that is published with anything derived from the data."""

    source: str = ""  # the owner or origin of the data
    terms: str = ""  # its license or terms of use

    def __bool__(self) -> bool:
        return bool(self.source or self.terms)

    def __str__(self) -> str:
        sentences = (" ".join(text.split()).removesuffix(".") for text in (self.source, self.terms))
        return " ".join(f"{sentence}." for sentence in sentences if sentence)


class TrainingDataRecord(FrozenModel):
    """The frames of one training run, as mappings from fingerprint (exact hash) to perceptual hash."""

    train: dict[str, str]
    val: dict[str, str]  # used for checkpoint selection
    credit: Credit = Credit()
    public: bool = False  # the frames are published or rendered, so a copy of one exposes no patient


# The training runs of a model's ancestors, oldest first, followed by that of the model itself.
Lineage = tuple[TrainingDataRecord, ...]


def list_credits(lineage: Iterable[TrainingDataRecord]) -> list[str]:
    """Return the distinct credits of `lineage` as text, in order."""
    return list(dict.fromkeys(str(record.credit) for record in lineage if record.credit))


def redact_lineage(lineage: Iterable[TrainingDataRecord]) -> Lineage:
    """Remove the hashes of private frames, which could confirm that a patient's frame was used for training."""
    return tuple(
        record if record.public else TrainingDataRecord(train={}, val={}, credit=record.credit) for record in lineage
    )


class MaskCounts(FrozenModel):
    """How the masks of an annotated dataset were obtained."""

    model_labelled: int
    model_labelled_in_test: int
    by_method: dict[str, int]  # the model-labeled masks, by annotation method
    given: int  # already present in the input
    from_label: int  # empty, because the frame's label means that there is no lesion
    missing: int


class AnnotateProvenance(FrozenModel):
    """The record that `annotate` adds to a dataset's provenance."""

    # The options of `annotate`.
    shapes: Literal["likeliest", "all"] | None = None
    refine: bool = True
    healthy: tuple[str, ...] = ()
    sam: str = ""  # a Hub repository, or the digest of a local directory
    size: int | None = None
    steps: int = 300
    synthetic: bool = False
    split: bool = True
    seed: int = 0

    # Digests of the inputs.
    data: str | None = None
    prompts: str | None = None
    segmenter: str | None = None
    like: str | None = None

    masks: MaskCounts | None = None
    trained_on: tuple[str, ...] = ()  # fingerprints of the training frames of the segmenter that predicted the masks


@dataclass(frozen=True)
class GeneratorInfo:
    """The generator that produced a dataset's images."""

    name: str
    settings: dict[str, Any]  # empty if unknown, as in an export
    weights: str | None  # the digest of the trained model
    seed: int | None  # the sampling seed


class BaseProvenance(FrozenModel):
    """The fields and queries that every kind of provenance has."""

    command: str | None = None
    annotate: AnnotateProvenance | None = None
    input_digest: str | None = None  # of the input, if this dataset is a converted or watermark-free copy of it

    @property
    def is_uncleaned(self) -> bool:
        """Whether the frames are known to have been stored without cropping and text removal."""
        return getattr(self, "clean", None) is False

    @property
    def has_cutouts(self) -> bool:
        """Whether the dataset includes the per-class cutouts of `prepare --cutouts`."""
        return getattr(self, "cutouts", False)

    def get_generator(self) -> GeneratorInfo | None:
        """Return the generator of the images, or None if they are real or their generator is not recorded."""
        return None

    def get_annotator_fingerprints(self) -> tuple[str, ...]:
        """Return the fingerprints of the frames that the model behind the masks was trained on."""
        return self.annotate.trained_on if self.annotate else ()


class PrepareProvenance(BaseProvenance):
    """Real data from `prepare`."""

    command: Literal["prepare"] = "prepare"

    # The options of `prepare`. `size`, `clean` and `cutouts` are the values that took effect.
    seed: int = 0
    size: int = 512
    fps: float = 1.0
    clean: bool = True
    filter: bool = True
    split: bool = True
    folds: int | None = None
    fold: int | None = None
    hold_out: str | None = None
    patient_folders: bool = False
    cutouts: bool = False
    skip_bad: bool = False
    max_unpacked_gb: float = 20.0
    layout: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    class_map: dict[str, str] | None = None
    crop: tuple[int, int, int, int] | None = None

    # Digests of the inputs.
    data: tuple[str, ...] = ()
    test: str | None = None
    quality_examples: str | None = None
    unlabelled: tuple[str, ...] = ()


class PhantomProvenance(BaseProvenance):
    """A rendered dataset, with the arguments of `write_phantom`."""

    command: Literal["phantom"] = "phantom"
    patients: int = 0
    frames: int = 0
    size: int = 0
    seed: int = 0


class _GeneratedImagesProvenance(BaseProvenance):
    generator: str | None = None
    weights: str | None = None  # the digest of the trained model
    seed: int | None = None  # the sampling seed

    def get_generator(self) -> GeneratorInfo | None:
        if self.generator is None:
            return None
        return GeneratorInfo(self.generator, getattr(self, "settings", {}), self.weights, self.seed)


class GenerateProvenance(_GeneratedImagesProvenance):
    """Images from `generate`, with everything needed to train the generator and generate them again."""

    command: Literal["generate"] = "generate"
    data: str | None = None  # the path of the real dataset, relative to this one

    # The generation request.
    count: int = 0
    mode: Literal["synthetic", "edited", "both"] = "synthetic"
    mix: str = "balanced"
    parent_percent: int = Field(0, exclude_if=lambda value: value == 0)
    label: str | None = None
    prompt: str | None = None
    guidance: float | None = None
    steps: int | None = None
    lesion_area: tuple[float, float] | None = None
    size: int | None = None
    seed: int = 0

    # Digests of the inputs.
    prompts: str | None = None
    mask: str | None = None
    input_frames_digest: str | None = None  # of the real frames that were edited or transformed

    # The model.
    settings: dict[str, Any] = Field(default_factory=dict)  # validated by the generator's settings class when used
    training_seed: int = 0
    parent: str = ""  # the digest of the model that it was fine-tuned from
    is_bundled: bool = False  # it is distributed without its training data


class ExportProvenance(_GeneratedImagesProvenance):
    """A shareable dataset from `export`. It has no settings or paths, which could identify patients."""

    command: Literal["export"] = "export"


class UnknownProvenance(_GeneratedImagesProvenance):
    """The provenance of a dataset that another tool or the user wrote. Unknown keys are preserved."""

    model_config = ConfigDict(extra="allow")

    settings: dict[str, Any] = Field(default_factory=dict)
    clean: bool | None = None
    cutouts: bool = False


class ImportProvenance(_GeneratedImagesProvenance):
    """Images in another layout that were converted to a dataset, so that they can be compared with real data."""

    command: Literal["open images"] = "open images"
    size: int = 512
    clean: bool = True
    cutouts: bool = False
    like: dict[str, tuple[str, ...]] | None = None  # the `classes` and `mask_classes` of the real dataset
    settings: dict[str, Any] = Field(default_factory=dict)  # of the generator

    @classmethod
    def from_sources(
        cls,
        sources: Sequence[BaseProvenance],
        *,
        is_single_source: bool,
        input_digest: str,
        like: dict[str, Any] | None,
        size: int,
        clean: bool,
    ) -> Self:
        """Carry over what the leakage and independence checks need from the datasets inside the input.

        Args:
            sources: The provenance of each dataset that the input contains, such as in a ZIP file.
            is_single_source: Whether the input has exactly one source. Only then is its generator recorded.
            input_digest: The digest of the input.
            like: The class names of the real dataset.
            size: The maximum length of the longer side of the converted frames.
            clean: Whether the converted frames were cleaned.
        """
        fields: dict[str, Any] = {"input_digest": input_digest, "like": like, "size": size, "clean": clean}
        if is_single_source and len(sources) == 1:
            fields |= {"annotate": sources[0].annotate, "cutouts": sources[0].has_cutouts}
            generator = sources[0].get_generator()
            if generator:
                fields |= {
                    "generator": generator.name,
                    "settings": generator.settings,
                    "weights": generator.weights,
                    "seed": generator.seed,
                }
        else:
            fingerprints = {fingerprint for source in sources for fingerprint in source.get_annotator_fingerprints()}
            if fingerprints:
                fields["annotate"] = AnnotateProvenance(trained_on=tuple(sorted(fingerprints)))
        return cls(**fields)


def _get_provenance_tag(value: Any) -> str:
    if isinstance(value, UnknownProvenance):
        return "unknown"
    command = value.get("command") if isinstance(value, dict) else getattr(value, "command", None)
    return command if command in ("prepare", "phantom", "generate", "open images", "export") else "unknown"


Provenance = Annotated[
    Annotated[PrepareProvenance, Tag("prepare")]
    | Annotated[PhantomProvenance, Tag("phantom")]
    | Annotated[GenerateProvenance, Tag("generate")]
    | Annotated[ImportProvenance, Tag("open images")]
    | Annotated[ExportProvenance, Tag("export")]
    | Annotated[UnknownProvenance, Tag("unknown")],
    Discriminator(_get_provenance_tag),
]
