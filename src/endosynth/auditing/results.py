"""The content of `audit.json`, and the rules that decide the realism and privacy verdicts."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field

from endosynth.auditing.image_defects import DefectSummary
from endosynth.auditing.label_consistency import AnnotationKind, ConsistencySummary
from endosynth.auditing.privacy.memorization import MemorizationTest
from endosynth.auditing.realism.metrics import MIN_IMAGE_COUNT, RealismScores
from endosynth.auditing.realism.prompt_alignment import PromptAlignment
from endosynth.auditing.realism.two_sample_test import TwoSampleTest
from endosynth.auditing.verdicts import ImageVerdict
from endosynth.data.dataset import DataSummary
from endosynth.io.records import FORMAT_VERSION
from endosynth.migration.audits import migrate_audit
from endosynth.report.content import ReportContent
from endosynth.report.study_page import ReportedResult
from endosynth.schema import FrozenModel

AUDIT_FILE = "audit.json"

KID_MARGIN = 25  # the largest excess over the baseline that counts as realistic, on DINOv2 features
MAX_DETECTOR_AUC = 0.75
MAX_FAULTY_FRACTION = 0.1

type RealismVerdict = Literal[
    "realistic",  # the 95% CIs put the KID within KID_MARGIN of the baseline
    "distinguishable",  # the KID is above the baseline, or the detector's AUC is above MAX_DETECTOR_AUC
    "defective",  # see `set_defects`
    "inconclusive",  # the 95% CIs are too wide
    "biased-by-copies",
    "biased-by-real-pixels",
    "too-few-images",
]
type PrivacyVerdict = Literal[
    "no-copies-found",
    "closer-to-training",  # no single copy, but the memorization test is significant
    "contains-real-pixels",  # by design, as the images declare
    "training-frames-missing",  # the real data lacks frames that the generator was trained on
    "copies-found",
]


class AuditOptions(FrozenModel):
    seed: int = Field(ge=0)
    encoders: tuple[str, ...]  # in addition to DINOv2, without the paths of their weights
    scored: int = Field(ge=MIN_IMAGE_COUNT, le=10_000)  # the maximum for the generated set and for each split


class CopyCheck(FrozenModel):
    """The similarity of generated images to real frames, and the baseline of validation to training frames."""

    threshold: float
    real_images: int  # the number searched
    validation_images: int
    validation_median_similarity: float
    validation_max_similarity: float
    median_similarity: float
    max_similarity: float


class SetMetrics(FrozenModel):
    """Metrics of the set as a whole. A field is None or empty if a set is too small or lacks the annotations."""

    realism: RealismScores | None  # on DINOv2 features
    lesions: RealismScores | None
    other_encoders: tuple[RealismScores, ...]
    adherence: tuple[PromptAlignment, ...]
    closeness: MemorizationTest | None
    detector: TwoSampleTest | None


class AuditMeasurements(SetMetrics):
    """Everything that an audit measures. The realism and privacy verdicts are decided from these fields."""

    passed: bool  # whether no undeclared copy was found
    images: int
    verdicts: dict[str, int]  # the number of images with each verdict
    with_real_pixels: int  # images with a derived origin, whatever their verdict
    copies: CopyCheck
    unsearched_training_frames: int  # frames that the generator was trained on and that the real data lacks
    consistency: dict[AnnotationKind, ConsistencySummary]
    masks_from_evaluator_features: int  # masks predicted from the DINOv2 features that also check them
    faults: DefectSummary
    data: DataSummary
    centres: tuple[str, ...]
    options: AuditOptions
    digests: dict[str, str]  # of the sets "images" and "real"


class Audit(AuditMeasurements, ReportedResult):
    """The result of `audit`, and the content of `audit.json`."""

    format_version: int = FORMAT_VERSION
    realism_verdict: RealismVerdict
    privacy_verdict: PrivacyVerdict
    set_defects: tuple[str, ...]  # see `find_set_defects`
    kid_margin: float  # the margin that `realism_verdict` was decided with

    @classmethod
    def from_measurements(cls, measurements: AuditMeasurements) -> Self:
        return cls(
            **dict(measurements),
            realism_verdict=decide_realism(measurements),
            privacy_verdict=decide_privacy(measurements),
            set_defects=find_set_defects(measurements),
            kid_margin=KID_MARGIN,
        )

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_audit(content)

    def _get_report_content(self) -> ReportContent:
        return ReportContent(command="audit", data=self.data.model_dump(), audit=self.model_dump())


class AuditOutput(NamedTuple):
    """An audit's result, with the verdict of each image in dataset order."""

    result: Audit
    image_verdicts: list[ImageVerdict]


def find_set_defects(audit: AuditMeasurements) -> tuple[str, ...]:
    """Return the set-level defects: "faulty-images", "color-cast" and "shuffled-{masks,boxes,labels,triplets}"."""
    defects = []
    if sum(audit.faults.counts.values()) > MAX_FAULTY_FRACTION * audit.images:
        defects.append("faulty-images")
    if audit.faults.cast:
        defects.append("color-cast")
    defects += [
        "shuffled-boxes" if kind == "box" else f"shuffled-{kind}s"
        for kind, summary in audit.consistency.items()
        if summary.shuffled
    ]
    return tuple(defects)


def decide_realism(audit: AuditMeasurements) -> RealismVerdict:
    """Return "realistic" only if the evidence shows equivalence, not merely if it shows no difference."""
    if audit.realism is None:
        return "too-few-images"
    if not audit.passed:
        return "biased-by-copies"
    if audit.with_real_pixels:
        return "biased-by-real-pixels"
    if find_set_defects(audit):
        return "defective"
    kid = audit.realism.scores["kid"]
    baseline = audit.realism.floor["kid"]
    is_detected = audit.detector is not None and audit.detector.auc.low > MAX_DETECTOR_AUC
    if kid.low > baseline.high or is_detected:
        return "distinguishable"
    if kid.high - baseline.low > KID_MARGIN:
        return "inconclusive"
    return "realistic"


def decide_privacy(audit: AuditMeasurements) -> PrivacyVerdict:
    """Return the most serious privacy finding."""
    if audit.verdicts["copy"]:
        return "copies-found"
    if audit.unsearched_training_frames:
        return "training-frames-missing"
    if audit.with_real_pixels:
        return "contains-real-pixels"
    if audit.closeness is not None and audit.closeness.closer:
        return "closer-to-training"
    return "no-copies-found"
