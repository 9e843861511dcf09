"""Charts of generators: training curves, downstream gains and image grids."""

__lazy_modules__ = ["matplotlib.ticker"]

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from endosynth.report.charts.style import (
    BLUE,
    MUTED_COLOR,
    ORANGE,
    ROSE,
    TEAL,
    TEXT_COLOR,
    create_figure,
    encode_svg_uri,
    plot_interval,
)
from endosynth.report.text.formatting import JsonObject

_LOSS_COLORS = (TEAL, ORANGE, BLUE, ROSE)
_GRID_DPI = 100  # converts the pixels of an image grid to inches


def plot_training_curves(histories: JsonObject) -> str:
    """Plot, for each training stage, the losses and the validation score that selected the checkpoint."""
    with create_figure(9, 2.3 * len(histories)) as figure:
        panel_rows = figure.subplots(len(histories), 2, squeeze=False)
        for (loss_axes, score_axes), (stage, history) in zip(panel_rows, histories.items(), strict=True):
            for color, (name, curve) in zip(_LOSS_COLORS, history["losses"].items(), strict=False):
                loss_axes.plot(*zip(*curve, strict=True), color=color, label=name)
            loss_axes.legend()
            if history["scores"]:
                score_axes.plot(*zip(*history["scores"], strict=True), "o-", markersize=3, color=TEXT_COLOR)
            score_axes.axvline(history["chosen_step"], color=TEAL, linestyle=":")
            loss_axes.set(title=f"{stage.capitalize()}: training loss", xlabel="steps", ylabel="loss")
            score_axes.set(
                title=f"{stage.capitalize()}: validation score (lower is better)", xlabel="steps", ylabel="score"
            )
            for axes in (loss_axes, score_axes):
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return encode_svg_uri(figure)


def plot_generator_gains(ranking: JsonObject) -> str:
    """Plot each generator's test gain, with the best-ranked generator at the top."""
    studies = {name: study for name, study in ranking["generators"].items() if name in ranking["validation"]}
    with create_figure(9, 0.9 + 0.35 * len(studies)) as figure:
        axes = figure.subplots()
        for index, study in enumerate(studies.values()):
            plot_interval(axes, index, study["gain"], TEAL)
        axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
        axes.set_yticks(range(len(studies)), list(studies))
        axes.set(ylim=(len(studies) - 0.4, -0.6), xlabel="gain over the best arm without generated images, in points")
        return encode_svg_uri(figure)


def render_image_grid(rows: Mapping[str, Sequence[np.ndarray]], image_format: str = "png") -> bytes:
    """Return an image file of labeled rows. Each row has uint8 images (height, width, 3) and the same total width."""
    grid = np.vstack([np.hstack(list(images)) for images in rows.values()])
    row_heights = np.array([len(images[0]) for images in rows.values()])
    buffer = io.BytesIO()
    with create_figure(grid.shape[1] / _GRID_DPI + 1.6, grid.shape[0] / _GRID_DPI + 0.1) as figure:
        axes = figure.subplots()
        axes.imshow(grid)
        axes.set_yticks(row_heights.cumsum() - row_heights / 2, list(rows))
        axes.set(xticks=[], frame_on=False)
        figure.savefig(buffer, format=image_format, dpi=_GRID_DPI, bbox_inches="tight")
    return buffer.getvalue()
