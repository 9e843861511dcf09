from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from endosynth.data.boxes import compute_mask_boxes, has_box_annotation, list_box_classes, read_boxes
from endosynth.data.dataset import Dataset, DatasetInfo
from endosynth.errors import InputError

HOOK = '[["hook", 0.1, 0.2, 0.3, 0.4]]'


def make_dataset(rows, **info):
    table = pd.DataFrame(rows, columns=["label", "boxes"]).assign(file_name="a.png")
    return Dataset(Path("data"), DatasetInfo(**info), table)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("hook", HOOK), ("", "")], [True, True]),
        ([("", HOOK), ("", ""), ("", "[]")], [True, False, True]),
        ([("hook", HOOK), ("hook", ""), ("normal", "")], [True, False, True]),
        ([("hook,dissect,liver", HOOK), ("hook,cut,duct", "")], [True, False]),
        ([("normal", "")], [False]),
    ],
)
def test_has_box_annotation_distinguishes_negatives_from_unannotated_images(rows, expected):
    assert has_box_annotation(make_dataset(rows)).tolist() == expected


def test_list_box_classes_keeps_recorded_order():
    assert list_box_classes(make_dataset([("", HOOK)], box_classes=("scissors", "bag"))) == ("scissors", "bag", "hook")


@pytest.mark.parametrize("cell", ["[", '[["hook", 1]]', "3", '[["hook", "a", 0, 1, 1]]'])
def test_read_boxes_names_image_with_invalid_cell(cell):
    with pytest.raises(InputError, match=r"invalid boxes for a\.png"):
        read_boxes(make_dataset([("", cell)]))


def test_compute_mask_boxes_returns_one_box_per_component():
    mask = np.zeros((10, 20), np.uint8)
    mask[1:3, 2:6] = mask[5:10, 10:20] = 2
    mask[0, 19] = 255
    expected = [("b", 0.1, 0.1, 0.3, 0.3), ("b", 0.5, 0.5, 1, 1)]
    assert compute_mask_boxes(mask, ("background", "a", "b")) == expected
