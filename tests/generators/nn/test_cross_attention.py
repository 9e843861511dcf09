import torch
from torch import nn

from endosynth.generators.nn.unet import CrossAttention, Tokens
from endosynth.training.rng import create_rng, seed_global_rng


def test_cross_attention_ignores_masked_tokens():
    with seed_global_rng(0):
        layer = CrossAttention(16, 8)
        nn.init.normal_(layer.to_output.weight)
    x = torch.randn(1, 16, 4, 4, generator=create_rng(0))
    embeddings = torch.randn(1, 3, 8, generator=create_rng(0))
    mask = torch.tensor([[True, True, False]])
    output = layer(x, Tokens(embeddings, mask))
    assert torch.allclose(output, layer(x, Tokens(embeddings[:, :2], mask[:, :2])), atol=1e-5)
    assert not torch.allclose(output, layer(x, Tokens(embeddings.flip(1), mask)), atol=1e-2)
    assert layer(x, Tokens(embeddings, torch.zeros_like(mask))).isfinite().all()
