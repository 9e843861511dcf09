"""Every command that writes files, offline and with injected faults: it gives the right result or a clear error.

A kill is simulated by copying the output directory just before a file is renamed into it. study/test_resume.py sends
real signals.
"""

import errno
import io
import json
import os
import random
import shutil
import sys
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
from tiny_plans import write_tiny_plan

import endosynth
from endosynth.cli import main
from endosynth.data.dataset import write_png
from endosynth.io.output_directory import JOB_FILE, LOCK_FILE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("downloaded_models", "in_input_directory", "no_network"),
]

INTERRUPTED_STATUS = 130
BAD_INPUT_STATUS = 2


class CommandCase(NamedTuple):
    command: str
    other_option: str | None = None  # an option that makes it a different job
    input_directory: str | None = None  # an input whose contents identify the job


CASES = {
    "prepare": CommandCase("prepare real", "--seed 1", "real/images"),
    "train": CommandCase("train real --generator cascade:tiny", "--seed 1", "real/images"),
    "generate": CommandCase("generate run -n 4 --batch 2", "--seed 1", "run/model"),
    "annotate": CommandCase("annotate images --synthetic --segmenter run --no-refine", "--seed 1", "images"),
    "audit": CommandCase("audit images --real real --cache ../cache", "--seed 1", "images"),
    "compare": CommandCase("compare real --config compare.toml", "--seed 1", "real/images"),
    "predict": CommandCase("predict run images", "--fps 2", "images"),
    "export": CommandCase("export images --audit audit", "--format coco", "images"),
    "sweep": CommandCase("sweep run --real real -n 5 --guidance 2", "--guidance 3", "real/images"),
    "readers create": CommandCase(
        "readers create real --synthetic images --unseen --per-class 2", "--seed 1", "images"
    ),
    "readers analyze": CommandCase("readers analyze answers.csv"),
}
CASES_WITH_FIXED_INPUTS = [name for name, case in CASES.items() if case.other_option]


class CliResult(NamedTuple):
    status: int
    stderr: str


@dataclass
class RecordedCommand:
    """One uninterrupted execution of a command."""

    output: Path
    snapshots: list[Path] = field(default_factory=list)  # copies of `output`, taken before each file was written
    concurrent_result: CliResult | None = None  # of the same command, started while this one was running


def run_cli(command, output_directory):
    arguments = ["endosynth", *command.split(), "--out", str(output_directory)]
    stderr = io.StringIO()
    with patch.object(sys, "argv", arguments), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        main()
    return CliResult(exit_info.value.code, stderr.getvalue())


def assert_succeeded(result):
    assert result.status == 0, result.stderr


def assert_rejected(result, *expected_phrases):
    assert result.status == BAD_INPUT_STATUS, result.stderr
    for phrase in expected_phrases:
        assert str(phrase) in result.stderr


def read_files(directory, exclude=()):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name not in (LOCK_FILE, *exclude)]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@contextmanager
def assert_unchanged(directory):
    original_files = read_files(directory)
    yield
    assert read_files(directory) == original_files


def call_before_each_write(directory, callback):
    """Within the block, call `callback` with the index of each file that is about to be renamed into `directory`."""
    write_indices = count()
    original_replace = Path.replace

    def replace_with_callback(source, target):
        if target.is_relative_to(directory):
            callback(next(write_indices))
        return original_replace(source, target)

    return patch.object(Path, "replace", replace_with_callback)


def raise_on_write(directory, error, write_index):
    def raise_at_index(index):
        if index == write_index:
            raise error

    return call_before_each_write(directory, raise_at_index)


@contextmanager
def simulate_read_only(directory):
    """Permission bits would not stop a test that runs as root."""

    def guard_function(function):
        def call_unless_inside(path, *arguments, **options):
            if Path(path).is_relative_to(directory):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return function(path, *arguments, **options)

        return call_unless_inside

    with patch.object(os, "mkdir", guard_function(os.mkdir)), patch.object(os, "open", guard_function(os.open)):
        yield


@contextmanager
def replace_content(path, content):
    original_content = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original_content)


def update_json(path, **changes):
    return replace_content(path, json.dumps(json.loads(path.read_bytes()) | changes).encode())


