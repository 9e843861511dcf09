import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from endosynth import InputError
from endosynth.data.dataset import read_dataset_image
from endosynth.imaging.overlay.panels import Panel, PanelDetector
from endosynth.imaging.overlay.recorder import RecorderOverlay
from endosynth.imaging.text_detection.detector import detect_text
from endosynth.io.images import read_image
from endosynth.preparation.cleaning import clean_frame
from endosynth.preparation.convert import convert_sources
from endosynth.preparation.settings import PrepareSettings

HEIGHT, WIDTH = 144, 256
VIEW_MASK = cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), (168, 72), 80, 1, cv2.FILLED).view(bool)
THUMBNAIL = np.s_[70:120, 10:70]
INSET = np.s_[20:56, 176:224]
ICON = np.s_[100:110, 130:140]


@pytest.fixture
def make_screen(factory):
    """A function that returns a round view of different tissue for each seed."""

    def create_screen(seed, margin_color=(0, 0, 0)):
        return np.where(VIEW_MASK[..., None], factory.make_tissue(seed, WIDTH, HEIGHT), np.uint8(margin_color))

    return create_screen


def detect_view(image, overlay=None):
    return (overlay or RecorderOverlay()).detect_layout(image).view_mask


def add_status_bar(image):
    image[-10:] = (18, 44, 50)
    return cv2.putText(image, "HT NR SE", (130, HEIGHT - 2), cv2.FONT_HERSHEY_PLAIN, 0.6, (120, 230, 120))


def add_icon(image):
    image[ICON] = 20
    return cv2.circle(image, (135, 105), 3, (250, 250, 250))


def add_label(image, angle, background_color=None):
    """Write a rotated name at the center of `image`, on a band of `background_color`. Return the text's mask too."""
    layer = Image.new("RGBA", image.shape[1::-1])
    canvas = ImageDraw.Draw(layer)
    center_x, center_y = layer.width // 2, layer.height // 2
    if background_color:
        canvas.rectangle((0, center_y - 24, layer.width, center_y + 24), background_color)
    canvas.text((center_x, center_y), "HANSEN MARIA", "white", ImageFont.load_default(20), anchor="mm")
    layer = layer.rotate(angle, Image.Resampling.BICUBIC)
    labeled = np.array(Image.alpha_composite(Image.fromarray(image).convert("RGBA"), layer).convert("RGB"))
    return labeled, labeled.min(axis=2) > 220


def test_view_excludes_status_bar_that_touches_it(make_screen):
    view_mask = detect_view(add_status_bar(make_screen(0)))
    assert not view_mask[-10:].any()
    assert (view_mask == VIEW_MASK)[:-13].mean() > 0.99


def test_view_excludes_dark_red_margin(make_screen):
    assert (detect_view(make_screen(0, margin_color=(14, 0, 0))) == VIEW_MASK).mean() > 0.99


@pytest.mark.parametrize("is_round", [False, True])
def test_view_excludes_thumbnail_in_margin(make_screen, factory, is_round):
    image = make_screen(0)
    image[THUMBNAIL] = factory.make_tissue(1, 60, 50)
    if is_round:
        image[THUMBNAIL] *= cv2.circle(np.zeros((50, 60), np.uint8), (30, 25), 24, 1, cv2.FILLED)[..., None]
    assert (detect_view(image) == VIEW_MASK).mean() > 0.99


def test_view_excludes_inset_picture(make_screen, factory):
    image = make_screen(0)
    image[INSET] = factory.make_tissue(1, 48, 36)[..., ::-1] // 2 + 60
    view_mask = detect_view(image)
    assert not view_mask[INSET].any()
    assert view_mask[62:130, 130:200].all()


def test_view_includes_both_sides_of_black_instrument(make_screen):
    image = cv2.line(make_screen(0), (190, 0), (215, HEIGHT), (0, 0, 0), 14)
    assert detect_view(image)[VIEW_MASK].mean() > 0.98


