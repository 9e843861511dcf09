"""The settings of a comparison."""

import math
from typing import Annotated, Literal, NamedTuple, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from endosynth.schema import FrozenModel

TaskName = Literal["segmentation", "classification", "triplets", "detection"]
HeadName = Literal["linear", "two-layer"]
ArmName = Literal[
    "real_half",
    "real_none",
    "real_classic",
    "real_light",
    "real_strong",
    "real_plus_pseudo",
    "real_plus_synthetic",
    "real_plus_synthetic_plus_pseudo",
    "synthetic_only",
]
# When generated images are sampled: in all steps, or only until the last steps, which use real frames alone.
ScheduleName = Literal["throughout", "first"]
BatchSize = Annotated[int, Field(ge=2, le=4096)]

PROBE_MODEL = "probe"
MULTILAYER_MODEL = "multilayer"
MIDDLE_BLOCKS_MODEL = "dinov2-middle"
# The models and tasks that can use the bundled segmenter's weights.
STARTER_WEIGHT_MODELS = ((MIDDLE_BLOCKS_MODEL, "segmentation"), (MULTILAYER_MODEL, "classification"))
BASELINE_ARM: ArmName = "real_strong"
TREATMENT_ARM: ArmName = "real_plus_synthetic"
CONTROL_ARM: ArmName = "real_half"
SELF_TRAINING_ARM: ArmName = "real_plus_pseudo"
SELF_TRAINING_TREATMENT_ARM: ArmName = "real_plus_synthetic_plus_pseudo"
BUILT_IN_SUBGROUPS = ("lesion_size", "class", "centre")
_MAX_VIEWS_PER_IMAGE = 128
_MAX_STEPS = 1_000_000
_MAX_EPOCHS = 10_000


class GridPoint(NamedTuple):
    steps: int
    batch_size: int


