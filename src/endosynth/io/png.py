"""Fast PNG encoding and decoding. imagecodecs is two to three times as fast as the zlib of OpenCV and Pillow."""

import struct
import zlib

import cv2
import numpy as np

from endosynth.io.images import MAX_PIXELS

try:
    from imagecodecs import deflate_encode, png_decode
except ImportError:  # a host that runs the source without installing it
    deflate_encode = zlib.compress  # type: ignore[assignment]
    png_decode = None  # type: ignore[assignment]

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GRAYSCALE_COLOR_TYPE = 0
_RGB_COLOR_TYPE = 2
_COLOR_TYPES = {"L": _GRAYSCALE_COLOR_TYPE, "RGB": _RGB_COLOR_TYPE}  # by Pillow mode
# The signature, the width, height, bit depth and color type of the IHDR chunk, and the type of the next chunk.
_FILE_HEADER = struct.Struct(">8s8xIIBB11x4s")
_UP_FILTER = 2  # a row stores its difference from the row above, modulo 256


def encode_png(pixels: np.ndarray, compression_level: int = 1) -> bytes:
    """Encode an RGB image (height, width, 3) or a mask (height, width) as a PNG file without metadata."""
    is_rgb = pixels.ndim == 3
    if pixels.dtype != np.uint8:
        return cv2.imencode(".png", pixels[..., ::-1] if is_rgb else pixels)[1].tobytes()
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1)
    scanlines = np.empty((height, 1 + rows.shape[1]), np.uint8)
    scanlines[:, 0] = _UP_FILTER
    scanlines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    color_type = _RGB_COLOR_TYPE if is_rgb else _GRAYSCALE_COLOR_TYPE
    header = struct.pack(">IIBB3x", width, height, 8, color_type)  # 8 bits per sample, and the default methods
    compressed = bytes(deflate_encode(scanlines.tobytes(), level=compression_level))
    chunks = [encode_chunk(b"IHDR", header), encode_chunk(b"IDAT", compressed), encode_chunk(b"IEND", b"")]
    return b"".join([_SIGNATURE, *chunks])


def decode_plain_png(content: bytes, mode: str) -> np.ndarray | None:
    """Decode an 8-bit PNG without metadata whose Pillow mode is `mode`. Return None for other or invalid content."""
    if png_decode is None or len(content) < _FILE_HEADER.size:
        return None
    signature, width, height, bit_depth, color_type, chunk_type = _FILE_HEADER.unpack_from(content)
    is_plain = (signature, bit_depth, color_type, chunk_type) == (_SIGNATURE, 8, _COLOR_TYPES.get(mode), b"IDAT")
    if not is_plain or width * height > MAX_PIXELS:
        return None
    try:
        return png_decode(content)
    except RuntimeError:  # the base class of imagecodecs' errors
        return None


def encode_chunk(chunk_type: bytes, content: bytes) -> bytes:
    checksum = zlib.crc32(content, zlib.crc32(chunk_type))
    return b"".join([struct.pack(">I", len(content)), chunk_type, content, struct.pack(">I", checksum)])
