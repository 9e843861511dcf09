import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from endosynth.data.dataset import Dataset, DatasetInfo, read_dataset_image
from endosynth.errors import InputError
from endosynth.sharing.formats import CocoFormat, ExportContent, NnunetFormat, YoloFormat
from endosynth.sharing.polygons import trace_polygons

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def make_dataset(root, label="", boxes=""):
    """Return a dataset of one row, without masks or files."""
    return Dataset(root, DatasetInfo(), pd.DataFrame({"file_name": ["0.png"], "label": label, "boxes": boxes}))


def write_box_annotations(format_class, directory):
    dataset = make_dataset(directory, boxes='[["polyp", 0.1, 0.2, 0.5, 1.0]]')
    content = ExportContent(dataset.table[["file_name"]], dataset.info, dataset, image_shapes=[(100, 200)])
    format_class(dataset).write_annotations(content, directory)


def test_yolo_classification_sanitizes_class_directory(tmp_path):
    export_format = YoloFormat(make_dataset(tmp_path, label="../polyp"))
    assert export_format.get_image_path("0.png", "../polyp") == "train/___polyp/0.png"


def test_yolo_classification_rejects_multiple_labels(tmp_path):
    with pytest.raises(InputError, match="one class per image"):
        YoloFormat(make_dataset(tmp_path, label="a|b"))


def test_nnunet_rejects_images_without_masks(tmp_path):
    with pytest.raises(InputError, match="requires masks"):
        NnunetFormat(make_dataset(tmp_path, label="polyp"))


def test_nnunet_pairs_each_image_with_its_mask(phantom, tmp_path):
    export_format = NnunetFormat(phantom)
    originals = phantom.select(phantom.table["label"] == "polyp").select([0])
    table = originals.table.assign(file_name=export_format.get_image_path("000007.png", "polyp"))
    export_format.write_annotations(ExportContent(table, phantom.info, originals, [(96, 96)]), tmp_path)
    assert table["file_name"][0] == "imagesTr/synthetic_000007_0000.png"
    assert np.array_equal(read_dataset_image(tmp_path / "labelsTr/synthetic_000007.png", "L"), originals.read_mask(0))


def test_yolo_writes_boxes_without_masks(tmp_path):
    write_box_annotations(YoloFormat, tmp_path)
    assert (tmp_path / "labels/train/0.txt").read_text() == "0 0.300000 0.600000 0.400000 0.800000\n"


def test_coco_writes_boxes_without_masks(tmp_path):
    write_box_annotations(CocoFormat, tmp_path)
    assert COCO(tmp_path / "annotations.json").anns[1]["bbox"] == [20, 20, 80, 80]


@given(st.integers(0, 10_000))
def test_trace_polygons_preserves_holes_islands_and_single_pixels(seed):
    mask = np.random.default_rng(seed).choice(np.array([0, 1, 2, 255], np.uint8), (12, 15), p=[0.2, 0.6, 0.15, 0.05])
    rasterized = np.zeros_like(mask)
    for class_id, vertices, area in trace_polygons(mask):
        is_inside = coco_mask.decode(coco_mask.frPyObjects([vertices.ravel().tolist()], 12, 15))[..., 0] > 0
        assert is_inside.sum() == area
        rasterized[is_inside] = class_id
    assert (rasterized == np.where(mask == 255, 0, mask)).all()
