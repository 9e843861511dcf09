from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from endosynth import InputError
from endosynth.device_selection import cache_per_device, get_requested_device, use_device
from endosynth.training import device as device_module
from endosynth.training.device import Device, get_device


@pytest.fixture
def open_mock_gpu(monkeypatch):
    """Return the uncached result of `get_device` on a machine with mocked GPUs."""
    for name in ("ENDOSYNTH_FLOAT32", "ENDOSYNTH_DEVICE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)

    def open_gpu(major=8, count=1, kernel_error=None):
        properties = SimpleNamespace(name="Mock GPU", major=major, minor=0, total_memory=2**33)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", Mock())
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: major >= 8)
        monkeypatch.setattr(device_module, "_run_test_kernel", Mock(side_effect=kernel_error))
        return get_device.__wrapped__()

    return open_gpu


@pytest.mark.parametrize(("major", "expected"), [(8, (True, False)), (7, (False, True)), (6, (False, False))])
def test_get_device_selects_precision_by_capability(open_mock_gpu, major, expected):
    device = open_mock_gpu(major)
    assert (device.bfloat16, device.float16) == expected


@pytest.mark.parametrize("major", [7, 8])
def test_get_device_obeys_forced_float32(open_mock_gpu, monkeypatch, major):
    monkeypatch.setenv("ENDOSYNTH_FLOAT32", "1")
    device = open_mock_gpu(major)
    assert (device.bfloat16, device.float16) == (False, False)


@pytest.mark.parametrize(("visible_count", "expected_index"), [(4, 3), (1, 0)])
def test_get_device_maps_local_rank_to_visible_gpu(open_mock_gpu, monkeypatch, visible_count, expected_index):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert open_mock_gpu(count=visible_count).torch_device == torch.device("cuda", expected_index)


def test_get_device_reports_unsupported_gpu(open_mock_gpu):
    with pytest.raises(InputError, match=r"Mock GPU \(compute capability 5.0\): no kernel image.*--device cpu"):
        open_mock_gpu(5, kernel_error=RuntimeError("no kernel image\ndetails"))


@pytest.mark.parametrize(("count", "message"), [(0, "finds no CUDA GPU"), (1, "does not exist")])
def test_get_device_rejects_missing_gpu(open_mock_gpu, count, message):
    with use_device("cuda:1"), pytest.raises(InputError, match=message):
        open_mock_gpu(count=count)


def test_use_device_selects_cpu_beside_gpu(open_mock_gpu):
    with use_device("cpu"):
        assert not open_mock_gpu().is_accelerator
    assert open_mock_gpu().is_cuda


def test_use_device_rejects_unknown_name():
    with pytest.raises(InputError, match="Unknown device 'gpu'"), use_device("gpu"):
        pass


def test_cache_per_device_separates_devices():
    load_network = cache_per_device(lambda: [get_requested_device()])
    with use_device("cpu"):
        assert load_network() is load_network()
    with use_device("mps"):
        assert load_network() == ["mps"]


@pytest.mark.parametrize(
    ("name", "gigabytes", "image_size", "expected"),
    [("cpu", 80, 256, 4), ("cuda", 1, 512, 4), ("cuda", 8, 64, 16), ("cuda", 80, 256, 128), ("cuda", 140, 512, 32)],
)
def test_get_batch_size_scales_with_memory_and_image_size(name, gigabytes, image_size, expected):
    device = Device(torch.device(name), bfloat16=False, memory_bytes=gigabytes * 10**9)
    assert device.get_batch_size(4, image_size) == expected
