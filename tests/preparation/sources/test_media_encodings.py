"""Bit depths, alpha channels, orientations, frame timing and codecs that change the pixels if they are ignored."""

from fractions import Fraction

import av
import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import ExifTags, Image
from pydicom import uid

from endosynth.errors import InputError
from endosynth.io.dicom import DicomFile
from endosynth.io.images import read_image
from endosynth.io.video import iterate_video_frames


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(float) - expected).mean()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [12, 16])
def test_read_image_scales_color_in_16_bit_file(tmp_path, factory, suffix, bit_depth):
    expected = factory.make_tissue(0)
    values = expected.astype(np.uint16) << (bit_depth - 8)
    path = tmp_path / f"a{suffix}"
    if suffix == ".png":
        cv2.imwrite(path, values[..., ::-1])
    else:
        tifffile.imwrite(path, values, photometric="rgb")
    assert compute_mean_error(read_image(path, "a"), expected) < 1


def test_read_image_keeps_picture_under_alpha_mask(tmp_path, factory):
    path = factory.save_file(tmp_path / "a.png", np.dstack([factory.make_tissue(0), factory.make_disc()]))
    assert (read_image(path, "a") == factory.make_tissue(0)).all()


def test_read_image_makes_flat_transparent_margin_black(tmp_path, factory):
    pixels = np.dstack([factory.make_tissue(0), factory.make_disc()])
    pixels[factory.make_disc() == 0, :3] = 255
    assert not read_image(factory.save_file(tmp_path / "a.png", pixels), "a")[factory.make_disc() == 0].any()


def test_alpha_masks_layout_reads_alpha_channel(read_files, factory):
    source = read_files({"a.png": np.dstack([factory.make_tissue(0), factory.make_disc()])})
    assert "--layout alpha-masks" in source.notes[0]
    (record,) = read_files({}, layout="alpha-masks").records
    assert (record.mask_reader((48, 64)) == factory.make_disc(value=1)).all()


def test_mask_file_with_only_alpha_is_read(read_files, factory):
    mask = np.dstack([np.zeros((48, 64, 3), np.uint8), factory.make_disc()])
    (record,) = read_files({"images/a.png": None, "masks/a.png": mask}).records
    assert (record.mask_reader((48, 64)) == factory.make_disc(value=1)).all()


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize(("orientation", "width"), [(2, 64), (3, 64), (6, 48)])
def test_mask_is_rejected_if_exif_rotation_keeps_size(tmp_path, factory, convert_frames, orientation, width):
    factory.save_file(tmp_path / "images/a.jpg", factory.make_tissue(0, width), exif=create_exif(orientation))
    factory.save_file(tmp_path / "masks/a.png", factory.make_disc(width))
    with pytest.raises(InputError, match=rf"masks/a\.png may be misaligned.*orientation {orientation}"):
        convert_frames(tmp_path)


def test_mask_with_exif_rotation_of_its_image_is_rotated(tmp_path, factory):
    factory.save_file(tmp_path / "images/a.jpg", factory.make_tissue(0), exif=create_exif(3))
    factory.save_file(tmp_path / "masks/a.png", factory.make_disc(), exif=create_exif(3))
    (record,) = factory.read_source(tmp_path).records
    assert (record.mask_reader((48, 64)) == np.rot90(factory.make_disc(value=1), 2)).all()


