"""The layout of each public dataset, on a small fixture that follows its authors' description."""

import json

import numpy as np
import pytest

SHAPE = (48, 64)
TRIPLETS = {0: "grasper,retract,gallbladder", 1: "hook,dissect,cystic_duct", 2: "hook,null_verb,null_target"}
PROMPT = "grasper retract gallbladder and hook dissect cystic duct in calot triangle dissection"


def make_cholect50_instance(triplet_id, box=(-1, -1, -1, -1)):
    instrument_id = 0 if triplet_id >= 0 else -1
    return [triplet_id, instrument_id, 1, *box, 0, 0, 1, -1, -1, -1, -1, 1]


def write_cholect50(directory, factory, video_ids):
    labels = {
        "categories": {"triplet": TRIPLETS, "instrument": {0: "grasper"}, "phase": {1: "carlot-triangle-dissection"}},
        "annotations": {
            0: [make_cholect50_instance(1), make_cholect50_instance(0, box=(0.25, 0.5, 0.5, 0.25))],
            7: [make_cholect50_instance(2)],
            8: [make_cholect50_instance(-1)],
        },
    }
    for video_id in video_ids:
        factory.save_file(directory / f"labels/VID{video_id:02}.json", json.dumps(labels))
        for frame in (0, 7, 8, 9):
            image = factory.make_tissue([video_id, frame])
            factory.save_file(directory / f"videos/VID{video_id:02}/{frame:06}.png", image)
    return directory


def test_cholect50_gives_triplets_prompts_and_boxes(tmp_path, factory):
    source = factory.read_source(write_cholect50(tmp_path, factory, [111]))
    phase = "calot triangle dissection"
    assert [record.texts for record in source.records] == [(PROMPT,), (f"hook in {phase}",), (phase,)]
    assert source.records[0].labels == (TRIPLETS[0], TRIPLETS[1])
    assert source.records[0].boxes == (("grasper", 0.25, 0.5, 0.75, 0.75),)
    assert source.excluded == [("videos/VID111/000009.png", "not annotated")]


@pytest.mark.slow
def test_cholect50_uses_official_folds(tmp_path, factory, prepare_dataset):
    directory = write_cholect50(tmp_path / "in", factory, [79, 80, 96, 31, 42, 78])
    result, dataset = prepare_dataset(directory, folds=5, fold=2)
    assert {source.split("/")[1] for source in dataset.split("test").table["source"]} == {"VID80", "VID96"}
    assert result.grouping == "video"


def test_cholect45_reads_phases_from_cholec80(tmp_path, factory):
    factory.save_file(tmp_path / "dict/triplet.txt", "".join(f"{index}:{name}\n" for index, name in TRIPLETS.items()))
    factory.save_file(tmp_path / "triplet/VID56.txt", "0,0,0,0\n2,1,1,0\n")
    phases = "Frame\tPhase\n0\tPreparation\n30\tCalotTriangleDissection\n"
    factory.save_file(tmp_path / "phase_annotations/video56-phase.txt", phases)
    for frame in (0, 2):
        factory.save_file(tmp_path / f"data/VID56/{frame:06}.png", factory.make_tissue(frame))
    records = factory.read_source(tmp_path).records
    assert [(record.texts, record.fold) for record in records] == [(("preparation",), 5), ((PROMPT,), 5)]


