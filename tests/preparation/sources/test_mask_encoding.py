from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from PIL import Image

from endosynth.errors import InputError

SHAPE = (96, 128)


def make_mask(class_count):
    """Return class IDs with one overlapping circle per class."""
    mask = np.zeros(SHAPE, np.uint8)
    for class_id in range(1, class_count + 1):
        cv2.circle(mask, (36 * class_id - 10, 48), 22, class_id, cv2.FILLED)
    return mask


def make_encoder(*values):
    """Return a function that replaces class ID i with `values[i]`."""
    lookup_table = np.array(values, np.uint16 if np.max(values) > 255 else np.uint8)
    return lambda mask: lookup_table[mask]


def add_blur(encode):
    return lambda mask: cv2.GaussianBlur(encode(mask), (3, 3), 0.7)


def encode_with_palette(mask, palette=(0, 0, 0, 0, 0, 128, 0, 128, 0, 128, 0, 0)):
    image = Image.fromarray(mask)
    image.putpalette(palette)
    return image


def encode_with_voc_palette(mask):
    return encode_with_palette(mask, (0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0))


def encode_with_jpeg_artifacts(mask):
    return cv2.imdecode(cv2.imencode(".jpg", mask * 255, [cv2.IMWRITE_JPEG_QUALITY, 60])[1], 0)


class EncodingCase(NamedTuple):
    class_count: int
    encode: Callable
    suffix: str = "png"
    max_error_fraction: float = 0


encode_as_colors = make_encoder((0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 0, 0))
ENCODINGS = {
    "0/1": EncodingCase(1, make_encoder(0, 1)),
    "0/255": EncodingCase(1, make_encoder(0, 255)),
    "black on white": EncodingCase(1, make_encoder(255, 0)),
    "black on white, JPEG": EncodingCase(1, make_encoder(255, 0), suffix="jpg"),
    "yellow on purple": EncodingCase(1, make_encoder((68, 1, 84, 255), (253, 231, 37, 255))),
    "1 bit": EncodingCase(1, lambda mask: mask > 0),
    "JPEG halo": EncodingCase(1, make_encoder((0, 0, 0), (255, 255, 255)), suffix="jpg"),
    "PNG of a JPEG": EncodingCase(1, encode_with_jpeg_artifacts),
    "anti-aliased": EncodingCase(1, add_blur(make_encoder(0, 255)), max_error_fraction=0.001),
    "transparent": EncodingCase(1, make_encoder((255, 255, 255, 0), (255, 255, 255, 255))),
    "IDs": EncodingCase(3, make_encoder(0, 1, 2, 3)),
    "grays, anti-aliased": EncodingCase(2, add_blur(make_encoder(0, 128, 255)), max_error_fraction=0.002),
    "palette": EncodingCase(3, encode_with_palette),
    "colors": EncodingCase(3, encode_as_colors),
    "colors as JPEG": EncodingCase(3, encode_as_colors, suffix="jpg", max_error_fraction=0.02),
    "colors, anti-aliased": EncodingCase(3, add_blur(encode_as_colors), max_error_fraction=0.002),
    "16 bits": EncodingCase(3, make_encoder(0, 300, 301, 40000)),
}


@pytest.fixture
def read_masks(tmp_path, factory):
    """A function that saves masks with an image for each, and returns the source dataset."""

    def save_and_read(*masks, suffix="png", class_list=None):
        if class_list:
            factory.save_file(tmp_path / "classes.txt", class_list)
        for index, mask in enumerate(masks):
            factory.save_file(tmp_path / f"images/{index}.png", factory.make_tissue(index, 128, 96))
            factory.save_file(tmp_path / f"masks/{index}.{suffix}", mask)
        return factory.read_source(tmp_path)

    return save_and_read


@pytest.mark.parametrize("case", ENCODINGS.values(), ids=ENCODINGS)
def test_mask_encoding_recovers_class_ids(read_masks, case):
    expected = make_mask(case.class_count)
    source = read_masks(case.encode(expected), suffix=case.suffix)
    assert len(source.mask_classes) == case.class_count + 1
    is_wrong = source.records[0].mask_reader(SHAPE) != expected
    is_edge = cv2.morphologyEx(expected, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) > 0
    assert is_wrong.mean() <= case.max_error_fraction
    assert not is_wrong[~is_edge].any()
    assert all(f"= {name}" in source.notes[0] for name in source.mask_classes)


def test_mask_encoding_merges_1_and_255_across_files(read_masks):
    source = read_masks(make_mask(1), make_mask(1) * 255)
    assert source.mask_classes == ("background", "lesion")
    assert all((record.mask_reader(SHAPE) == make_mask(1)).all() for record in source.records)


@pytest.mark.parametrize("first_lines", ["", "background\n", "normal\n", "__ignore__\n_background_\n"])
def test_mask_encoding_keeps_ignore_value_and_thin_class(read_masks, first_lines):
    mask = make_mask(1)
    mask[:4] = 255
    mask[90] = 2
    source = read_masks(mask, class_list=f"{first_lines}polyp\nsnare\n")
    assert source.mask_classes == ("background", "polyp", "snare")
    assert (source.records[0].mask_reader(SHAPE) == mask).all()


def test_mask_encoding_rejects_class_list_with_ambiguous_first_id(read_masks):
    with pytest.raises(InputError, match="'liver' could be ID 0 or 1"):
        read_masks(make_mask(2), class_list="liver\ngallbladder\nhook\n")


def test_mask_encoding_names_palette_indices_from_class_list(read_masks):
    mask = make_mask(3)
    source = read_masks(encode_with_voc_palette(mask), class_list="_background_\npolyp\nsnare\nclip\n")
    expected_names = np.array(["background", "polyp", "snare", "clip"])[mask]
    assert (np.array(source.mask_classes)[source.records[0].mask_reader(SHAPE)] == expected_names).all()


def test_mask_encoding_ignores_indices_of_inconsistent_palettes(read_masks):
    masks = [encode_with_voc_palette(make_mask(3)), encode_with_palette(make_mask(3))]
    with pytest.raises(InputError, match="does not say which class each mask value"):
        read_masks(*masks, class_list="_background_\npolyp\nsnare\nclip\n")


def test_mask_encoding_rejects_masks_without_foreground(read_masks):
    with pytest.raises(InputError, match="0 classes besides black"):
        read_masks(make_mask(0))


@pytest.mark.slow
@pytest.mark.parametrize("mask_directory", ["cvc-clinicdb/Ground Truth", "kvasir-seg/masks"])
def test_mask_encoding_finds_one_class_in_public_binary_masks(tmp_path, real_data, factory, mask_directory):
    for path in sorted((real_data / mask_directory).iterdir())[::6]:
        for directory in ("images", "masks"):
            factory.save_file(tmp_path / directory / path.name, path.read_bytes())
    source = factory.read_source(tmp_path)
    assert len(source.mask_classes) == 2
    gray = np.array(Image.open(source.records[0].mask_path).convert("L"))
    assert (source.records[0].mask_reader(gray.shape) == (gray > 127)).all()
