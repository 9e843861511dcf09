from endosynth.auditing.realism.two_sample_test import run_two_sample_test


def test_two_sample_test_is_at_chance_for_equal_distributions(make_features, rng):
    train = make_features(120)
    test = make_features(60)
    result = run_two_sample_test(make_features(120), train, test, rng)
    assert result.auc.low < 0.5 < result.auc.high
    assert result.accuracy.low < 0.5 < result.accuracy.high


def test_two_sample_test_detects_shifted_distribution(make_features, rng):
    result = run_two_sample_test(make_features(120, shift=0.6), make_features(120), make_features(60), rng)
    assert result.auc.low > 0.8
    assert result.fitted_on["generated"] + result.tested_on["generated"] == 120
