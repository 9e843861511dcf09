import numpy as np
import pytest

from endosynth.auditing.realism.metrics import FeatureSet


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def make_features(rng):
    """A function that samples Gaussian features with the mean `shift`, in groups of three images."""

    def sample_features(count, shift=0.0, **memberships):
        return FeatureSet(rng.normal(size=(count, 16)) + shift, np.arange(count) // 3, **memberships)

    return sample_features
