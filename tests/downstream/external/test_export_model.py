import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import endosynth
from endosynth.downstream.deployment import module as deployment
from endosynth.downstream.inference.predictor import Predictor, PredictorCard
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.models.user_model import import_architecture
from endosynth.downstream.settings import CompareSettings
from endosynth.imaging.resize import resize_image
from endosynth.pretrained.dinov2 import DINOV2_MODEL
from endosynth.pretrained.hub import load_frozen_timm_model
from endosynth.training.rng import seed_global_rng

pytestmark = pytest.mark.slow


def save_untrained_predictor(directory, real, model, task):
    architecture = Architecture.from_model_name(model, real, CompareSettings(task=task, size=56))
    with seed_global_rng(0):
        network = architecture.build_network(pretrained=False).eval()
    predictor = Predictor(PredictorCard.from_score(architecture, "real_strong", 0.5, real), network)
    predictor.save(directory)
    return predictor


def create_batch(dataset, shape):
    images = np.stack([resize_image(dataset.read_image(index), shape) for index in range(3)])
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("task", ["classification", "segmentation", "detection"])
def test_onnx_model_matches_pytorch(phantom, factory, tmp_path, monkeypatch, task):
    from onnx.reference import ReferenceEvaluator

    import_architecture(factory)
    with seed_global_rng(0):
        shallow_encoder = load_frozen_timm_model(DINOV2_MODEL, pretrained=False, depth=1)
    monkeypatch.setattr(deployment, "load_frozen_dinov2", lambda: shallow_encoder)
    save_untrained_predictor(tmp_path / "model", phantom, "probe" if task == "segmentation" else factory, task)
    endosynth.export_model(tmp_path / "model", tmp_path / "out")

    module = endosynth.load_predictor(tmp_path / "model")
    images = create_batch(phantom, module.input_shape)
    if task == "detection":  # equal scores in the black border would have no defined order
        images = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    content = (tmp_path / "out" / "model.onnx").read_bytes()
    (actual,) = ReferenceEvaluator(content).run(None, {"images": images.numpy()})
    np.testing.assert_allclose(actual, module(images).detach(), atol=1e-5)
    assert np.abs(actual[0] - actual[1]).max() > 1e-4  # ten times the tolerance
    assert b"site-packages" not in content


@pytest.mark.parametrize("model", ["multilayer", "dinov2-middle"])
def test_load_predictor_matches_predictor(phantom, tmp_path, float32, model):
    predictor = save_untrained_predictor(tmp_path, phantom, model, "segmentation")
    images = [resize_image(phantom.read_image(index), (56, 56)) for index in range(3)]
    actual = endosynth.load_predictor(tmp_path)(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2))
    np.testing.assert_allclose(actual.detach(), np.stack(predictor.predict_probability_maps(images)), atol=1e-4)


def test_export_model_is_self_contained_and_documented(compare_tiny, phantom, tmp_path):
    comparison = Path(compare_tiny("classification", arms=("real_strong",), seeds=1, final_fit=True))
    (comparison / "study.toml").write_text('[credit]\nsource = "A <rendered> colon"')
    assert endosynth.export_model(comparison, tmp_path).is_final
    images = create_batch(phantom, (64, 64))
    expected = endosynth.load_predictor(comparison)(images)
    shutil.rmtree(comparison)

    assert torch.equal(endosynth.load_predictor(tmp_path)(images), expected)
    assert json.loads((tmp_path / "preprocessing.json").read_text())["classes"] == ["healthy", "polyp"]
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "weights count as patient data" in card
    assert r"Data: A \<rendered\> colon." in card
    assert "95% CI" in card
