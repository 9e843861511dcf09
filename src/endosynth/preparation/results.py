"""The result of `prepare`, and its redacted view for the shareable report."""

__lazy_modules__ = ["endosynth.report.data_report"]

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import computed_field, model_validator

from endosynth.io.records import FORMAT_VERSION
from endosynth.migration.preparation import migrate_preparation_summary
from endosynth.preparation.sources.records import Grouping
from endosynth.progress import format_count
from endosynth.report.data_report import DataReportView, ShortcutView, SplitView, render_data_report
from endosynth.report.result import Result
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate

SUMMARY_FILE = "prepare.json"
LESION_SIZE_BIN_EDGES = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 1.0)  # fractions of the field of view
_SHORTCUT_MARGIN = 0.05  # balanced accuracy above chance


class SplitCounts(FrozenModel):
    images: int
    groups: int
    labels: dict[str, int]  # label -> image count
    mask_classes: dict[str, int]  # mask class -> count of images that contain it
    poor_quality: int  # frames that the quality filter flagged, but that were kept


class QualityFilterScore(FrozenModel):
    """The accuracy of a learned quality filter on held-out examples."""

    accuracy: Estimate
    images: int


class ShortcutCheck(FrozenModel):
    """The balanced accuracy of a classifier that sees only the border and size, before and after cleaning."""

    before: Estimate
    after: Estimate
    chance: float
    images: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def predicts_label(self) -> bool:
        """Whether the confidence interval after cleaning is clearly above chance."""
        return self.after.low > self.chance + _SHORTCUT_MARGIN

    @model_validator(mode="before")
    @classmethod
    def _drop_computed_fields(cls, values: Any) -> Any:
        """`predicts_label` is written to JSON, but is recomputed on reading."""
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if key != "predicts_label"}
        return values


class PreparationSummary(FrozenModel):
    """The contents of `prepare.json`. The notes and the class names can contain patient identifiers."""

    format_version: int = FORMAT_VERSION
    layouts: tuple[str, ...]
    center_count: int
    input_frame_count: int
    images: int
    groups: int
    largest_group_size: int
    grouping: Grouping
    split_description: str
    splits: dict[str, SplitCounts]
    classes: tuple[str, ...]
    mask_classes: tuple[str, ...]
    lesion_size_histograms: dict[str, tuple[int, ...]]  # split -> image count in each of `LESION_SIZE_BIN_EDGES`' bins
    cleaned: bool
    text_frame_count: int  # frames from which text was removed
    duplicate_count: int  # frames that duplicate an earlier frame
    cross_source_duplicate_count: int  # duplicates whose image is in more than one source
    overlap_count: int = 0  # frames that joined a group because they partially overlap one of its frames
    test_overlap_count: int  # frames excluded because they share a group with the test split
    left_out: dict[str, int]  # reason -> count of excluded files or frames
    excluded_frame_count: int | None = None  # frames stored only for the copy check; release 0.1.0 stored none
    shortcut_check: ShortcutCheck | None
    quality_filter: QualityFilterScore | None
    phantom: bool
    notes: tuple[str, ...]

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_preparation_summary(content)


class PrepareResult(PreparationSummary, Result):
    path: Path

    def __str__(self) -> str:
        grouping = "inferred from the images" if self.grouping in {"inferred", "none"} else f"by {self.grouping}"
        totals = f"{format_count(self.images, 'frame')} in {format_count(self.groups, 'group')}"
        lines = [f"{totals}, {grouping}. {self.split_description}."]
        for split, counts in self.splits.items():
            line = f"  {split:<6}{counts.images:>8,} frames{counts.groups:>8,} groups"
            if counts.poor_quality:
                line += f" ({format_count(counts.poor_quality, 'low-quality frame')} kept)"
            lines.append(line)
        lines.append(f"Text removed from {format_count(self.text_frame_count, 'frame')}.")
        lines.append(f"Duplicates: {self.duplicate_count:,}. Grouped by partial overlap: {self.overlap_count:,}.")
        lines += [f"Excluded ({reason}): {count:,}" for reason, count in self.left_out.items()]
        if self.shortcut_check:
            lines.append(
                f"Border and size alone predict the label with {self.shortcut_check.after.value:.0%} balanced "
                f"accuracy; chance is {self.shortcut_check.chance:.0%}."
            )
        return "\n".join(lines)

    def _render_page(self) -> str:
        return render_data_report(create_report_view(self))


def create_report_view(summary: PreparationSummary) -> "DataReportView":
    """Return the part of `summary` that may be shared: it has no notes, and class indices replace class names."""
    foreground_classes = summary.mask_classes[1:]
    splits = [
        SplitView(
            name=split,
            frame_count=counts.images,
            group_count=counts.groups,
            low_quality_count=counts.poor_quality,
            label_counts=_order_counts(counts.labels, summary.classes),
            mask_class_counts=_order_counts(counts.mask_classes, foreground_classes),
            lesion_size_counts=summary.lesion_size_histograms.get(split, ()),
        )
        for split, counts in summary.splits.items()
    ]
    shortcut = None
    if summary.shortcut_check:
        shortcut = ShortcutView(
            input_accuracy=summary.shortcut_check.before,
            stored_accuracy=summary.shortcut_check.after,
            chance_accuracy=summary.shortcut_check.chance,
            frame_count=summary.shortcut_check.images,
            predicts_label=summary.shortcut_check.predicts_label,
        )
    return DataReportView(
        layouts=summary.layouts,
        is_phantom=summary.phantom,
        center_count=summary.center_count,
        input_frame_count=summary.input_frame_count,
        frame_count=summary.images,
        group_count=summary.groups,
        largest_group_size=summary.largest_group_size,
        grouping=summary.grouping,
        split_description=summary.split_description,
        splits=splits,
        class_count=len(summary.classes),
        mask_class_count=len(foreground_classes),
        lesion_size_bin_edges=LESION_SIZE_BIN_EDGES if summary.lesion_size_histograms else (),
        is_cleaned=summary.cleaned,
        text_frame_count=summary.text_frame_count,
        duplicate_count=summary.duplicate_count,
        cross_source_duplicate_count=summary.cross_source_duplicate_count,
        overlap_count=summary.overlap_count,
        test_overlap_count=summary.test_overlap_count,
        exclusion_counts=summary.left_out,
        shortcut=shortcut,
        quality_filter_accuracy=summary.quality_filter.accuracy if summary.quality_filter else None,
        quality_filter_example_count=summary.quality_filter.images if summary.quality_filter else 0,
    )


def _order_counts(counts: dict[str, int], classes: Sequence[str]) -> tuple[int, ...]:
    return tuple(counts.get(name, 0) for name in classes)
