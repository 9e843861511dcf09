"""The results of a reader study. A statistic that the answers do not define is None, with a caveat that says why."""

from typing import Any, Literal

from endosynth.io.records import FORMAT_VERSION
from endosynth.readers.design import OutlineSummary, ScreenLayout
from endosynth.report.reader_pages import render_private_page, render_shareable_page
from endosynth.report.result import PrivateView, Result
from endosynth.report.text.readers import format_reader_summary
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate

BETWEEN_GROUPS = "between groups"  # ends the description of every test that compares reader groups

ReaderVerdict = Literal["distinguishable", "barely distinguishable", "indistinguishable", "inconclusive"]


class PrimaryEndpoint(FrozenModel):
    """Whether readers can tell real from generated images. The interval treats readers and images as samples."""

    verdict: ReaderVerdict
    against: str  # the class that is compared with the real class
    balanced_accuracy: Estimate | None  # the mean of sensitivity and specificity; 0.5 for guessing with any bias
    margin: float  # the equivalence margin around 0.5
    p_different: float | None
    p_equivalent: float | None
    readers: int
    images: int


class ClassScores(FrozenModel):
    name: str
    answers: int
    sensitivity: Estimate | None
    precision: Estimate | None


class AnswerScores(FrozenModel):
    """The rates of a subset of answers, with Wilson intervals. Real is the positive class; all others are negative."""

    name: str
    readers: int
    images: int
    answers: int
    correct: int
    accuracy: Estimate
    sensitivity: Estimate | None
    specificity: Estimate | None
    precision: Estimate | None
    false_positive_rate: Estimate | None
    confusion: list[list[int]]  # rows are the ground truth and columns the answers, in the order of `classes`
    real_or_not: list[list[int]]  # [[TP, FN], [FP, TN]]
    per_class: list[ClassScores]


class GroupScores(AnswerScores):
    """The rates of several readers, with their inter-reader agreement."""

    fleiss_kappa: Estimate | None
    icc: dict[str, Estimate]  # of calling an image real, in the forms "1,1" to "3,k" of Shrout and Fleiss
    icc_readers: int  # the size of the complete reader-by-image table that the ICC is computed on
    icc_images: int


class GeneratorScores(AnswerScores):
    headline: PrimaryEndpoint  # this generator's images against all real images


class HypothesisTest(FrozenModel):
    method: Literal["chi-square", "Wilcoxon", "Kruskal-Wallis", "GEE"]
    compares: str
    statistic: float
    df: int | None
    p: float
    p_holm: float  # corrected among the tests of the same method


class RatingSummary(FrozenModel):
    name: str
    truth: str  # "whole grid" for the confidence in a grid, where `answers` counts grids
    answers: int
    mean: Estimate


class RatingTest(FrozenModel):
    """A t-test of a mean rating, real minus generated, that treats readers and images as samples."""

    name: str
    against: str  # the generated class
    difference: Estimate
    p: float
    p_holm: float  # corrected among all rating tests


class ConfidenceLevel(FrozenModel):
    confidence: int
    screens: int  # images or grids that were answered with this confidence
    answers: int
    accuracy: Estimate | None


class RocCurve(FrozenModel):
    """The curve of all readers' pooled answers, ordered from "certainly real" to "certainly not real"."""

    against: str
    false_positive_rates: list[float]
    sensitivities: list[float]
    auc: Estimate


class ReadingTime(FrozenModel):
    """The distribution of the seconds that readers spent on a screen."""

    name: str
    screens: int
    median: float
    lower_quartile: float
    upper_quartile: float


class StudyMethods(FrozenModel):
    """The design of a served study and its included readers, as a paper's methods section states them."""

    design: ScreenLayout
    images: dict[str, int]  # by class
    generators: dict[str, int]  # image count by generator
    image_width: int
    image_height: int
    outline: OutlineSummary | None
    time_limit: float | None
    attention_check: bool
    roles: dict[str, int]  # reader count by role
    experience: dict[str, int]  # reader count by experience level


class DetectedImage(FrozenModel):
    """A generated image that more than half of its readers did not call real."""

    image: str
    truth: str
    generator: str
    caught: int  # the number of readers who did not call it real
    readers: int
    notes: list[str]


class ReaderResults(GroupScores, Result):
    format_version: int = FORMAT_VERSION
    classes: list[str]
    phantom: bool
    headline: PrimaryEndpoint
    by_reader: list[AnswerScores]
    by_group: list[GroupScores]
    by_generator: list[GeneratorScores]
    by_site: list[AnswerScores]
    tests: list[HypothesisTest]
    untested: list[str]  # comparisons with too few readers or too little variation
    ratings: list[RatingSummary]
    rating_tests: tuple[RatingTest, ...] = ()
    by_confidence: tuple[ConfidenceLevel, ...] = ()
    roc: RocCurve | None = None
    reading_times: tuple[ReadingTime, ...] = ()
    methods: StudyMethods | None = None  # None for a table of answers
    caught: list[DetectedImage]
    left_out: dict[str, int]  # the number of excluded readers, by reason
    caveats: list[str]

    def shareable(self) -> dict[str, Any]:
        """Return the results without image IDs, notes, and anything from which one reader's score follows."""
        values = self.model_dump(mode="json", exclude={"by_reader", "caught"})
        if self.readers == 1:  # the totals are that reader's score, so nothing may describe them
            methods = values["methods"] and values["methods"] | {"roles": {}, "experience": {}}
            return values | {"by_group": [], "methods": methods}
        hidden_groups = self._select_hidden_groups()
        if hidden_groups:
            values["by_group"] = [group for group in values["by_group"] if group["name"] not in hidden_groups]
            # Together with the totals, a test statistic can be solved for a hidden group's counts.
            values["tests"] = [test for test in values["tests"] if not test["compares"].endswith(BETWEEN_GROUPS)]
            values["caveats"].append(
                "So that no single reader’s score can be derived, some groups and the tests between groups appear "
                "only in private.html. The totals include all groups."
            )
        return values

    def _select_hidden_groups(self) -> set[str]:
        """Return the groups of one reader, and the smallest other group if the totals would leave only one reader."""
        hidden_groups = {group.name for group in self.by_group if group.readers == 1}
        larger_groups = [group for group in self.by_group if group.readers > 1]
        unlisted_reader_count = self.readers - sum(group.readers for group in larger_groups)
        if larger_groups and unlisted_reader_count == 1:
            hidden_groups.add(min(larger_groups, key=lambda group: group.readers).name)
        return hidden_groups

    def __str__(self) -> str:
        return format_reader_summary(self.shareable())

    def _render_page(self) -> str:
        return render_shareable_page(self.shareable())

    def private(self) -> PrivateView:
        if self._get_existing_directory():
            return super().private()
        # A table of answers can be analyzed without an output directory.
        return PrivateView(render_private_page(self.model_dump(mode="json"), {}))
