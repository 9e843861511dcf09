import json

import numpy as np
import pytest

from endosynth.errors import InputError

SHAPE = (48, 64)
TRIANGLE = [[16, 12, 48, 12, 48, 36]]
RECTANGLE = [[16, 12, 48, 12, 48, 36, 16, 36]]


def make_coco_json(segmentation):
    """Return one annotation, with the stale absolute path and the string image ID that annotation tools write."""
    content = {
        "images": [{"id": 5, "file_name": "1.jpg", "path": "/datasets/x/1.jpg", "width": 64, "height": 48}],
        "categories": [{"id": 9, "name": "polyp"}],
        "annotations": [{"image_id": "5", "category_id": 9, "segmentation": segmentation, "bbox": [16, 12, 32, 24]}],
    }
    return json.dumps(content)


@pytest.fixture
def box_only_input(tmp_path, factory):
    factory.save_file(tmp_path / "set/test/patient_7/1.jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "set/first.json", make_coco_json([[]]))
    return tmp_path


def test_coco_reads_split_and_group_from_directories(box_only_input, factory):
    (record,) = factory.read_source(box_only_input).records
    assert (record.labels, record.split, record.group, record.mask_reader) == (("polyp",), "test", "patient_7", None)


def test_coco_reports_conflicting_annotation_and_outside_table(box_only_input, factory):
    factory.save_file(box_only_input / "set/second.json", make_coco_json(TRIANGLE))
    factory.save_file(box_only_input / "patients.csv", "file,patient\n1.jpg,7\n")
    conflict_problem, table_problem = factory.read_source(box_only_input).problems
    assert "annotated again, differently, in set/second.json" in conflict_problem
    assert "outside every dataset directory" in table_problem


def test_coco_reads_polygons_run_lengths_and_patient_table(tmp_path, factory):
    segmentations = {"train": RECTANGLE, "test": {"size": SHAPE, "counts": [48, 10, 48 * 63 - 10]}}
    for split, segmentation in segmentations.items():
        factory.save_file(tmp_path / f"{split}2017/1.jpg", factory.make_tissue(0))
        factory.save_file(tmp_path / f"annotations/instances_{split}2017.json", make_coco_json(segmentation))
    factory.save_file(tmp_path / "patients.csv", "file,patient\ntrain2017/1.jpg,1\ntest2017/1.jpg,2\n")
    test, train = factory.read_source(tmp_path).records
    assert [(record.split, record.group) for record in (train, test)] == [("train", "1"), ("test", "2")]
    assert train.mask_reader(SHAPE)[12:36, 16:48].all()
    assert train.mask_reader(SHAPE).sum() == 32 * 24
    assert np.argwhere(test.mask_reader(SHAPE)).tolist() == [[row, 1] for row in range(10)]
    assert train.boxes == (("polyp", 0.25, 0.25, 0.75, 0.75),)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda text: text.encode("utf-16"), id="UTF-16"),
        pytest.param(lambda text: text.replace('"5"', "5.0"), id="float ID"),
        pytest.param(lambda text: text.replace('"polyp"', '" polyp "'), id="padded name"),
    ],
)
def test_coco_accepts_serialization_variants(tmp_path, factory, transform):
    factory.save_file(tmp_path / "1.jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "a.json", transform(make_coco_json(RECTANGLE)))
    source = factory.read_source(tmp_path)
    assert source.mask_classes == ("background", "polyp")
    assert source.records[0].mask_reader(SHAPE).sum() == 32 * 24


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:150], "cannot be read as COCO"),
        (lambda text: text.replace('"5"', "6"), "image ID 6, which it does not list"),
        (lambda text: text.replace('"images": [', '"images": [{"id": 5, "file_name": "2.jpg"}, '), "have the ID 5"),
    ],
)
def test_coco_rejects_file_that_would_lose_annotations(tmp_path, factory, convert_frames, corrupt, message):
    factory.save_file(tmp_path / "1.jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "a.json", corrupt(make_coco_json(TRIANGLE)))
    with pytest.raises(InputError, match=message):
        convert_frames(tmp_path)


@pytest.mark.parametrize("coordinate", [None, float("nan"), float("inf")])
def test_coco_rejects_non_finite_vertex(tmp_path, factory, convert_frames, coordinate):
    factory.save_file(tmp_path / "1.jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "a.json", make_coco_json([[8, 6, coordinate, 6, 24, 18]]))
    with pytest.raises(InputError, match=r"segmentation of 1\.jpg"):
        convert_frames(tmp_path)