@given(seed=st.integers(0, 10_000))
def test_panel_detector_finds_nothing_in_tissue(seed):
    rng = np.random.default_rng(seed)
    texture = cv2.resize(rng.uniform(0.4, 1.2, (24, 40)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    image = (texture[..., None] * (190, 100, 80) * VIEW_MASK[..., None]).clip(0, 255).astype(np.uint8)
    assert PanelDetector.from_image(image).detect_panels() == []


def test_overlay_excludes_faint_inset_that_other_frames_show_clearly(make_screen):
    samples = [make_screen(seed) for seed in range(8)]
    for image in samples:
        image[INSET] = (90, 110, 100)
    faint_image = make_screen(8)
    faint_image[INSET][:18, :24] = (90, 110, 100)  # only half of each side has contrast
    faint_image[INSET][18:, 24:] = (90, 110, 100)
    assert detect_view(faint_image)[INSET].all()
    assert not detect_view(faint_image, RecorderOverlay.estimate(samples))[INSET].any()


def test_overlay_ignores_panel_that_frame_does_not_show(make_screen):
    overlay = RecorderOverlay(panels=[Panel(176, 20, 224, 56)])
    assert detect_view(make_screen(0), overlay)[INSET].all()


def test_overlay_restores_dark_part_of_view(make_screen):
    overlay = RecorderOverlay.estimate([make_screen(seed) for seed in range(8)])
    image = make_screen(8)
    image[:, 205:] = image[:, 205:] * np.interp(range(51), (0, 20), (0.3, 0))[:, None]
    assert not detect_view(image)[72, 240]
    assert (detect_view(image, overlay) == VIEW_MASK).mean() > 0.98


def test_overlay_keeps_narrower_view_of_another_recorder(make_screen):
    overlay = RecorderOverlay.estimate([make_screen(seed) for seed in range(8)])
    image = make_screen(8)
    image[:, 225:] = 0
    assert not detect_view(image, overlay)[:, 227:].any()


def test_overlay_marks_icon_only_where_it_is_present(make_screen):
    overlay = RecorderOverlay.estimate([add_icon(make_screen(seed)) for seed in range(10)])
    graphics_mask = overlay.detect_layout(add_icon(make_screen(10))).graphics_mask
    assert graphics_mask[ICON].all()
    assert graphics_mask.sum() < 600
    assert not overlay.detect_layout(make_screen(10)).graphics_mask.any()


def test_overlay_keeps_static_scene(make_screen):
    image = add_icon(make_screen(0))
    overlay = RecorderOverlay.estimate([image] * 12)
    assert not overlay.detect_layout(image).graphics_mask.any()


def test_clean_frame_keeps_print_on_instrument(factory):
    image, _ = add_label(factory.make_tissue(1, 384, 288), angle=8, background_color=(110, 110, 112))
    assert np.array_equal(clean_frame(image, None, (), 512).image, image)


@pytest.mark.parametrize(
    ("angle", "background_color"),
    [(0, None), (0, (110, 110, 112)), (8, None)],
    ids=["on-tissue", "over-instrument", "rotated-frame"],
)
def test_clean_frame_removes_name_when_recorder_shows_no_text(factory, angle, background_color):
    image, text_mask = add_label(factory.make_tissue(1, 384, 288), angle, background_color)
    cleaned = clean_frame(image, None, (), 512, overlay=RecorderOverlay(expects_text=False))
    assert cleaned.image.min(axis=2)[text_mask].max() < 160


@pytest.mark.parametrize("shift", [-136, 136], ids=["top", "bottom"])
def test_detect_text_finds_name_at_border(factory, shift):
    image, text_mask = (np.roll(array, shift, axis=0) for array in add_label(factory.make_tissue(1, 384, 288), 0))
    assert text_mask[[0, 1, 2, -3, -2, -1]].any()
    assert detect_text(image, expects_text=False)[text_mask].all()


def test_clean_frame_keeps_highlight_at_border(real_data):
    image = read_image(real_data / "m2cai16-tool-locations/JPEGImages/v03_047050.jpg", "frame")
    assert not clean_frame(image, None, (), 512, overlay=RecorderOverlay(expects_text=False)).had_text


@pytest.mark.parametrize("name", ["v03_056325", "v03_056525", "v06_038600", "v10_006300", "v10_018875"])
def test_clean_frame_keeps_real_instruments(real_data, name):
    image = read_image(real_data / f"m2cai16-tool-locations/JPEGImages/{name}.jpg", name)
    assert not clean_frame(image, None, (), 512, overlay=RecorderOverlay(expects_text=False)).had_text


@pytest.mark.slow
def test_overlay_expects_text_that_moves_between_frames(factory):
    samples = [factory.make_tissue(seed, 256, 192) for seed in range(20)]
    assert not RecorderOverlay.estimate(samples).expects_text
    samples[:3] = [np.roll(add_label(image, 0)[0], 20 * index, axis=0) for index, image in enumerate(samples[:3])]
    assert RecorderOverlay.estimate(samples).expects_text


@pytest.mark.slow
def test_convert_sources_stores_only_the_view(tmp_path, factory, make_screen):
    for seed in range(10):
        image = add_icon(add_status_bar(make_screen(seed)))
        image[THUMBNAIL] = factory.make_tissue(seed + 10, 60, 50)
        factory.save_file(tmp_path / "in" / f"{seed}.png", image)
    for frame in convert_sources([factory.read_source(tmp_path / "in")], tmp_path / "out", PrepareSettings()):
        stored = read_dataset_image(tmp_path / "out" / frame.file_name).astype(int)
        assert frame.crop_window == pytest.approx((88 / WIDTH, 0, 248 / WIDTH, 133 / HEIGHT), abs=0.015)
        assert (stored[..., 0] >= stored[..., 2]).all()
        assert stored[..., 2].max() < 140


@pytest.mark.parametrize("clean", [False, True])
def test_convert_sources_applies_crop_to_image_and_mask(tmp_path, factory, clean):
    image = factory.make_tissue(0)
    mask = factory.make_disc()
    factory.save_file(tmp_path / "in/images/a.png", image)
    factory.save_file(tmp_path / "in/masks/a.png", mask)
    source = factory.read_source(tmp_path / "in")
    settings = PrepareSettings(crop=(8, 12, 48, 36), clean=clean)
    (frame,) = convert_sources([source], tmp_path / "out", settings, source.mask_classes)
    assert np.array_equal(read_dataset_image(tmp_path / "out" / frame.file_name), image[12:36, 8:48])
    assert np.array_equal(read_dataset_image(tmp_path / "out" / frame.mask_file_name, "L"), mask[12:36, 8:48] // 255)
    assert json.loads(frame.to_metadata_row()["crop_window"]) == [0.125, 0.25, 0.75, 0.75]


def test_convert_sources_rejects_crop_outside_frame(tmp_path, factory, convert_frames):
    factory.save_file(tmp_path / "in/a.png", factory.make_tissue(0))
    with pytest.raises(InputError, match=r"--crop 0,0,65,48 does not fit a\.png, which is 64x48"):
        convert_frames(tmp_path / "in", crop=(0, 0, 65, 48))


@pytest.mark.slow
def test_clean_frame_removes_real_status_bars(real_data):
    for path in sorted((real_data / "samples/status-bar/images").iterdir())[::3]:
        image = read_image(path, path.name)
        assert clean_frame(image, None, (), 512).crop_window[3] * len(image) <= 481
