"""The data report: `report.html` shows only counts, and `private.html` adds frames, file names and class names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from endosynth.report.charts.style import PALETTE, create_figure, encode_svg_uri
from endosynth.report.rendering import render_template
from endosynth.report.thumbnails import Gallery
from endosynth.stats.estimate import Estimate

_SPLIT_COLORS = {"train": PALETTE[0], "val": PALETTE[4], "test": PALETTE[2]}
_BAR_SPACING = 0.27
_BAR_WIDTH = 0.25


@dataclass(frozen=True, kw_only=True)
class SplitView:
    name: str
    frame_count: int
    group_count: int
    low_quality_count: int
    label_counts: Sequence[int]  # frames, by class index
    mask_class_counts: Sequence[int]  # frames, by foreground class index
    lesion_size_counts: Sequence[int]  # frames, by bin


@dataclass(frozen=True, kw_only=True)
class ShortcutView:
    input_accuracy: Estimate
    stored_accuracy: Estimate
    chance_accuracy: float
    frame_count: int
    predicts_label: bool


@dataclass(frozen=True, kw_only=True)
class DataReportView:
    """Everything that the shareable page shows. It has no field for a frame, path, note or class name.

    A class name may come from a directory name, and therefore from a patient's name, so classes are only numbered.
    """

    layouts: Sequence[str]
    is_phantom: bool
    center_count: int
    input_frame_count: int
    frame_count: int
    group_count: int
    largest_group_size: int
    grouping: str
    split_description: str
    splits: Sequence[SplitView]
    class_count: int
    mask_class_count: int  # without the background
    lesion_size_bin_edges: Sequence[float]  # fractions of the field of view; empty without masks
    is_cleaned: bool
    text_frame_count: int
    duplicate_count: int
    cross_source_duplicate_count: int
    overlap_count: int
    test_overlap_count: int
    exclusion_counts: Mapping[str, int]  # by reason
    shortcut: ShortcutView | None
    quality_filter_accuracy: Estimate | None
    quality_filter_example_count: int


@dataclass(frozen=True, kw_only=True)
class GallerySection:
    title: str
    total_count: int  # the number of frames of which `thumbnails` is a sample
    thumbnails: Gallery


def render_data_report(view: DataReportView) -> str:
    """Return the HTML of the shareable page."""
    lesion_chart = _plot_lesion_sizes(view) if view.lesion_size_bin_edges else None
    return render_template("data_report.html", view=view, lesion_chart=lesion_chart)


def render_private_data_report(
    *, notes: Sequence[str], classes: Sequence[str], mask_classes: Sequence[str], sections: Sequence[GallerySection]
) -> str:
    """Return the HTML of the private page. `mask_classes` excludes the background."""
    return render_template(
        "data_private.html", notes=notes, classes=classes, mask_classes=mask_classes, sections=sections
    )


def _plot_lesion_sizes(view: DataReportView) -> str:
    """Return a data URI of a histogram of lesion sizes in each split."""
    bin_labels = [f"{100 * low:g}–{100 * high:g}%" for low, high in pairwise(view.lesion_size_bin_edges)]
    positions = np.arange(len(bin_labels))
    with create_figure(8, 2.5) as figure:
        axes = figure.subplots()
        for offset, split in enumerate(view.splits, start=-1):  # centers the three splits' bars on each bin
            total_count = sum(split.lesion_size_counts)
            axes.bar(
                positions + _BAR_SPACING * offset,
                100 * np.array(split.lesion_size_counts) / max(1, total_count),
                _BAR_WIDTH,
                label=f"{split.name} ({total_count:,})",
                color=_SPLIT_COLORS[split.name],
            )
        axes.set_xticks(positions, bin_labels)
        axes.set(xlabel="Fraction of the field of view covered by the mask", ylabel="Frames (%)")
        figure.legend(loc="outside upper right", ncols=3)
        return encode_svg_uri(figure)
