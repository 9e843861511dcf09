import numpy as np
import pytest

import endosynth
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.errors import InputError
from endosynth.generators.transforms.operations import RECIPES, apply_operations
from endosynth.imaging.resize import resize_long_side
from endosynth.training.rng import create_rng


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_image_is_reproducible_from_source_and_operations(recipe, phantom, tmp_path):
    (tmp_path / "plan.toml").write_text(f'[generator]\nname = "pseudosynthetic"\nsize = 64\nrecipe = "{recipe}"')
    endosynth.train(phantom.root, tmp_path / "model", config=tmp_path / "plan.toml")
    images = Dataset.open(endosynth.generate(tmp_path / "model", 8, tmp_path / "images").path)
    train_split = phantom.split("train")
    assert set(images.table["origin"]) == {"pseudosynthetic"}
    assert images.table["recipe"].nunique() == 8
    for index, row in images.table.iterrows():
        source_index = train_split.table["source"].tolist().index(row["source"])
        source_image = resize_long_side(train_split.read_image(source_index), 64)
        source_mask = resize_long_side(train_split.read_mask(source_index), 64)
        assert row["label"] == train_split.table["label"].iat[source_index]
        assert np.array_equal(images.read_image(index), apply_operations(row["recipe"], source_image))
        assert np.array_equal(images.read_mask(index), apply_operations(row["recipe"], source_mask))


@pytest.mark.parametrize("recipe", RECIPES)
def test_mask_stays_aligned_with_lesion(recipe, lesion_dataset, fit_generator):
    generator, _, _ = fit_generator("pseudosynthetic", lesion_dataset, {"size": 128, "recipe": recipe})
    for seed in range(12):
        sample = generator.transform(lesion_dataset, None, create_rng(seed))
        is_blue = sample.image[..., 2].astype(int) - sample.image[..., 0] > 50
        is_lesion = sample.mask == 1
        assert (is_blue & is_lesion).sum() > 0.8 * ((is_blue | is_lesion) & (sample.mask != IGNORE_INDEX)).sum()


def test_lesion_at_border_keeps_approximate_area(write_corner_lesion, fit_generator):
    dataset = write_corner_lesion(lesion_size=4)
    generator, _, _ = fit_generator("pseudosynthetic", dataset, {"size": 32, "recipe": "endometriosis"})
    areas = [(generator.transform(dataset, None, create_rng(seed)).mask == 1).sum() for seed in range(20)]
    assert 8 <= min(areas) <= max(areas) <= 24


def test_reader_study_recipe_uses_published_ranges():
    rng = np.random.default_rng(0)
    operations = [text.split() for _ in range(100) for text in RECIPES["reader-study"](rng).split(";")]
    color_operations = {"brightness", "contrast", "saturation"}
    assert {name for name, *_ in operations} == {"flip", "quarter-turns", "crop", *color_operations}
    crop_fractions = [float(arguments[0]) for name, *arguments in operations if name == "crop"]
    color_changes = [abs(float(arguments[0]) - 1) for name, *arguments in operations if name in color_operations]
    for values in (crop_fractions, color_changes):
        assert (min(values), max(values)) == pytest.approx((0.1, 0.2), abs=0.005)


def test_sharpen_increases_edge_contrast():
    image = np.full((8, 8, 3), 100, np.uint8)
    image[:, 4:] = 140
    assert apply_operations("sharpen", image)[0, 2:6, 0].tolist() == [100, 60, 180, 140]


def test_apply_operations_rejects_unknown_operation():
    with pytest.raises(InputError, match="'blur'"):
        apply_operations("flip; blur 3", np.zeros((8, 8, 3), np.uint8))
