import pytest
import torch
from safetensors.torch import save_file

from endosynth import InputError
from endosynth.io.tensors import load_tensors, save_tensors


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors.safetensors"


def test_save_tensors_uses_default_file_mode(path):
    save_tensors(path, {"one": torch.ones(1)})
    other_path = path.with_name("other")
    other_path.touch()
    assert path.stat().st_mode == other_path.stat().st_mode


@pytest.mark.parametrize(("migrate", "expected_name"), [(True, "ema_model.weight"), (False, "averaged.weight")])
def test_load_tensors_renames_version_1_tensors_unless_disabled(path, migrate, expected_name):
    save_file({"averaged.weight": torch.ones(1)}, path)
    assert list(load_tensors(path, migrate=migrate)) == [expected_name]


def test_load_tensors_keeps_names_of_current_version(path):
    save_tensors(path, {"averaged.weight": torch.ones(1)})
    assert list(load_tensors(path)) == ["averaged.weight"]


def test_load_tensors_rejects_newer_version(path):
    save_file({"weight": torch.ones(1)}, path, metadata={"format_version": "99"})
    with pytest.raises(InputError, match="format version 99"):
        load_tensors(path)