def encode_video(path, frames, milliseconds, codec="ffv1", options=None):
    """Write `av.VideoFrame`s with the given timestamps, and return the sampled (index, pixels) pairs."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options, width=frames[0].width, height=frames[0].height)
        stream.codec_context.time_base = Fraction(1, 1000) if codec == "ffv1" else Fraction(1, 25)
        for frame, timestamp in zip(frames, milliseconds, strict=True):
            frame.pts = timestamp
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return list(iterate_video_frames(path, path.name, fps=1))


def test_video_with_variable_frame_rate_is_sampled_by_time(tmp_path, factory):
    milliseconds = [*range(0, 2000, 100), 2000, 3000, 4000]
    frames = [av.VideoFrame.from_ndarray(factory.make_tissue(seed), format="rgb24") for seed in milliseconds]
    samples = encode_video(tmp_path / "a.mkv", frames, milliseconds)
    assert [index for index, _ in samples] == [0, 10, 20, 21, 22]


def test_interlaced_video_has_no_comb_artifacts(tmp_path):
    frames = []
    for index in range(30):
        pixels = np.full((96, 128, 3), 40, np.uint8)
        pixels[0::2, : 4 * index + 8] = 200
        pixels[1::2, : 4 * index + 10] = 200
        pixels[1::2, 64:] = 40 if index % 2 else 200  # the second field differs from the first in every other frame
        frames.append(av.VideoFrame.from_ndarray(pixels, format="rgb24"))
    samples = encode_video(tmp_path / "a.mkv", frames, range(0, 1200, 40), "libx264", {"x264-params": "tff=1:qp=5"})
    assert [index for index, _ in samples] == [0, 25]
    for _, pixels in samples:
        assert compute_mean_error(pixels[0::2], pixels[1::2]) < 5


@pytest.mark.parametrize(("height", "colorspace"), [(720, "ITU709"), (576, "ITU601")])
def test_untagged_video_uses_color_matrix_of_its_resolution(tmp_path, height, colorspace):
    expected = np.full((height, 720, 3), (200, 60, 40), np.uint8)
    planes = av.VideoFrame.from_ndarray(expected, format="rgb24").reformat(format="yuv420p", dst_colorspace=colorspace)
    untagged_frame = av.VideoFrame.from_ndarray(planes.to_ndarray(), format="yuv420p")
    ((_, pixels),) = encode_video(tmp_path / "a.mkv", [untagged_frame], [0])
    assert compute_mean_error(pixels, expected) < 2


@pytest.fixture
def read_dicom(tmp_path):
    """A function that saves RGB frames as a DICOM file, and returns the sampled (index, pixels) pairs."""

    def save_and_read(pixels, syntax=uid.ExplicitVRLittleEndian, encode_frame=None, **elements):
        dicom = pydicom.Dataset()
        dicom.update({"SOPClassUID": uid.VLEndoscopicImageStorage, "SOPInstanceUID": "1.2.3", **elements})
        dicom.set_pixel_data(pixels, "RGB", 8)
        dicom.file_meta.TransferSyntaxUID = syntax
        if encode_frame:
            dicom.PixelData = pydicom.encaps.encapsulate([encode_frame(frame) for frame in pixels])
        dicom.save_as(tmp_path / "a.dcm", enforce_file_format=True)
        return list(DicomFile(tmp_path / "a.dcm", "a.dcm").iterate_frames(fps=1))

    return save_and_read


@pytest.mark.parametrize(
    ("syntax", "encode_frame"),
    [
        (uid.JPEGLosslessSV1, lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True, outcolorspace="RGB")),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", mct=False)),
        (uid.DeflatedExplicitVRLittleEndian, None),
    ],
    ids=["lossless JPEG", "JPEG-LS", "JPEG 2000", "deflated"],
)
def test_lossless_dicom_is_decoded_exactly(read_dicom, factory, syntax, encode_frame):
    expected = np.stack([factory.make_tissue(0), factory.make_tissue(1)])
    assert np.array_equal([pixels for _, pixels in read_dicom(expected, syntax, encode_frame)], expected)


def test_dicom_is_sampled_by_frame_time_vector(read_dicom, factory):
    frames = np.stack([factory.make_tissue(seed) for seed in range(5)])
    assert [index for index, _ in read_dicom(frames, FrameTimeVector=[0, 100, 100, 800, 1000])] == [0, 3, 4]


def test_dicom_applies_pixel_aspect_ratio(read_dicom, factory):
    ((_, pixels),) = read_dicom(factory.make_tissue(0), PixelAspectRatio=[2, 3])
    assert pixels.shape == (48, 96, 3)
