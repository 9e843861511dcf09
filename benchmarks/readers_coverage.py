"""The coverage of the reader study's 95% intervals, when both simulated readers and images vary.

python benchmarks/readers_coverage.py [--studies 2000] [--rating-studies 300]
"""

import argparse

import numpy as np
import pandas as pd
from scipy.stats import norm

from endosynth.readers.analysis.confidence import compute_roc_curve
from endosynth.readers.analysis.ratings import estimate_rating_difference
from endosynth.stats.proportions import estimate_proportion
from endosynth.stats.reader_precision import compute_expected_precision, estimate_crossed_mean

# On the probit scale. They correspond to about 8 and 15 points of accuracy.
READER_STD = 0.22
IMAGE_STD = 0.42
MARGIN = 0.1
CLASS_SEPARATION = 0.4  # half the distance between the classes' mean latent scores
CONFIDENCE_THRESHOLDS = np.array([0.4, 0.8, 1.2, 1.6])
STUDY_SIZES = [(3, 100), (5, 40), (10, 100), (32, 16), (19, 200)]  # reader count, image count


def sample_latent_noise(reader_count: int, image_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (reader_count * image_count,): the sum of a reader effect, an image effect and independent noise."""
    effects = rng.normal(0, READER_STD, (reader_count, 1)) + rng.normal(0, IMAGE_STD, image_count)
    return effects.ravel() + rng.standard_normal(effects.size)


def simulate_accuracy(reader_count: int, image_count: int, rng: np.random.Generator) -> list[float]:
    """Return the crossed and Wilson intervals' coverage, the former's half-width, and whether it claims equivalence."""
    accuracy = 0.5 + MARGIN
    mean_score = norm.ppf(accuracy) * np.sqrt(1 + READER_STD**2 + IMAGE_STD**2)
    reader_ids, image_ids = np.indices((reader_count, image_count)).reshape(2, -1)
    is_correct = mean_score + sample_latent_noise(reader_count, image_count, rng) > 0
    mean = estimate_crossed_mean(is_correct.astype(float), reader_ids, image_ids, image_ids % 2)
    crossed = mean.compute_interval()
    wilson = estimate_proportion(int(is_correct.sum()), len(is_correct))
    is_covered = [interval.low <= accuracy <= interval.high for interval in (crossed, wilson)]
    return [*is_covered, (crossed.high - crossed.low) / 2, mean.compute_equivalence_p_value(0.5, MARGIN) < 0.05]


def simulate_ratings(reader_count: int, image_count: int, rng: np.random.Generator) -> list[bool]:
    """Return whether the AUC's interval covers the true value, and whether a rating test rejects a true null."""
    reader_ids, image_ids = np.indices((reader_count, image_count)).reshape(2, -1)
    signs = 1 - 2 * (image_ids % 2)  # 1 for real images
    scores = signs * (CLASS_SEPARATION + sample_latent_noise(reader_count, image_count, rng))
    answers = pd.DataFrame(
        {
            "reader": reader_ids.astype(str),
            "image": image_ids.astype(str),
            "patient": "",
            "truth": np.where(signs > 0, "real", "synthetic"),
            "answer": np.where(scores > 0, "real", "synthetic"),
            "confidence": (1 + np.digitize(abs(scores), CONFIDENCE_THRESHOLDS)).astype(str),
            "rating": np.round(3 + signs * sample_latent_noise(reader_count, image_count, rng)).clip(1, 5),
        }
    )
    auc = compute_roc_curve(answers).auc
    _, p_value = estimate_rating_difference(answers)
    return [auc.low <= compute_true_auc() <= auc.high, p_value < 0.05]


def compute_true_auc() -> float:
    """Return the population AUC of the discretized scores."""
    edges = np.concatenate([[-np.inf], -CONFIDENCE_THRESHOLDS[::-1], [0], CONFIDENCE_THRESHOLDS, [np.inf]])
    real = np.diff(norm.cdf(edges, CLASS_SEPARATION, np.sqrt(1 + READER_STD**2 + IMAGE_STD**2)))
    generated = real[::-1]
    return float(real @ (np.cumsum(generated) - generated / 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--rating-studies", type=int, default=300)
    arguments = parser.parse_args()
    accuracy_rng = np.random.default_rng(0)
    rating_rng = np.random.default_rng(1)
    print("| Readers × images | Coverage | Wilson | Half-width | Planned | False equivalence | AUC | Rating test |")
    print("|---|---|---|---|---|---|---|---|")
    for size in STUDY_SIZES:
        outcomes = [simulate_accuracy(*size, accuracy_rng) for _ in range(arguments.studies)]
        coverage, wilson_coverage, half_width, equivalence_rate = np.mean(outcomes, axis=0)
        outcomes = [simulate_ratings(*size, rating_rng) for _ in range(arguments.rating_studies)]
        auc_coverage, rejection_rate = np.mean(outcomes, axis=0)
        print(
            f"| {size[0]} × {size[1]} | {coverage:.1%} | {wilson_coverage:.1%} | {100 * half_width:.1f} | "
            f"{100 * compute_expected_precision(*size):.1f} | {equivalence_rate:.1%} | {auc_coverage:.1%} | "
            f"{rejection_rate:.1%} |"
        )


if __name__ == "__main__":
    main()
