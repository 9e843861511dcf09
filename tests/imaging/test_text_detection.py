import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from endosynth.imaging.resize import limit_image_size
from endosynth.imaging.text_detection.detector import detect_text
from endosynth.io.images import read_image


def add_name(image, center, *, font_size=16, opacity=1.0, angle=0):
    """Blend a white name into `image` at `center` (x, y). Return the result and the mask of the strokes."""
    layer = Image.new("L", image.shape[1::-1])
    ImageDraw.Draw(layer).text(center, "Hansen Maria", 255, ImageFont.load_default(font_size), anchor="mm")
    alpha = np.array(layer.rotate(angle, Image.Resampling.BICUBIC, center=center)) / 255
    blended = image + opacity * alpha[..., None] * (255 - image)
    return blended.round().astype(np.uint8), alpha > 0.3


@pytest.fixture
def tissue():
    shading = cv2.resize(
        np.random.default_rng(0).uniform(0.6, 1.1, (12, 16)), (256, 192), interpolation=cv2.INTER_CUBIC
    )
    return (shading[..., None] * (195, 110, 80)).astype(np.uint8)


@pytest.mark.parametrize(
    "style",
    [{"opacity": 0.25}, {"font_size": 9, "opacity": 0.5}, {"angle": 7, "opacity": 0.4}, {"angle": -4, "font_size": 10}],
    ids=["translucent", "small-translucent", "tilted-translucent", "tilted-small"],
)
def test_detect_text_masks_hard_name(tissue, style):
    image, stroke_mask = add_name(tissue, (128, 96), **style)
    assert detect_text(image, expects_text=False)[stroke_mask].all()


def test_detect_text_ignores_sensor_noise(tissue):
    noise = np.random.default_rng(1).normal(0, 8, tissue.shape)
    assert not detect_text((tissue + noise).clip(0, 255).astype(np.uint8)).any()


def test_detect_text_ignores_green_panel(tissue):
    tissue[100:, :110] = (20, 170, 140)
    assert not detect_text(tissue).any()


def test_detect_text_masks_name_over_printed_shaft(real_data):
    path = real_data / "m2cai16-tool-locations/JPEGImages/v03_056325.jpg"
    frame = limit_image_size(read_image(path, path.name), 640)
    for y in range(30, len(frame) - 20, 30):
        image, stroke_mask = add_name(frame, (430, y))
        assert detect_text(image, expects_text=False)[stroke_mask].mean() > 0.9