def modify_input(directory):
    if (directory / "model.json").exists():
        return update_json(directory / "model.json", seed=7)
    images = sorted(directory.glob("*.png"))
    return replace_content(images[0], images[1].read_bytes())


@pytest.fixture(scope="module")
def inputs(finished_run, phantom, unseen_phantom, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fault_injection") / "inputs"
    shutil.copytree(finished_run, directory / "run")
    phantom.select(phantom.table[::2].groupby("split").head(5).index).copy_to(directory / "real")
    for index in range(3):
        write_png(directory / "images" / f"{index}.png", unseen_phantom.read_image(index))
    write_tiny_plan(directory / "compare.toml", compare={"seeds": 2, "arms": ["real_strong"]})
    ground_truth = ["real", "synthetic", "real", "synthetic"]
    answers = [f"{reader},{image},{truth},real" for reader in "ab" for image, truth in enumerate(ground_truth)]
    (directory / "answers.csv").write_text("\n".join(["reader,image,truth,answer", *answers]))
    endosynth.audit(directory / "images", directory / "real", directory / "audit", cache=directory.parent / "cache")
    return directory


@pytest.fixture
def in_input_directory(inputs, monkeypatch):
    monkeypatch.chdir(inputs)


@pytest.fixture(scope="module")
def record_command(tmp_path_factory):
    """Return a function that runs a case's command on first use, and so within a test's offline environment."""
    recordings = {}

    def get_recording(name):
        if name in recordings:
            return recordings[name]
        command = CASES[name].command
        recording = RecordedCommand(tmp_path_factory.mktemp("recorded") / "output")

        def take_snapshot(index):
            recording.snapshots.append(shutil.copytree(recording.output, recording.output.with_name(f"killed-{index}")))
            if index == 2:
                recording.concurrent_result = run_cli(command, recording.output)

        with call_before_each_write(recording.output, take_snapshot):
            assert_succeeded(run_cli(command, recording.output))
        recordings[name] = recording
        return recording

    return get_recording


@pytest.fixture
def run_copy(finished_run, tmp_path):
    """A moved run that still has to write its report."""
    directory = shutil.copytree(finished_run, tmp_path / "moved")
    for name in ("report.html", "results.json"):
        (directory / name).unlink()
    return directory


@pytest.mark.parametrize("name", CASES)
def test_command_rejects_concurrent_writer(record_command, name):
    recording = record_command(name)
    assert_rejected(recording.concurrent_result, "Another endosynth command", recording.output)


@pytest.mark.parametrize("name", CASES)
def test_command_resumes_after_kill_interrupt_and_full_disk(record_command, name):
    recording = record_command(name)
    command = CASES[name].command
    output = random.Random(name).choice(recording.snapshots[2:-2] or recording.snapshots[2:])

    with raise_on_write(output, KeyboardInterrupt(), write_index=0):
        result = run_cli(command, output)
    assert result.status == INTERRUPTED_STATUS
    assert "same command again" in result.stderr

    with raise_on_write(output, OSError(errno.ENOSPC, "full"), write_index=1):
        assert_rejected(run_cli(command, output), output, "No space left", "Free some disk space")

    assert_succeeded(run_cli(command, output))
    assert read_files(output, exclude=["secrets.json"]) == read_files(recording.output, exclude=["secrets.json"])


@pytest.mark.parametrize("name", CASES)
def test_command_stores_no_absolute_paths(record_command, tmp_path, name):
    files = read_files(record_command(name).output)
    assert not [path for path, content in files.items() if str(tmp_path.parent).encode() in content]


@pytest.mark.parametrize("name", CASES_WITH_FIXED_INPUTS)
def test_command_rejects_changed_option(record_command, name):
    output = record_command(name).output
    with assert_unchanged(output):
        assert_rejected(run_cli(f"{CASES[name].command} {CASES[name].other_option}", output), "new directory")


@pytest.mark.parametrize("name", CASES_WITH_FIXED_INPUTS)
def test_command_rejects_changed_input(record_command, inputs, name):
    output = record_command(name).output
    with assert_unchanged(output), modify_input(inputs / CASES[name].input_directory):
        assert_rejected(run_cli(CASES[name].command, output), "changed since" if name == "export" else "new directory")


@pytest.mark.parametrize("name", CASES)
def test_command_rejects_newer_job_file(record_command, name):
    output = record_command(name).output
    with assert_unchanged(output), update_json(output / JOB_FILE, format_version=99):
        assert_rejected(run_cli(CASES[name].command, output), "format version 99", "Upgrade")


@pytest.mark.parametrize("name", CASES)
def test_command_reports_read_only_directory(record_command, name):
    output = record_command(name).output
    with assert_unchanged(output), simulate_read_only(output):
        assert_rejected(run_cli(CASES[name].command, output), output, "Read-only file system", "writable directory")


@pytest.mark.parametrize("name", CASES)
def test_command_rejects_directory_without_job_file(record_command, tmp_path, name):
    output = shutil.copytree(record_command(name).output, tmp_path / "output")
    (output / JOB_FILE).unlink()
    with assert_unchanged(output):
        assert_rejected(run_cli(CASES[name].command, output), output, "other files")


@pytest.mark.parametrize(
    ("name", "record_file"),
    [
        ("prepare", "prepare.json"),
        ("prepare", "dataset.json"),
        ("predict", "predictions.json"),
        ("export", "manifest.json"),
        ("readers create", "study.json"),
        ("readers analyze", "results.json"),
    ],
)
def test_command_does_not_overwrite_newer_result(record_command, name, record_file):
    output = record_command(name).output
    with update_json(output / record_file, format_version=99), assert_unchanged(output):
        assert_rejected(run_cli(CASES[name].command, output), record_file, "Upgrade")


def test_moved_run_resumes_from_prepared_data_after_faults(run_copy, finished_run):
    command = f"run {run_copy / 'data'}"

    def start_concurrent_run_and_interrupt(_):
        assert_rejected(run_cli(command, run_copy), "Another endosynth command")
        raise KeyboardInterrupt

    with call_before_each_write(run_copy, start_concurrent_run_and_interrupt):
        assert run_cli(command, run_copy).status == INTERRUPTED_STATUS
    with raise_on_write(run_copy, OSError(errno.ENOSPC, "full"), write_index=0):
        assert_rejected(run_cli(command, run_copy), run_copy, "No space left")
    with simulate_read_only(run_copy):
        assert_rejected(run_cli(command, run_copy), run_copy, "Read-only file system")

    assert_succeeded(run_cli(command, run_copy))
    assert read_files(run_copy) == read_files(finished_run)


def test_run_rejects_different_data(run_copy):
    with assert_unchanged(run_copy):
        assert_rejected(run_cli("run real", run_copy), "differences: data")


def test_run_rejects_directory_with_other_files():
    assert_rejected(run_cli("run run/data", "images"), "other files")


@pytest.mark.parametrize(
    "record_file", ["data/dataset.json", "model/model.json", "audit/audit.json", "comparison/results.json"]
)
def test_run_rejects_newer_stage_result(run_copy, record_file):
    with assert_unchanged(run_copy), update_json(run_copy / record_file, format_version=99):
        assert_rejected(run_cli(f"run {run_copy / 'data'}", run_copy), run_copy / record_file, "format version 99")


def test_commands_reject_unfinished_dataset_as_input(tmp_path):
    unfinished = tmp_path / "unfinished"
    with raise_on_write(unfinished, KeyboardInterrupt(), write_index=8):
        run_cli("prepare real", unfinished)
    assert any((unfinished / "images").iterdir())
    for command in (f"train {unfinished}", f"predict run {unfinished}", f"audit {unfinished} --real real"):
        assert_rejected(run_cli(command, tmp_path / "output"), unfinished, "has not finished")


def test_rejected_audit_leaves_no_converted_images(inputs, tmp_path):
    output = shutil.copytree(inputs / "run" / "audit", tmp_path / "audit")
    with assert_unchanged(output):
        assert_rejected(run_cli("audit images --real run/data", output), "differences: images")


def test_log_file_in_input_directory_does_not_prevent_resume(inputs, tmp_path):
    images = shutil.copytree(inputs / "images", tmp_path / "images")
    for log_name in ("slurm-1.out", "slurm-2.out"):
        (images / log_name).write_text("Predicting")
        assert_succeeded(run_cli(f"predict run {images}", tmp_path / "output"))
