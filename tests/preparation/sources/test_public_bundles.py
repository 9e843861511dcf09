"""Public datasets that ship several subsets, file formats or annotation types. The fixtures follow their manuals."""

import json

import numpy as np
import pytest

from endosynth.errors import InputError

SHAPE = (48, 64)
MASK = np.pad(np.full((24, 32), 255, np.uint8), ((12, 12), (16, 16)))
BOX = ("polyp", 0.25, 0.25, 0.75, 0.75)


def test_pranet_test_sets_are_centers(read_files):
    contents = {}
    for subset in ["TrainDataset", "TestDataset/Alpha", "TestDataset/Beta"]:
        contents |= {f"{subset}/images/1.png": None, f"{subset}/masks/1.png": MASK}
    actual = [(record.split, record.center, record.labels) for record in read_files(contents).records]
    assert actual == [("test", "Alpha", ()), ("test", "Beta", ()), ("train", "", ())]


def test_frames_in_two_file_formats_are_read_once(read_files, factory):
    contents = {"metadata.csv": "frame_id,sequence_id,tif_image_path,tif_mask_path,png_image_path,png_mask_path\n"}
    for frame in (1, 2):
        paths = [
            f"{name}/{kind}/{frame}.{name.lower()}" for name in ("TIF", "PNG") for kind in ("Original", "Ground Truth")
        ]
        contents |= dict(zip(paths, [factory.make_tissue(frame), MASK] * 2, strict=True))
        contents["metadata.csv"] += f"{frame},7,{','.join(paths)}\n"
    source = read_files(contents)
    assert [(record.name, record.group, record.labels) for record in source.records] == [
        (f"PNG/Original/{frame}.png", "7", ()) for frame in (1, 2)
    ]
    assert (source.problems, {reason for _, reason in source.excluded}) == ([], {"copy in another file format"})


def test_different_frames_with_one_stem_are_both_read(read_files):
    assert len(read_files({"1.jpg": None, "1.png": None}).records) == 2


def test_sunseg_keeps_test_sets_and_groups_clips_by_case(read_files):
    contents = {}
    for subset, clip in [("TrainDataset", "1_1"), ("TestEasyDataset/Seen", "1_2"), ("TestHardDataset/Unseen", "2")]:
        contents[f"{subset}/Frame/case{clip}/a.jpg"] = None
        contents |= {f"{subset}/{kind}/case{clip}/a.png": MASK for kind in ("GT", "Edge", "Scribble", "Polygon")}
    source = read_files(contents)
    actual = [(record.split, record.group) for record in source.records]
    assert actual == [("test", "sun-case-1"), ("test", "sun-case-2"), ("train", "sun-case-1")]
    assert (source.records[0].mask_reader(SHAPE) == MASK // 255).all()


def test_endoscapes_excludes_frames_without_box_annotation(read_files):
    images = [{"id": frame, "file_name": f"12_{frame}.jpg", "width": 64, "height": 48} for frame in (1, 2)]
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [16, 12, 32, 24]}]
    content = {"categories": [{"id": 1, "name": "polyp"}], "annotations": annotations}
    source = read_files(
        {
            "test/12_1.jpg": None,
            "test/12_2.jpg": None,
            "test/annotation_coco.json": json.dumps(content | {"images": images[:1]}),
            "test/annotation_ds_coco.json": json.dumps(content | {"images": images}),
            "test/annotation_coco_vid.json": json.dumps(content | {"images": images}),
            "all_metadata.csv": "vid,frame\n12,1\n",
        }
    )
    assert [(record.boxes, record.group, record.split) for record in source.records] == [
        ((BOX,), "endoscapes-12", "test")
    ]
    assert source.excluded == [("test/12_2.jpg", "not annotated")]


def test_dsad_pairs_masks_and_groups_by_surgery(read_files):
    contents = {"multilabel/04/image00.png": None, "multilabel/04/mask00_liver.png": MASK}
    contents["multilabel/04/mask00_colon.png"] = 255 - MASK
    for organ in ("colon", "liver"):
        contents |= {f"{organ}/03/image00.png": None, f"{organ}/03/mask00.png": MASK}
    source = read_files(contents)
    actual = [(record.group, np.unique(record.mask_reader(SHAPE)).tolist()) for record in source.records]
    assert source.mask_classes == ("background", "colon", "liver")
    assert actual == [("dsad-03", [0, 1]), ("dsad-03", [0, 2]), ("dsad-04", [1, 2])]


