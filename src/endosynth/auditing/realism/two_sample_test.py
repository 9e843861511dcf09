"""A classifier two-sample test: how well a linear model separates generated images from real frames."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from endosynth.auditing.realism.metrics import MIN_IMAGE_COUNT, FeatureSet, estimate_fraction
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate


class TwoSampleTest(FrozenModel):
    fitted_on: dict[str, int]  # the numbers of "real" and "generated" images
    tested_on: dict[str, int]
    auc: Estimate  # chance level is 0.5
    accuracy: Estimate  # balanced


def run_two_sample_test(
    generated: FeatureSet, train: FeatureSet, test: FeatureSet, rng: np.random.Generator
) -> TwoSampleTest | None:
    """Fit on `train` and half of the generated groups, and evaluate on `test` and the other half.

    Return None if a set is too small.
    """
    _, group_ids = np.unique(generated.groups, return_inverse=True)
    is_training_half = rng.permutation(group_ids.max() + 1)[group_ids] % 2 == 0
    generated_train = generated.select(is_training_half)
    generated_test = generated.select(~is_training_half)
    if min(len(generated_train), len(generated_test), len(train), len(test)) < MIN_IMAGE_COUNT:
        return None

    classifier = LogisticRegression(alpha=100, max_iter=500, class_weight="balanced")
    labels = np.repeat([0, 1], [len(train), len(generated_train)])
    classifier.fit(np.vstack([train.features, generated_train.features]), labels)
    generated_logits = classifier.decision_function(generated_test.features)[:, None]
    real_logits = classifier.decision_function(test.features)

    def estimate_mean(pair_scores: np.ndarray) -> Estimate:
        """Average the scores (generated, real) of all pairs of a generated image and a real frame."""
        replicates = [
            generated_test.compute_jackknife_means(pair_scores.mean(1)),
            test.compute_jackknife_means(pair_scores.mean(0)),
        ]
        group_count = min(generated_test.group_count, test.group_count)
        return estimate_fraction(float(pair_scores.mean()), replicates, group_count)

    pair_wins = np.heaviside(generated_logits - real_logits, 0.5).astype(np.float64)  # a tie counts half
    pair_accuracies = np.add(generated_logits > 0, real_logits <= 0, dtype=np.float64) / 2
    return TwoSampleTest(
        fitted_on={"real": len(train), "generated": len(generated_train)},
        tested_on={"real": len(test), "generated": len(generated_test)},
        auc=estimate_mean(pair_wins),
        accuracy=estimate_mean(pair_accuracies),
    )
