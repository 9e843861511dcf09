"""Training and sampling on a real CUDA device."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from endosynth.device_selection import use_device
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.generation.generate import generate
from endosynth.generators.registry import GENERATOR_SPECS, build_generator, parse_generator_settings
from endosynth.schema import deep_merge
from endosynth.study.train import train_generator
from endosynth.training.device import Device, get_device
from endosynth.training.rng import create_rng
from endosynth.training.step import StepRunner

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture
def train_cascade(phantom, get_tiny_settings, no_validation, tmp_path_factory):
    """Return (generator, training tensors, history). The steps cover every variant that is captured as a graph."""
    conditioning = ConditioningSpec(
        classes=phantom.info.classes, mask_classes=phantom.info.mask_classes, text_conditioned=False
    )
    data = TrainingTensors.from_dataset(phantom.split("val"), 64, conditioning)

    def train_with_settings(checkpoint_directory=None):
        overrides = {"noise": "counter", "scene": {"steps": 60}, "renderer": {"steps": 20}}
        settings = parse_generator_settings(deep_merge(get_tiny_settings("cascade"), overrides))
        generator = build_generator(settings, conditioning, seed=0)
        checkpoint_directory = checkpoint_directory or tmp_path_factory.mktemp("checkpoints")
        history = generator.fit(data, data, checkpoint_directory, 0, no_validation)
        return generator.eval(), data, history

    return train_with_settings


def sample_images(generator, data, indices):
    conditions = data.sample_conditions(torch.tensor(indices), create_rng(0))
    return generator.sample(conditions, [create_rng(index) for index in indices]).float()


def assert_similar_losses(actual, expected, tolerance):
    for stage, history in expected.items():
        for name, curve in history.losses.items():
            torch.testing.assert_close(
                torch.tensor(actual[stage].losses[name]), torch.tensor(curve), rtol=tolerance, atol=0
            )


@pytest.mark.parametrize("name", GENERATOR_SPECS)
def test_generator_trains_and_samples_on_gpu(name, phantom, get_tiny_settings, tmp_path):
    dataset = phantom.select(phantom.table.groupby(["split", "label"]).cumcount() < 6)
    settings = parse_generator_settings(get_tiny_settings(name) | {"noise": "counter"})
    train_generator(dataset, settings, 0, tmp_path / "model")
    generate(tmp_path / "model", 2, tmp_path / "synthetic")
    assert len(list((tmp_path / "synthetic" / "images").rglob("*.png"))) == 2


def test_cascade_sample_is_independent_of_batch_and_device(train_cascade):
    generator, data, _ = train_cascade()
    batch = sample_images(generator, data, [0, 1, 2])
    difference_between_images = (batch[0] - batch[2]).abs().mean()
    assert (sample_images(generator, data, [2])[0] - batch[2]).abs().mean() < difference_between_images / 10
    with use_device("cpu"):
        cpu_image = sample_images(generator.cpu(), data, [2])[0]
    assert (cpu_image - batch[2]).abs().mean() < difference_between_images / 10


def test_cascade_step_never_synchronizes_with_host(train_cascade):
    run_step = StepRunner.run_step

    def run_checked_step(runner, step, steps, seed):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")  # the first step uploads constants
        try:
            return run_step(runner, step, steps, seed)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with patch.object(StepRunner, "run_step", run_checked_step):
        train_cascade()


def test_cascade_trains_in_float16(train_cascade, monkeypatch):
    _, _, expected = train_cascade()
    float16_device = replace(get_device(), bfloat16=False, float16=True)
    monkeypatch.setattr("endosynth.training.step.get_device", lambda: float16_device)
    monkeypatch.setattr(Device, "autocast", lambda _: torch.autocast("cuda", torch.float16))
    assert_similar_losses(train_cascade()[2], expected, tolerance=0.2)


def test_cascade_trains_from_host_memory_when_data_exceeds_gpu(train_cascade, monkeypatch):
    monkeypatch.setattr("endosynth.training.batch_loader._MAX_RESIDENT_FRACTION", 0)
    _, _, history = train_cascade()
    assert history["renderer"].steps == 20


def test_cuda_graphs_reproduce_eager_losses(train_cascade, monkeypatch):
    monkeypatch.setenv("ENDOSYNTH_CUDA_GRAPHS", "0")
    _, _, expected = train_cascade()
    monkeypatch.setenv("ENDOSYNTH_CUDA_GRAPHS", "1")
    graph_class = torch.cuda.CUDAGraph
    with patch.object(graph_class, "replay", autospec=True, side_effect=graph_class.replay) as replay:
        _, _, actual = train_cascade()
    assert replay.call_count == 60 + 20 - 4 * 3  # each stage has two variants, with three warm-up steps each
    assert_similar_losses(actual, expected, tolerance=0.1)
