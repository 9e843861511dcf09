import pytest
import torch
from torch.nn import functional as F

from endosynth.auditing.encoders import create_class_token_encoder, create_dinov2_encoder
from endosynth.data.loading import load_frames
from endosynth.pretrained.dinov2 import extract_dinov2_tokens
from endosynth.pretrained.dinov2_int8 import extract_int8_layers, extract_int8_tokens
from endosynth.pretrained.int8_linear import Int8Linear, is_int8_preferred
from endosynth.training.device import get_device
from endosynth.training.rng import create_rng

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU with AVX2"
)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("min_input", [None, -0.17])
def test_int8_linear_approximates_rows_of_any_magnitude(min_input):
    rng = create_rng(0)
    weight = torch.randn(24, 64, generator=rng)
    bias = torch.randn(24, generator=rng)
    samples = torch.randn(50, 64, generator=rng)
    inputs = torch.randn(3, 64, generator=rng) * torch.tensor([[1], [10], [1000]])
    if min_input:
        samples = F.gelu(samples)
        inputs = F.gelu(inputs)
    outputs = Int8Linear(weight, bias, samples, min_input)(inputs.clone())
    for actual, expected in zip(outputs, F.linear(inputs, weight, bias), strict=True):
        assert compute_relative_error(actual, expected) < 0.03


def test_int8_linear_does_not_saturate_at_largest_levels():
    weight = torch.ones(16, 64)
    layer = Int8Linear(weight, torch.zeros(16), torch.zeros(2, 64), min_input=-0.17)
    assert compute_relative_error(layer(torch.full((8, 64), 5.0)), torch.full((8, 16), 320.0)) < 0.01


def test_int8_linear_returns_bias_for_zero_inputs():
    bias = torch.arange(4.0)
    assert torch.equal(Int8Linear(torch.ones(4, 8), bias, torch.zeros(2, 8))(torch.zeros(1, 8))[0], bias)


@pytest.mark.slow
def test_int8_tokens_approximate_float32_tokens_in_any_batch(phantom, float32):
    images = load_frames(phantom.select([0, 9]), 84).images / 255
    tokens = extract_int8_tokens(images)
    expected = extract_dinov2_tokens(images.to(get_device().torch_device)).cpu()
    assert F.cosine_similarity(tokens, expected, dim=2).min() > 0.97
    assert F.cosine_similarity(tokens, expected, dim=2).mean() > 0.99
    class_token = extract_int8_tokens(images[1:], class_token_only=True)
    assert compute_relative_error(class_token, tokens[1:, :1]) < 0.05


@pytest.mark.slow
def test_int8_layers_approximate_float32_layers(phantom, float32):
    images = load_frames(phantom.select([0, 9]), 84).images / 255
    expected = extract_dinov2_tokens(images.to(get_device().torch_device), (3, 6)).cpu()
    assert compute_relative_error(extract_int8_layers(images, (3, 6)), expected) < 0.1


@pytest.mark.parametrize("create_encoder", [create_dinov2_encoder, create_class_token_encoder])
def test_encoder_description_names_int8_only_if_used(create_encoder):
    assert ("int8" in create_encoder(allow_int8=True).feature_description) == is_int8_preferred()
    assert "int8" not in create_encoder().feature_description


def test_forced_float32_disables_int8(float32):
    assert "int8" not in create_dinov2_encoder(allow_int8=True).feature_description
