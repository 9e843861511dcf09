"""The script that wrote unfinished/0.1.0.tar.xz. It runs only against the source of release 0.1.0:

    ENDOSYNTH_FLOAT32=1 PYTHONPATH=PATH_TO_0.1.0/src python tests/stored/add_unfinished_runs_0_1_0.py

The archive has two runs, each copied just after a training checkpoint was written: `training` during the generator's
training, and `comparison` during the comparison. `expected.json` has the results of the uninterrupted runs.
"""

import json
import lzma
import shutil
import tarfile
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from endosynth.learning import loop

import endosynth
from endosynth.data.phantom import write_phantom

XZ_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "lc": 0, "lp": 2}]  # tuned for float32 tensors
SHARED_PLAN = """
[images]
count = 6
[compare]
model = "probe"
task = "classification"
size = 56
views = 1
steps = 30
seeds = 2
reviews = 2
arms = ["real_strong", "real_plus_synthetic"]
"""
CASCADE_PLAN = """
[generator]
preset = "tiny"
scene = {steps = 60}
"""
PSEUDOSYNTHETIC_PLAN = """
[generator]
name = "pseudosynthetic"
size = 64
"""


def run_with_snapshot(name, generator_plan, checkpoint_name, snapshot_step):
    """Run a study, copy it to snapshots/NAME when the checkpoint is at `snapshot_step`, and return its results."""
    write_counts = Counter()
    original_replace = Path.replace
    snapshot = Path("snapshots", name)

    def replace_and_copy(source, target):
        original_replace(source, target)
        write_counts[target.name] += 1
        if target.name == checkpoint_name and write_counts[target.name] == snapshot_step:
            shutil.copytree(name, snapshot)

    Path("plan.toml").write_text(generator_plan + SHARED_PLAN)
    with patch.object(Path, "replace", replace_and_copy):
        result = endosynth.run("frames", name, config="plan.toml")
    # The feature caches are large, and a resumed run recomputes them.
    for cache in ("cache/features", "comparison/cache/tokens"):
        shutil.rmtree(snapshot / cache, ignore_errors=True)
    for page in snapshot.rglob("private.html"):  # large, and never read
        page.unlink()
    return result.model_dump(mode="json", include={"training", "arms", "losses"})


def main():
    archive_path = Path(__file__).resolve().parent / "unfinished" / "0.1.0.tar.xz"
    archive_path.parent.mkdir(exist_ok=True)
    loop.fit.__kwdefaults__["save_every_seconds"] = 0
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_phantom(Path("frames"), patients=14, frames=2, size=64, seed=0)
        expected = {
            "training": run_with_snapshot("training", CASCADE_PLAN, "scene.safetensors", snapshot_step=10),
            "comparison": run_with_snapshot(
                "comparison", PSEUDOSYNTHETIC_PLAN, "real_strong-1-checkpoint.safetensors", snapshot_step=10
            ),
        }
        Path("snapshots", "expected.json").write_text(json.dumps(expected))
        with lzma.open(archive_path, "xb", filters=XZ_FILTERS) as file, tarfile.open(fileobj=file, mode="w") as archive:
            archive.add("snapshots", arcname=".")


if __name__ == "__main__":
    main()
