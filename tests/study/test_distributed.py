"""Two local processes under `accelerate launch` give the same results as one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from tiny_plans import write_tiny_plan

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.generators.saved_model import read_model_card
from endosynth.io.tensors import load_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32")]

WORKER_SCRIPT = Path(__file__).with_name("distributed_worker.py")
GENERATORS = ("polyp-ddpm", "cascade")
BATCH_SIZE = 6
STUDY_PLAN = {
    "generator": {"name": "pseudosynthetic", "size": 64},
    "images": {"count": 6},
    "compare": {"steps": 4, "seeds": 2},
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def output_directory(phantom, few_frames, get_tiny_settings, tmp_path_factory):
    """The outputs of the worker script, run in two processes."""
    directory = tmp_path_factory.mktemp("distributed")
    for name in GENERATORS:
        settings = get_tiny_settings(name)
        stages = {
            key: value | {"batch": BATCH_SIZE}
            for key, value in settings.items()
            if isinstance(value, dict) and "steps" in value
        }
        (directory / f"{name}.toml").write_text(tomli_w.dumps({"generator": settings | stages}))
    few_frames.copy_to(directory / "few_frames")
    write_tiny_plan(directory / "study.toml", **STUDY_PLAN)

    launcher = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {find_free_port()}"
    command = [sys.executable, *launcher.split(), WORKER_SCRIPT, phantom.root, directory, *GENERATORS]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "ENDOSYNTH_FLOAT32": "1"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    return directory


@pytest.fixture(scope="module")
def worker_logs(output_directory):
    return [json.loads((output_directory / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_training_splits_each_batch_between_processes(worker_logs):
    assert all(min(log["batch_sizes"]) == BATCH_SIZE // 2 for log in worker_logs)


@pytest.mark.parametrize("name", GENERATORS)
def test_training_matches_single_process(output_directory, name, phantom, tmp_path):
    expected = endosynth.train(phantom.root, tmp_path, config=output_directory / f"{name}.toml")
    for stage, history in read_model_card(output_directory / name).history.items():
        for loss_name, curve in history.losses.items():
            assert np.allclose(curve, expected.history[stage].losses[loss_name], rtol=1e-3), (stage, loss_name)
    expected_weights = load_tensors(tmp_path / "weights.safetensors")
    weights = load_tensors(output_directory / name / "weights.safetensors")
    differences = [(tensor.double() - weights[key].double()).flatten() for key, tensor in expected_weights.items()]
    assert torch.cat(differences).abs().max() < 1e-4


def test_slow_preview_in_main_process_causes_no_timeout(worker_logs):
    assert worker_logs[0]["preview_count"] > 0
    assert worker_logs[1]["preview_count"] == 0


def test_generate_writes_each_image_in_exactly_one_process(worker_logs):
    assert all(log["image_names"] for log in worker_logs)
    image_names = worker_logs[0]["image_names"] + worker_logs[1]["image_names"]
    assert sorted(image_names) == [f"{index:06d}.png" for index in range(11)]


def test_generate_matches_single_process(output_directory, tmp_path):
    endosynth.generate(output_directory / GENERATORS[0], 11, tmp_path, batch=2)
    images = Dataset.open(output_directory / "generated")
    expected = Dataset.open(tmp_path)
    assert images.table.equals(expected.table)
    for index in range(11):
        assert np.abs(images.read_image(index).astype(int) - expected.read_image(index)).max() <= 2


def test_run_distributes_comparison_jobs(worker_logs):
    assert [log["training_run_count"] for log in worker_logs] == [2, 2]


def test_run_matches_single_process(output_directory, tmp_path):
    run = output_directory / "run"
    expected = endosynth.compare(
        run / "data", run / "synthetic", tmp_path, audit=run / "audit", config=output_directory / "study.toml"
    )
    assert json.loads((run / "results.json").read_text())["arms"] == expected.model_dump()["arms"]
    assert (run / "report.html").exists()


def test_shared_memory_maps_are_deleted(output_directory):
    assert not list(output_directory.rglob(".memory-maps"))
