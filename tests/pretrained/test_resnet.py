import pytest
import torch

from endosynth.pretrained.hub import RESNET18, load_timm_model
from endosynth.pretrained.resnet import load_frozen_resnet


@pytest.mark.slow
@torch.no_grad()
def test_frozen_resnet_matches_timm():
    images = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = load_timm_model(RESNET18, features_only=True, out_indices=(2, 3)).eval()(images)
    torch.testing.assert_close(load_frozen_resnet()(images), expected, atol=1e-3, rtol=1e-3)
