import re
from pathlib import Path

import pytest

from endosynth.data.dataset import Dataset
from endosynth.preparation.prepare import prepare


@pytest.mark.slow
def test_documented_hugging_face_code_keeps_splits(tmp_path, factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    dataset = Dataset.open(prepare(factory.write_patients(tmp_path / "in"), "prepared", clean=False).path)
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "imagefolder" in block]
    namespace = {}
    exec(code, namespace)
    actual = {split: sorted(rows["source"]) for split, rows in namespace["splits"].items()}
    assert actual == {split: sorted(dataset.split(split).table["source"]) for split in ("train", "val", "test")}
