import pytest

from endosynth.errors import InputError


@pytest.mark.parametrize(
    ("line", "mask_classes"),
    [("1 .5 .5 .5 .5", ()), ("1 .25 .25 .75 .25 .75 .75 .25 .75", ("background", "ulcer", "polyp"))],
)
def test_yolo_reads_boxes_and_polygons(tmp_path, factory, line, mask_classes):
    factory.save_file(tmp_path / "data.yaml", "names: [ulcer, polyp]\n")
    factory.save_file(tmp_path / "labels/train/1.txt", line)
    factory.save_file(tmp_path / "labels/val/2.txt", "")
    for name in ["train/1", "val/2"]:
        factory.save_file(tmp_path / f"images/{name}.jpg", factory.make_tissue(0))
    source = factory.read_source(tmp_path)
    assert [(record.split, record.labels) for record in source.records] == [("train", ("polyp",)), ("val", ())]
    assert source.records[0].boxes == (("polyp", 0.25, 0.25, 0.75, 0.75),)
    assert source.mask_classes == mask_classes


def test_yolo_rejects_pixel_coordinates(tmp_path, factory):
    factory.save_file(tmp_path / "images/1.jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "labels/1.txt", "1 32 24 10 10")
    with pytest.raises(InputError, match="coordinates from 0 to 1"):
        factory.read_source(tmp_path)


@pytest.mark.parametrize(
    ("image_directory", "label_directory"), [("obj_train_data", "obj_train_data"), ("Images", "Labels")]
)
def test_yolo_reads_darknet_layout(tmp_path, factory, image_directory, label_directory):
    factory.save_file(tmp_path / "obj.names", "polyp\n")
    factory.save_file(tmp_path / "test.txt", f"data/{image_directory}/1.jpg\n")
    factory.save_file(tmp_path / label_directory / "1.txt", "0 .5 .5 .5 .5")
    factory.save_file(tmp_path / image_directory / "1.jpg", factory.make_tissue(0))
    (record,) = factory.read_source(tmp_path).records
    assert (record.split, record.boxes) == ("test", (("polyp", 0.25, 0.25, 0.75, 0.75),))


def test_yolo_excludes_split_without_label_files(tmp_path, factory):
    factory.save_file(tmp_path / "data.yaml", "names: [no, yes]\n")
    factory.save_file(tmp_path / "labels/train/1.txt", "1.000000e+00 .5 .5 .5 .5")
    for name in ["train/1", "train/2", "test/3"]:
        factory.save_file(tmp_path / f"images/{name}.jpg", factory.make_tissue(0))
    source = factory.read_source(tmp_path)
    assert [record.labels for record in source.records] == [("yes",), ()]
    assert source.excluded == [("images/test/3.jpg", "not annotated")]
