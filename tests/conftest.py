"""Fixtures and markers that all test packages share. Package imports are local, so that collection stays fast."""

import os
import socket
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

SUPPORT_DIRECTORY = Path(__file__).with_name("support")
SLOW_FIXTURES = {"finished_run", "downloaded_models"}

FINISHED_RUN_PLAN = {
    "credit": {"source": "A rendered <colon>"},
    "generator": {
        "size": 64,
        "scene": {"steps": 150, "batch": 16, "widths": [32, 32, 48], "sampling_steps": 6},
        "renderer": {"steps": 12, "batch": 4, "widths": [32, 32, 32]},
    },
    "images": {"count": 36},
    "compare": {
        "steps": 10,
        "seeds": 3,
        "reviews": 2,
        "arms": ["real_light", "real_strong", "real_plus_synthetic", "synthetic_only"],
    },
}


@pytest.hookimpl(tryfirst=True)  # before -m deselects tests
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)
    # Files without slow tests run last, so that the workers finish at about the same time.
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device is available")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all workers of this session share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def memoize_dinov2(shared_directory):
    from feature_memo import DIRECTORY_VARIABLE, install_feature_memo

    directory = shared_directory / "dinov2"
    directory.mkdir(exist_ok=True)
    install_feature_memo()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(DIRECTORY_VARIABLE, str(directory))
        monkeypatch.setenv("PYTHONPATH", str(SUPPORT_DIRECTORY), prepend=os.pathsep)  # for subprocesses
        yield


@pytest.fixture(scope="session", autouse=True)
def use_standard_pdf_fonts():
    """Do not embed fonts in the charts' PDF files, which takes a third of the time of a report."""
    with patch.dict("endosynth.report.charts.style._STYLE", {"pdf.use14corefonts": True}):
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of public datasets. Set ENDOSYNTH_TEST_DATA to override its location."""
    default_directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    directory = Path(os.environ.get("ENDOSYNTH_TEST_DATA", default_directory))
    if not directory.is_dir():
        pytest.skip(f"the public datasets are not at {directory}")
    return directory


@pytest.fixture(scope="session")
def phantom(tmp_path_factory):
    """A small prepared dataset with masks, labels and prompts. Tests must not modify it."""
    from endosynth.data.phantom import write_phantom

    return write_phantom(tmp_path_factory.mktemp("phantom") / "data", patients=30, frames=4, size=96, seed=0)


@pytest.fixture(scope="session")
def unseen_phantom(tmp_path_factory):
    """Phantom patients who are not in `phantom`, with one frame each."""
    from endosynth.data.phantom import write_phantom

    return write_phantom(tmp_path_factory.mktemp("unseen") / "data", patients=90, frames=1, size=96, seed=1)


@pytest.fixture(scope="session")
def write_dataset():
    """A function that writes (image, mask, metadata row) samples as a dataset with the `info` of `like`.

    With `masks=False`, it writes a classification dataset.
    """
    from endosynth.data.dataset import Dataset, write_png

    def write_samples(directory, like, samples, *, masks=True):
        rows = []
        for index, (image, mask, row) in enumerate(samples):
            name = f"{index:04d}.png"
            file_names = {"file_name": f"images/{name}", "mask_file_name": f"masks/{name}" if masks else ""}
            write_png(directory / file_names["file_name"], image.copy())
            if masks:
                write_png(directory / file_names["mask_file_name"], mask.copy())
            defaults = {"group": name, "split": "train", "origin": "synthetic"}
            rows.append(defaults | row | file_names)
        info = like.info if masks else like.info.model_copy(update={"mask_classes": ()})
        return Dataset.create(directory, info, rows)

    return write_samples


@pytest.fixture(scope="session")
def copy_dataset():
    """A function (subset, directory) that writes a subset of a dataset to disk and opens the copy."""
    from endosynth.data.dataset import Dataset

    return Dataset.copy_to


@pytest.fixture(scope="session")
def tiny_plan(tmp_path_factory):
    """The path of a configuration file for a run that takes seconds."""
    from tiny_plans import write_tiny_plan

    return write_tiny_plan(tmp_path_factory.mktemp("plan") / "tiny.toml", **FINISHED_RUN_PLAN)


@pytest.fixture(scope="session")
def finished_run(phantom, tiny_plan, shared_directory):
    """The output directory of a finished run on the phantom. Tests must not modify it."""
    import endosynth

    output_directory = shared_directory / "study" / "run"
    with FileLock(shared_directory / "study.lock"):
        if not (output_directory / "report.html").exists():
            endosynth.run(phantom.root, output_directory, config=tiny_plan)
    return output_directory


@pytest.fixture(scope="session")
def get_tiny_settings():
    """A function from a generator's name to the settings dictionary of its "tiny" preset."""
    from endosynth.generators.registry import apply_preset

    return lambda name: apply_preset({"name": name, "preset": "tiny"})


@pytest.fixture(scope="session")
def downloaded_models():
    """The result of `endosynth.download()`, which caches the default pretrained models."""
    import endosynth

    return endosynth.download()


@pytest.fixture
def float32(monkeypatch):
    """Disable bfloat16 autocast, for tests whose tolerance is tighter than its rounding error."""
    from endosynth.training.device import get_device

    monkeypatch.setenv("ENDOSYNTH_FLOAT32", "1")
    get_device.cache_clear()
    yield
    get_device.cache_clear()


@pytest.fixture
def no_network(monkeypatch):
    """Make every DNS lookup fail. Yields the list of host names that were looked up."""
    from huggingface_hub import close_session, constants

    from endosynth.pretrained.hub import _is_hub_reachable

    requested_hosts = []

    def fail_lookup(host, *_, **__):
        requested_hosts.append(host)
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    close_session()
    _is_hub_reachable.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", fail_lookup)
    yield requested_hosts
    _is_hub_reachable.cache_clear()


@pytest.fixture
def limit_file_size():
    """A context manager that simulates a full disk: within it, no file of this process can exceed `max_bytes`."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def apply_limit(max_bytes):
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    return apply_limit
