"""The t-SNE chart of an audit."""

__lazy_modules__ = ["matplotlib.axes"]

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from endosynth.report.charts.style import (
    BLUE,
    GOLD,
    GRAY,
    ORANGE,
    ROSE,
    TEAL,
    TEXT_COLOR,
    create_figure,
    encode_svg_uri,
)

_CATEGORY_COLORS = (TEAL, ORANGE, BLUE, ROSE, GOLD)
MAX_CATEGORIES = len(_CATEGORY_COLORS)


def plot_embedding(
    points: np.ndarray, is_generated: np.ndarray, category_ids: np.ndarray, category_names: Sequence[str]
) -> str:
    """Plot `points` (n, 2) colored by origin and, if there are `category_names`, in a second panel by category.

    `category_ids` (n) are indices into `category_names`, or -1 for a point without a category.
    """

    def plot_points(axes: Axes, selected: np.ndarray, color: str, label: str | None = None) -> None:
        real_points = points[selected & ~is_generated]
        generated_points = points[selected & is_generated]
        axes.plot(*real_points.T, "o", markersize=3.5, color=color, fillstyle="none", mew=0.7, label=label)
        axes.plot(*generated_points.T, "o", markersize=3.5, color=color, mew=0, label=label)

    with create_figure(9, 4.4) as figure:
        panels = figure.subplots(1, 2 if category_names else 1, squeeze=False)[0]
        plot_points(panels[0], ~is_generated, TEXT_COLOR, "real")
        plot_points(panels[0], is_generated, ORANGE, "generated")
        _label_panel(panels[0], "By origin")
        if category_names:
            plot_points(panels[1], category_ids < 0, GRAY)
            for category_id, name in enumerate(category_names):
                plot_points(panels[1], category_ids == category_id, _CATEGORY_COLORS[category_id], name)
            _label_panel(panels[1], "By content; open circles are real")
        return encode_svg_uri(figure)


def _label_panel(axes: Axes, title: str) -> None:
    """Add the title and a legend with one entry for each label that has points."""
    lines = {str(line.get_label()): line for line in axes.lines if np.size(line.get_xdata())}
    handles = [line for label, line in lines.items() if not label.startswith("_")]
    axes.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=5, handletextpad=0, columnspacing=1
    )
    axes.set(title=title, xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
