"""The colors, the Matplotlib style and the plotting helpers that all charts share."""

__lazy_modules__ = ["matplotlib", "matplotlib.axes", "matplotlib.figure"]

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from endosynth.report.rendering import encode_data_uri
from endosynth.report.text.formatting import JsonObject

TEXT_COLOR = "#1c2530"
MUTED_COLOR = "#5d6875"
BORDER_COLOR = "#dfe3e8"

GRAY = "#8a94a1"
TEAL = "#0b7a75"
ORANGE = "#c4622d"
BLUE = "#5b5fc7"
ROSE = "#b03a5b"
GOLD = "#c9a227"
PALETTE = (GRAY, TEXT_COLOR, TEAL, ORANGE, BLUE, ROSE)

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # a class named "$5" is not a formula
    "axes.labelcolor": MUTED_COLOR,
    "axes.edgecolor": BORDER_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "xtick.color": MUTED_COLOR,
    "ytick.color": MUTED_COLOR,
    "legend.frameon": False,
    "svg.hashsalt": "endosynth",
    # Text stays selectable and editable, as journals require.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType
}
_collected_pdfs: ContextVar[dict[str, str] | None] = ContextVar("collected_pdfs", default=None)


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure, sized in inches, that ignores the user's Matplotlib settings. Save it inside the block."""
    with style.context(_STYLE, after_reset=True):
        yield Figure(figsize=(width, height), layout="constrained")


def encode_svg_uri(figure: Figure) -> str:
    """Encode `figure` as an SVG data URI, without a timestamp so that the output is reproducible."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    uri = encode_data_uri("image/svg+xml", buffer.getvalue())
    pdfs = _collected_pdfs.get()
    if pdfs is not None:
        figure.set_layout_engine("none")  # reuse the layout that the SVG export computed
        pdf_buffer = io.BytesIO()
        figure.savefig(pdf_buffer, format="pdf", metadata={"CreationDate": None, "Creator": None, "Producer": None})
        pdfs[uri] = base64.b64encode(pdf_buffer.getvalue()).decode()
    return uri


@contextmanager
def collect_chart_pdfs() -> Iterator[dict[str, str]]:
    """Yield a dictionary that receives the base64 PDF of each chart encoded inside the block, by its SVG data URI."""
    pdfs: dict[str, str] = {}
    token = _collected_pdfs.set(pdfs)
    try:
        yield pdfs
    finally:
        _collected_pdfs.reset(token)


def convert_to_percent(estimate: JsonObject) -> tuple[float, float, float]:
    """Return the (value, low, high) of an estimate of a fraction, in percent."""
    return estimate["value"] * 100, estimate["low"] * 100, estimate["high"] * 100


def plot_interval(axes: Axes, y: float, estimate: JsonObject, color: str) -> None:
    """Plot an estimate in percent as a dot, and its confidence interval as a horizontal line."""
    value, low, high = convert_to_percent(estimate)
    axes.plot([low, high], [y, y], color=color, linewidth=2)
    axes.plot(value, y, "o", color=color, markersize=6)
