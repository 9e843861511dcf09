import shutil
from dataclasses import replace

import pandas as pd
import pytest
from PIL import Image

import endosynth
from endosynth.data.dataset import Dataset

pytestmark = pytest.mark.slow


def test_sweep_writes_table_and_image_grid_without_reading_test_split(finished_run, tmp_path):
    dataset = Dataset.open(shutil.copytree(finished_run / "data", tmp_path / "data"))
    for name in dataset.split("test").table["file_name"]:
        (dataset.root / name).unlink()
    result = endosynth.sweep(finished_run, dataset.root, tmp_path / "out", n=6, guidance=[10, 1])
    table = pd.read_csv(tmp_path / "out" / "sweep.csv", index_col="guidance")
    assert table.index.tolist() == ["1", "10", "real"]
    assert "10" in str(result)
    expected_kids = [scores["kid"].value for scores in result.scores.values()]
    assert table["kid_value"].tolist() == pytest.approx(expected_kids, abs=1e-3)
    assert table["kid_value"].idxmin() == "real"
    assert table["kid_value"].is_unique
    weak, strong = (Dataset.open(tmp_path / "out" / f"guidance-{scale}") for scale in (1, 10))
    assert weak.table.equals(strong.table)
    assert Image.open(tmp_path / "out" / "sheet.png").width > 6 * 192


def test_sweep_rejects_validation_images_that_model_trained_on(finished_run, tmp_path):
    dataset = Dataset.open(finished_run / "data")
    swapped_splits = dataset.table["split"].map({"train": "val", "val": "train", "test": "test"})
    replace(dataset, table=dataset.table.assign(split=swapped_splits)).copy_to(tmp_path / "data")
    with pytest.raises(endosynth.InputError, match=r"has seen \d+ of the validation frames"):
        endosynth.sweep(finished_run, tmp_path / "data", tmp_path / "out", n=6)