def test_numbered_mask_next_to_numbered_image_is_paired(read_files):
    (record,) = read_files({"image00.png": None, "mask00.png": MASK}).records
    assert record.mask_path.name == "mask00.png"


def test_cholec80_frames_get_phase_of_their_second(read_files):
    phases = ["Preparation"] * 26 + ["ClippingCutting"] * 25
    source = read_files(
        {
            **{f"frames/video07/video07_00000{second}.png": b"" for second in (1, 2, 3)},
            "phase_annotations/video07-phase.txt": "Frame\tPhase\n"
            + "".join(f"{i}\t{x}\n" for i, x in enumerate(phases)),
            "tool_annotations/video07-tool.txt": "Frame\tHook\n0\t0\n25\t1\n50\t0\n",
        }
    )
    assert [record.texts for record in source.records] == [
        ("preparation",),
        ("hook in preparation",),
        ("clipping and cutting",),
    ]
    assert {record.group for record in source.records} == {"cholec-7"}


def test_ldpolypvideo_reads_boxes_and_test_split(read_files):
    source = read_files(
        {
            "Test/Images/101/0001.jpg": None,
            "Test/Annotations/101/0001.txt": "1\n16 12 48 36\n",
            "TrainValid/Images/1/0001.jpg": None,
            "TrainValid/Annotations/1/0001.txt": "0\n",
        }
    )
    assert [(record.split, record.boxes) for record in source.records] == [("test", (BOX,)), ("", ())]
    assert len({record.group for record in source.records}) == 2


def test_ldpolypvideo_rejects_wrong_box_count(read_files):
    with pytest.raises(InputError, match="announces 2 lines"):
        read_files({"Test/Images/1/1.jpg": None, "Test/Annotations/1/1.txt": "2\n16 12 48 36\n"})


def test_hyperkvasir_segmented_images_have_boxes(read_files):
    box = {"label": "polyp", "xmin": 16, "ymin": 12, "xmax": 48, "ymax": 36}
    boxes = json.dumps({"a": {"width": 64, "height": 48, "bbox": [box]}})
    source = read_files({"images/a.jpg": None, "masks/a.jpg": MASK, "bounding-boxes.json": boxes})
    assert (source.records[0].boxes, source.mask_classes) == ((BOX,), ("background", "polyp"))


@pytest.mark.slow
def test_hold_out_excludes_polypgen_sequences_of_unknown_center(tmp_path, factory, prepare_dataset):
    subsets = [f"data_C{center}" for center in (1, 2, 4)] + [f"sequenceData/positive/seq{number}" for number in (3, 16)]
    for index, subset in enumerate(subsets):
        directory = tmp_path / "in" / subset
        name = directory.name.removeprefix("data_")
        for frame in range(3):
            factory.save_file(directory / f"images_{name}/{frame}.jpg", factory.make_tissue([index, frame]))
            factory.save_file(directory / f"masks_{name}/{frame}_mask.jpg", MASK)
    result, dataset = prepare_dataset(tmp_path / "in", hold_out="C4", clean=False, filter=False)
    assert set(dataset.split("train", "val").table["centre"]) == {"C1", "C2", "C6"}
    assert result.left_out == {"unknown center": 3}


@pytest.mark.slow
def test_hold_out_excludes_rows_with_blank_center(tmp_path, factory, prepare_dataset):
    rows = ["file,patient,centre"]
    for index, center in enumerate(["A"] * 3 + ["B"] * 2 + ["", "unknown"]):
        factory.save_file(tmp_path / f"in/{index}.png", factory.make_tissue(index))
        rows.append(f"{index}.png,{index},{center}")
    factory.save_file(tmp_path / "in/table.csv", "\n".join(rows))
    result, _ = prepare_dataset(tmp_path / "in", hold_out="B", clean=False, filter=False)
    assert result.left_out == {"unknown center": 2}
