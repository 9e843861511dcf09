"""The time that readers spent on each screen."""

import numpy as np
import pandas as pd

from endosynth.readers.analysis.responses import is_grid_table
from endosynth.readers.analysis.results import ReadingTime


def summarize_reading_times(answers: pd.DataFrame) -> tuple[ReadingTime, ...]:
    """Return the quartiles of `seconds`: for each grid, or for each image overall, by class and by correctness."""
    if "seconds" not in answers:
        return ()
    rows = answers.assign(seconds=pd.to_numeric(answers["seconds"], errors="coerce"))
    rows = rows[rows["seconds"].between(0, np.inf, inclusive="left")]
    if is_grid_table(answers):
        subsets = {"all grids": rows.drop_duplicates(["reader", "screen"])}
    else:
        is_correct = rows["truth"] == rows["answer"]
        subsets = {
            "all images": rows,
            **{f"{truth} images": class_rows for truth, class_rows in rows.groupby("truth")},
            "correct answers": rows[is_correct],
            "incorrect answers": rows[~is_correct],
        }
    return tuple(_summarize_seconds(name, subset["seconds"]) for name, subset in subsets.items() if len(subset))


def _summarize_seconds(name: str, seconds: pd.Series) -> ReadingTime:
    lower, median, upper = seconds.quantile([0.25, 0.5, 0.75])
    return ReadingTime(name=name, screens=len(seconds), median=median, lower_quartile=lower, upper_quartile=upper)
