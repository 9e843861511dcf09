from types import SimpleNamespace

import numpy as np
import pytest

from endosynth.data.decode_cache import cache_decoded_images, get_or_decode

PIXELS = np.arange(200, dtype=np.uint8).reshape(20, 10)


class RawImageFile:
    """A file whose bytes are its pixels. It counts how often it is decoded."""

    def __init__(self, path):
        self.path = path
        self.decode_count = 0
        path.write_bytes(PIXELS.tobytes())

    def read(self):
        return get_or_decode(self.path, "L", self.decode)

    def decode(self):
        self.decode_count += 1
        return np.fromfile(self.path, np.uint8).reshape(-1, 10)


@pytest.fixture
def image_file(tmp_path):
    return RawImageFile(tmp_path / "frame")


def test_decode_cache_decodes_once_and_returns_copies(image_file, tmp_path):
    with cache_decoded_images(tmp_path):
        with cache_decoded_images(tmp_path):
            image_file.read()[:] = 0
        image_file.read()[:] = 0
        assert np.array_equal(image_file.read(), PIXELS)
        assert [path.name for path in tmp_path.iterdir()] == ["frame"]
    assert image_file.decode_count == 1


def test_decode_cache_detects_modified_file(image_file, tmp_path):
    with cache_decoded_images(tmp_path):
        image_file.read()
        image_file.path.write_bytes(bytes(10))
        assert image_file.read().shape == (1, 10)


def test_decode_cache_ends_with_block(image_file, tmp_path):
    with cache_decoded_images(tmp_path):
        image_file.read()
    image_file.read()
    assert image_file.decode_count == 2


def test_decode_cache_is_skipped_on_nearly_full_disk(image_file, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with cache_decoded_images(tmp_path):
        assert np.array_equal(image_file.read(), image_file.read())
    assert image_file.decode_count == 2


def test_decode_cache_ignores_partially_written_entry(image_file, tmp_path, limit_file_size):
    with cache_decoded_images(tmp_path), limit_file_size(150):
        images = [image_file.read() for _ in range(3)]
    assert all(np.array_equal(image, PIXELS) for image in images)
    assert image_file.decode_count == 3
