import pytest
import torch
from torch.nn import functional as F

from endosynth.generators.gan.convolution import convolve_twice_differentiable
from endosynth.generators.gan.objectives import compute_gradient_penalty
from endosynth.training.rng import create_rng


def convolve_natively(x, weight, bias):
    return F.conv2d(x, weight, bias, padding="same")


def compute_penalty_gradients(convolve, use_autocast):
    rng = create_rng(0)
    parameters = [
        torch.randn(shape, generator=rng).requires_grad_() for shape in [(4, 3, 3, 3), (4,), (2, 4, 1, 1), (2,)]
    ]
    images = torch.randn(2, 3, 6, 6, generator=rng)

    def score_images(x):
        return convolve(F.silu(convolve(x, *parameters[:2])), *parameters[2:])

    with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
        loss = compute_gradient_penalty(score_images, images) + score_images(images).float().mean()
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)])


@pytest.mark.parametrize(("use_autocast", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_convolution_gives_native_gradients_of_gradient_penalty(use_autocast, tolerance):
    expected = compute_penalty_gradients(convolve_natively, use_autocast=False)
    actual = compute_penalty_gradients(convolve_twice_differentiable, use_autocast)
    assert (actual - expected).norm() < tolerance * expected.norm()
