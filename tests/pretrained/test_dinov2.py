import pytest
import torch

from endosynth import InputError
from endosynth.pretrained.dinov2 import embed_images, extract_dinov2_class_token, extract_dinov2_tokens
from endosynth.pretrained.hub import load_transformers_model
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.training.device import get_device
from endosynth.training.rng import create_rng


@pytest.mark.slow
def test_dinov2_tokens_match_transformers(float32):
    images = torch.rand(2, 3, 56, 84, generator=create_rng(0))
    reference_model = load_transformers_model("facebook/dinov2-small")
    expected = reference_model(pixel_values=normalize_imagenet(images)).last_hidden_state
    tokens = extract_dinov2_tokens(images.to(get_device().torch_device)).cpu()
    torch.testing.assert_close(tokens, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_dinov2_class_token_matches_first_token(float32):
    images = torch.rand(2, 3, 28, 42, generator=create_rng(0)).to(get_device().torch_device)
    expected = extract_dinov2_tokens(images)[:, :1]
    torch.testing.assert_close(extract_dinov2_class_token(images), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("patches", [False, True])
def test_embed_images_gives_same_features_with_cache(tmp_path, patches):
    images = torch.randint(256, (3, 3, 32, 32), generator=create_rng(0), dtype=torch.uint8)
    expected = embed_images(images, 28, patches=patches)
    assert expected.shape == ((3, 5, 384) if patches else (3, 384))
    for _ in range(2):
        assert torch.equal(embed_images(images, 28, patches=patches, cache_directory=tmp_path), expected)


def test_embed_images_rejects_float_images():
    with pytest.raises(InputError, match="must be uint8"):
        embed_images(torch.zeros(1, 3, 28, 28))
