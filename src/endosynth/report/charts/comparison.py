"""The charts of a comparison. `result` is the result of one model, after `model_dump()`."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.figure"]

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from endosynth.report.charts.style import (
    BLUE,
    GOLD,
    GRAY,
    MUTED_COLOR,
    ORANGE,
    TEAL,
    TEXT_COLOR,
    convert_to_percent,
    create_figure,
    encode_svg_uri,
    plot_interval,
)
from endosynth.report.text.comparison import ARM_NAMES, BASELINE_ARM, METRIC_NAMES, TREATMENT_ARM
from endosynth.report.text.formatting import JsonObject

_BASELINE_COLOR = TEXT_COLOR
_TREATMENT_COLOR = TEAL
_ARM_COLORS = {
    "real_half": MUTED_COLOR,
    "real_none": GOLD,
    "real_classic": BLUE,
    "real_light": GRAY,
    BASELINE_ARM: _BASELINE_COLOR,
    TREATMENT_ARM: _TREATMENT_COLOR,
    "real_plus_pseudo": "#7b5aa6",
    "real_plus_synthetic_plus_pseudo": "#b5487f",
    "synthetic_only": ORANGE,
}
_MAX_ANNOTATED_CLASSES = 8  # larger confusion matrices have no room for the counts
_DIFFERENCE_TITLE = "Difference from strong augmentation"


def plot_arms(result: JsonObject, margin: float) -> str:
    """Return a forest plot of each arm's score and of its paired difference from the baseline."""
    metric = result["metric"]
    arms = _select_plotted_arms(result["arms"])
    with create_figure(9, 1.0 + 0.36 * len(arms)) as figure:
        score_axes, gain_axes = _create_forest_axes(figure, [ARM_NAMES[arm] for arm in arms], metric, margin)
        for index, arm in enumerate(arms):
            plot_interval(score_axes, index, result["arms"][arm][metric], _ARM_COLORS[arm])
            if arm in result["differences"]:
                plot_interval(gain_axes, index, result["differences"][arm][metric], _ARM_COLORS[arm])
        return encode_svg_uri(figure)


def plot_subgroups(contrasts: JsonObject, metric: str, margin: float) -> str:
    """Return a forest plot of the scores with and without synthetic images, and of the gain, in each subgroup."""
    row_labels = [
        f"{level} (n = {contrast['test_frame_count']:,}): {contrast['verdict']}"
        for level, contrast in contrasts.items()
    ]
    with create_figure(9, 1.3 + 0.42 * len(row_labels)) as figure:
        score_axes, gain_axes = _create_forest_axes(figure, row_labels, metric, margin)
        for index, contrast in enumerate(contrasts.values()):
            plot_interval(score_axes, index - 0.16, contrast["baseline"], _BASELINE_COLOR)
            plot_interval(score_axes, index + 0.16, contrast["with_synthetic"], _TREATMENT_COLOR)
            plot_interval(gain_axes, index, contrast["gain"], _TREATMENT_COLOR)
        score_axes.plot([], [], "o-", color=_BASELINE_COLOR, label="without synthetic")
        score_axes.plot([], [], "o-", color=_TREATMENT_COLOR, label="with synthetic")
        figure.legend(loc="outside lower center", ncols=2)
        return encode_svg_uri(figure)


def plot_sweep(result: JsonObject, key: str) -> str:
    """Plot scores and gain against the synthetic ratio (`key` "shares") or the real set's size ("real_sizes")."""
    metric = result["metric"]
    image_counts = result["image_counts"]
    if key == "real_sizes":
        full_amount = image_counts["train"]
        x_label = "real training frames"
    else:
        full_amount = round(100 * image_counts["synthetic"] / image_counts["train"])
        x_label = "synthetic images, in % of the real training frames"
    contrasts = {float(amount): contrast for amount, contrast in result[key].items()}
    contrasts[full_amount] = {
        "baseline": result["arms"][BASELINE_ARM][metric],
        "with_synthetic": result["arms"][TREATMENT_ARM][metric],
        "gain": result["differences"][TREATMENT_ARM][metric],
    }
    amounts = sorted(contrasts)

    def plot_series(axes: Axes, field: str, color: str, label: str) -> None:
        values, lows, highs = np.transpose([convert_to_percent(contrasts[amount][field]) for amount in amounts])
        axes.plot(amounts, values, "o-", color=color, markersize=4, label=label)
        axes.fill_between(amounts, lows, highs, color=color, alpha=0.12, linewidth=0)

    with create_figure(9, 3) as figure:
        score_axes, gain_axes = figure.subplots(1, 2)
        plot_series(score_axes, "baseline", _BASELINE_COLOR, "without synthetic")
        plot_series(score_axes, "with_synthetic", _TREATMENT_COLOR, "with synthetic")
        plot_series(gain_axes, "gain", _TREATMENT_COLOR, "gain")
        for axes in (score_axes, gain_axes):
            axes.set(xscale="log", xlabel=x_label)
            axes.set_xticks(amounts, [f"{amount:g}" for amount in amounts])
            axes.minorticks_off()
        gain_axes.axhline(0, color=MUTED_COLOR, linewidth=0.8)
        score_axes.set(title=f"{METRIC_NAMES[metric]} on the test frames", ylabel="%")
        gain_axes.set(title=_DIFFERENCE_TITLE, ylabel="percentage points")
        score_axes.legend()
        return encode_svg_uri(figure)


