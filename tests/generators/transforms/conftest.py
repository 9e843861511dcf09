import numpy as np
import pytest


@pytest.fixture(scope="session")
def lesion_dataset(write_toy_dataset):
    return write_toy_dataset({"pale": (200, 190, 150)}, {"spot": (60, 40, 250)})


@pytest.fixture
def write_corner_lesion(write_dataset, lesion_dataset, tmp_path):
    """Write a dataset of one image, with a square lesion in its top left corner."""

    def write_image(lesion_size):
        mask = np.zeros((32, 32), np.uint8)
        mask[:lesion_size, :lesion_size] = 1
        sample = (lesion_dataset.read_image(0), mask, {"label": "pale", "origin": "real"})
        return write_dataset(tmp_path, lesion_dataset, [sample])

    return write_image
