import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.io.annotations import LabeledBox
from endosynth.io.images import read_image
from endosynth.preparation.cleaning import clean_frame


def add_text(image, position, font_size, color="white"):
    canvas = Image.fromarray(image)
    ImageDraw.Draw(canvas).text(position, "HANSEN 12/04/1961", color, ImageFont.load_default(font_size))
    return np.array(canvas)


def clean_image(image, max_size=512):
    return clean_frame(image, mask=None, boxes=(), max_size=max_size)


@pytest.fixture(params=[(11, "white"), (18, "yellow"), (30, "white")], ids=["small", "medium", "large"])
def text_sample(request, factory):
    """A frame without text, the mask of the text added to it, and the cleaned frame. Columns 0 to 89 are a lesion."""
    font_size, color = request.param
    original = factory.make_tissue(1, 384, 288)
    image = add_text(original, (40, 100), font_size, color)
    text_mask = np.abs(image.astype(int) - original).max(axis=2) > 40
    lesion_mask = np.zeros((288, 384), np.uint8)
    lesion_mask[:, :90] = 1
    return original, text_mask, clean_frame(image, lesion_mask, (), 512)


def test_clean_frame_inpaints_only_text(text_sample):
    original, text_mask, cleaned = text_sample
    assert np.abs(cleaned.image.astype(int) - original)[text_mask].max() < 60
    assert (cleaned.image[160:] == original[160:]).all()


def test_clean_frame_ignores_only_lesion_pixels_under_text(text_sample):
    _, text_mask, cleaned = text_sample
    assert (cleaned.mask[:, :90][text_mask[:, :90]] == IGNORE_INDEX).all()
    assert not cleaned.mask[:, 90:].any()
    assert (cleaned.mask[:80, :90] == 1).all()


def test_clean_frame_crops_text_in_border(factory):
    image = np.full((288, 520, 3), 16, np.uint8)
    image[10:280, 180:500] = factory.make_tissue(2, 320, 270)
    cleaned = clean_image(add_text(image, (5, 40), 16))
    assert cleaned.image.shape[:2] == pytest.approx((270, 320), abs=4)


def test_clean_frame_keeps_specular_highlights(phantom):
    frames = [phantom.read_image(index) for index in range(0, 120, 4)]
    frames = [cv2.resize(frame, (256, 256), interpolation=cv2.INTER_CUBIC) for frame in frames]
    assert sum((frame.min(axis=2) > 220).any() for frame in frames) > 10
    assert not any(clean_image(frame).had_text for frame in frames)


def test_clean_frame_keeps_smooth_shading(factory):
    assert not any(clean_image(factory.make_tissue(seed)).had_text for seed in range(60))


@given(st.integers(0, 90), st.integers(0, 60), st.sampled_from([64, 100, 512]))
def test_clean_frame_keeps_mask_and_boxes_aligned(left, top, max_size):
    image = np.zeros((200, 300, 3), np.uint8)
    mask = np.zeros((200, 300), np.uint8)
    lesion = np.s_[top + 30 : top + 90, left + 50 : left + 120]
    image[top : top + 130, left : left + 200] = (180, 80, 60)
    image[lesion] = (180, 100, 60)
    mask[lesion] = 1
    box = LabeledBox("polyp", (left + 50) / 300, (top + 30) / 200, (left + 120) / 300, (top + 90) / 200)
    cleaned = clean_frame(image, mask, (box,), max_size)
    height, width = cleaned.mask.shape
    assert width / height == pytest.approx(200 / 130, rel=0.04)
    assert ((cleaned.image[..., 1] > 90) == (cleaned.mask == 1)).mean() > 0.98
    x, y, lesion_width, lesion_height = cv2.boundingRect(cleaned.mask)
    box_edges = np.array(cleaned.boxes[0][1:]) * (width, height, width, height)
    assert box_edges == pytest.approx((x, y, x + lesion_width, y + lesion_height), abs=1)


def test_clean_frame_removes_dates_from_kvasir_seg(real_data):
    path = real_data / "kvasir-seg/images/cju0qkwl35piu0993l0dewei2.jpg"
    cleaned = clean_image(read_image(path, path.name))
    assert cleaned.had_text
    assert not clean_image(cleaned.image).had_text


def test_clean_frame_reports_crop_window(factory):
    image = np.pad(factory.make_tissue(0), ((8, 24), (20, 16), (0, 0)))
    assert clean_image(image, max_size=32).crop_window == pytest.approx((0.2, 0.1, 0.84, 0.7))
