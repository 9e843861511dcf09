import numpy as np
import pytest

from endosynth.data.leakage import (
    MAX_MATCH_DISTANCE,
    compute_hamming_distances,
    compute_perceptual_hash,
    compute_perceptual_hashes,
)


@pytest.mark.slow
def test_perceptual_hashes_distinguish_different_frames(phantom, unseen_phantom):
    distances = compute_hamming_distances(compute_perceptual_hashes(unseen_phantom), compute_perceptual_hashes(phantom))
    assert distances.min() > MAX_MATCH_DISTANCE


def test_perceptual_hash_of_blank_image_matches_nothing():
    blank_hash = compute_perceptual_hash(np.full((64, 64, 3), 120, np.uint8))
    assert compute_hamming_distances([blank_hash], [blank_hash]) > MAX_MATCH_DISTANCE


def test_perceptual_hash_is_compatible_with_stored_hashes():
    y, x = np.mgrid[:300, :400]
    pattern = 140 + 50 * np.sin(x**1.5 / 170 + y / 23) + 50 * np.cos(y**1.4 / 90 + x * y / 5000)
    image = (pattern[..., None] * [1, 0.6, 0.5]).astype(np.uint8)
    stored_hash = "cf83ffe3bf83ffe3ff87c01cfd38f01cf58cc01c81f2867fbff9b00423fa6e05"
    assert compute_hamming_distances([compute_perceptual_hash(image)], [stored_hash]) <= 4
