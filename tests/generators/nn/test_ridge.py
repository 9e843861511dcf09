import pytest
import torch
from sklearn.linear_model import Ridge

from endosynth.generators.nn.ridge import solve_ridge
from endosynth.training.rng import create_rng


@pytest.mark.parametrize("dual", [False, True])
def test_solve_ridge_matches_scikit_learn(dual):
    rng = create_rng(0)
    features = torch.randn(12, 5, generator=rng)
    targets = torch.randn(12, 2, generator=rng)
    expected = torch.tensor(Ridge(alpha=3.0, fit_intercept=False).fit(features.numpy(), targets.numpy()).coef_.T)
    assert torch.allclose(solve_ridge(features, targets, penalty=3.0, dual=dual), expected, atol=1e-5)
    assert torch.allclose(solve_ridge(features, None, penalty=3.0, dual=dual) @ targets, expected, atol=1e-5)
