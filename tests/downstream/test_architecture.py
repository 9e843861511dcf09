import numpy as np
import pytest
import torch

from endosynth import InputError
from endosynth.downstream.inference.predictor import Predictor
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.models.registry import SMP_DECODERS, list_architectures
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.training.augmentation import LIGHT
from endosynth.training.loop import fit


@pytest.fixture(scope="module")
def triplet_phantom(relabel_phantom):
    return relabel_phantom("hook,dissect,liver|grasper,retract,liver", "grasper,grasp,gut")


def train_model(model, real, steps, batch_size, *, pretrained, **options):
    """Return the fraction of parameter tensors that changed, and the loss at each step."""
    settings = CompareSettings(size=64, views=1, **options)
    trainer = DownstreamTrainer(Architecture.from_model_name(model, real, settings), settings)
    source = trainer.create_source(real.split("train").select(range(0, 64, 4)), LIGHT)
    training_task = trainer.create_training_task([source], steps, batch_size, 0, pretrained)
    parameters = list(training_task.network.parameters())
    initial_values = [parameter.flatten()[:64].clone() for parameter in parameters]
    history = fit(training_task, steps, 0)
    has_changed = [
        not torch.equal(initial, parameter.flatten()[:64])
        for initial, parameter in zip(initial_values, parameters, strict=True)
    ]
    return np.mean(has_changed), [loss for _, loss in history.losses["training"]]


def get_task(model, real, **options):
    return Architecture.from_model_name(model, real, CompareSettings(**options)).target.task


@pytest.mark.slow
@pytest.mark.parametrize("model", [*list_architectures(), "unet:mobilenetv2", "timm/regnetx_002", "timm/pit_ti_224"])
def test_architecture_trains_one_step(phantom, triplet_phantom, model):
    real = triplet_phantom if model == "rendezvous" else phantom
    changed_fraction, losses = train_model(model, real, 1, 2, pretrained=False, head="two-layer")
    assert changed_fraction > 0.3
    assert np.isfinite(losses).all()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "task"), [("fpn", "auto"), ("resnet18", "classification"), ("rendezvous", "auto")])
def test_training_reduces_loss_of_each_task(triplet_phantom, model, task):
    _, losses = train_model(model, triplet_phantom, 20, 8, pretrained=True, task=task)
    assert np.mean(losses[-5:]) < 0.75 * np.mean(losses[:2])


@pytest.mark.parametrize("model", [*SMP_DECODERS, "probe", "dinov2", "UNet"])
def test_architecture_selects_segmentation_for_masks(phantom, model):
    assert get_task(model, phantom) == "segmentation"


def test_architecture_selects_classification_if_required_or_requested(phantom):
    assert get_task("vit", phantom) == "classification"
    assert get_task("probe", phantom, task="classification") == "classification"


@pytest.mark.parametrize("model", ["vit", "rendezvous"])
def test_architecture_selects_triplets_for_triplet_labels(triplet_phantom, model):
    assert get_task(model, triplet_phantom) == "triplets"


def test_fixres_trains_at_low_resolution_and_ends_at_test_resolution(phantom):
    architecture = Architecture.from_model_name("fixres-resnext", phantom, CompareSettings())
    assert architecture.get_training_shape(0.5) == (224, 224)
    assert architecture.get_training_shape(0.9) == (320, 320)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resnet19", "no model called 'resnet19'"),
        ("resnet18.nonsense", "no model called"),
        ("vit:resnet18", "takes no encoder"),
        ("rendezvous", "needs labels like"),
    ],
)
def test_architecture_rejects_invalid_model(phantom, model, message):
    with pytest.raises(InputError, match=message):
        Architecture.from_model_name(model, phantom, CompareSettings())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["multilayer", "dinov2-middle"])
def test_predictor_matches_network_on_cached_tokens(phantom, tmp_path, float32, model):
    real = phantom.select(range(0, 120, 6))
    settings = CompareSettings(model=model, size=56, views=1, steps=2, batch=2, reviews=1)
    Predictor.fit(real, settings, seed=0).save(tmp_path)
    predictor = Predictor.load(tmp_path)
    trainer = DownstreamTrainer(predictor.card.architecture, settings)
    ((_, logits, _),) = trainer.iterate_logits(predictor.network, trainer.create_source(real.select([0])))
    probabilities = predictor.predict_probabilities([real.read_image(0)])
    np.testing.assert_allclose(probabilities, trainer.task.compute_probabilities(logits), atol=0.01)
