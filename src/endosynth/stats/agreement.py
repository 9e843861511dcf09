"""Inter-reader agreement: Fleiss' kappa and intraclass correlation coefficients (ICCs)."""

import numpy as np
from scipy import stats

from endosynth.stats.estimate import Estimate


def compute_fleiss_kappa(counts: np.ndarray) -> Estimate | None:
    """Return Fleiss' kappa with a leave-one-image-out jackknife interval, or None if kappa is undefined.

    `counts` has shape (images, categories). The number of readers may differ between images. Images with fewer than
    two readers are ignored.
    """
    counts = counts[counts.sum(axis=1) >= 2]
    image_count = len(counts)
    if image_count < 2 or np.count_nonzero(counts.sum(axis=0)) < 2:
        return None
    reader_counts = counts.sum(axis=1)
    agreement = (counts * (counts - 1)).sum(axis=1) / (reader_counts * (reader_counts - 1))
    proportions = counts / reader_counts[:, None]
    chance_agreement = (proportions.mean(axis=0) ** 2).sum()
    kappa = float((agreement.mean() - chance_agreement) / (1 - chance_agreement))
    if (agreement == 1).all():
        return Estimate(value=1.0, low=_compute_unanimity_bound(image_count), high=1.0)

    jackknife_agreement = (agreement.sum() - agreement) / (image_count - 1)
    jackknife_chance = (((proportions.sum(axis=0) - proportions) / (image_count - 1)) ** 2).sum(axis=1)
    if (jackknife_chance > 1 - 1e-12).any():
        # Kappa is undefined without one of the images, so the interval covers the full range.
        return Estimate(value=kappa, low=min(kappa, -1.0), high=1.0)
    replicates = (jackknife_agreement - jackknife_chance) / (1 - jackknife_chance)
    half_width = float(stats.t.ppf(0.975, image_count - 1) * np.sqrt((image_count - 1) * replicates.var()))
    return Estimate(value=kappa, low=min(kappa, max(-1.0, kappa - half_width)), high=min(1.0, kappa + half_width))


def compute_intraclass_correlations(scores: np.ndarray) -> dict[str, Estimate]:
    """Return the six ICC forms of Shrout and Fleiss, keyed "1,1" to "3,k", with F-distribution intervals.

    `scores` has shape (images, readers) and no missing values. Undefined forms are omitted. All forms are undefined
    if every image has the same mean score.
    """
    single_measures = _compute_single_measure_iccs(scores)
    reader_count = scores.shape[1]
    forms = {f"{model},1": values for model, values in single_measures.items()}
    for model, values in single_measures.items():
        denominator = 1 + (reader_count - 1) * values
        if (denominator > 1e-9).all():  # the Spearman-Brown formula has a pole at 0
            forms[f"{model},k"] = reader_count * values / denominator
    return {
        name: Estimate(value=values[0], low=values.min(), high=values.max())
        for name, values in forms.items()
        if np.isfinite(values).all()
    }


def _compute_single_measure_iccs(scores: np.ndarray) -> dict[str, np.ndarray]:
    """Return [estimate, lower limit, upper limit] of the single-reader ICC for the models "1", "2" and "3"."""
    image_count, reader_count = scores.shape
    if image_count < 2 or reader_count < 2:
        return {}
    centered = scores - scores.mean()
    image_effects = centered.mean(axis=1, keepdims=True)
    reader_effects = centered.mean(axis=0, keepdims=True)
    image_df = image_count - 1
    within_df = image_count * (reader_count - 1)
    error_df = (image_count - 1) * (reader_count - 1)
    # The mean squares (ms) of the two-way analysis of variance.
    image_ms = reader_count * (image_effects**2).sum() / image_df
    within_ms = ((centered - image_effects) ** 2).sum() / within_df
    reader_ms = image_count * (reader_effects**2).sum() / (reader_count - 1)
    error_ms = ((centered - image_effects - reader_effects) ** 2).sum() / error_df
    if image_ms < 1e-12:
        return {}
    if within_ms < 1e-12:
        return dict.fromkeys(("1", "2", "3"), np.array([1.0, _compute_unanimity_bound(image_count), 1.0]))

    def compute_image_ms_limits(df: float) -> np.ndarray:
        """Return the between-image mean square, followed by its lower and upper confidence limits."""
        return image_ms * np.array([1, 1 / stats.f.ppf(0.975, image_df, df), stats.f.ppf(0.975, df, image_df)])

    def compute_absolute_agreement(mean_square: np.ndarray) -> np.ndarray:
        reader_variance = reader_count * (reader_ms - error_ms) / image_count
        return (mean_square - error_ms) / (mean_square + (reader_count - 1) * error_ms + reader_variance)

    with np.errstate(all="ignore"):
        # Satterthwaite's degrees of freedom for the combination of mean squares in model 2.
        rho = compute_absolute_agreement(image_ms)
        reader_term = reader_count * rho * reader_ms
        error_term = (image_count * (1 + (reader_count - 1) * rho) - reader_count * rho) * error_ms
        mixed_df = (reader_term + error_term) ** 2 / (reader_term**2 / (reader_count - 1) + error_term**2 / error_df)
        one_way = compute_image_ms_limits(within_df)
        two_way = compute_image_ms_limits(error_df)
        return {
            "1": (one_way - within_ms) / (one_way + (reader_count - 1) * within_ms),
            "2": compute_absolute_agreement(compute_image_ms_limits(mixed_df)),
            "3": (two_way - error_ms) / (two_way + (reader_count - 1) * error_ms),
        }


def _compute_unanimity_bound(image_count: int) -> float:
    """Return the exact binomial lower limit of the proportion of unanimous images, given that all are unanimous."""
    return 0.025 ** (1 / image_count)
