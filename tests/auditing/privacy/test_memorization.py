import numpy as np
import pytest

from endosynth.auditing.privacy.memorization import run_memorization_test
from endosynth.auditing.realism.metrics import FeatureSet

IS_TRAINING = np.arange(240) < 180


def sample_patients(rng):
    """Return 80 patients with three similar frames each."""
    features = rng.normal(size=(80, 16)).repeat(3, 0) + rng.normal(0, 0.3, (240, 16))
    return FeatureSet(features, np.arange(240) // 3)


def test_memorization_test_flags_noisy_training_copies(rng):
    real = sample_patients(rng)
    copies = FeatureSet(real.features[IS_TRAINING] + rng.normal(0, 0.6, (180, 16)), np.arange(180))
    assert run_memorization_test(copies, real, IS_TRAINING, rng).closer


@pytest.mark.slow
def test_memorization_test_accepts_new_patients(make_features, rng):
    p_values = [
        run_memorization_test(make_features(180), sample_patients(rng), IS_TRAINING, rng).p_value for _ in range(12)
    ]
    assert min(p_values) > 0.01
    assert 0.3 < np.mean(p_values) < 0.7
