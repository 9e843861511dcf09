import io
import zlib

import numpy as np
import pytest
from PIL import Image

from endosynth.io import png


@pytest.mark.parametrize("compress", [png.deflate_encode, zlib.compress])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 7, 3), np.uint8), ((9, 7), np.uint8), ((1, 1), np.uint8), ((9, 7), np.uint16)]
)
def test_encode_png_is_lossless(monkeypatch, compress, shape, dtype):
    monkeypatch.setattr(png, "deflate_encode", compress)
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)[:, ::-1]
    encoded = png.encode_png(pixels)
    Image.open(io.BytesIO(encoded)).verify()  # checks the CRC of each chunk
    assert np.array_equal(Image.open(io.BytesIO(encoded)), pixels)


@pytest.mark.parametrize(("shape", "mode"), [((9, 7, 3), "RGB"), ((9, 7), "L")])
def test_decode_plain_png_inverts_encode_png(shape, mode):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert np.array_equal(png.decode_plain_png(png.encode_png(pixels), mode), pixels)


def test_decode_plain_png_returns_none_for_other_content():
    pixels = np.random.default_rng(0).integers(256, size=(9, 7, 3), dtype=np.uint8)
    encoded = png.encode_png(pixels)
    transparent = io.BytesIO()
    Image.fromarray(pixels).save(transparent, "PNG", transparency=(0, 0, 0))
    assert png.decode_plain_png(encoded, "L") is None
    for content in (b"", encoded[:100], transparent.getvalue(), png.encode_png(pixels.astype(np.uint16))):
        assert png.decode_plain_png(content, "RGB") is None
