import itertools
import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from endosynth import InputError
from endosynth.io.tensors import load_tensors, save_tensors
from endosynth.training.loop import TrainingTask, fit
from endosynth.training.muon import create_muon_optimizers
from endosynth.training.rng import seed_global_rng


class SimulatedCrash(Exception):
    pass


def make_training_task(crash_at_call=None, nan_at_call=None):
    """Return a small network that learns to double its input, with a critic that is trained alongside it."""
    with seed_global_rng(0):
        network = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 3, 1))
        critic = nn.Conv2d(3, 2, 3)
    for module in (network, critic):
        module.to(memory_format=torch.channels_last)
    call_counter = itertools.count(1)

    def compute_losses(rng):
        call_number = next(call_counter)
        if call_number == crash_at_call:
            raise SimulatedCrash
        inputs = torch.randn(4, 3, 6, 6, generator=rng)
        outputs = network(inputs).float()
        yield "critic", (critic(outputs.detach()).float() - 1).square().mean()
        loss = (outputs - 2 * inputs).square().mean() + 0.01 * critic(outputs).float().mean()
        yield "network", loss + math.nan if call_number == nan_at_call else loss

    optimizers = {
        "network": create_muon_optimizers(network, 0.03, 0.03),
        "critic": [torch.optim.AdamW(critic.parameters(), 0.01, fused=True)],
    }
    return TrainingTask(network, optimizers, compute_losses, auxiliary_modules=critic, ema_span=0.2)


def are_tensors_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def compute_squared_norm(network):
    return float(sum(parameter.square().sum() for parameter in network.parameters()))


def run_until_crash(checkpoint):
    """Leave `checkpoint` at step 10 of 20."""
    task = make_training_task(crash_at_call=11)
    with pytest.raises(SimulatedCrash):
        fit(task, 20, 0, checkpoint=checkpoint, score=compute_squared_norm, save_every_seconds=0)
    assert load_tensors(checkpoint)["step"] == 10


def check_resume_is_exact(checkpoint):
    reference_checkpoint = checkpoint.with_name("uninterrupted")
    expected = fit(make_training_task(), 20, 0, checkpoint=reference_checkpoint, score=compute_squared_norm)
    task = make_training_task(crash_at_call=11)  # crashes unless only the remaining ten steps are run
    assert fit(task, 20, 0, checkpoint=checkpoint, score=compute_squared_norm) == expected
    assert are_tensors_equal(load_tensors(checkpoint), load_tensors(reference_checkpoint))


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def test_fit_reduces_loss():
    curve = fit(make_training_task(), 100, seed=0).losses["network"]
    assert curve[-1][1] < curve[0][1] / 20


def test_fit_resumes_exactly_after_crash(checkpoint):
    run_until_crash(checkpoint)
    check_resume_is_exact(checkpoint)


def test_fit_resumes_exactly_from_version_1_checkpoint(checkpoint):
    run_until_crash(checkpoint)
    version_1_prefixes = {"ema_model": "averaged", "auxiliary_modules": "companions", "optimizer": "optimiser"}
    tensors = {}
    for name, tensor in load_tensors(checkpoint).items():
        prefix, dot, suffix = name.partition(".")
        tensors[version_1_prefixes.get(prefix, prefix) + dot + suffix] = tensor.clone()
    save_file(tensors | {"format_version": torch.tensor(1)}, checkpoint)
    check_resume_is_exact(checkpoint)


def test_fit_is_unaffected_by_checkpoints_and_previews(checkpoint):
    preview_steps = []

    def preview(network, step):
        preview_steps.append(step)
        network(torch.randn(1, 3, 6, 6))

    reference_task = make_training_task()
    fit(reference_task, 12, 0)
    task = make_training_task()
    fit(task, 12, 0, checkpoint=checkpoint, save_every_seconds=0, preview=preview, validation_count=6)
    assert preview_steps == [2, 4, 6, 8, 10, 12]
    assert are_tensors_equal(task.network.state_dict(), reference_task.network.state_dict())


def test_fit_depends_on_seed():
    tasks = [make_training_task(), make_training_task()]
    for seed, task in enumerate(tasks):
        fit(task, 12, seed)
    assert not are_tensors_equal(tasks[0].network.state_dict(), tasks[1].network.state_dict())


@pytest.mark.parametrize(("tolerance", "expected_validation"), [(0, 2), (0.25, 3)])
def test_fit_keeps_last_weights_within_tolerance_of_lowest_score(tolerance, expected_validation):
    scores = iter([3.0, 1.0, 1.2, 1.4])
    norms = []

    def score(network):
        norms.append(compute_squared_norm(network))
        return next(scores)

    task = make_training_task()
    history = fit(task, 20, 0, score=score, tolerance=tolerance)
    assert history.chosen_step == 5 * expected_validation
    assert compute_squared_norm(task.network.requires_grad_(False)) == norms[expected_validation - 1] != norms[3]


def test_fit_stops_on_nan_loss_and_keeps_last_valid_checkpoint(checkpoint):
    with pytest.raises(InputError, match="nan at step 5"):
        fit(make_training_task(nan_at_call=5), 20, 0, checkpoint=checkpoint, save_every_seconds=0)
    tensors = load_tensors(checkpoint)
    assert tensors["step"] == 4
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_fit_stops_on_nan_score():
    with pytest.raises(InputError, match="score became nan at step 1"):
        fit(make_training_task(), 4, 0, score=lambda network: math.nan)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda tensors: tensors | {"format_version": tensors["format_version"] + 1}, "format version 3.*Upgrade"),
        (lambda tensors: {"other": tensors["step"]}, "does not match"),
    ],
    ids=["newer_version", "other_network"],
)
def test_fit_rejects_incompatible_checkpoint_without_overwriting_it(checkpoint, modify, message):
    fit(make_training_task(), 2, 0, checkpoint=checkpoint)
    save_tensors(checkpoint, modify(load_tensors(checkpoint)))
    original_content = checkpoint.read_bytes()
    with pytest.raises(InputError, match=message):
        fit(make_training_task(), 4, 0, checkpoint=checkpoint)
    assert checkpoint.read_bytes() == original_content
