import numpy as np
import pytest

from endosynth import InputError
from endosynth.data.leakage import (
    check_leakage,
    compute_hamming_distances,
    compute_perceptual_hash,
    find_known_frames,
    get_training_frames,
    hash_frames,
)
from endosynth.data.provenance import TrainingDataRecord
from endosynth.imaging.resize import resize_long_side


def test_find_known_frames_matches_bare_fingerprints(phantom):
    known = {phantom.get_fingerprints()[5]: ""}
    assert np.flatnonzero(find_known_frames(phantom, known, phantom)).tolist() == [5]


def test_check_leakage_detects_resized_validation_frame(phantom):
    resized_image = resize_long_side(phantom.split("val").read_image(0), 192)
    known = {"another fingerprint": compute_perceptual_hash(resized_image)}
    with pytest.raises(InputError, match=r"The model has seen 1 of the validation frames.*Retrain it"):
        check_leakage(known, phantom, ["val"], subject="The model", remedy="Retrain it.")


def test_check_leakage_accepts_training_frames_unless_any_split_is_held_out(phantom):
    known = hash_frames(phantom.split("train").select([0, 1]))
    check_leakage(known, phantom, ["val", "test"], subject="The model", remedy="")
    with pytest.raises(InputError, match="2 of the frames that this comparison may hold out"):
        check_leakage(known, phantom, None, subject="The model", remedy="")


def test_hamming_distance_of_blank_frame_is_at_chance():
    assert compute_hamming_distances(["", "0" * 63 + "7"], ["0" * 64, ""]).tolist() == [128, 3]


def test_get_training_frames_can_skip_public_data():
    lineage = [
        TrainingDataRecord(train={"public": ""}, val={}, public=True),
        TrainingDataRecord(train={"private": ""}, val={"validation": ""}),
    ]
    assert list(get_training_frames(lineage)) == ["public", "private"]
    assert list(get_training_frames(lineage, private_only=True)) == ["private"]
