import ntpath
import os

import pytest
import torch
from safetensors.torch import save_file

from endosynth import InputError
from endosynth.io.atomic import atomic_write, get_relative_path, write_file
from endosynth.io.output_directory import lock_output_directory
from endosynth.io.tensors import save_tensors


def test_atomic_write_keeps_only_old_file_on_error(tmp_path):
    write_file(tmp_path / "a.txt", "old")
    with pytest.raises(RuntimeError), atomic_write(tmp_path / "a.txt") as temporary_path:
        temporary_path.write_text("partial")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


@pytest.mark.parametrize(
    "save",
    [
        lambda path: write_file(path, bytes(8000)),
        lambda path: save_tensors(path, {"weights": torch.zeros(2000)}),
        lambda path: save_file({"weights": torch.zeros(2000)}, path.with_name("pipeline")),  # as diffusers does
    ],
    ids=["write_file", "save_tensors", "safetensors"],
)
def test_disk_error_is_explained_and_keeps_old_file(tmp_path, limit_file_size, save):
    message = rf"{tmp_path}.*too large. Use a disk"
    with pytest.raises(InputError, match=message), lock_output_directory(tmp_path, "run", {}):
        write_file(tmp_path / "old", "old")
        with limit_file_size(4000):
            save(tmp_path / "old")
    assert (tmp_path / "old").read_text() == "old"
    assert not list(tmp_path.glob("*.partial"))


def test_get_relative_path_is_absolute_across_windows_drives(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda path, start: ntpath.relpath(f"C:{path}", f"D:{start}"))
    stored_path = get_relative_path(tmp_path / "data", tmp_path / "model")
    assert tmp_path / "model" / stored_path == tmp_path / "data"
