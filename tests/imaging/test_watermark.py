import io
import shutil
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from PIL import Image

import endosynth
from endosynth.imaging.watermark.metadata import read_source_metadata, write_png_with_source_type
from endosynth.imaging.watermark.spread_spectrum import (
    compute_watermark_score,
    embed_watermark,
    has_watermark,
    remove_watermark,
)
from endosynth.io.images import read_image

IPTC_PREFIX = "http://cv.iptc.org/newscodes/digitalsourcetype/"


def resize_to_width(image, width):
    height = width * image.shape[0] // image.shape[1]
    return np.array(Image.fromarray(image).resize((width, height)))


def compress_jpeg(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=75, subsampling="4:2:0")
    return np.array(Image.open(buffer))


DISTORTIONS = {
    "jpeg": compress_jpeg,
    "half": lambda image: resize_to_width(image, image.shape[1] // 2),
    "double_jpeg": lambda image: compress_jpeg(resize_to_width(image, 2 * image.shape[1])),
    "128px_jpeg": lambda image: compress_jpeg(resize_to_width(image, 128)),
    "borders": lambda image: cv2.copyMakeBorder(image, 10, 30, 50, 7, cv2.BORDER_CONSTANT),
    "transposed": lambda image: np.ascontiguousarray(np.rot90(image)[::-1]),
}


@pytest.fixture(scope="module")
def frames(unseen_phantom):
    large = resize_to_width(unseen_phantom.read_image(1), 400)
    return {
        "small": resize_to_width(unseen_phantom.read_image(0), 128),
        "wide": large[60:340].copy(),
        "gray": resize_to_width(unseen_phantom.read_image(2), 200)[..., [1, 1, 1]].copy(),
        "bordered": cv2.copyMakeBorder(large, 0, 0, 120, 20, cv2.BORDER_CONSTANT),
    }


@pytest.fixture(scope="module")
def watermarked_frames(frames):
    return {name: embed_watermark(frame) for name, frame in frames.items()}


@pytest.fixture
def mixed_directory(phantom, frames, watermarked_frames, tmp_path):
    """Ten real frames, one image with only the metadata, and one with only the watermark."""
    directory = tmp_path / "mixed"
    write_png_with_source_type(directory / "declared.png", frames["small"], "pseudosynthetic")
    Image.fromarray(watermarked_frames["wide"]).save(directory / "stripped.jpg", quality=75)
    for file_name in phantom.table["file_name"][:40:4]:
        shutil.copy(phantom.root / file_name, directory)
    return directory


@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_watermark_survives_distortion(watermarked_frames, distortion):
    for frame in watermarked_frames.values():
        assert has_watermark(DISTORTIONS[distortion](frame))


def test_embed_watermark_has_high_psnr(frames, watermarked_frames):
    for name, frame in frames.items():
        assert 40 <= cv2.PSNR(frame, watermarked_frames[name]) < 60


def test_embed_watermark_preserves_black_pixels(frames, watermarked_frames):
    for name, frame in frames.items():
        assert not watermarked_frames[name][frame.max(axis=2) == 0].any()


def test_embed_watermark_preserves_grayscale(watermarked_frames):
    assert not np.ptp(watermarked_frames["gray"], axis=2).any()


def test_remove_watermark_restores_frame(frames, watermarked_frames):
    for name, frame in frames.items():
        restored = remove_watermark(watermarked_frames[name])
        assert compute_watermark_score(restored) < 4
        assert cv2.PSNR(frame, restored) > 52


def test_remove_watermark_returns_unmarked_frame_unchanged(frames):
    for frame in frames.values():
        assert remove_watermark(frame) is frame


def test_has_watermark_has_no_false_positives(unseen_phantom):
    rng = np.random.default_rng(0)
    images = [unseen_phantom.read_image(index) for index in range(len(unseen_phantom))]
    images += [rng.integers(256, size=(size, size + 3, 3), dtype=np.uint8) for size in (1, 2, 44, 88, 500)]
    checkerboard = (np.indices((88, 88)).sum(0) % 2 * 255).astype(np.uint8)[..., None].repeat(3, 2)
    images += [checkerboard, np.zeros_like(checkerboard)]
    assert not any(has_watermark(image) for image in images)


@pytest.mark.slow
def test_has_watermark_separates_marked_and_unmarked_public_frames(real_data):
    paths = [*sorted(real_data.glob("kvasir-seg/images/*"))[:20], *sorted(real_data.glob("glenda/frames/*"))[::20]]
    for path in paths:
        frame = resize_to_width(read_image(path, path.name), 256)
        assert not has_watermark(frame)
        assert has_watermark(compress_jpeg(resize_to_width(embed_watermark(frame), 160)))


def test_write_png_with_source_type_writes_valid_xmp_losslessly(frames, tmp_path):
    write_png_with_source_type(tmp_path / "image.png", frames["small"], "edited")
    with Image.open(tmp_path / "image.png") as image:
        (description,) = ElementTree.fromstring(image.info["xmp"]).findall(".//{*}Description")
        assert (np.array(image) == frames["small"]).all()
    source_type = description.get("{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}DigitalSourceType")
    assert source_type == f"{IPTC_PREFIX}compositeWithTrainedAlgorithmicMedia"


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
@pytest.mark.parametrize(
    ("source_type", "is_generated"),
    [("trainedAlgorithmicMedia", True), ("digitalCapture", False), ("algorithmicallyEnhanced", False)],
)
def test_read_source_metadata_reads_other_tools(frames, tmp_path, suffix, source_type, is_generated):
    packet = f"<Iptc4xmpExt:DigitalSourceType>{IPTC_PREFIX}{source_type}</Iptc4xmpExt:DigitalSourceType>"
    path = tmp_path / f"image.{suffix}"
    Image.fromarray(frames["small"]).save(path, xmp=packet.encode())
    assert read_source_metadata(path) == (source_type, is_generated)


def test_verify_detects_metadata_or_watermark(mixed_directory):
    result = endosynth.verify(mixed_directory)
    markers = {image.path.name: (image.watermark, image.source_type) for image in result.images if image.marked}
    assert markers == {"declared.png": (False, "algorithmicallyEnhanced"), "stripped.jpg": (True, None)}
    assert result.marked == 2
    assert len(result.images) == 12


@pytest.mark.parametrize("file_name", ["truncated.png", "missing.png"])
def test_verify_rejects_unreadable_file(tmp_path, file_name):
    (tmp_path / "truncated.png").write_bytes(b"\x89PNG")
    with pytest.raises(endosynth.InputError, match=file_name):
        endosynth.verify(tmp_path / file_name)


def test_prepare_rejects_images_with_metadata_or_watermark(mixed_directory, tmp_path):
    expected_message = r"(?s)\(2\).*declared.png is a generated.*stripped.jpg is a generated"
    with pytest.raises(endosynth.InputError, match=expected_message):
        endosynth.prepare(mixed_directory, tmp_path / "data")
