import cv2
import numpy as np
import pytest
from PIL import Image

from endosynth.data.leakage import (
    compute_perceptual_hash,
    compute_perceptual_hashes,
    get_seen_frames,
    match_perceptual_hashes,
)
from endosynth.generators.saved_model import read_model_card
from endosynth.io.images import read_image
from endosynth.preparation.cleaning import clean_frame


def make_texture(seed):
    shading = np.random.default_rng(seed).uniform(0.5, 1.2, (12, 14))
    shading = cv2.resize(shading, (160, 128), interpolation=cv2.INTER_CUBIC)
    return (shading[..., None] * (190, 110, 80)).clip(0, 255).astype(np.uint8)


def crop_edges(image, fraction):
    rows, columns = (round(fraction * length) for length in image.shape[:2])
    return image[rows:-rows, columns:-columns]


TRANSFORMS = {
    "mirrored": lambda image: image[:, ::-1],
    "quarter-turn": np.rot90,
    "rotated": lambda image: np.array(Image.fromarray(image).rotate(13, Image.Resampling.BILINEAR)),
    "cropped": lambda image: crop_edges(image, 0.05),
    "cropped-off-center": lambda image: image[9:, :-13],
    "mirrored-and-cropped": lambda image: crop_edges(image, 0.05)[::-1],
}


def match_images(images, references):
    return match_perceptual_hashes(lambda index: np.ascontiguousarray(images[index]), len(images), references)


@pytest.fixture(scope="module")
def texture_hashes():
    return [compute_perceptual_hash(make_texture(seed)) for seed in range(30)]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_match_perceptual_hashes_finds_only_the_transformed_frames(texture_hashes, transform):
    images = [transform(make_texture(seed)) for seed in (3, 7, 100, 101)]
    assert match_images(images, texture_hashes).tolist() == [True, True, False, False]


def test_match_perceptual_hashes_ignores_blank_frame(texture_hashes):
    assert not match_images([np.full((64, 64, 3), 120, np.uint8)], texture_hashes).any()


@pytest.mark.slow
def test_match_perceptual_hashes_distinguishes_concentric_scenes(phantom, unseen_phantom):
    references = compute_perceptual_hashes(phantom)
    assert not match_perceptual_hashes(unseen_phantom.read_image, len(unseen_phantom), references).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mirrored", "cropped"])
def test_match_perceptual_hashes_finds_transformed_starter_frames(real_data, name):
    stems = (real_data / "kvasir-seg/Data-split/train.txt").read_text().split()[:12]
    originals = [read_image(real_data / f"kvasir-seg/images/{stem}.jpg", stem) for stem in stems]
    images = [clean_frame(np.ascontiguousarray(TRANSFORMS[name](image)), None, (), 512).image for image in originals]
    references = list(get_seen_frames(read_model_card("starter").lineage).values())
    assert match_images(images, references).all()
