from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import Barrier, BrokenBarrierError

import numpy as np
import pytest
import torch

from endosynth import InputError
from endosynth.auditing.encoders import Encoder
from endosynth.auditing.features import extract_features
from endosynth.pretrained import feature_cache


@pytest.fixture
def batch_sizes():
    return []


@pytest.fixture
def encoder(batch_sizes):
    """An encoder whose features are the channel means. It records its calls in `batch_sizes`."""

    def compute_means(images):
        batch_sizes.append(len(images))
        return images.mean((2, 3))

    return Encoder("mean", "none", "", lambda image: torch.from_numpy(image).permute(2, 0, 1).float(), compute_means)


def test_extract_features_computes_each_image_once(phantom, encoder, batch_sizes, tmp_path):
    vectors = extract_features(phantom, encoder, tmp_path).vectors
    reversed_subset = phantom.select(np.arange(9, -1, -1))
    assert np.array_equal(extract_features(phantom, encoder, tmp_path).vectors, vectors)
    assert np.allclose(extract_features(reversed_subset, encoder, tmp_path).vectors, vectors[9::-1])
    assert sum(batch_sizes) == len(phantom)


@pytest.mark.parametrize("field", ["weights", "variant"])
def test_extract_features_recomputes_for_changed_encoder(phantom, encoder, batch_sizes, field, tmp_path):
    extract_features(phantom, encoder, tmp_path)
    extract_features(phantom, replace(encoder, **{field: "other"}), tmp_path)
    assert sum(batch_sizes) == 2 * len(phantom)


def test_extract_features_distinguishes_files_with_same_fingerprint(phantom, encoder, tmp_path):
    # Two preparations of one frame have the same fingerprint, but different pixels.
    expected = extract_features(phantom.select([0, 1]), encoder, tmp_path).vectors
    for index in range(2):
        dataset = replace(phantom, table=phantom.select([index]).table.assign(fingerprint="same"))
        assert np.allclose(extract_features(dataset, encoder, tmp_path).vectors, expected[index])


def test_extract_features_serializes_writes_to_shared_cache(phantom, encoder, tmp_path, monkeypatch):
    both_extracted = Barrier(2)
    both_writing = Barrier(2)
    concurrent_writes = []
    save_tensors = feature_cache.save_tensors

    def extract_in_lockstep(images):
        both_extracted.wait(60)
        return images.mean((2, 3))

    def save_and_detect_overlap(*arguments):
        with suppress(BrokenBarrierError):
            concurrent_writes.append(both_writing.wait(0.5))
        save_tensors(*arguments)

    monkeypatch.setattr(feature_cache, "save_tensors", save_and_detect_overlap)
    encoder = replace(encoder, network=extract_in_lockstep, cpu_batch_size=64)
    dataset = phantom.select(np.arange(6))
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda _: extract_features(dataset, encoder, tmp_path).vectors, range(2))
    assert not concurrent_writes
    assert np.array_equal(first, second)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


def test_extract_features_names_truncated_cache_file(phantom, encoder, tmp_path):
    dataset = phantom.select(np.arange(6))
    extract_features(dataset, encoder, tmp_path)
    (path,) = tmp_path.rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match=rf"{path.name} cannot be read.*Delete"):
        extract_features(dataset, encoder, tmp_path)
