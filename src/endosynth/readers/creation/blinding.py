"""Removing the cues to an image's origin that are in its resolution and its encoding."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from endosynth.imaging.resize import resize_long_side

MAX_FRAME_SIZE = 512
_SCALE_TOLERANCE = 0.05  # the relative size difference up to which a frame is not resized
_INSTRUCTION_IMAGE_SIZE = 320


def match_resolution(frames: Sequence[np.ndarray], set_names: Sequence[str]) -> list[np.ndarray]:
    """Resize uint8 (height, width, 3) frames to the resolution of the coarsest set, so that sharpness is no cue.

    `set_names` names the source of each frame. Frames are resized with the function that prepares a generator's
    training frames. A frame that has nearly the right size keeps its pixels, because resampling would blur it.
    """
    long_sides = np.array([max(frame.shape[:2]) for frame in frames])
    size = round(min(np.median(long_sides[np.array(set_names) == name]) for name in set(set_names)))
    return [
        frame if abs(long_side / size - 1) <= _SCALE_TOLERANCE else resize_long_side(frame, size)
        for frame, long_side in zip(frames, long_sides, strict=True)
    ]


def render_instruction(text: str) -> np.ndarray:
    """Render the image of an attention check. It needs no blinding, so its size is independent of the study's."""
    size = _INSTRUCTION_IMAGE_SIZE
    image = Image.new("RGB", (size, size), "#39424e")
    font = ImageFont.load_default(size / 7)
    ImageDraw.Draw(image).multiline_text((size / 2, size / 2), text, "white", font, anchor="mm", align="center")
    return np.array(image)


def encode_uncompressed_png(pixels: np.ndarray) -> bytes:
    """Encode a PNG whose length depends only on the image size. Compression would reveal smooth images."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()
