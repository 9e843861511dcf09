"""The bundled segmenter's weights, and the arms that use them."""

import pytest
import torch

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.compare import check_comparison, compare_arms
from endosynth.downstream.comparison.statistics import CrossValidationResult
from endosynth.downstream.models import registry
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.models.middle_blocks import MiddleBlocksSegmenter
from endosynth.downstream.models.starter_weights import compress_weights, load_starter_weights
from endosynth.downstream.settings import STARTER_WEIGHT_MODELS, CompareSettings
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.io.tensors import save_tensors
from endosynth.report.content import ReportContent
from endosynth.report.study_page import write_pages
from endosynth.report.text import comparison as comparison_text

pytestmark = pytest.mark.slow

ARMS = ("real_half", "real_strong", "real_plus_synthetic", "synthetic_only")
SETTINGS = CompareSettings(
    model="dinov2-middle",
    size=56,
    views=1,
    steps=1,
    batch=2,
    reviews=1,
    seeds=1,
    arms=ARMS,
    starter_weights=True,
    real_step_ratio=3,
)


def create_network(class_count=2):
    return MiddleBlocksSegmenter(class_count, pretrained=True)


def test_compression_preserves_low_rank_update(tmp_path):
    trained = create_network()
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        weight = trained.body[1].mlp.fc1.weight
        weight += 0.01 * torch.randn(1536, 8, generator=rng) @ torch.randn(8, 384, generator=rng)
    save_tensors(tmp_path / "weights", compress_weights(trained, create_network()))
    restored = create_network()
    load_starter_weights(restored, tmp_path / "weights")
    torch.testing.assert_close(restored.state_dict(), trained.state_dict(), atol=1e-3, rtol=0)


def test_every_lesion_class_starts_as_polyp():
    binary, multiclass = create_network(2), create_network(4)
    load_starter_weights(binary)
    load_starter_weights(multiclass)
    assert multiclass.head.fine[1].weight.equal(binary.head.fine[1].weight[[0, 1, 1, 1]])


def test_bundled_weights_segment_new_starter_images(tmp_path):
    images = Dataset.open(endosynth.generate("starter", 8, tmp_path, seed=7, lesion_area=(0.05, 0.3)).path)
    real = Dataset(images.root, images.info, images.table.assign(split="train"))
    settings = CompareSettings(model="dinov2-middle")
    trainer = DownstreamTrainer(Architecture.from_model_name("dinov2-middle", real, settings), settings)
    network = trainer.architecture.build_network()
    load_starter_weights(network)
    assert trainer.evaluate(network.eval(), trainer.create_source(images))[:, 0].mean() > 0.75


@pytest.fixture(scope="module")
def recorded_comparison(phantom, unseen_phantom, tmp_path_factory):
    """The result, and the arms whose networks received the weights."""
    arms = []
    loaded_networks = []
    original_fit = DownstreamTrainer.fit

    def fit_and_record(trainer, *args, description, **kwargs):
        network, history = original_fit(trainer, *args, **kwargs)
        if network in loaded_networks:
            arms.append(description.split(", ")[1])
        return network, history

    real = phantom.select(range(0, 120, 4))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(DownstreamTrainer, "fit", fit_and_record)
        monkeypatch.setattr(registry, "load_starter_weights", loaded_networks.append)
        result = compare_arms(real, unseen_phantom.select(range(4)), SETTINGS, 0, tmp_path_factory.mktemp("out"))
    return result, arms


def test_only_arms_with_generated_images_start_from_weights(recorded_comparison):
    _, arms = recorded_comparison
    assert arms == ["real_plus_synthetic", "synthetic_only"]


def test_arms_without_generated_images_train_longer(recorded_comparison):
    result, _ = recorded_comparison
    last_steps = {arm: curve[-1][0] for arm, curve in result.validation_curves.items()}
    assert last_steps == {"real_half": 3, "real_strong": 3, "real_plus_synthetic": 1, "synthetic_only": 1}


@pytest.mark.parametrize("uses_weights", [False, True])
def test_report_discloses_pretraining(recorded_comparison, phantom, tmp_path, uses_weights):
    result, _ = recorded_comparison
    settings = SETTINGS.model_dump() | {"starter_weights": uses_weights}
    results = result.model_dump() | {"settings": settings, "seed": 0, "device": "cpu"}
    content = ReportContent(command="compare", data=phantom.summarize().model_dump(), results=results, plan="")
    write_pages(tmp_path, content, {}, {})
    page = (tmp_path / "report.html").read_text()
    assert ("This includes pretraining" in page) == uses_weights
    assert "for the same number of steps" not in page
    assert "3 times as many steps" in page
    assert ("started from bundled weights" in page) == uses_weights


@pytest.fixture(scope="module")
def classifier_directory(phantom, unseen_phantom, tmp_path_factory):
    """A comparison of classifiers whose final model is that of the arm with generated images."""
    directory = tmp_path_factory.mktemp("classifier")
    changes = {"model": "multilayer", "task": "classification", "arms": ARMS[1:3], "real_step_ratio": 1}
    settings = SETTINGS.model_dump() | changes | {"final_fit": True}
    scores = {"real_strong": 0.0, "real_plus_synthetic": 1.0}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("endosynth.study.compare.check_starter_weights", lambda *_: None)
        monkeypatch.setattr(CrossValidationResult, "average_validation_scores", lambda *_: scores)
        endosynth.compare(phantom.root, unseen_phantom.root, directory, config={"compare": settings})
    return directory


def test_final_classifier_contains_unchanged_starter_blocks(classifier_directory):
    segmenter = create_network()
    load_starter_weights(segmenter)
    classifier = endosynth.load_predictor(classifier_directory)
    torch.testing.assert_close(classifier.network.blocks.state_dict(), segmenter.body.state_dict(), atol=0, rtol=0)
    images = torch.rand(2, 3, 56, 56, generator=torch.Generator().manual_seed(0))
    probabilities = classifier(images)
    classifier.network.blocks = torch.nn.Identity()
    assert not torch.allclose(classifier(images), probabilities)


def test_exported_classifier_states_score_and_starter_terms(classifier_directory, tmp_path):
    endosynth.export_model(classifier_directory, tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "this arm's models had a mean" in card
    assert "`starter:gi`, whose terms apply" in card


def test_report_knows_every_model_with_starter_weights():
    assert comparison_text.STARTER_WEIGHT_MODELS == STARTER_WEIGHT_MODELS


def test_weights_require_their_model(phantom):
    with pytest.raises(endosynth.InputError, match="`model` must include dinov2-middle"):
        check_comparison(phantom, 4, SETTINGS.model_copy(update={"model": "probe"}), 0)


def test_weights_exclude_shares():
    with pytest.raises(ValueError, match="either `shares` or `starter_weights`"):
        CompareSettings(starter_weights=True, shares=(10,))


def test_compare_rejects_weights_for_images_of_another_generator(phantom, unseen_phantom, tmp_path):
    with pytest.raises(endosynth.InputError, match="`starter_weights` needs images of starter:gi"):
        endosynth.compare(phantom.root, unseen_phantom.root, tmp_path, starter_weights=True)


def test_run_rejects_weights_for_generator_from_scratch(phantom, tmp_path):
    with pytest.raises(endosynth.InputError, match="`starter_weights` needs images of starter:gi"):
        endosynth.run(phantom.root, tmp_path, start_from="scratch", config={"compare": {"starter_weights": True}})
