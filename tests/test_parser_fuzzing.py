"""Fuzz tests: given a randomly corrupted file, every parser returns a valid result or raises `InputError`."""

import io
import json
import random
import re
import zipfile
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np
import pydicom
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from endosynth.annotation.prompt_table import PromptTable
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.errors import InputError
from endosynth.io.file_tree import FileTree
from endosynth.preparation.convert import convert_sources
from endosynth.preparation.inputs import extract_archives, read_inputs
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.class_names import unify_class_names
from endosynth.readers.analysis.answer_file import read_answer_file
from endosynth.readers.design import CLASSES
from endosynth.study.planning.overrides import load_overrides

FUZZ_TOKENS = ["", "0", "-1", "255", "1e999", "nan", "9" * 30, "²", "é", '"', "\0", "\n", ",", "..", "[]", "x" * 300]
FUZZ_JSON_VALUES = [None, True, 0, -1, 0.5, 10**30, float("nan"), float("inf"), "", "x", [], [[]], [-1, 769], {}]


def encode_pixels(pixels, image_format):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return buffer.getvalue()


def make_image_file(image_format="PNG"):
    return encode_pixels(np.random.default_rng(0).integers(60, 200, (24, 32, 3), np.uint8), image_format)


def make_mask_file(value):
    return encode_pixels(np.pad(np.full((8, 8), value, np.uint8), ((8, 8), (12, 12))), "PNG")


def make_zip_file(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def make_video_file(container_format, codec):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container_format) as container:
        stream = container.add_stream(codec, 25, width=32, height=24)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.open(io.BytesIO(make_image_file())))))
        container.mux(stream.encode())
    return buffer.getvalue()


def make_dicom_file(transfer_syntax, *fragments):
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.VLEndoscopicImageStorage
    dicom.SOPInstanceUID = "1.2.3"
    dicom.PatientID = "7"
    dicom.FrameTime = 1000
    frames = np.random.default_rng(0).integers(60, 200, (2, 24, 32, 3), np.uint8)
    dicom.set_pixel_data(frames, "RGB", 8, generate_instance_uid=False)
    if fragments:
        dicom.PixelData = pydicom.encaps.encapsulate(list(fragments))
        dicom.PhotometricInterpretation = "YBR_FULL_422"
    dicom.file_meta.TransferSyntaxUID = transfer_syntax
    buffer = io.BytesIO()
    dicom.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def make_coco_content(segmentation):
    return {
        "images": [{"id": 5, "file_name": "1.png", "width": 32, "height": 24}],
        "categories": [{"id": 9, "name": "polyp"}],
        "annotations": [{"image_id": 5, "category_id": 9, "segmentation": segmentation, "bbox": [8, 6, 16, 12]}],
    }


class LayoutCase(NamedTuple):
    target_files: dict  # one of these is corrupted
    image_name: str | None = None  # an intact image that the layout also needs

    def get_files(self):
        return {self.image_name: IMAGE, **self.target_files} if self.image_name else self.target_files


