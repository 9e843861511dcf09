"""Charts of a reader study."""

from typing import TYPE_CHECKING

from endosynth.report.charts.style import MUTED_COLOR, TEAL, create_figure, encode_svg_uri
from endosynth.report.text.formatting import JsonObject

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_reader_operating_points(results: JsonObject) -> str:
    """Plot each reader's sensitivity against their false-positive rate, and return a data URI."""
    readers = [reader for reader in results["by_reader"] if reader["sensitivity"] and reader["false_positive_rate"]]
    false_positive_rates = [100 * reader["false_positive_rate"]["value"] for reader in readers]
    sensitivities = [100 * reader["sensitivity"]["value"] for reader in readers]
    with create_figure(3.9, 3.7) as figure:
        axes = figure.subplots()
        _format_roc_axes(axes, "generated")
        axes.scatter(false_positive_rates, sensitivities, s=36, color=TEAL, alpha=0.55, lw=0, clip_on=False)
        return encode_svg_uri(figure)


def plot_roc_curve(roc: JsonObject) -> str:
    """Plot a `RocCurve`, and return a data URI."""
    false_positive_rates = [100 * rate for rate in roc["false_positive_rates"]]
    sensitivities = [100 * rate for rate in roc["sensitivities"]]
    with create_figure(3.9, 3.7) as figure:
        axes = figure.subplots()
        _format_roc_axes(axes, roc["against"])
        axes.plot(false_positive_rates, sensitivities, "o-", color=TEAL, markersize=4, clip_on=False)
        return encode_svg_uri(figure)


def _format_roc_axes(axes: "Axes", negative_class: str) -> None:
    axes.plot([0, 100], [0, 100], color=MUTED_COLOR, linewidth=0.8, linestyle="--")
    axes.text(86, 80, "guessing", color=MUTED_COLOR, rotation=45, ha="center", va="center")
    axes.set(xlim=(0, 100), ylim=(0, 100), aspect="equal")
    axes.set(xlabel=f"{negative_class.capitalize()} images called real (%)", ylabel="Real images called real (%)")
