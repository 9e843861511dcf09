import sys

import pytest
import torch

import endosynth
from endosynth.data.dataset import write_png
from endosynth.downstream.inference.predictor import Predictor, PredictorCard
from endosynth.downstream.models import registry
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.models.user_model import import_architecture
from endosynth.downstream.settings import CompareSettings
from endosynth.errors import InputError


def create_architecture(reference, real, task="auto"):
    import_architecture(reference)
    return Architecture.from_model_name(reference, real, CompareSettings(task=task, size=64))


@pytest.fixture
def predictor_directory(factory, phantom, tmp_path):
    """A stored predictor of the user's network, in a process that has not imported it."""
    architecture = create_architecture(factory, phantom)
    card = PredictorCard.from_score(architecture, "real_strong", 0.5, phantom)
    Predictor(card.model_copy(update={"cleaned": False}), architecture.build_network()).save(tmp_path / "model")
    del registry._specs[factory], sys.modules["tiny_networks"]
    return tmp_path / "model"


@pytest.mark.slow
def test_compare_trains_user_model_and_logs_to_tensorboard(factory, phantom, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = {"arms": ["real_strong"], "size": 64, "steps": 3, "batch": 4, "seeds": 2, "reviews": 1}
    comparison = endosynth.compare(phantom.root, None, tmp_path, model=factory, tracker="tensorboard", **options)
    assert comparison.architecture.name == factory
    events = EventAccumulator(str(tmp_path / "logs" / "endosynth")).Reload()
    prefixes = [f"fold-1-real-all/model-1/real_strong-{seed_index}" for seed_index in range(2)]
    assert [event.step for event in events.Scalars(f"{prefixes[1]}/training_loss")] == [1, 2, 3]
    errors = [events.Scalars(f"{prefix}/validation_error")[0].value for prefix in prefixes]
    assert 1 - sum(errors) / 2 == pytest.approx(comparison.validation_scores["real_strong"], abs=1e-6)


def test_compare_rejects_unknown_tracker(phantom, tmp_path):
    with pytest.raises(InputError, match="no tracker 'board'"):
        endosynth.compare(phantom.root, None, tmp_path, tracker="board")


def test_stored_predictor_does_not_import_its_factory(predictor_directory, factory):
    with pytest.raises(InputError, match=f"--factory {factory}"):
        endosynth.load_predictor(predictor_directory)
    assert "tiny_networks" not in sys.modules


def test_plan_does_not_import_its_factory(predictor_directory, factory, phantom, tmp_path):
    with pytest.raises(InputError, match=f"--model {factory}"):
        endosynth.compare(phantom.root, None, tmp_path / "out", config={"compare": {"model": factory}})
    assert "tiny_networks" not in sys.modules


def test_load_predictor_returns_masks_at_input_size(predictor_directory, factory):
    module = endosynth.load_predictor(predictor_directory, factory=factory)
    assert module(torch.zeros(1, 3, 50, 70, dtype=torch.uint8)).shape == (1, 2, 50, 70)


def test_predict_keeps_file_names(predictor_directory, factory, phantom, tmp_path):
    for index, name in enumerate(["a.bmp", "a.png", "visit 2/b.1.png"]):
        write_png(tmp_path / "in" / name, phantom.read_image(4 * index))
    endosynth.predict(predictor_directory, tmp_path / "in", tmp_path / "out", factory=factory)
    masks = tmp_path / "out" / "masks"
    names = {path.relative_to(masks).as_posix() for path in masks.rglob("*.png")}
    assert names == {"a.png", "a.png.png", "visit 2/b.1.png"}


def test_user_network_rejects_wrong_output_shape(factory, phantom):
    network = create_architecture("tiny_networks:create_classifier", phantom).build_network()
    with pytest.raises(InputError, match=r"returned \(1, 2\).*\(n, 2, h, w\)"):
        network(torch.zeros(1, 3, 64, 64))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("missing_module:create", "cannot be imported"),
        ("tiny_networks:missing", "has no function"),
        ("tiny_networks:create_string", "must return a torch.nn.Module"),
    ],
)
def test_import_architecture_rejects_invalid_factory(factory, phantom, reference, message):
    with pytest.raises(InputError, match=message):
        create_architecture(reference, phantom).build_network()


def test_registry_has_every_smp_decoder():
    from segmentation_models_pytorch import MODEL_ARCHITECTURES_MAPPING

    assert set(registry.SMP_DECODERS) == set(MODEL_ARCHITECTURES_MAPPING)
