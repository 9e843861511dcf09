"""Archive the files that this release writes, for later releases to test against: python tests/stored/add_release.py

It creates VERSION.tar.xz in this directory, with a tiny run on the phantom (including its datasets and models) and a
reader study with simulated readers. Never change or remove an archive after its version is released.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from fastapi.testclient import TestClient

import endosynth
from endosynth.data.phantom import write_phantom
from endosynth.io.records import read_record
from endosynth.readers.design import SECRETS_FILE, Secrets
from endosynth.readers.server.app import open_application

PLAN = """
[generator]
preset = "tiny"
scene = {steps = 120}
renderer = {steps = 20}
[images]
count = 12
[compare]
model = "probe"
size = 56
views = 1
steps = 30
seeds = 2
reviews = 1
arms = ["real_strong", "real_plus_synthetic"]
"""


def simulate_reader(client, invitation_path, screen_count=None):
    """Join the study and answer `screen_count` screens, or all of them. Return the reader's link."""
    profile = {"consent": True, "role": "Other", "experience": "Under 5 years"}
    link = "/read/" + client.post(invitation_path, json=profile).json()["token"]
    if screen_count is None:
        screen_count = client.get(f"{link}/state").json()["screens"]
    for screen in range(screen_count):
        answer = {
            "screen": screen,
            "answers": ["real" if screen % 3 else "synthetic"],
            "confidence": 1 + screen % 5,
            "note": "=wächsern",
        }
        client.post(f"{link}/answer", json=answer).raise_for_status()
    return link


def write_reader_study(directory):
    endosynth.readers.create("run", directory, per_class=3, confidence=True, notes=True, use_test=True)
    invitation_path = read_record(directory / SECRETS_FILE, Secrets).invitation_path
    with open_application(directory) as app, TestClient(app) as client:
        simulate_reader(client, invitation_path)
        unfinished_link = simulate_reader(client, invitation_path, screen_count=2)
    result = endosynth.readers.analyze(directory, include_unfinished=True)
    Path("expected.json").write_text(json.dumps({"unfinished_link": unfinished_link, "confusion": result.confusion}))


def write_release_files():
    write_phantom(Path("frames"), patients=20, frames=2, size=64, seed=0)
    Path("plan.toml").write_text(PLAN)
    endosynth.run("frames", "run", config="plan.toml")
    shutil.rmtree("frames")
    endosynth.predict("run", "run/synthetic/images", "predictions")
    write_reader_study(Path("readers"))


def main():
    archive_path = Path(__file__).resolve().with_name(f"{endosynth.__version__}.tar.xz")
    if archive_path.exists():
        raise SystemExit(f"{archive_path} exists. Raise the version in src/endosynth/__init__.py first.")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_release_files()
        shutil.make_archive(str(archive_path).removesuffix(".tar.xz"), "xztar")


if __name__ == "__main__":
    main()
