import numpy as np
import pytest
from torch import nn

import endosynth
from endosynth.downstream.inference.predictor import Predictor
from endosynth.downstream.models import registry
from endosynth.downstream.settings import CompareSettings


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_specs", dict(registry._specs))


def build_tiny_segmenter(config):
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.ReLU(), nn.Conv2d(4, config.output_count, 1))


@pytest.fixture
def trained_predictor(phantom):
    endosynth.register_architecture("tiny-cnn", tasks=["segmentation"], default_size=64)(build_tiny_segmenter)
    settings = CompareSettings(model="tiny-cnn", steps=2, batch=2, reviews=1)
    return Predictor.fit(phantom.select(range(0, 120, 4)), settings, seed=0)


def test_registered_architecture_predicts_identically_after_loading(trained_predictor, phantom, tmp_path):
    trained_predictor.save(tmp_path)
    images = [phantom.read_image(0)]
    expected = trained_predictor.predict_probabilities(images)
    assert expected.shape == (1, 2, 32, 32)
    assert np.array_equal(Predictor.load(tmp_path).predict_probabilities(images), expected)


def test_predictor_load_rejects_unregistered_architecture(trained_predictor, tmp_path):
    trained_predictor.save(tmp_path)
    del registry._specs["tiny-cnn"]
    with pytest.raises(endosynth.InputError, match="'tiny-cnn' is not registered"):
        Predictor.load(tmp_path)


@pytest.mark.slow
def test_compare_accepts_registered_architecture(phantom, tmp_path):
    endosynth.register_architecture("tiny-cnn", tasks=["segmentation"], default_size=64)(build_tiny_segmenter)
    result = endosynth.compare(phantom.root, None, tmp_path, model="tiny-cnn", arms=["real_strong"], steps=2, seeds=1)
    assert result.best["segmentation"].model == "tiny-cnn"
    assert "tiny-cnn" in (tmp_path / "report.html").read_text()


def test_registered_encoder_can_be_replaced():
    endosynth.register_architecture("custom", tasks=["classification"], encoder="resnet34")(build_tiny_segmenter)
    assert registry.parse_model_name("custom") == ("custom", "resnet34")
    assert registry.parse_model_name("custom:resnet50") == ("custom", "resnet50")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unet", {"tasks": ["segmentation"]}, "built-in"),
        ("My:Net", {"tasks": ["segmentation"]}, "name 'My:Net' is invalid"),
        ("custom", {"tasks": "segmentation"}, "Give a list"),
        ("custom", {"tasks": []}, "Give a list"),
        ("custom", {"tasks": ["segmentation"], "size_multiple": 0}, "at least 1"),
    ],
)
def test_register_architecture_rejects_invalid_arguments(name, options, message):
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.register_architecture(name, **options)
