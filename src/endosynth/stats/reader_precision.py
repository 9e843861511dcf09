"""Intervals, equivalence tests and sample sizes for studies in which both readers and images are random samples."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from endosynth.stats.estimate import Estimate
from endosynth.stats.jackknife import VarianceComponent
from endosynth.stats.proportions import compute_wilson_interval

# Planning assumptions: the standard deviation of true accuracy between readers and between images.
READER_STD = 0.08
IMAGE_STD = 0.15

_MIN_VARIANCE = 1e-15


@dataclass(frozen=True)
class CrossedMean:
    """A mean in [0, 1] over crossed readers and images."""

    value: float
    effective_size: float  # the number of independent responses that would give the same precision
    df: float

    def compute_interval(self) -> Estimate:
        return compute_wilson_interval(self.value, self.effective_size, float(stats.t.ppf(0.975, self.df)))

    def compute_difference_p_value(self, null_value: float) -> float:
        """Test, two-sided, whether the mean differs from `null_value`."""
        return float(2 * stats.t.sf(abs(self._compute_score_statistic(null_value)), self.df))

    def compute_equivalence_p_value(self, null_value: float, margin: float) -> float:
        """Test whether the mean is within `margin` of `null_value`, with two one-sided tests (TOST)."""
        lower_statistic = self._compute_score_statistic(null_value - margin)
        upper_statistic = self._compute_score_statistic(null_value + margin)
        return float(max(stats.t.sf(lower_statistic, self.df), stats.t.cdf(upper_statistic, self.df)))

    def _compute_score_statistic(self, null_value: float) -> float:
        return (self.value - null_value) / float(np.sqrt(null_value * (1 - null_value) / self.effective_size))


def estimate_crossed_mean(
    values: np.ndarray, readers: np.ndarray, images: np.ndarray, strata: np.ndarray
) -> CrossedMean | None:
    """Return the unweighted mean of the stratum means, with a variance clustered on both readers and images.

    Each array has one entry per response, and `values` are in [0, 1]. If the strata are the true classes, the mean is
    the balanced accuracy. Returns None if any stratum has fewer than two images.
    """
    reader_ids = np.unique(readers, return_inverse=True)[1]
    image_ids = np.unique(images, return_inverse=True)[1]
    stratum_ids = np.unique(strata, return_inverse=True)[1]
    stratum_sizes = np.bincount(stratum_ids)
    stratum_count = len(stratum_sizes)
    images_per_stratum = [len(np.unique(image_ids[stratum_ids == index])) for index in range(stratum_count)]
    if min(images_per_stratum, default=0) < 2:
        return None
    image_count = image_ids.max() + 1
    stratum_means = np.bincount(stratum_ids, values) / stratum_sizes
    influence = (values - stratum_means[stratum_ids]) / (stratum_sizes[stratum_ids] * stratum_count)
    mean = float(np.clip(stratum_means.mean(), 0, 1))

    by_image = _estimate_clustered_variance(influence, image_ids, parameter_count=stratum_count)
    variance = by_image.variance
    df = float(by_image.degrees_of_freedom)
    if reader_ids.max() > 0:
        cell_ids = np.unique(reader_ids * image_count + image_ids, return_inverse=True)[1]
        by_reader = _estimate_clustered_variance(influence, reader_ids, parameter_count=1)
        by_cell = _estimate_clustered_variance(influence, cell_ids, parameter_count=stratum_count)
        # Both clustered variances include the per-response noise. Count it once, and keep each component nonnegative.
        reader_component = by_reader._replace(variance=max(by_reader.variance, by_cell.variance))
        image_component = by_image._replace(variance=max(by_image.variance - by_cell.variance, 0))
        variance = reader_component.variance + image_component.variance
        if variance > _MIN_VARIANCE:
            df = _compute_satterthwaite_df(reader_component, image_component)
    if variance <= _MIN_VARIANCE:  # the responses are unanimous, so each image counts as one observation
        return CrossedMean(value=mean, effective_size=float(image_count), df=df)
    # Unequal strata carry less information than their total size suggests.
    max_effective_size = stratum_count**2 / float((1 / stratum_sizes).sum())
    return CrossedMean(value=mean, effective_size=min(mean * (1 - mean) / variance, max_effective_size), df=df)


def compute_expected_precision(reader_count: int, image_count: int) -> float:
    """Return the half-width of the 95% interval of an accuracy near 50%, assuming `READER_STD` and `IMAGE_STD`."""
    # 0.25 is the total variance of a binary response with an accuracy of 0.5.
    noise_variance = 0.25 - READER_STD**2 - IMAGE_STD**2
    by_reader = VarianceComponent((READER_STD**2 + noise_variance / image_count) / reader_count, reader_count - 1)
    by_image = VarianceComponent(IMAGE_STD**2 / image_count, max(image_count - 2, 1))
    mean = CrossedMean(
        value=0.5,
        effective_size=0.25 / (by_reader.variance + by_image.variance),
        df=_compute_satterthwaite_df(by_reader, by_image),
    )
    interval = mean.compute_interval()
    return (interval.high - interval.low) / 2


def compute_required_readers(precision: float, image_count: int, max_readers: int) -> int | None:
    """Return the smallest reader count that achieves `precision`, or None if `max_readers` is not enough."""
    if compute_expected_precision(max_readers, image_count) > precision:
        return None
    reader_counts = range(2, max_readers + 1)
    return next(count for count in reader_counts if compute_expected_precision(count, image_count) <= precision)


def _estimate_clustered_variance(
    influence: np.ndarray, cluster_ids: np.ndarray, parameter_count: int
) -> VarianceComponent:
    cluster_sums = np.bincount(cluster_ids, influence)
    df = max(len(cluster_sums) - parameter_count, 1)
    return VarianceComponent(float((cluster_sums**2).sum() * len(cluster_sums) / df), df)


def _compute_satterthwaite_df(first: VarianceComponent, second: VarianceComponent) -> float:
    denominator = first.variance**2 / first.degrees_of_freedom + second.variance**2 / second.degrees_of_freedom
    return (first.variance + second.variance) ** 2 / denominator
