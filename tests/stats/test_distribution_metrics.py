import numpy as np
import prdc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import sqrtm
from sklearn.metrics.pairwise import polynomial_kernel

from endosynth.stats.distribution_metrics import (
    compute_frechet_distances,
    compute_inception_scores,
    compute_kid,
    compute_prdc,
    compute_subset_kids,
)


def compute_full_frechet_distance(first, second):
    return compute_frechet_distances(first, second, np.ones((1, len(first)), bool))[0]


def compute_full_prdc(generated, real):
    metrics = compute_prdc(generated, real, [(np.ones(len(generated), bool), np.ones(len(real), bool))])
    return {name: values[0] for name, values in metrics.items()}


def test_frechet_distance_matches_matrix_square_root_formula():
    rng = np.random.default_rng(0)
    first = rng.normal(size=(200, 8))
    second = rng.normal(1, 2, size=(150, 8)) @ rng.normal(size=(8, 8))
    first_covariance = np.cov(first.T)
    second_covariance = np.cov(second.T)
    trace = np.trace(first_covariance + second_covariance - 2 * sqrtm(first_covariance @ second_covariance)).real
    expected = np.square(first.mean(0) - second.mean(0)).sum() + trace
    assert compute_full_frechet_distance(first, second) == pytest.approx(expected)


@given(st.integers(2, 60), st.integers(0, 1000))
def test_metrics_are_exact_for_identical_sets_with_few_samples(sample_count, seed):
    features = np.random.default_rng(seed).normal(size=(sample_count, 100))
    assert compute_full_frechet_distance(features, features) == pytest.approx(0, abs=1e-8)
    assert compute_full_prdc(features, features)["precision"] == 1


def test_kid_matches_polynomial_kernel_mmd():
    rng = np.random.default_rng(0)
    first = rng.normal(size=(30, 6))
    second = rng.normal(0.5, size=(20, 6))
    within_means = [polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean() for x in (first, second)]
    assert compute_kid(first, second) == pytest.approx(sum(within_means) - 2 * polynomial_kernel(first, second).mean())


def test_kid_is_unbiased_for_equal_distributions():
    rng = np.random.default_rng(0)
    estimates = [compute_kid(*rng.normal(size=(2, 10, 6))) for _ in range(2000)]
    assert min(estimates) < 0
    assert np.mean(estimates) == pytest.approx(0, abs=0.03)


def test_prdc_dropped_mode_lowers_only_recall():
    rng = np.random.default_rng(0)
    real = np.concatenate([rng.normal(size=(200, 2)), rng.normal(30, size=(200, 2))])
    metrics = compute_full_prdc(rng.normal(size=(200, 2)), real)
    assert metrics["precision"] > 0.9
    assert 0.4 < metrics["recall"] <= 0.5


@pytest.mark.parametrize("duplicate_count", [0, 20])
def test_prdc_matches_reference_implementation(duplicate_count):
    rng = np.random.default_rng(0)
    generated = rng.normal(0.3, size=(120, 12))
    real = rng.normal(size=(90, 12))
    generated[:duplicate_count] = generated[-1]
    expected = prdc.compute_prdc(real, generated, nearest_k=5)
    assert compute_full_prdc(generated, real) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("feature_dim", [5, 100])
def test_keep_masks_give_same_metrics_as_explicit_subsets(feature_dim):
    rng = np.random.default_rng(0)
    first = rng.normal(0.3, size=(40, feature_dim))
    second = rng.normal(size=(30, feature_dim))
    first_mask = rng.random(40) < 0.7
    second_mask = rng.random(30) < 0.7
    mask_pairs = [(first_mask, second_mask)]

    expected_frechet = compute_full_frechet_distance(second, first[first_mask])
    assert compute_frechet_distances(first, second, first_mask[None])[0] == pytest.approx(expected_frechet)
    expected_kid = compute_kid(first[first_mask], second[second_mask])
    assert compute_subset_kids(first, second, mask_pairs)[0] == pytest.approx(expected_kid)
    subset_prdc = {name: values[0] for name, values in compute_prdc(first, second, mask_pairs).items()}
    assert subset_prdc == pytest.approx(compute_full_prdc(first[first_mask], second[second_mask]))


@pytest.mark.parametrize("class_count", [1, 4])
def test_inception_score_equals_class_count_for_confident_classifier(class_count):
    logits = 50 * np.eye(4)[np.arange(80) % class_count]
    assert compute_inception_scores(logits, np.ones((1, 80), bool))[0] == pytest.approx(class_count)
