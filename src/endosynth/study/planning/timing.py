"""Timing an operation on a small sample of a dataset."""

import time
from collections.abc import Callable

import numpy as np

from endosynth.data.dataset import Dataset

TIMING_SAMPLE_SIZE = 16


def select_timing_sample(dataset: Dataset) -> Dataset:
    """Return `TIMING_SAMPLE_SIZE` evenly spaced images, with repeats if the dataset is smaller."""
    return dataset.select(np.linspace(0, len(dataset) - 1, TIMING_SAMPLE_SIZE).astype(int))


def measure_seconds_per_image(process_sample: Callable[[], object]) -> float:
    """Time a function that processes `TIMING_SAMPLE_SIZE` images.

    The faster of two calls counts, because the first one also loads libraries and weights.
    """
    durations = []
    for _ in range(2):
        start_time = time.perf_counter()
        process_sample()
        durations.append(time.perf_counter() - start_time)
    return min(durations) / TIMING_SAMPLE_SIZE
