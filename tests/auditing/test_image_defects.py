from dataclasses import replace

import numpy as np
import pytest

from endosynth.auditing.image_defects import ImageStatistics, find_defects


@pytest.fixture(scope="module")
def find_phantom_defects(phantom):
    real = ImageStatistics.from_dataset(phantom)
    return lambda generated: find_defects(generated, real, np.zeros(len(generated.groups), bool))


@pytest.fixture(scope="module")
def unseen_statistics(unseen_phantom):
    """The statistics of valid images without groups, as in a plain directory."""
    return ImageStatistics.from_dataset(replace(unseen_phantom, table=unseen_phantom.table.assign(group="")))


def test_find_defects_accepts_valid_images(find_phantom_defects, unseen_statistics):
    defects, summary = find_phantom_defects(unseen_statistics)
    assert not summary.cast
    assert not any(defects)


def test_find_defects_detects_faint_cast_only_at_set_level(find_phantom_defects, unseen_statistics):
    tinted = unseen_statistics._replace(log_color=unseen_statistics.log_color + np.log([1, 1, 1.12]))
    defects, summary = find_phantom_defects(tinted)
    assert summary.cast
    assert (defects != "").mean() < 0.1


def test_find_defects_names_noisy_and_blank_images(
    find_phantom_defects, phantom, unseen_phantom, write_dataset, rng, tmp_path
):
    image = unseen_phantom.read_image(0)
    noisy = (image + rng.normal(0, 25, image.shape)).clip(0, 255)
    white = np.full_like(image, 255)
    uniform = np.where(image > 0, image[48, 48], 0)
    dark = image // 40
    samples = [(pixels.astype(np.uint8), None, {}) for pixels in (noisy, white, uniform, dark)]
    images = write_dataset(tmp_path, phantom, samples, masks=False)
    defects, _ = find_phantom_defects(ImageStatistics.from_dataset(images))
    assert defects.tolist() == ["noise", "blank", "blank", "blank"]
