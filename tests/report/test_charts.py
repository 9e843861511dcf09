import matplotlib

from endosynth.report.charts.generators import plot_training_curves


def test_chart_ignores_user_matplotlib_style():
    histories = {"scene": {"losses": {"loss": [(1, 2), (2, 1)]}, "scores": [], "chosen_step": 2}}
    with matplotlib.rc_context({"axes.grid": True, "lines.linewidth": 9}):
        chart = plot_training_curves(histories)
    assert chart == plot_training_curves(histories)
