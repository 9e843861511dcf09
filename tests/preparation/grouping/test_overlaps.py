from itertools import cycle

import cv2
import numpy as np
import pandas as pd
import pytest

from endosynth.matching.keypoints import MaskedImage, detect_keypoints_in_images
from endosynth.matching.retrieval import retrieve_candidates
from endosynth.preparation.grouping.overlaps import merge_overlapping_groups


def make_scene(seed):
    """Return a reddish 200 px texture with detail at several scales."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(rng.normal(size=(size, size)), (200, 200), interpolation=cv2.INTER_CUBIC) for size in (8, 20, 45)
    ]
    return ((1 + 0.07 * sum(layers))[..., None] * (180, 100, 80)).clip(0, 255).astype(np.uint8)


def make_frame(seed):
    return make_scene(seed)[:128, :128]


def rotate_frame(frame, degrees):
    return cv2.warpAffine(frame, cv2.getRotationMatrix2D((64, 64), degrees, 1), (128, 128))


def detect_in_frames(frames):
    return detect_keypoints_in_images(len(frames), lambda index: MaskedImage.from_image(frames[index]), 128, 160)


# Each function maps `make_scene(seed)` to a frame that overlaps `make_frame(seed)`.
OVERLAPPING_CROPS = {
    "shifted": lambda scene: scene[50:178, 60:188],
    "zoomed": lambda scene: cv2.resize(scene[30:110, 20:100], (128, 128)),
    "rotated": lambda scene: rotate_frame(scene[:128, :128], 50),
    "mirrored": lambda scene: scene[20:148, 127::-1],
    "stretched": lambda scene: cv2.resize(scene[:140, :190], (128, 128)),
}


@pytest.mark.slow
def test_prepare_excludes_frames_that_overlap_test_data_with_other_ids(tmp_path, factory, prepare_dataset):
    for seed in range(9):
        factory.save_file(tmp_path / f"in/patient_{seed}/0.png", make_frame(seed))
    for seed, (name, crop) in enumerate(OVERLAPPING_CROPS.items()):
        frame = np.ascontiguousarray(crop(make_scene(seed)))
        factory.save_file(tmp_path / f"test/patient_{50 + seed}/{name}.jpg", frame)
    result, dataset = prepare_dataset(tmp_path / "in", test=tmp_path / "test")
    assert sorted(dataset.split("train", "val").table["source"]) == [f"patient_{seed}/0.png" for seed in range(5, 9)]
    duplicates = pd.read_csv(result.path / "duplicates.csv")
    assert list(duplicates["duplicate_of"]) == [f"patient_{seed}/0.png" for seed in range(5)]
    assert result.overlap_count == 5


def test_merge_overlapping_groups_ignores_shared_border_and_caption():
    fov_mask = cv2.circle(np.zeros((128, 128), np.uint8), (64, 64), 66, 1, cv2.FILLED)[..., None]
    frames = [make_frame(seed) * fov_mask for seed in range(12)]
    frames = [cv2.putText(frame, "AX 4271", (20, 40), 0, 0.55, (255, 255, 255)) for frame in frames]
    frames += [np.zeros((128, 128, 3), np.uint8)] * 2
    group_ids, partners = merge_overlapping_groups(np.arange(14), frames.__getitem__, np.zeros(14, bool))
    assert len(set(group_ids)) == 14
    assert (partners < 0).all()


def test_merge_overlapping_groups_finds_overlap_despite_duplicates_within_groups():
    frames = [make_frame(0)] * 12 + [OVERLAPPING_CROPS["shifted"](make_scene(0))] * 12
    group_ids, _ = merge_overlapping_groups(np.repeat([0, 1], 12), frames.__getitem__, np.zeros(24, bool))
    assert len(set(group_ids)) == 1


@pytest.mark.slow
def test_retrieve_candidates_ranks_overlapping_frame_first_in_partitioned_search():
    crops = cycle(OVERLAPPING_CROPS.values())
    query = detect_in_frames([next(crops)(make_scene(seed)) for seed in range(10)])
    reference = detect_in_frames([make_frame(seed) for seed in range(60)])
    candidates = retrieve_candidates(query, reference, candidate_count=3, probe_count=2)
    assert candidates.indices[:, 0].tolist() == list(range(10))
