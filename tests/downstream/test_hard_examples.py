import numpy as np
import pytest

from endosynth.downstream.training.hard_examples import (
    AGREEMENT_COLUMN,
    add_agreement_column,
    measure_lesions,
    select_hard_examples,
)


def create_square_lesion(size, brightness):
    mask = np.pad(np.ones((size, size), np.uint8), (96 - size) // 2)
    image = np.where(mask, brightness, 100).astype(np.uint8)[..., None].repeat(3, 2)
    return image, mask, {}


def test_hard_examples_favor_low_agreement_but_include_easy_images(make_label_only_dataset):
    images = add_agreement_column(make_label_only_dataset(["polyp"] * 1000), np.linspace(0, 1, 1000))
    agreement = select_hard_examples(images, images, 25, 0).table[AGREEMENT_COLUMN].astype(float)
    assert agreement.nunique() == 250
    assert agreement.median() < 0.3
    assert (agreement > 0.75).sum() > 5


def test_hard_examples_favor_rare_classes(make_label_only_dataset):
    images = add_agreement_column(make_label_only_dataset(["polyp", "healthy"] * 500), np.full(1000, np.nan))
    train = make_label_only_dataset(["polyp"] * 4 + ["healthy"] * 64)
    selected = select_hard_examples(images, train, 10, 0)
    assert 0.7 < (selected.table["label"] == "polyp").mean() < 0.9


@pytest.mark.parametrize(("size", "brightness"), [(8, 200), (40, 110)], ids=["small", "low-contrast"])
def test_hard_examples_favor_inconspicuous_lesions(phantom, write_dataset, tmp_path, size, brightness):
    pair = write_dataset(tmp_path, phantom, [create_square_lesion(size, brightness), create_square_lesion(40, 200)])
    assert measure_lesions(pair)[:, 0] == pytest.approx([(size / 96) ** 2, (40 / 96) ** 2])
    selected = select_hard_examples(add_agreement_column(pair.select([0, 1] * 100), np.ones(200)), pair, 25, 0)
    assert (selected.table["file_name"] == "images/0000.png").mean() > 0.65