def test_cholec80_builds_prompts_from_tools_and_phases(tmp_path, factory, convert_frames):
    factory.write_video(tmp_path / "videos/video01.mp4", [factory.make_tissue(index // 25) for index in range(60)])
    phases = "Frame\tPhase\n0\tPreparation\n20\tGallbladderRetraction\n"
    factory.save_file(tmp_path / "phase_annotations/video01-phase.txt", phases)
    tools = "Frame\tGrasper\tSpecimenBag\n0\t0\t0\n25\t1\t0\n50\t1\t1\n"
    factory.save_file(tmp_path / "tool_annotations/video01-tool.txt", tools)
    assert [frame.record.texts[0] for frame in convert_frames(tmp_path)] == [
        "preparation",
        "grasper in gallbladder extraction",
        "grasper and specimen bag in gallbladder extraction",
    ]


@pytest.mark.slow
def test_cholecseg8k_gives_masks_prompts_and_cutouts(tmp_path, factory, prepare_dataset):
    gray_values = np.repeat(np.array([50, 21, 21, 31, 255, 0], np.uint8), 8)[:, None].repeat(64, 1)
    directory = tmp_path / "in/video01/video01_00080"
    factory.save_file(directory / "frame_80_endo.png", factory.make_tissue(0))
    factory.save_file(directory / "frame_80_endo_watershed_mask.png", np.dstack([gray_values] * 3))
    factory.save_file(directory / "frame_80_endo_color_mask.png", factory.make_tissue(1))
    _, dataset = prepare_dataset(tmp_path / "in", split=False, cutouts=True)
    assert list(dataset.table["text"]) == ["liver and grasper", "liver", "grasper", "liver and grasper"]
    assert list(dataset.table["origin"]) == ["real"] + ["pseudosynthetic"] * 3
    assert list(dataset.read_mask(0)[::8, 30]) == [0, 2, 2, 5, 255, 255]
    assert (dataset.read_image(1).any(axis=2) == (gray_values == 21)).all()


def test_glenda_1_0_masks_only_annotated_and_healthy_frames(tmp_path, factory):
    for name in [
        "pathology/frames/v_3_s_0-9/f_1_a",
        "pathology/frames/v_3_s_20-29/f_2",
        "no_pathology/frames/v_4_s_0-9/f_1",
    ]:
        factory.save_file(tmp_path / f"DS/{name}.jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "DS/pathology/annotations/v_3_s_0-9/f_1/ovary_a_12.png", factory.make_disc())
    source = factory.read_source(tmp_path)
    healthy, annotated, unannotated = source.records
    assert source.mask_classes == ("background", "ovary")
    assert (annotated.mask_reader(SHAPE) == factory.make_disc(value=1)).all()
    assert unannotated.mask_reader is None
    assert not healthy.mask_reader(SHAPE).any()
    assert annotated.group == unannotated.group != healthy.group


@pytest.mark.parametrize("subdirectory", ["", "no_pathology"])
def test_glenda_healthy_download_is_recognized_alone(tmp_path, factory, subdirectory):
    for sequence in ("0-9", "20-29"):
        factory.save_file(tmp_path / f"no_pathology/frames/v_4_s_{sequence}/f_1.jpg", factory.make_tissue(0))
    records = factory.read_source(tmp_path / subdirectory).records
    actual = [(record.labels, record.group, record.mask_reader(SHAPE).any()) for record in records]
    assert actual == [(("no_pathology",), "glenda-video-4", False)] * 2


def test_hyperkvasir_gives_directory_labels_and_official_folds(tmp_path, factory):
    for name in ["lower-gi-tract/pathological-findings/polyps/a", "upper-gi-tract/anatomical-landmarks/z-line/b"]:
        factory.save_file(tmp_path / f"labeled-images/{name}.jpg", factory.make_tissue(0))
    labels = "Video file,Organ,Finding,Classification\na,Lower GI,polyps,x\n"
    factory.save_file(tmp_path / "labeled-images/image-labels.csv", labels)
    folds = "file-name;class-name;split-index\na.jpg;polyp;0\nb.jpg;normal-z-line;4\n"
    factory.save_file(tmp_path / "5_fold_split.csv", folds)
    actual = [(record.labels, record.group, record.fold) for record in factory.read_source(tmp_path).records]
    assert actual == [(("polyps",), "", 0), (("z-line",), "", 4)]


def test_polypgen_gives_centers_sequences_and_masks(tmp_path, factory):
    for directory, name in [("data_C2", "C2"), ("sequenceData/positive/seq1", "seq1")]:
        factory.save_file(tmp_path / f"{directory}/images_{name}/1.jpg", factory.make_tissue(0))
        factory.save_file(tmp_path / f"{directory}/bbox_image_{name}/1.jpg", factory.make_tissue(0))
        factory.save_file(tmp_path / f"{directory}/masks_{name}/1_mask.jpg", factory.make_disc())
    factory.save_file(tmp_path / "imagesAll_positive/1.jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "sequenceData/negativeOnly/seq1_neg/1.jpg", factory.make_tissue(1))
    source = factory.read_source(tmp_path)
    area = factory.make_disc(value=1).sum()
    assert [(record.center, record.group, record.mask_reader(SHAPE).sum()) for record in source.records] == [
        ("C2", "", area),
        ("unknown", "polypgen-seq1", area),
        ("unknown", "polypgen-seq1_neg", 0),
    ]
    assert source.mask_classes == ("background", "polyp")


@pytest.mark.parametrize("subdirectory", ["", "data_C3"])
def test_polypgen_center_pairs_misnamed_file(tmp_path, factory, subdirectory):
    factory.save_file(tmp_path / "data_C3/images_C3/C3_EndoCV2021_00489].jpg", factory.make_tissue(0))
    factory.save_file(tmp_path / "data_C3/masks_C3/C3_EndoCV2021_00489_mask.jpg", factory.make_disc())
    (record,) = factory.read_source(tmp_path / subdirectory).records
    assert record.center == "C3"
    assert record.mask_reader(SHAPE).sum() == factory.make_disc(value=1).sum()
