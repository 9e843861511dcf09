from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from endosynth.data.dataset import Dataset
from endosynth.io.file_tree import FileTree
from endosynth.preparation.convert import convert_sources
from endosynth.preparation.grouping.groups import find_groups
from endosynth.preparation.prepare import prepare
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.class_names import apply_class_map, unify_class_names
from endosynth.preparation.sources.options import ReadOptions
from endosynth.preparation.sources.registry import read_sources


def make_tissue(seed, width=64, height=48):
    """Return a smooth reddish image that differs for every seed."""
    rng = np.random.default_rng(seed)
    shading = cv2.resize(rng.uniform(0.55, 1.15, (9, 12)), (width, height), interpolation=cv2.INTER_CUBIC)
    if width > 100:  # without fine detail, the quality filter would reject the image as blurred
        shading += cv2.resize(rng.uniform(-0.06, 0.06, (24, 32)), (width, height), interpolation=cv2.INTER_CUBIC)
    return (shading[..., None] * rng.normal((195, 110, 80), 10)).clip(0, 255).astype(np.uint8)


def make_disc(width=64, height=48, value=255):
    """Return a mask that contains one filled circle."""
    return cv2.circle(np.zeros((height, width), np.uint8), (width // 3, height // 2), height // 4, value, cv2.FILLED)


def save_file(path, content, **pillow_options):
    """Write text, bytes, a pixel array or a Pillow image, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, Image.Image):
        content.save(path, **pillow_options)
    else:
        Image.fromarray(content).save(path, **pillow_options)
    return path


def write_video(path, frames, rate=25):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate, width=64, height=48, bit_rate=2_000_000)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_patients(directory, count=10, first=0, frames=2):
    """Write `<class>/patient_<n>/<frame>.png` for `count` patients, numbered from `first`."""
    for patient in range(first, first + count):
        label = "polyp" if patient % 2 else "healthy"
        for frame in range(frames):
            save_file(directory / label / f"patient_{patient}" / f"{frame}.png", make_tissue([patient, frame]))
    return directory


def read_source(path, **options):
    """Return the only source dataset at `path`."""
    (source,) = read_sources(FileTree.scan(Path(path)), ReadOptions(**options))
    apply_class_map([source], options.get("class_map", {}))
    unify_class_names([source])
    return source


@pytest.fixture
def factory():
    """Functions that create and read small inputs."""
    return SimpleNamespace(
        make_tissue=make_tissue,
        make_disc=make_disc,
        save_file=save_file,
        write_video=write_video,
        write_patients=write_patients,
        read_source=read_source,
    )


@pytest.fixture
def read_files(tmp_path):
    """A function that saves files by name, with a frame for each content of None, and returns the source dataset."""

    def save_and_read(contents, **options):
        for index, (name, content) in enumerate(contents.items()):
            save_file(tmp_path / name, make_tissue(index) if content is None else content)
        return read_source(tmp_path, **options)

    return save_and_read


@pytest.fixture
def prepare_dataset(tmp_path):
    """A function that runs `prepare` into a new directory, and returns the result and the dataset."""

    def run_prepare(data, **options):
        run_index = len(list(tmp_path.glob("out-*")))
        result = prepare(data, tmp_path / f"out-{run_index}", **options)
        return result, Dataset.open(result.path)

    return run_prepare


@pytest.fixture
def convert_frames(tmp_path):
    """A function that decodes the frames of an input into `tmp_path / ".converted"`, without cleaning or grouping."""

    def run_conversion(path, **options):
        return convert_sources([read_source(path)], tmp_path / ".converted", PrepareSettings(clean=False, **options))

    return run_conversion


@pytest.fixture
def find_frame_groups(tmp_path, convert_frames):
    """A function that returns the group ID of each frame of an input, and the grouping."""

    def run_grouping(path):
        groups = find_groups(convert_frames(path), tmp_path / ".converted")
        return groups.group_ids.tolist(), groups.grouping

    return run_grouping
