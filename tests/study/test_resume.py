"""A run that is killed once in every stage ends with the same result as an uninterrupted one."""

import json
import subprocess
import sys

import pytest

# Runs the command line, with frequent checkpoints, once per kill point and then once to completion. Each attempt is a
# fork, so that the libraries load only once. It sends itself SIGKILL just before the nth atomic rename to a matching
# path: the temporary file is on disk, but the work that it records is lost.
KILL_AND_RESUME_SCRIPT = """
import json, os, pathlib, signal, sys
import endosynth.study.run, matplotlib.figure, scipy.stats, sklearn.manifold, timm, torch._dynamo, torchvision
from transformers import AutoModel, AutoTokenizer, BertModel
from endosynth.cli import main
from endosynth.training import loop
from feature_memo import install_feature_memo

install_feature_memo()
loop.fit.__kwdefaults__["save_every_seconds"] = 0.05
original_replace = pathlib.Path.replace

def replace_or_kill(source, target):
    global remaining_writes
    if pathlib.Path(target).match(pattern):
        remaining_writes -= 1
    if remaining_writes == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_replace(source, target)

for pattern, remaining_writes in json.loads(sys.argv.pop(1)).items():
    if os.fork() == 0:
        pathlib.Path.replace = replace_or_kill
        main()
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL, pattern
main()
"""

# A path pattern, and the write to it at which the process is killed.
KILL_POINTS = {
    "data/images/*": 30,
    "study.toml": 1,
    "checkpoints/scene.safetensors": 5,
    "checkpoints/renderer.safetensors": 3,
    "synthetic/images/*": 20,
    "audit/images.csv": 1,
    "comparison/jobs/*/*/*.json": 5,
    "run/report.html": 1,
}


@pytest.mark.slow
def test_run_killed_in_every_stage_resumes_to_identical_result(finished_run, phantom, tiny_plan, tmp_path):
    run = tmp_path / "run"
    arguments = ["run", str(phantom.root), "--out", str(run), "--config", str(tiny_plan), "--json"]
    command = [sys.executable, "-c", KILL_AND_RESUME_SCRIPT, json.dumps(KILL_POINTS), *arguments]
    process = subprocess.run(command, capture_output=True)

    assert process.returncode == 0, process.stderr.decode()
    assert process.stdout == (finished_run / "results.json").read_bytes()
    for name in ("results.json", "model/weights.safetensors", "audit/images.csv", "report.html", "private.html"):
        assert (run / name).read_bytes() == (finished_run / name).read_bytes(), name
    assert not list(run.rglob("*.partial"))
