"""Detection of obviously defective images: blank, noisy, or of a color that no real frame has."""

from itertools import permutations
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.spatial import KDTree

from endosynth.data.dataset import Dataset
from endosynth.imaging.field_of_view import detect_field_of_view
from endosynth.imaging.resize import limit_image_size
from endosynth.parallel import parallel_map
from endosynth.progress import track
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import (
    VarianceComponent,
    compute_t_interval,
    estimate_jackknife_variance,
    make_jackknife_masks,
)

MAX_SET_COLOR_SHIFT = 0.05  # relative change in a whole set's red/green or blue/green ratio

# The thresholds of a single image. `find_defects` relaxes each if the real frames are dark, noisy or varied in color.
_MIN_CONTRAST = 3.0  # gray levels
_MAX_NOISE_LEVEL = 6.0  # gray levels
_MAX_CHROMATICITY_DISTANCE = 0.15

_ANALYSIS_SIZE = 256
_JACKKNIFE_BLOCKS = 20
_NOISE_KERNEL = np.outer([1, -2, 1], [1, -2, 1]).astype(np.float32) / 6  # insensitive to edges (Immerkær, 1996)
_NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal distribution


class DefectSummary(FrozenModel):
    counts: dict[str, int]  # the number of images with each defect
    colour_shift: dict[str, Estimate]  # relative change from the real frames of "red" and "blue" over green
    cast: bool  # whether the set as a whole has a color cast, even if every image passes


class ImageStatistics(NamedTuple):
    """Statistics of each image of a set, inside its field of view."""

    contrast: np.ndarray  # (n): the standard deviation of the gray levels
    noise_level: np.ndarray  # (n): the estimated standard deviation of the noise
    log_color: np.ndarray  # (n, 3): the logarithm of each channel's mean
    groups: np.ndarray  # (n)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        per_image = parallel_map(lambda index: _measure_image(dataset.read_image(index)), range(len(dataset)))
        values = np.array(list(track(per_image, "Checking for defective images", len(dataset))))
        return cls(
            contrast=values[:, 0], noise_level=values[:, 1], log_color=values[:, 2:], groups=dataset.get_groups()
        )


def find_defects(
    generated: ImageStatistics, real: ImageStatistics, is_derived: np.ndarray
) -> tuple[np.ndarray, DefectSummary]:
    """Return the name of each image's defect, or "" if it has none, and a summary of the set.

    `is_derived` marks images made from a real frame, whose colors may have been shifted deliberately.
    """
    color_tree = KDTree(_compute_chromaticity(real.log_color))
    distances, _ = color_tree.query(color_tree.data, min(2, color_tree.n))  # the first neighbor is the frame itself
    neighbor_distances = distances.reshape(color_tree.n, -1)[:, -1]
    max_distance = max(_MAX_CHROMATICITY_DISTANCE, 2 * float(np.quantile(neighbor_distances, 0.95)))

    # The first permutation is the original channel order.
    color_distance, *permuted_distances = (
        color_tree.query(_compute_chromaticity(generated.log_color[:, order]))[0] for order in permutations(range(3))
    )
    has_unusual_color = color_distance > max_distance
    conditions = {  # the first that applies names the defect
        "blank": generated.contrast < min(_MIN_CONTRAST, np.quantile(real.contrast, 0.05) / 2),
        "noise": generated.noise_level > max(_MAX_NOISE_LEVEL, 2 * np.quantile(real.noise_level, 0.99)),
        "swapped channels": has_unusual_color & (np.min(permuted_distances, axis=0) < max_distance / 2),
        "colour cast": has_unusual_color & ~is_derived,
    }
    defects = np.select(list(conditions.values()), list(conditions), "")

    shifts = {name: _estimate_color_shift(generated, real, axis) for axis, name in enumerate(("red", "blue"))}
    summary = DefectSummary(
        counts={name: int((defects == name).sum()) for name in conditions},
        colour_shift=shifts,
        cast=any(shift.low > MAX_SET_COLOR_SHIFT or shift.high < -MAX_SET_COLOR_SHIFT for shift in shifts.values()),
    )
    return defects, summary


def _measure_image(image: np.ndarray) -> list[float]:
    """Return the contrast, the noise level and the three log channel means of a uint8 RGB image."""
    image = limit_image_size(image, _ANALYSIS_SIZE)
    fov_mask = cv2.erode(detect_field_of_view(image).view(np.uint8), np.ones((7, 7), np.uint8)) > 0
    if not fov_mask.any():
        fov_mask = np.ones_like(fov_mask)
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    noise_level = np.median(np.abs(cv2.filter2D(gray, -1, _NOISE_KERNEL)[fov_mask])) / _NORMAL_MAD
    channel_means = np.array(cv2.mean(image, fov_mask.view(np.uint8))[:3])
    return [gray[fov_mask].std(), noise_level, *np.log(channel_means + 2)]  # the offset keeps black finite


def _compute_chromaticity(log_color: np.ndarray) -> np.ndarray:
    """Return (n, 2): log(red / green) and log(blue / green)."""
    return log_color[:, [0, 2]] - log_color[:, [1]]


def _estimate_color_shift(generated: ImageStatistics, real: ImageStatistics, axis: int) -> Estimate:
    """Estimate the relative difference between the two sets along one chromaticity `axis`."""
    generated_values = _compute_chromaticity(generated.log_color)[:, axis]
    real_values = _compute_chromaticity(real.log_color)[:, axis]

    def estimate_variance(values: np.ndarray, groups: np.ndarray) -> VarianceComponent:
        keep_masks = make_jackknife_masks(groups, _JACKKNIFE_BLOCKS)
        if len(keep_masks) > 1:
            return estimate_jackknife_variance(keep_masks @ values / keep_masks.sum(1))
        # A single group gives no between-group variance, so use the variance between the real frames.
        return VarianceComponent(float(real_values.var()), max(1, len(real_values) - 1))

    components = [estimate_variance(generated_values, generated.groups), estimate_variance(real_values, real.groups)]
    log_shift = compute_t_interval(generated_values.mean() - real_values.mean(), components)
    return Estimate(**{name: float(np.expm1(value)) for name, value in log_shift})
