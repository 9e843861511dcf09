"""Exports of annotation tools: Pascal VOC, labelme, CVAT, Label Studio, Roboflow and nnU-Net."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from endosynth.errors import InputError

SHAPE = (48, 64)
BOX = (0.25, 0.25, 0.75, 0.75)
RECTANGLE = [[16, 12], [48, 12], [48, 36], [16, 36]]
RECTANGLE_MASK = np.pad(np.ones((24, 32), np.uint8), ((12, 12), (16, 16)))


def make_voc_xml(*labels, width=64, height=48):
    box = "<bndbox><xmin>17</xmin><ymin>13</ymin><xmax>48</xmax><ymax>36.0</ymax></bndbox>"
    objects = "".join(f"<object><name>{label}</name>{box}</object>" for label in labels)
    return f"<annotation><size><width>{width}</width><height>{height}</height></size>{objects}</annotation>"


def make_labelme_json(*shapes):
    return json.dumps({"flags": {}, "shapes": shapes, "imageHeight": 48, "imageWidth": 64})


def test_voc_reads_boxes_labels_and_split_lists(read_files):
    source = read_files(
        {
            **dict.fromkeys(f"JPEGImages/{stem}.jpg" for stem in "abcd"),
            "Annotations/a.xml": make_voc_xml("snare"),
            "Annotations/b.xml": make_voc_xml("clip", width=0, height=0),
            "Annotations/c.xml": make_voc_xml(),
            "ImageSets/Main/train.txt": "a\nc\n",
            "ImageSets/Main/test.txt": "b\n",
        }
    )
    assert [(record.labels, record.boxes, record.split) for record in source.records] == [
        (("snare",), (("snare", *BOX),), "train"),
        (("clip",), (("clip", *BOX),), "test"),
        ((), (), "train"),
    ]
    assert source.excluded == [("JPEGImages/d.jpg", "not annotated")]


def test_voc_keeps_order_of_numbered_class_list(read_files):
    source = read_files({"a.jpg": None, "a.xml": make_voc_xml("clip"), "class_list.txt": "2 clip\n1 snare\n3 bag\n"})
    assert source.box_classes == ("snare", "clip", "bag")


def test_voc_keeps_masks_next_to_boxes(read_files):
    source = read_files({"images/a.jpg": None, "xml/a.xml": make_voc_xml("polyp"), "masks/a.png": RECTANGLE_MASK * 255})
    assert source.mask_classes == ("background", "polyp")
    assert (source.records[0].mask_reader(SHAPE) == RECTANGLE_MASK).all()


def test_voc_pairs_repeated_stems_by_directory(read_files):
    contents = {f"Image/video{video}/1.jpg": None for video in (1, 2)}
    contents |= {"Annotation/video1/1.xml": make_voc_xml("snare"), "Annotation/video2/1.xml": make_voc_xml("clip")}
    actual = [(record.group, record.labels) for record in read_files(contents).records]
    assert actual == [("video1", ("snare",)), ("video2", ("clip",))]


@pytest.mark.parametrize("content", [make_voc_xml("polyp")[:-30], make_voc_xml("polyp").replace("17", "nan")])
def test_voc_rejects_invalid_file(read_files, content):
    with pytest.raises(InputError, match=r"a\.xml cannot be read as Pascal VOC"):
        read_files({"a.jpg": None, "a.xml": content})


def encode_labelme_mask():
    buffer = io.BytesIO()
    Image.new("L", (32, 24), 1).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


@pytest.mark.parametrize(
    "shape",
    [
        {"shape_type": "polygon", "points": RECTANGLE},
        {"shape_type": "mask", "points": [[16, 12], [47, 35]], "mask": encode_labelme_mask()},
    ],
    ids=["polygon", "mask"],
)
def test_labelme_reads_masks(read_files, shape):
    source = read_files({"a.jpg": None, "a.json": make_labelme_json({"label": "adenoma", **shape})})
    (record,) = source.records
    assert (source.mask_classes, record.boxes) == (("background", "adenoma"), (("adenoma", *BOX),))
    assert (record.mask_reader(SHAPE) == RECTANGLE_MASK).all()


@pytest.mark.parametrize("label", [None, " "])
def test_labelme_rejects_shape_without_label(read_files, label):
    with pytest.raises(InputError, match="a shape has no label"):
        read_files({"a.jpg": None, "a.json": make_labelme_json({"label": label, "points": RECTANGLE})})


def test_labelme_gives_no_mask_to_frame_with_rectangle(read_files):
    circle = {"label": "polyp", "shape_type": "circle", "points": [[32, 24], [32, 34]]}
    rectangle = {"label": "polyp", "shape_type": "rectangle", "points": [[48, 36], [16, 12]]}
    contents = {
        "a.jpg": None,
        "a.json": make_labelme_json(circle),
        "b.jpg": None,
        "b.json": make_labelme_json(rectangle),
    }
    circle_record, rectangle_record = read_files(contents).records
    assert circle_record.mask_reader(SHAPE).sum() == pytest.approx(np.pi * 10**2, rel=0.05)
    assert (rectangle_record.mask_reader, rectangle_record.boxes) == (None, (("polyp", *BOX),))


@pytest.mark.parametrize(
    "element",
    [
        '<polygon label="polyp" points="16,12;48,12;48,36;16,36"/>',
        '<mask label="polyp" rle="0, 768" left="16" top="12" width="32" height="24"/>',
    ],
    ids=["polygon", "mask"],
)
def test_cvat_xml_keeps_class_ids(read_files, element):
    labels = "<labels><label><name>ulcer</name></label><label><name>polyp</name></label></labels>"
    image = f'<image name="a.jpg" subset="Test" width="64" height="48">{element}</image>'
    xml = f"<annotations><meta><task>{labels}</task></meta>{image}</annotations>"
    source = read_files({"images/a.jpg": None, "annotations.xml": xml})
    (record,) = source.records
    assert (source.mask_classes, record.split) == (("background", "ulcer", "polyp"), "test")
    assert (record.mask_reader(SHAPE) == 2 * RECTANGLE_MASK).all()


def test_cvat_mask_export_uses_label_map_and_skips_instance_masks(read_files):
    source = read_files(
        {
            "JPEGImages/a.jpg": None,
            "SegmentationClass/a.png": RECTANGLE_MASK[..., None] * np.uint8([10, 200, 90]),
            "SegmentationObject/a.png": RECTANGLE_MASK[..., None] * np.uint8([128, 0, 0]),
            "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nulcer:200,9,9::\npolyp:10,200,90::\n",
        }
    )
    (record,) = source.records
    assert source.mask_classes == ("background", "ulcer", "polyp")
    assert (record.mask_reader(SHAPE) == 2 * RECTANGLE_MASK).all()


@pytest.mark.parametrize("name", ["overlays/a.png", "instance_masks/a.png", "images/a_overlay.jpg"])
def test_visualization_is_not_a_frame(read_files, name):
    source = read_files({"images/a.jpg": None, "masks/a.png": RECTANGLE_MASK, name: None})
    assert ([record.name for record in source.records], source.problems) == (["images/a.jpg"], [])
    assert source.excluded == [(name, "instance mask or visualization")]


def make_coco_json(file_name, categories):
    annotation = {"image_id": 0, "category_id": 2, "bbox": [16, 12, 32, 24]}
    image = {"id": 0, "file_name": file_name, "width": 64, "height": 48}
    return json.dumps({"images": [image], "categories": categories, "annotations": [annotation]})


@pytest.mark.parametrize("path", ["..\\..\\media\\upload\\4\\a.png", "/data/upload/4/a.png", "s3://bucket/a.png"])
def test_coco_resolves_server_path_by_base_name(read_files, path):
    source = read_files({"images/a.png": None, "result.json": make_coco_json(path, [{"id": 2, "name": "polyp"}])})
    assert ([record.name for record in source.records], source.problems) == (["images/a.png"], [])


def test_coco_does_not_resolve_relative_path_to_other_directory(read_files):
    content = make_coco_json("patient_8/a.png", [{"id": 2, "name": "polyp"}])
    assert "there is no image" in read_files({"patient_7/a.png": None, "result.json": content}).problems[0]


def test_coco_orders_classes_by_id_without_roboflow_supercategory(read_files):
    categories = [
        {"id": 0, "name": "tools", "supercategory": "none"},
        {"id": 2, "name": "clip", "supercategory": "tools"},
        {"id": 1, "name": "snare", "supercategory": "tools"},
    ]
    source = read_files({"train/a.png": None, "train/_annotations.coco.json": make_coco_json("a.png", categories)})
    assert source.box_classes == ("snare", "clip")


@pytest.mark.parametrize(("name", "classes"), [("_classes.csv", ("clip", "mask")), ("labels.csv", ("alpha", "beta"))])
def test_one_hot_table_gives_labels(read_files, name, classes):
    table = f"filename, {', '.join(classes)}\na.jpg, 0, 1\nb.jpg, 1, 0\n"
    source = read_files({"train/a.jpg": None, "train/b.jpg": None, f"train/{name}": table})
    assert [record.labels for record in source.records] == [classes[1:], classes[:1]]


def test_one_hot_table_accepts_blank_cells_and_any_column_order(read_files):
    source = read_files({"a.jpg": None, "b.jpg": None, "_classes.csv": "clip,snare,filename\n1,,a.jpg\n,1,b.jpg\n"})
    assert [record.labels for record in source.records] == [("clip",), ("snare",)]


def test_table_of_unrelated_flags_gives_no_labels(read_files):
    source = read_files({"a.jpg": None, "b.jpg": None, "labels.csv": "file,sex,smoker\na.jpg,1,1\nb.jpg,0,1\n"})
    assert [record.labels for record in source.records] == [(), ()]


def test_table_gives_boxes(read_files):
    table = "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,48,polyp,16,12,48,36\n"
    assert read_files({"a.jpg": None, "_annotations.csv": table}).records[0].boxes == (("polyp", *BOX),)


def test_roboflow_mask_export_gives_class_names(read_files):
    table = "Pixel Value, Class\n0, background\n1, ulcer\n2, polyp\n"
    source = read_files({"train/a.jpg": None, "train/a_mask.png": 2 * RECTANGLE_MASK, "train/_classes.csv": table})
    assert source.mask_classes == ("background", "ulcer", "polyp")


def test_roboflow_copies_of_one_image_are_linked(read_files):
    source = read_files(dict.fromkeys(["left_jpg.rf.0a.jpg", "left_jpg.rf.1b.jpg", "right_jpg.rf.2c.jpg"]))
    assert [record.linked_ids for record in source.records] == [("roboflow left",)] * 2 + [("roboflow right",)]


@pytest.mark.parametrize("labels", [{"background": 0, "ulcer": 1, "polyp": 2}, {"0": "bg", "2": "polyp", "1": "ulcer"}])
def test_nnunet_keeps_class_ids_and_test_split(read_files, labels):
    contents = {"dataset.json": json.dumps({"labels": labels})}
    for subset, case in [("Tr", "a"), ("Ts", "b")]:
        contents |= {f"images{subset}/{case}_0000.png": None, f"labels{subset}/{case}.png": 2 * RECTANGLE_MASK}
    source = read_files(contents)
    assert (source.mask_classes, source.excluded) == (("background", "ulcer", "polyp"), [])
    assert [(record.labels, record.split) for record in source.records] == [((), ""), ((), "test")]
    assert (source.records[0].mask_reader(SHAPE) == 2 * RECTANGLE_MASK).all()


def test_nnunet_rejects_undeclared_label_value(tmp_path, read_files, convert_frames):
    description = json.dumps({"labels": {"background": 0, "polyp": 1}})
    read_files({"dataset.json": description, "imagesTr/a_0000.png": None, "labelsTr/a.png": 255 * RECTANGLE_MASK})
    with pytest.raises(InputError, match=r"labelsTr/a\.png has the value 255"):
        convert_frames(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("coco.json", '{"images": [], "file_name": 0, "category_id": 0, "a": ' + "[" * 200_000 + "}"),
        ("a.json", '{"shapes": ' + "[" * 200_000),
        ("data.yaml", "names: " + "[" * 600),
    ],
    ids=["COCO", "labelme", "YOLO"],
)
def test_deeply_nested_annotation_file_is_rejected(read_files, name, content):
    contents = {"images/a.jpg": None, name: content}
    if name == "data.yaml":
        contents["labels/a.txt"] = "0 .5 .5 .5 .5"
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_files(contents)
