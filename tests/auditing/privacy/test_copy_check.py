import numpy as np
import pytest

from endosynth.auditing.privacy.copy_check import append_excluded_frames, check_copies
from endosynth.data.unlabeled import UNLABELED_DIRECTORY
from endosynth.preparation.inputs import EXCLUDED_DIRECTORY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def searched(unseen_phantom, write_dataset, tmp_path_factory):
    """Six frames in splits, followed by two excluded ones: another patient's, and a mirrored duplicate of frame 0."""
    directory = tmp_path_factory.mktemp("real")
    frames = [unseen_phantom.read_image(index) for index in range(7)]
    rows = [{"split": split, "origin": "real"} for split in ["train"] * 4 + ["val", "test"]]
    real = write_dataset(directory, unseen_phantom, zip(frames, frames, rows, strict=False), masks=False)
    excluded = [(image, None, {"split": "", "group": "", "origin": "real"}) for image in (frames[6], frames[0][::-1])]
    write_dataset(directory / EXCLUDED_DIRECTORY, unseen_phantom, excluded, masks=False)
    return append_excluded_frames(real)


def test_check_copies_finds_copy_of_excluded_frame(searched):
    search = check_copies(searched.select([6]), searched, [[]])
    assert (search.is_copy[0], search.nearest[0], search.summary.real_images) == (True, 6, 8)


def test_append_excluded_frames_includes_unlabeled_frames(unseen_phantom, tmp_path):
    real = unseen_phantom.select([0]).copy_to(tmp_path)
    unseen_phantom.select([1]).copy_to(tmp_path / UNLABELED_DIRECTORY)
    np.testing.assert_array_equal(append_excluded_frames(real).read_image(1), unseen_phantom.read_image(1))


def test_check_copies_exempts_excluded_duplicate_of_declared_parent(searched):
    search = check_copies(searched.select([0, 6]), searched, [[0], [0]])
    np.testing.assert_array_equal(search.is_copy, [False, True])