IMAGE = make_image_file()
MASK = make_mask_file(255)
DATASET_FILES = {
    "metadata.csv": "file_name,mask_file_name,label,group,split,origin,fold,boxes\n"
    'images/1.png,masks/1.png,polyp,7,train,real,1,"[[""polyp"", 0.1, 0.1, 0.5, 0.5]]"\n',
    "dataset.json": {"classes": ["polyp"], "mask_classes": ["background", "polyp"], "made_by": {"clean": True}},
    "images/1.png": IMAGE,
    "masks/1.png": make_mask_file(1),
}
YOLO_FILES = {"labels/1.txt": "0 .2 .2 .8 .2 .5 .9\n1 .5 .5 .5 .5\n", "data.yaml": "names: [ulcer, polyp]\n"}
CHOLECT45_FILES = {
    "triplet/VID01.txt": "0,1,0\n",
    "dict/triplet.txt": "0:hook,dissect,liver\n1:hook,null_verb,null_target\n",
    "phase_annotations/video01-phase.txt": "Frame\tPhase\n0\tPreparation\n30\tClippingCutting\n",
}
CHOLECT50_LABELS = {
    "categories": {"triplet": {"0": "hook,dissect,liver"}, "instrument": {"0": "hook"}, "phase": {"1": "preparation"}},
    "annotations": {"0": [[0, 0, 1, 0.25, 0.5, 0.5, 0.25, 0, 0, 1, -1, -1, -1, -1, 1]]},
}
RECORDINGS = {
    "a.mp4": make_video_file("mp4", "h264"),
    "a.avi": make_video_file("avi", "mpeg4"),
    "a.mkv": make_video_file("matroska", "mpeg4"),
    "a.mpg": make_video_file("mpeg", "mpeg2video"),
    "plain.dcm": make_dicom_file(pydicom.uid.ExplicitVRLittleEndian),
    "jpeg.dcm": make_dicom_file(pydicom.uid.JPEGBaseline8Bit, make_image_file("jpeg"), make_image_file("jpeg")),
    "video.dcm": make_dicom_file(pydicom.uid.MPEG4HP41, make_video_file("mp4", "h264")),
}
LAYOUTS = {
    "table": LayoutCase({"a.csv": "file,label,patient,split,fold\n1.png,polyp,7,train,1\n"}, "1.png"),
    "split list": LayoutCase({"train.txt": "images/1.png polyp\n"}, "images/1.png"),
    "coco polygon": LayoutCase({"a.json": make_coco_content([[8, 6, 24, 6, 24, 18]])}, "1.png"),
    "coco run lengths": LayoutCase({"a.json": make_coco_content({"counts": [24, 10, 734]})}, "1.png"),
    "yolo": LayoutCase(YOLO_FILES, "images/1.png"),
    "cholect45": LayoutCase(CHOLECT45_FILES, "data/VID01/000000.png"),
    "cholect50": LayoutCase({"labels/VID01.json": CHOLECT50_LABELS}, "videos/VID01/000000.png"),
    "dataset": LayoutCase(DATASET_FILES),
    "mask": LayoutCase({"masks/1.png": MASK}, "images/1.png"),
    "images": LayoutCase({f"1.{suffix}": make_image_file(suffix) for suffix in ("jpeg", "tiff", "bmp", "webp", "gif")}),
    "zip": LayoutCase({"a.zip": make_zip_file({"images/1.png": IMAGE, "masks/1.png": MASK})}),
}


def serialize_content(content):
    if isinstance(content, dict):
        content = json.dumps(content)
    return content.encode() if isinstance(content, str) else content


def corrupt_json_value(node, rng):
    """Return a copy of `node` with one nested value replaced or deleted."""
    if not isinstance(node, dict | list) or rng.random() < 0.1:
        return rng.choice(FUZZ_JSON_VALUES)
    node = node.copy()
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = corrupt_json_value(node[key], rng)
    return node


def corrupt_content(content, rng):
    """Return the bytes of `content`, either truncated or with one JSON value, token or byte changed."""
    if rng.random() < 0.1:
        serialized = serialize_content(content)
        return serialized[: rng.randrange(len(serialized))]
    if isinstance(content, dict):
        return json.dumps(corrupt_json_value(content, rng)).encode()
    if isinstance(content, str):
        start, end = rng.choice([token.span() for token in re.finditer(r"[\w.]+|\W", content)])
        return (content[:start] + rng.choice(FUZZ_TOKENS) + content[end:]).encode()
    offset = rng.randrange(-150, 150) % len(content)  # headers are at the start or the end
    return content[:offset] + bytes([rng.randrange(256)]) + content[offset + 1 :]


@pytest.fixture
def write_files(tmp_path_factory):
    """A function that writes {relative path: content} into a new directory, and returns the directory."""

    def write_directory(files):
        directory = tmp_path_factory.mktemp("fuzz") / "in"
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(serialize_content(content))
        return directory

    return write_directory


def with_random_rng(test):
    """Run `test` repeatedly, each time with a different `rng` argument."""
    allow_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
    return allow_fixtures(given(rng=st.randoms(use_true_random=True))(test))


def convert_input(directory):
    """Return the converted frames and the mask classes."""
    prepare_settings = PrepareSettings(clean=False, filter=False)
    trees = extract_archives([FileTree.scan(directory)], directory.parent / "temporary", prepare_settings)
    (sources,) = read_inputs([directory], trees, prepare_settings)
    mask_classes = unify_class_names(sources)
    return convert_sources(sources, directory.parent / "out", prepare_settings, mask_classes), mask_classes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_intact_layout_gives_frames(write_files, layout):
    frames, _ = convert_input(write_files(LAYOUTS[layout].get_files()))
    assert frames


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow warns about corrupt files
@pytest.mark.parametrize("layout", LAYOUTS)
@with_random_rng
def test_corrupt_layout_is_rejected_or_gives_valid_frames(write_files, layout, rng):
    case = LAYOUTS[layout]
    name = rng.choice(list(case.target_files))
    directory = write_files(case.get_files() | {name: corrupt_content(case.target_files[name], rng)})
    with suppress(InputError):
        frames, mask_classes = convert_input(directory)
        for frame in frames:
            assert frame.record.split in ("", "train", "val", "test")
            assert all(isinstance(cell, str) for cell in frame.to_metadata_row().values())
            assert all(0 <= box.left < box.right <= 1 and 0 <= box.top < box.bottom <= 1 for box in frame.record.boxes)
            assert set(frame.mask_class_ids) <= {*range(len(mask_classes)), IGNORE_INDEX}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom warns about corrupt files