class CompareSettings(FrozenModel):
    """The `[compare]` table of `study.toml`. A *view* is one cached, augmented copy of an image."""

    # One or several names from `models.registry`, or from timm.
    model: str | Annotated[tuple[str, ...], Field(min_length=1)] = PROBE_MODEL
    task: TaskName | Literal["auto"] = "auto"  # for models that support several tasks
    head: HeadName = "linear"  # the head of a fine-tuned classifier
    arms: tuple[ArmName, ...] = get_args(ArmName)  # an arm is skipped if there are no images of a kind that it needs
    size: Literal["auto"] | Annotated[int, Field(ge=56, le=1024)] = "auto"  # the input's long side, in pixels
    steps: int = Field(default=600, ge=1, le=_MAX_STEPS)
    batch: BatchSize = 16
    learning_rate: Literal["auto"] | PositiveFloat = "auto"  # of the pretrained layers
    seeds: int = Field(default=5, ge=1, le=100)  # with 3, intervals are too narrow if seeds differ much
    views: int = Field(default=3, ge=1, le=_MAX_VIEWS_PER_IMAGE)  # per image, for a model on cached features
    least_views: PositiveInt = 1  # a small dataset gets more views per image, to reach this total
    reviews: int = Field(default=5, ge=1, le=1000)  # checkpoints scored on the validation split; the best one is kept
    balanced: bool = True  # sample all classes equally often
    margin: float = Field(default=0.02, gt=0, lt=1)  # "no gain" requires the interval to end below this value

    # The percentage of the images that passed their audit to keep; see `training.hard_examples`.
    hardest: Annotated[int, Field(ge=1, le=100)] = 100
    # Candidate percentages of generated images among the training samples. The validation split selects one.
    mixes: tuple[Annotated[int, Field(ge=1, le=99)], ...] = ()
    schedules: Annotated[tuple[ScheduleName, ...], Field(min_length=1)] = ("throughout",)  # candidates, as for `mixes`
    max_unlabelled: PositiveInt = 4000  # the number of unlabeled frames that self-training uses, at most
    # The arms with generated images use weights that were trained on the starter's images, if their model can.
    starter_weights: bool = False
    # The arms without generated images train for this multiple of the steps, to make up for that pretraining.
    real_step_ratio: int = Field(default=1, ge=1, le=100)

    # A grid that is searched on the validation split. It replaces `steps` and `batch`.
    epochs: tuple[Annotated[int, Field(ge=1, le=_MAX_EPOCHS)], ...] = ()
    batches: tuple[BatchSize, ...] = ()

    shares: tuple[Annotated[int, Field(ge=1)], ...] = ()  # extra arms: synthetic images per 100 real training frames
    real_sizes: tuple[Annotated[int, Field(ge=2)], ...] = ()  # repeat the comparison with this many real frames
    folds: int = Field(default=1, ge=1)
    centres: bool = False  # leave-one-center-out cross-validation
    final_fit: bool = False  # end by training the best arm on the train and validation splits; `run` sets it
    by: tuple[str, ...] = ()  # subgroups: `lesion_size`, `class`, or columns of the real dataset's table

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if BASELINE_ARM not in self.arms:
            raise ValueError(f"`arms` must include {BASELINE_ARM}, the baseline for all other arms")
        if self.folds > 1 and self.centres:
            raise ValueError("set either `folds` or `centres`, not both")
        if (self.shares or self.real_sizes or self.by) and TREATMENT_ARM not in self.arms:
            raise ValueError(f"`shares`, `real_sizes` and `by` analyze {TREATMENT_ARM}, so `arms` must include it")
        if self.starter_weights and self.shares:
            raise ValueError("set either `shares` or `starter_weights`, which would add the same gain to every share")
        if SELF_TRAINING_TREATMENT_ARM in self.arms and not {TREATMENT_ARM, SELF_TRAINING_ARM} <= set(self.arms):
            raise ValueError(
                f"{SELF_TRAINING_TREATMENT_ARM} is taught by {TREATMENT_ARM} and compared with {SELF_TRAINING_ARM}, "
                "so `arms` must include both"
            )
        for name in ("models", "arms", "epochs", "batches", "mixes", "schedules", "shares", "real_sizes", "by"):
            values = getattr(self, name)
            if len(set(values)) < len(values):
                raise ValueError(f"`{name}` lists a value twice")
        return self

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model,) if isinstance(self.model, str) else self.model

    @property
    def requires_refit(self) -> bool:
        """Whether the generator must be retrained on training sets other than the dataset's train split."""
        return self.is_cross_validation or bool(self.real_sizes)

    @property
    def uses_self_training(self) -> bool:
        return SELF_TRAINING_ARM in self.arms

    @property
    def is_cross_validation(self) -> bool:
        return self.folds > 1 or self.centres

    def get_view_count(self, image_count: int) -> int:
        """Return the number of views that a probe caches per image, in a dataset of `image_count` images."""
        required_view_count = math.ceil(self.least_views / max(1, image_count))
        return max(self.views, min(_MAX_VIEWS_PER_IMAGE, required_view_count))

    def get_step_ratio(self, *, is_real_only: bool) -> int:
        return self.real_step_ratio if is_real_only else 1

    def get_max_sample_count(self, real_frame_count: int) -> int:
        """Return the samples that the longest training run of the grid draws, before `real_step_ratio`."""
        return max(point.steps * point.batch_size for point in self.get_grid(real_frame_count))

    def get_grid(self, real_frame_count: int) -> list[GridPoint]:
        """Return the grid to search. In every arm, an epoch is `real_frame_count` samples."""
        batch_sizes = self.batches or (self.batch,)
        if not self.epochs:
            return [GridPoint(self.steps, batch_size) for batch_size in batch_sizes]
        return [
            GridPoint(math.ceil(epochs * real_frame_count / batch_size) or self.steps, batch_size)
            for epochs in self.epochs
            for batch_size in batch_sizes
        ]
