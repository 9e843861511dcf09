"""Closed-form ridge regression."""

import torch


def solve_ridge(
    features: torch.Tensor, targets: torch.Tensor | None, *, penalty: float, dual: bool = False
) -> torch.Tensor:
    """Return the weights (d, k) that minimize |features @ weights - targets|² + penalty * |weights|².

    `features` is (n, d) and `targets` is (n, k); there is no intercept. If `targets` is None, return the matrix (d, n)
    that maps any targets to their weights. `dual` solves an n × n system instead of a d × d one, which is faster when
    n < d.
    """
    sample_count, feature_count = features.shape
    if dual:
        identity = torch.eye(sample_count, device=features.device)
        kernel = features @ features.T + penalty * identity
        return features.T @ torch.linalg.solve(kernel, identity if targets is None else targets)
    gram = features.T @ features + penalty * torch.eye(feature_count, device=features.device)
    return torch.linalg.solve(gram, features.T if targets is None else features.T @ targets)