@pytest.mark.parametrize("name", RECORDINGS)
def test_corrupt_recording_is_rejected_by_name_or_gives_valid_frames(write_files, name):
    trial_count = 60
    intact = RECORDINGS[name]
    directory = write_files({name: intact})
    assert convert_input(directory)[0]
    rng = random.Random(name)
    rejection_count = 0
    for _ in range(trial_count):
        content = bytearray(intact[: rng.randrange(1, len(intact))] if rng.random() < 0.1 else intact)
        for _ in range(3):
            content[rng.randrange(-900, 900) % len(content)] = rng.randrange(256)  # near the start or the end
        (directory / name).write_bytes(content)
        try:
            frames, _ = convert_input(directory)
        except InputError as error:
            assert name in str(error)
            rejection_count += 1
        else:
            assert frames
            assert all(frame.record.name.startswith(name) and frame.size >= 16 for frame in frames)
    assert rejection_count < trial_count


@with_random_rng
def test_corrupt_dataset_is_rejected_or_fully_readable(write_files, rng):
    name = rng.choice(list(DATASET_FILES))
    directory = write_files(DATASET_FILES | {name: corrupt_content(DATASET_FILES[name], rng)})
    with suppress(InputError):
        dataset = Dataset.open(directory)
        assert dataset.compute_digest()
        assert len(dataset.get_fingerprints()) == len(dataset)
        for index in range(len(dataset)):
            assert dataset.read_image(index).shape == (*dataset.read_mask(index).shape, 3)


@with_random_rng
def test_corrupt_reader_response_does_not_change_other_responses(write_files, rng):
    rows = [[f"r{index // 2}", f"i{index % 2}", CLASSES[index % 2], rng.choice(CLASSES)] for index in range(6)]
    lines = [",".join(row) for row in rows]
    corrupt_index = rng.randrange(len(rows))
    lines[corrupt_index] = corrupt_content(lines[corrupt_index], rng).decode()
    path = write_files({"a.csv": "\n".join(["reader,image,truth,answer", *lines])}) / "a.csv"
    with suppress(InputError):
        parsed_rows = read_answer_file(path)[["reader", "image", "truth", "answer"]].to_numpy().tolist()
        assert all(row in parsed_rows for row in rows[:corrupt_index] + rows[corrupt_index + 1 :])
        assert all(truth in CLASSES and answer in ("", *CLASSES) for _, _, truth, answer in parsed_rows)


@with_random_rng
def test_corrupt_prompt_table_is_rejected_or_gives_boxes_inside_image(write_files, rng):
    text = "file,label,xmin,ymin,xmax,ymax,x,y,object_id\n1.png,polyp,8,6,24,18,,,1\n1.png,polyp,,,,,12,10,1\n"
    directory = write_files(DATASET_FILES | {"boxes.csv": corrupt_content(text, rng)})
    with suppress(InputError):
        table = PromptTable.read(directory / "boxes.csv")
        for prompts in table.get_prompts(Dataset.open(directory), None).values():
            boxes = [prompt.box for prompt in prompts if prompt.box]
            assert all(0 <= left < right <= 1 and 0 <= top < bottom <= 1 for left, top, right, bottom in boxes)


@with_random_rng
def test_corrupt_plan_is_rejected_or_round_trips(write_files, rng):
    def load_plan(content):
        return load_overrides(write_files({"a.toml": content}) / "a.toml").plans[0]

    text = 'seed = 1\nimages = {count = 9}\n[generator]\nname = "imagen"\npreset = "tiny"\nbase = {steps = 2}\n'
    with suppress(InputError):
        plan = load_plan(corrupt_content(text, rng))
        assert load_plan(plan.to_toml()) == plan
