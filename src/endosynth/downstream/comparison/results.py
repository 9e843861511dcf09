"""The results of a comparison. Scores are fractions in 0..1, except PSNR (decibels) and HD95 (pixels)."""

from typing import Any

from pydantic import Field

from endosynth.downstream.detection.class_scores import ClassScores
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import BASELINE_ARM, TREATMENT_ARM, ScheduleName
from endosynth.migration.downstream import migrate_comparison
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import Verdict
from endosynth.stats.sample_size import ComparisonSize
from endosynth.training.augmentation import Augmentation
from endosynth.training.checkpoints import Curve


class GridResult(FrozenModel):
    steps: int
    batch_size: int
    validation_score: float


class Trial(FrozenModel):
    """One of the hyperparameter settings among which an arm selects on the validation split."""

    learning_rate_scale: float = 1.0
    # The percentages of "real", "pseudo", "edited" and "synthetic" training samples. If empty, all form one pool.
    mix: dict[str, float] = Field(default_factory=dict)
    schedule: ScheduleName = "throughout"


class TrialResult(Trial):
    validation_score: float | None  # None if this was the only trial
    selected: bool


class Contrast(FrozenModel):
    """The primary metric under strong augmentation, without and with synthetic images."""

    baseline: Estimate
    with_synthetic: Estimate
    gain: Estimate
    verdict: Verdict
    test_frame_count: int


class PositiveControl(FrozenModel):
    halving_cost: Estimate  # real_strong minus real_half
    is_sensitive: bool  # whether that cost is detectably above 0
    # The additional real frames that would give the same gain as the generated images. It needs `is_sensitive`.
    equivalent_frames: Estimate | None


class TrainingSetup(FrozenModel):
    learning_rates: list[float]  # the peak rate of each parameter group, ascending, before any tuned scale
    weight_decay: float
    augmentations: dict[str, Augmentation]  # those that an arm used, by name
    library_versions: dict[str, str]


class ModelResult(FrozenModel):
    """Under cross-validation, scores pool the test frames of all folds, and other fields describe the first fold."""

    architecture: Architecture | None = None
    verdict: Verdict = "inconclusive"  # of `gain`
    baseline_arm: str = BASELINE_ARM  # the best arm without generated images
    treatment_arm: str = TREATMENT_ARM  # includes self-training if there are unlabeled frames
    gain: Estimate | None = None  # `treatment_arm` minus `baseline_arm`; None without generated images
    positive_control: PositiveControl | None = None
    required_size: ComparisonSize | None = None  # the test set and seeds that would settle an inconclusive verdict
    metric: str | None = None  # the primary metric, which decides the verdicts
    arms: dict[str, dict[str, Estimate]] = Field(default_factory=dict)  # by arm, then by metric
    differences: dict[str, dict[str, Estimate]] = Field(default_factory=dict)  # paired, from real_strong
    verdicts: dict[str, Verdict] = Field(default_factory=dict)  # of `differences`
    # The "train", "val", "test", "synthetic" and "unlabelled" images used, and the "candidates" for hard examples.
    image_counts: dict[str, int] = Field(default_factory=dict)
    group_counts: dict[str, int] = Field(default_factory=dict)  # of the "train" and "val" images used
    test_group_count: int = 0
    model_labeled_mask_count: int = 0  # test masks that come from a model
    training_setup: TrainingSetup | None = None
    steps: int = 0
    batch_size: int = 0
    grid: list[GridResult] = Field(default_factory=list)
    tuning: dict[str, list[TrialResult]] = Field(default_factory=dict)  # by arm

    # By arm, averaged over seeds.
    validation_scores: dict[str, float] = Field(default_factory=dict)
    validation_curves: dict[str, Curve] = Field(default_factory=dict)
    loss_curves: dict[str, Curve] = Field(default_factory=dict)
    confusion_matrices: dict[str, list[list[float]]] = Field(default_factory=dict)
    # True positive rates, at false positive rates of 0%, 1%, ..., 100%.
    roc_curves: dict[str, list[float]] = Field(default_factory=dict)

    class_scores: list[ClassScores] = Field(default_factory=list)  # detection only
    shares: dict[int, Contrast] = Field(default_factory=dict)  # by synthetic images per 100 real training frames
    real_sizes: dict[int, Contrast] = Field(default_factory=dict)  # by the number of real training frames
    subgroups: dict[str, dict[str, Contrast]] = Field(default_factory=dict)  # by variable, then by level


class BestModel(FrozenModel):
    model: str
    arm: str
    validation_score: float


class Comparison(ModelResult):
    """The results of the primary model, which decides the primary verdict, with those of all other models."""

    model: str | None = None
    other_models: dict[str, ModelResult] = Field(default_factory=dict)
    secondary_verdict_count: int = 0  # all verdicts except the primary one
    folds: int = 1
    best: dict[str, BestModel] = Field(default_factory=dict)  # by task
    final: dict[str, BestModel] = Field(default_factory=dict)  # by task; trained on the validation split too

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_comparison(content)
