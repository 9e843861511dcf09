"""Resolution, outline and encoding must not identify the class of an image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from endosynth import InputError
from endosynth.readers.creation.blinding import encode_uncompressed_png, match_resolution
from endosynth.readers.creation.outline import apply_common_outline, detect_tissue_mask
from endosynth.readers.design import ReaderStudy, get_image_path

TISSUE_COLOR = (200, 100, 80)


def render_frame(height=220, width=256, box_size=0):
    """Return a frame with an octagonal field of view, and a black scope-position inset at the bottom left."""
    frame = np.full((height, width, 3), TISSUE_COLOR, np.uint8)
    rows, columns = np.indices((height, width))
    frame[np.minimum(rows, height - 1 - rows) + np.minimum(columns, width - 1 - columns) < height // 5] = 0
    frame[height - box_size :, :box_size] = 0
    return frame


def outline_frames(real_frames, generated_frames):
    frames = [*real_frames, *generated_frames]
    classes = ["real"] * len(real_frames) + ["synthetic"] * len(generated_frames)
    return apply_common_outline(frames, [detect_tissue_mask(frame) for frame in frames], classes)


def test_match_resolution_removes_detail_that_coarsest_set_lacks():
    striped = np.full((440, 512, 3), 90, np.uint8)
    striped[::2] = 110
    _, resized = match_resolution([render_frame(), striped], ["synthetic", "real"])
    assert np.array_equal(resized, np.full((220, 256, 3), 100))


def test_match_resolution_does_not_resample_nearly_equal_sizes():
    frames = [render_frame(width=width) for width in (250, 256, 256)]
    assert all(map(np.array_equal, match_resolution(frames, ["synthetic", "synthetic", "real"]), frames))


@given(st.lists(st.tuples(st.integers(44, 64), st.sampled_from([0, 12, 20])), min_size=6, max_size=6))
def test_outline_removes_every_difference_in_border(shapes):
    frames = [render_frame(height, 64, box_size) for height, box_size in shapes]
    first, *others = outline_frames(frames[:3], frames[3:]).images
    assert all(np.array_equal(first, other) for other in others)


def test_outline_keeps_200_of_256_pixels():
    outlined = outline_frames([render_frame(230, box_size=80)] * 3, [render_frame()] * 3)
    assert min(outlined.images[0].shape[:2]) >= 200
    assert outlined.visible_fraction > 0.8


def test_outline_removes_rounded_position_box():
    boxed = render_frame()
    rows, columns = np.indices(boxed.shape[:2])
    boxed[np.hypot(rows - 170, columns - 30) < 55] = 0
    real, _, generated, _ = outline_frames([boxed] * 2, [render_frame()] * 2).images
    assert np.array_equal(real, generated)


def test_outline_fills_same_gap_in_every_class():
    outlined = outline_frames([render_frame()] * 4, [render_frame(width=170), *[render_frame()] * 3])
    assert outlined.images[0].shape[1] > 240  # the narrow frame does not shrink the outline
    assert sorted(outlined.filled_fractions[:4]) == sorted(outlined.filled_fractions[4:])
    assert np.count_nonzero(outlined.filled_fractions) == 2


def test_outline_rejects_black_images():
    with pytest.raises(InputError, match="mostly black"):
        outline_frames([render_frame()] * 3, [np.zeros((220, 256, 3), np.uint8)] * 3)


@given(st.integers(8, 512), st.integers(0, 255))
def test_png_length_is_independent_of_content(size, gray_level):
    noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    assert len(encode_uncompressed_png(noise)) == len(encode_uncompressed_png(np.full_like(noise, gray_level)))


@pytest.mark.slow
def test_study_images_have_equal_outline_and_encoding(create_study):
    directory = create_study(design="three-way", per_class=12)
    descriptions = set()
    for item in ReaderStudy.open(directory).items:
        path = get_image_path(directory, item.id)
        with Image.open(path) as image:
            assert image.info == {}
            descriptions.add((path.stat().st_size, image.size, image.mode, np.any(image, axis=2).tobytes()))
    assert len(descriptions) == 1
