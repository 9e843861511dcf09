import shutil

import numpy as np
import pytest

from endosynth.errors import InputError
from endosynth.preparation.excluded_frames import open_excluded_frames
from endosynth.preparation.inputs import EXCLUDED_DIRECTORY


def list_excluded_names(dataset):
    excluded = open_excluded_frames(dataset)
    assert all(excluded.read_image(index).any() for index in range(len(excluded)))
    return sorted(excluded.table["source"])


@pytest.fixture
def partial_table(tmp_path, factory):
    """An input whose table lists 4 of 6 frames."""
    for index in range(6):
        factory.save_file(tmp_path / "in" / f"{index}.png", factory.make_tissue(index))
    rows = [f"{index}.png,{('polyp', 'normal')[index % 2]},P{index}" for index in range(4)]
    factory.save_file(tmp_path / "in" / "labels.csv", "\n".join(["file,label,patient", *rows]))
    return tmp_path / "in"


def test_prepare_stores_frames_missing_from_table(partial_table, prepare_dataset):
    result, dataset = prepare_dataset(partial_table, split=False)
    assert list_excluded_names(dataset) == ["4.png", "5.png"]
    assert (result.images, result.excluded_frame_count) == (4, 2)


def test_prepare_stores_excluded_frames_of_archive(partial_table, prepare_dataset):
    _, dataset = prepare_dataset(shutil.make_archive(partial_table, "zip", partial_table), split=False)
    assert list_excluded_names(dataset) == ["4.png", "5.png"]


def test_prepare_inherits_excluded_frames_of_prepared_input(partial_table, prepare_dataset):
    _, first = prepare_dataset(partial_table, split=False)
    _, second = prepare_dataset(first.root, split=False)
    assert list_excluded_names(second) == ["4.png", "5.png"]


@pytest.mark.slow
def test_prepare_stores_filtered_and_invalid_frames_but_no_masks(tmp_path, factory, prepare_dataset):
    for index in range(4):
        image = factory.make_tissue(index) // (12 if index == 0 else 1)
        factory.save_file(tmp_path / "in" / "images" / f"{index}.png", image)
        mask = np.zeros((20, 20), np.uint8) if index == 1 else factory.make_disc()
        factory.save_file(tmp_path / "in" / "masks" / f"{index}.png", mask)
    factory.save_file(tmp_path / "in" / "masks" / "9.png", factory.make_disc(640, 480))
    factory.save_file(tmp_path / "in" / "images" / "truncated.png", b"\x89PNG")
    _, dataset = prepare_dataset(tmp_path / "in", split=False, skip_bad=True)
    assert list_excluded_names(dataset) == ["images/0.png", "images/1.png"]
    assert len(list((dataset.root / "images").iterdir())) == 2


def test_open_excluded_frames_rejects_dataset_copied_without_them(partial_table, prepare_dataset):
    _, dataset = prepare_dataset(partial_table, split=False)
    shutil.rmtree(dataset.root / EXCLUDED_DIRECTORY)
    with pytest.raises(InputError, match="2 frames that `prepare` excluded"):
        open_excluded_frames(dataset)
