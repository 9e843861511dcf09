import json
import signal
import subprocess
import sys
import tempfile

import pytest

from endosynth import InputError
from endosynth.io.atomic import write_file
from endosynth.io.output_directory import (
    INPUTS_FILE,
    JOB_FILE,
    create_temporary_directory,
    lock_output_directory,
    record_inputs,
)
from endosynth.migration.keys import rename_keys

KILLED_PROCESS_SCRIPT = """
import os, signal
from endosynth.io.atomic import write_file
from endosynth.io.output_directory import create_temporary_directory
with create_temporary_directory() as directory:
    write_file(directory / "killed.png", "")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run_job(directory, job, migrate_v1=None):
    with lock_output_directory(directory, "run", job, migrate_v1=migrate_v1):
        write_file(directory / "result", "x")


def migrate_job(job):
    return rename_keys(job, {"most": "max_count"})


def test_lock_output_directory_rejects_other_files_without_modifying_them(tmp_path):
    (tmp_path / "thesis.docx").write_text("user data")
    with pytest.raises(InputError, match="other files"):
        run_job(tmp_path, {})
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.docx"]


def test_lock_output_directory_accepts_only_same_job(tmp_path):
    run_job(tmp_path, {"seed": 1, "sizes": (1, 2)})
    run_job(tmp_path, {"seed": 1, "sizes": (1, 2)})
    with pytest.raises(InputError, match=r"differences: seed\)"):
        run_job(tmp_path, {"seed": 2, "sizes": (1, 2)})


def test_lock_output_directory_migrates_version_1_job(tmp_path):
    write_file(tmp_path / JOB_FILE, json.dumps({"format_version": 1, "command": "run", "most": 3}))
    write_file(tmp_path / "result", "x")
    run_job(tmp_path, {"max_count": 3}, migrate_job)
    with pytest.raises(InputError, match=r"differences: max_count\)"):
        run_job(tmp_path, {"max_count": 4}, migrate_job)


def test_lock_output_directory_rejects_concurrent_command(tmp_path):
    with lock_output_directory(tmp_path, "run", {}), pytest.raises(InputError, match="Another"):
        run_job(tmp_path, {})


def test_lock_output_directory_is_released_by_job_without_output(tmp_path):
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "lost+found").mkdir()
    for seed in (1, 2):
        with pytest.raises(InputError, match="bad data"), lock_output_directory(tmp_path, "run", {"seed": seed}):
            raise InputError("bad data")
    (tmp_path / "report.html").write_text("user data")
    with pytest.raises(InputError, match="other files"):
        run_job(tmp_path, {"seed": 2})


def test_lock_output_directory_counts_symlink_as_content(tmp_path):
    write_file(tmp_path / "user_images" / "a.png", "")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "images").symlink_to(tmp_path / "user_images")
    with pytest.raises(InputError, match="other files"):
        run_job(tmp_path / "out", {})


def test_lock_output_directory_rejects_file_as_parent(tmp_path):
    write_file(tmp_path / "a.png", "")
    with pytest.raises(InputError, match=r"a\.png is a file"):
        run_job(tmp_path / "a.png" / "out", {})


def test_record_inputs_rejects_newer_version(tmp_path):
    write_file(tmp_path / INPUTS_FILE, '{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        record_inputs(tmp_path, {})


@pytest.mark.slow
def test_temporary_directory_removes_only_stale_directories(tmp_path, monkeypatch):
    def list_images():
        return {path.stem for path in tmp_path.rglob("*.png")}

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write_file(tmp_path / "endosynth-thesis" / "unrelated.png", "")
    with create_temporary_directory() as active_directory:
        write_file(active_directory / "active.png", "")
        assert subprocess.run([sys.executable, "-c", KILLED_PROCESS_SCRIPT]).returncode == -signal.SIGKILL
        assert list_images() == {"killed", "active", "unrelated"}
        with create_temporary_directory():
            assert list_images() == {"active", "unrelated"}
    assert [path.name for path in tmp_path.iterdir()] == ["endosynth-thesis"]