def plot_learning_curves(result: JsonObject) -> str:
    """Plot each arm's training loss and validation score."""
    with create_figure(9, 2.8) as figure:
        loss_axes, score_axes = figure.subplots(1, 2)
        for arm in _select_plotted_arms(result["validation_curves"]):
            steps, scores = np.transpose(result["validation_curves"][arm])
            score_axes.plot(steps, scores * 100, "o-", markersize=3, color=_ARM_COLORS[arm], label=ARM_NAMES[arm])
            loss_axes.plot(*np.transpose(result["loss_curves"][arm]), color=_ARM_COLORS[arm], linewidth=1)
        loss_axes.set(title="Training loss", xlabel="optimizer steps", ylabel="loss")
        score_title = f"{METRIC_NAMES[result['metric']]} on validation frames"
        score_axes.set(title=score_title, xlabel="optimizer steps", ylabel="%")
        figure.legend(loc="outside right center")
        return encode_svg_uri(figure)


def plot_classification(result: JsonObject) -> str:
    """Plot the ROC curves of all arms, and the confusion matrices without and with synthetic images."""
    matrices = result["confusion_matrices"]
    matrix_arms = [arm for arm in (BASELINE_ARM, TREATMENT_ARM) if arm in matrices]
    single_label = result["architecture"]["target"]["single_label"]
    with create_figure(9, 3.7) as figure:
        roc_axes, *matrix_panels = figure.subplots(1, 1 + len(matrix_arms))
        for arm in _select_plotted_arms(result["roc_curves"]):
            # A curve is stored at false positive rates of 0% to 100% in steps of 1%. The origin is prepended.
            true_positive_rates = np.multiply([0, *result["roc_curves"][arm]], 100)
            roc_axes.plot(
                [0, *range(101)], true_positive_rates, color=_ARM_COLORS[arm], linewidth=1.2, label=ARM_NAMES[arm]
            )
        figure.legend(loc="outside lower center", ncols=3)
        roc_axes.set(title="ROC", xlabel="false positive rate, %", ylabel="true positive rate, %")
        for axes, arm in zip(matrix_panels, matrix_arms, strict=True):
            _plot_confusion_matrix(axes, np.array(matrices[arm]), single_label=single_label)
            axes.set_title(ARM_NAMES[arm])
        return encode_svg_uri(figure)


def _select_plotted_arms(values_by_arm: JsonObject) -> list[str]:
    """Exclude the arms of the sweep over synthetic ratios, which has a chart of its own."""
    return [arm for arm in values_by_arm if arm in ARM_NAMES]


def _create_forest_axes(figure: Figure, row_labels: list[str], metric: str, margin: float) -> tuple[Axes, Axes]:
    """Return the score panel and the difference panel. The latter is shaded from zero to `margin`."""
    score_axes, gain_axes = figure.subplots(1, 2, sharey=True)
    gain_axes.axvspan(0, margin * 100, color=_TREATMENT_COLOR, alpha=0.08, linewidth=0)
    gain_axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
    score_axes.set_yticks(range(len(row_labels)), row_labels)
    score_axes.set(ylim=(len(row_labels) - 0.5, -0.5), title=f"{METRIC_NAMES[metric]} on the test frames", xlabel="%")
    gain_axes.set(title=_DIFFERENCE_TITLE, xlabel="percentage points")
    for axes in (score_axes, gain_axes):
        axes.tick_params(axis="y", length=0)
    return score_axes, gain_axes


def _plot_confusion_matrix(axes: Axes, counts: np.ndarray, *, single_label: bool) -> None:
    """Plot `counts`: (classes, classes) if `single_label`, else (classes, 4) with the columns TP, FN, FP, TN."""
    row_fractions = counts / np.maximum(1e-9, counts.sum(1, keepdims=True))
    axes.imshow(row_fractions, cmap="BuGn", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ticks = range(0, len(counts), 1 + len(counts) // 12)  # at most 12 ticks
    class_numbers = [str(tick + 1) for tick in ticks]
    axes.set_yticks(ticks, class_numbers)
    axes.set_ylabel("true class")
    if single_label:
        axes.set_xticks(ticks, class_numbers)
        axes.set_xlabel("predicted class")
    else:
        axes.set_xticks(range(4), ["TP", "FN", "FP", "TN"])
    if len(counts) > _MAX_ANNOTATED_CLASSES:
        return
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if row_fractions[row, column] > 0.6 else TEXT_COLOR
        axes.text(column, row, f"{count:.1f}", ha="center", va="center", color=color)
