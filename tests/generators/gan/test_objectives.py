import pytest
import torch

from endosynth.generators.gan.objectives import compute_gradient_penalty


def test_gradient_penalty_matches_closed_form_for_linear_critic():
    slope = torch.tensor(1.5, requires_grad=True)
    penalty = compute_gradient_penalty(lambda images: slope * images.sum((1, 2, 3)), torch.zeros(5, 1, 2, 2))
    penalty.backward()
    gradient_norm = 2 * 1.5  # four pixels
    assert penalty.item() == pytest.approx((gradient_norm - 1) ** 2)
    assert slope.grad.item() == pytest.approx(4 * (gradient_norm - 1))
