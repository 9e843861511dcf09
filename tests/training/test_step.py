import math

import pytest
import torch
from torch import nn

from endosynth import InputError
from endosynth.training.batch_loader import BatchLoader
from endosynth.training.device import Device
from endosynth.training.distributed import get_rank_slice
from endosynth.training.loop import TrainingTask, fit
from endosynth.training.muon import Muon
from endosynth.training.rng import create_rng, seed_global_rng
from endosynth.training.step import StepRunner, accumulate_gradients

pytestmark = pytest.mark.usefixtures("float32")


def create_task(get_loss_factor=lambda: 1.0):
    """Return a task, and a list that collects the batch size of each forward pass."""
    with seed_global_rng(0):
        network = nn.Conv2d(16, 16, 1)
    batch_sizes = []

    def compute_losses(rng):
        inputs = torch.randn(8, 16, 2, 2, generator=rng)[get_rank_slice(8)]
        batch_sizes.append(len(inputs))
        yield "loss", (network(inputs).float() - inputs).square().mean() * get_loss_factor()

    optimizers = [Muon([network.weight], 0.02, 0.9, 0.1), torch.optim.SGD([network.bias], 1.0)]
    return TrainingTask(network, {"loss": optimizers}, compute_losses, max_gradient_norm=0.3), batch_sizes


def get_weights(task):
    return nn.utils.parameters_to_vector(task.network.parameters()).detach()


@pytest.fixture
def enable_loss_scaling(monkeypatch):
    device = Device(torch.device("cpu"), bfloat16=False, float16=True)
    return lambda: monkeypatch.setattr("endosynth.training.step.get_device", lambda: device)


def test_accumulate_gradients_matches_whole_batch():
    expected_task, _ = create_task()
    expected = fit(expected_task, 5, seed=0)
    task, batch_sizes = create_task()
    with accumulate_gradients(4):
        history = fit(task, 5, seed=0)
    assert batch_sizes == [2] * 20
    torch.testing.assert_close(history.losses["loss"], expected.losses["loss"], atol=1e-5, rtol=0)
    torch.testing.assert_close(get_weights(task), get_weights(expected_task))


def test_loss_scaling_matches_float32(enable_loss_scaling):
    expected_task, _ = create_task()
    fit(expected_task, 5, seed=0)
    enable_loss_scaling()
    task, _ = create_task()
    fit(task, 5, seed=0)
    torch.testing.assert_close(get_weights(task), get_weights(expected_task), atol=1e-3, rtol=0)


def test_loss_scaling_skips_step_that_overflows(enable_loss_scaling):
    enable_loss_scaling()
    task, _ = create_task(iter([1e9, 1.0]).__next__)
    initial_weights = get_weights(task)
    runner = StepRunner(task)
    runner.run_step(1, 4, seed=0)
    assert torch.equal(get_weights(task), initial_weights)
    runner.run_step(2, 4, seed=0)
    assert 0 < (get_weights(task) - initial_weights).abs().max() < 1


def test_fit_reports_first_nan_step_when_losses_are_read_at_intervals(monkeypatch):
    monkeypatch.setattr("endosynth.training.loop.get_device", lambda: Device(torch.device("meta"), bfloat16=False))
    task, batch_sizes = create_task(lambda: math.nan if len(batch_sizes) == 3 else 1.0)
    with pytest.raises(InputError, match="nan at step 3,"):
        fit(task, 1000, seed=0)
    assert len(batch_sizes) == 50


def test_muon_batch_matches_separate_updates():
    initial_weights = torch.randn(3, 16, 32, 3, 3, generator=create_rng(0))
    gradients = torch.randn(initial_weights.shape, generator=create_rng(1)) * torch.tensor([1, 9, 0.1]).view(
        3, 1, 1, 1, 1
    )

    def update_weights(indices):
        parameters = [nn.Parameter(initial_weights[index].clone()) for index in indices]
        for parameter, index in zip(parameters, indices, strict=True):
            parameter.grad = gradients[index]
        Muon(parameters, 0.1, 0.9, 0.02).step()
        return parameters

    torch.testing.assert_close(update_weights([0, 1, 2]), [update_weights([index])[0] for index in range(3)])


def test_batch_loader_prefetches_rows_of_later_batch(monkeypatch):
    prefetched = []
    monkeypatch.setattr("endosynth.training.batch_loader.prefetch_rows", lambda _, rows: prefetched.extend(rows))
    loader = BatchLoader([torch.arange(100)], batch_size=6)
    loader.prefetch(create_rng(0))
    _, (rows,) = loader.sample_batch(create_rng(0))
    assert rows.tolist() == prefetched
