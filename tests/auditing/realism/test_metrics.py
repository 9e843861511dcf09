"""Realism metrics on synthetic features with a known distribution."""

import numpy as np
import pytest

from endosynth.auditing.encoders import create_dinov2_encoder
from endosynth.auditing.realism.metrics import FeatureSet, score_realism

SPLITS = np.repeat(["train", "val", "test"], [120, 60, 60])
IS_ODD = np.arange(240) % 2 == 1


@pytest.fixture
def score(rng):
    return lambda generated, real: score_realism(generated, real, SPLITS, create_dinov2_encoder(), rng)


def make_memberships(count, even_name, odd_name):
    return {even_name: ~IS_ODD[:count], odd_name: IS_ODD[:count]}


def test_score_realism_separates_shifted_set_from_baseline(score, make_features):
    real = make_features(240)
    matching = score(make_features(60), real)
    shifted = score(make_features(60, shift=1), real)
    assert matching.scores["kid"].low < 0 < matching.scores["kid"].high
    for name in ("kid", "frechet"):
        assert shifted.scores[name].low > shifted.floor[name].high
    for name in ("precision", "density", "coverage"):
        assert shifted.scores[name].value < shifted.floor[name].low


@pytest.mark.parametrize("count", [5, 20, 30, 200, pytest.param(1100, marks=pytest.mark.slow)])
def test_score_realism_gives_finite_intervals_for_any_set_size(count, score, make_features):
    realism = score(make_features(count), make_features(240))
    assert (realism.images, realism.all_frames.images) == (min(count, 120), count)
    for estimate in (*realism.scores.values(), *realism.floor.values(), *realism.all_frames.scores.values()):
        assert estimate.low <= estimate.value <= estimate.high
        assert estimate.low < estimate.high


def test_score_realism_skips_set_of_two_images(score, make_features):
    assert score(make_features(2), make_features(240)) is None


def test_score_realism_gives_zero_recall_for_identical_images(score, make_features):
    identical = FeatureSet(np.ones((200, 16)), np.zeros(200))
    assert score(identical, make_features(240)).scores["recall"].value == 0


@pytest.mark.slow
def test_score_realism_kid_interval_covers_zero_for_equal_distributions(score, make_features):
    kids = [score(make_features(30), make_features(240)).scores["kid"] for _ in range(20)]
    assert min(kid.value for kid in kids) < 0
    assert sum(kid.low < 0 < kid.high for kid in kids) >= 18


def test_score_realism_isolates_shifted_class(score, make_features):
    generated = make_features(120, 1.5 * IS_ODD[:120, None], classes=make_memberships(120, "matching", "shifted"))
    real = make_features(240, classes=make_memberships(240, "matching", "shifted"))
    classes = score(generated, real).classes
    exceeds_baseline = {name: subset.scores["kid"].low > subset.floor["kid"].high for name, subset in classes.items()}
    assert exceeds_baseline == {"matching": False, "shifted": True}


def test_score_realism_isolates_missed_center(score, make_features):
    generated = make_features(120)
    real = make_features(240, 1.5 * IS_ODD[:, None], centers=make_memberships(240, "covered", "missed"))
    centers = score(generated, real).centres
    assert centers["covered"].scores["kid"].high < centers["missed"].scores["kid"].low
