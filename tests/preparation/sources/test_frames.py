"""Videos, DICOM files and multi-page images."""

import av
import cv2
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from endosynth.errors import InputError
from endosynth.io.images import read_image


def create_dicom(instance_number, sop_class=pydicom.uid.VLEndoscopicImageStorage, **elements):
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = sop_class
    dicom.SOPInstanceUID = f"1.2.3.{instance_number}"
    dicom.update(elements)
    return dicom


def test_video_is_sampled_without_static_frames_as_one_group(tmp_path, factory, convert_frames):
    images = [factory.make_tissue(scene) for scene in (0, 1, 1, 1, 2) for _ in range(5)]
    frames = convert_frames(factory.write_video(tmp_path / "clip.mp4", images, rate=5))
    assert [frame.record.name for frame in frames] == ["clip.mp4#0", "clip.mp4#5", "clip.mp4#20"]
    assert len({frame.record.group for frame in frames}) == 1
    assert frames[0].grouping == "video"


def test_rotated_video_with_latin1_title_is_read_upright(tmp_path, factory, convert_frames):
    upright = factory.make_tissue(0, 48, 64)
    path = tmp_path / "clip.mp4"
    with av.open(path, "w") as container:
        container.metadata["title"] = "Tromso"
        stream = container.add_stream("mpeg4", 25, width=64, height=48, bit_rate=2_000_000)
        stream.set_display_rotation(90)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.rot90(upright, -1).copy(), format="rgb24")))
        container.mux(stream.encode())
    path.write_bytes(path.read_bytes().replace(b"Tromso", b"Troms\xf8"))
    (frame,) = convert_frames(path)
    assert np.abs(read_image(tmp_path / ".converted" / frame.file_name, "").astype(int) - upright).mean() < 5


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_truncated_video_is_rejected(tmp_path, factory, convert_frames, suffix):
    images = [factory.make_tissue(index) for index in range(20)]
    intact = factory.write_video(tmp_path / f"intact/a{suffix}", images, rate=1)
    assert len(convert_frames(intact.parent)) == 20
    content = intact.read_bytes()
    truncated = factory.save_file(tmp_path / f"truncated/a{suffix}", content[: len(content) * 2 // 3])
    with pytest.raises(InputError, match=r"truncated after 1\d of its 20 s"):
        convert_frames(truncated.parent)


def test_unreadable_video_is_rejected(tmp_path, factory, convert_frames):
    path = factory.write_video(tmp_path / "clip.mp4", [factory.make_tissue(0)])
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match=r"clip\.mp4 cannot be read as a video"):
        convert_frames(path)


@pytest.mark.slow
def test_dicom_is_grouped_by_patient_without_storing_identifiers(tmp_path, factory, prepare_dataset):
    (tmp_path / "in").mkdir()
    for index in range(10):
        dicom = create_dicom(index, PatientName="Zyxwvu^Anna", PatientID=f"MRN99887{index // 2}")
        frames = np.stack([factory.make_tissue([index, frame]) for frame in range(3)])
        dicom.set_pixel_data(frames if index % 2 else frames[0], "RGB", 8)
        dicom.save_as(tmp_path / f"in/IM{index}", enforce_file_format=True)
    result, dataset = prepare_dataset(tmp_path / "in")
    assert result.grouping == "patient"
    assert list(dataset.table.groupby("group").size()) == [4] * 5
    assert (dataset.read_image(0) == factory.make_tissue([0, 0])).all()
    stored_bytes = b"".join(path.read_bytes() for path in result.path.rglob("*") if path.is_file()).lower()
    assert b"zyxwvu" not in stored_bytes
    assert b"mrn99887" not in stored_bytes


@pytest.mark.parametrize(
    ("directory_template", "patient_ids", "group_ids", "grouping"),
    [
        ("study_{}", ["A", "A", "B"], [0, 0, 1], "patient"),
        ("", ["Anonymous", "Anonymous", ""], [0, 1, 2], "case"),
        ("patient_{}", ["0", "0", "0"], [0, 1, 2], "patient"),
    ],
)
def test_dicom_studies_of_one_patient_are_one_group(
    tmp_path, factory, find_frame_groups, directory_template, patient_ids, group_ids, grouping
):
    for index, patient_id in enumerate(patient_ids):
        dicom = create_dicom(index, PatientID=patient_id, StudyInstanceUID=f"1.2.4.{index}")
        dicom.set_pixel_data(factory.make_tissue(index), "RGB", 8)
        directory = tmp_path / directory_template.format(index)
        directory.mkdir(exist_ok=True)
        dicom.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    assert find_frame_groups(tmp_path) == (group_ids, grouping)


def test_dicom_with_encapsulated_video_is_sampled(tmp_path, factory, convert_frames):
    video = factory.write_video(tmp_path / "clip.mp4", [factory.make_tissue(index // 25) for index in range(50)])
    dicom = create_dicom(
        0, pydicom.uid.VideoEndoscopicImageStorage, PatientID="7", Rows=48, Columns=64, BitsAllocated=8
    )
    dicom.PixelData = pydicom.encaps.encapsulate([video.read_bytes()])
    dicom.ensure_file_meta()
    dicom.file_meta.TransferSyntaxUID = pydicom.uid.MPEG4HP41
    dicom.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    frames = convert_frames(tmp_path / "a.dcm")
    assert [(frame.record.name, frame.record.group) for frame in frames] == [("a.dcm#0", "7"), ("a.dcm#25", "7")]


@pytest.mark.parametrize("suffix", ["tif", "gif"])
def test_image_stack_is_read_as_one_video(tmp_path, factory, convert_frames, suffix):
    first_page, *other_pages = (Image.fromarray(factory.make_tissue(index)) for index in range(3))
    factory.save_file(tmp_path / f"in/stack.{suffix}", first_page, save_all=True, append_images=other_pages)
    frames = convert_frames(tmp_path / "in")
    assert [frame.record.name for frame in frames] == [f"stack.{suffix}#{index}" for index in range(3)]
    assert {(frame.grouping, frame.record.group) for frame in frames} == {("video", f"/stack.{suffix}")}
    for index, frame in enumerate(frames):
        image = read_image(tmp_path / ".converted" / frame.file_name, "")
        assert cv2.absdiff(image, factory.make_tissue(index)).mean() < 2


@pytest.fixture
def tiff_with_thumbnail(tmp_path, factory):
    """The path of a TIFF with a thumbnail page, in an input that has a mask for it."""
    factory.save_file(tmp_path / "in/masks/a.png", factory.make_disc())
    path = tmp_path / "in/images/a.tif"
    path.parent.mkdir()
    tifffile.imwrite(path, factory.make_tissue(0))
    tifffile.imwrite(path, factory.make_tissue(0)[::2, ::2], append=True, subfiletype=1)
    return path


def test_tiff_thumbnail_is_not_a_frame(tmp_path, tiff_with_thumbnail, convert_frames):
    assert [frame.record.name for frame in convert_frames(tmp_path / "in")] == ["images/a.tif"]


def test_image_stack_with_mask_is_rejected(tmp_path, tiff_with_thumbnail, factory, convert_frames):
    tifffile.imwrite(tiff_with_thumbnail, factory.make_tissue(1), append=True)
    with pytest.raises(InputError, match=r"a\.tif contains several images"):
        convert_frames(tmp_path / "in")
