import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from endosynth.io.images import InvalidFileError, read_image


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 1), (-1, 1)])
@pytest.mark.parametrize(("shape", "photometric"), [((48, 64, 3), "rgb"), ((48, 64), "minisblack")])
def test_read_image_rescales_floating_point_ranges(tmp_path, low, high, shape, photometric):
    image = np.random.default_rng(0).integers(40, 230, shape, np.uint8)
    values = (image / 255 * (high - low) + low).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=photometric)
    assert (read_image(tmp_path / "a.tif", "a.tif") == np.atleast_3d(image)).all()


def test_read_image_rescales_16_bit_values(tmp_path):
    ramp = np.tile(np.arange(256, dtype=np.uint16) * 257, (20, 1))
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    assert (read_image(tmp_path / "ramp.png", "ramp.png")[0, :, 0] == np.arange(256)).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [8_000, 12_000, 60_000])
def test_read_image_rejects_oversized_image_from_header(tmp_path, size):
    path = tmp_path / "a.png"
    Image.new("L", (64, 48)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", size, size)  # the width and height in the IHDR chunk
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(InvalidFileError, match="limit of 50,000,000 pixels"):
        read_image(path, "a.png")


def test_read_image_decodes_cvc_clinicdb_tiff_in_color(real_data):
    image = read_image(real_data / "samples/cvc-clinicdb-tiff/Original/1.tif", "1.tif")
    jpeg_copy = read_image(real_data / "cvc-clinicdb/Original/1.jpg", "1.jpg")
    assert image[..., 0].mean() > 1.5 * image[..., 2].mean()
    assert np.abs(image.astype(int) - jpeg_copy).mean() < 3
