import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from endosynth import InputError
from endosynth.data.loading import load_frames
from endosynth.training import memory_map
from endosynth.training.distributed import lock_shared_output_directory
from endosynth.training.memory_map import TensorSpec, concatenate_chunks, create_tensors, prefetch_rows

SPECS = [TensorSpec((5, 3), torch.float32), TensorSpec((0, 2), torch.uint8), TensorSpec((5,), torch.int64)]


@pytest.fixture(autouse=True)
def map_every_tensor(monkeypatch):
    monkeypatch.setattr(memory_map, "MAX_IN_MEMORY_BYTES", 0)


def fill_with_positions(*tensors):
    for index, tensor in enumerate(tensors):
        tensor.fill_(index + 1)


def is_mapped(tensor):
    return tensor.untyped_storage().data_ptr() in memory_map._maps_by_address


def test_array_arena_keeps_values_across_blocks(monkeypatch):
    monkeypatch.setattr(memory_map, "MAX_IN_MEMORY_BYTES", 100)
    arena = memory_map.ArrayArena()
    dtypes = [np.uint8, np.complex64] * 15
    arrays = [np.arange(2 * index).astype(dtype).reshape(2, index).T for index, dtype in enumerate(dtypes)]
    stored_arrays = [arena.store(array) for array in arrays]
    for stored, expected in zip(stored_arrays, arrays, strict=True):
        np.testing.assert_array_equal(stored, expected, strict=True)


def test_create_tensors_leaves_no_file(tmp_path):
    with memory_map.store_memory_maps(tmp_path):
        first, _, last = create_tensors(SPECS, fill_with_positions, "key")
        assert is_mapped(first)
        assert (first.unique().tolist(), last.unique().tolist()) == ([1], [3])
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("second_key", "expected_fill_count"), [("key", 1), ("other", 2), ("", 2)])
def test_create_tensors_fills_shared_key_once(tmp_path, second_key, expected_fill_count):
    fill = Mock(side_effect=fill_with_positions)
    with memory_map.store_memory_maps(tmp_path, tmp_path / "shared"):
        create_tensors(SPECS, fill, "key")
        _, _, last = create_tensors(SPECS, fill, second_key)
    assert fill.call_count == expected_fill_count
    assert last.unique().tolist() == [3]


def test_create_tensors_reports_insufficient_disk_space(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=10))
    with memory_map.store_memory_maps(tmp_path), pytest.raises(InputError, match="Free some disk space"):
        create_tensors(SPECS, fill_with_positions)


def test_concatenate_chunks_equals_cat():
    values = torch.arange(70.0).view(10, 7)
    result = concatenate_chunks(values.split(3), len(values))
    prefetch_rows(result, [0, 9])
    assert is_mapped(result)
    assert torch.equal(result, values)


def test_lock_shared_output_directory_deletes_maps_of_killed_run(tmp_path):
    with lock_shared_output_directory(tmp_path / "out", "train", {}):
        pass
    stale_directory = tmp_path / "out" / ".memory-maps"
    stale_directory.mkdir()
    with lock_shared_output_directory(tmp_path / "out", "train", {}):
        assert not stale_directory.exists()


@pytest.mark.slow
def test_load_frames_gives_same_pixels_when_mapped(phantom, monkeypatch):
    dataset = phantom.select(range(5))
    mapped = load_frames(dataset, 32)
    monkeypatch.setattr(memory_map, "MAX_IN_MEMORY_BYTES", 2**30)
    expected = load_frames(dataset, 32)
    assert is_mapped(mapped.images)
    assert not is_mapped(expected.images)
    assert torch.equal(mapped.images, expected.images)
    assert torch.equal(mapped.masks, expected.masks)
