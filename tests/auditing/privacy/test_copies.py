import cv2
import numpy as np
import pytest

from endosynth.auditing.privacy.copies import (
    MAX_COPY_THRESHOLD,
    MIN_COPY_THRESHOLD,
    calibrate_copy_threshold,
    find_matches,
    index_dataset,
)
from endosynth.data.dataset import IGNORE_INDEX
from endosynth.training import memory_map

SIZE = 144
EMPTY_MASK = np.zeros((SIZE, SIZE), np.uint8)
FOV_MASK = cv2.circle(EMPTY_MASK.copy(), (SIZE // 2, SIZE // 2), 78, 1, cv2.FILLED)[..., None]


def make_tissue(seed):
    rng = np.random.default_rng(seed)
    octaves = [cv2.resize(rng.normal(size=(n, n)), (SIZE, SIZE), interpolation=cv2.INTER_CUBIC) for n in (7, 20, 50)]
    return ((1 + 0.07 * sum(octaves))[..., None] * (180, 100, 80)).clip(0, 255).astype(np.uint8) * FOV_MASK


def make_fine_tissue(seed):
    texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 20, (SIZE, SIZE)), (0, 0), 1)
    return (make_tissue(seed) + texture[..., None]).clip(0, 255).astype(np.uint8) * FOV_MASK


def make_lesion_mask(radius):
    return cv2.circle(EMPTY_MASK.copy(), (64, 76), radius, 1, cv2.FILLED)


def rotate_pixels(pixels, degrees, zoom=1):
    return cv2.warpAffine(pixels, cv2.getRotationMatrix2D((72, 72), degrees, zoom), (SIZE, SIZE))


def degrade_image(image):
    small = cv2.resize((image * [0.8, 1.2, 1.2]).clip(0, 255).astype(np.uint8), (SIZE // 2, SIZE // 2))
    return cv2.imdecode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 50])[1], cv2.IMREAD_COLOR)


def warp_image(image, rng):
    """Apply an elastic warp whose standard deviation is 2.5% of the size: 8 pixels in a frame of 320."""
    offsets = cv2.resize(rng.normal(0, SIZE / 40, (6, 6, 2)), (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)
    grid = np.indices((SIZE, SIZE))[::-1].transpose(1, 2, 0) + offsets
    return cv2.remap(image, grid.astype(np.float32), None, cv2.INTER_LINEAR)


def make_frame_with_status_bar(seed):
    """Return tissue without a border, whose bottom rows have the same pattern of icons in every frame."""
    frame = cv2.resize(make_fine_tissue(seed)[18:-18, 18:-18], (SIZE, SIZE))
    icons = np.random.default_rng(0).choice([0.5, 1.2], (10, SIZE // 3, 1)) * (180, 100, 80)
    frame[-30:] = cv2.resize(icons.astype(np.uint8), (SIZE, 30), interpolation=cv2.INTER_NEAREST)
    return frame


def paste_lesion(source, radius, target):
    """Return `target` with a rotated, zoomed and mirrored lesion of `source`, and the lesion's new mask."""
    moved = rotate_pixels(source, 115, 1.1)[:, ::-1]
    mask = rotate_pixels(make_lesion_mask(radius), 115, 1.1)[:, ::-1]
    return np.where(mask[..., None], moved, target), mask


COPY_TRANSFORMS = {
    "identical": lambda image: (image, EMPTY_MASK),
    "rotated and cropped": lambda image: (rotate_pixels(image, 33, 1 / 0.6), EMPTY_MASK),
    "mirrored and degraded": lambda image: (degrade_image(rotate_pixels(image, -100)[::-1]), EMPTY_MASK[::2, ::2]),
    "cropped and stretched": lambda image: (cv2.resize(image[30:125, 5:135], (SIZE, SIZE)), EMPTY_MASK),
    "blurred": lambda image: (cv2.GaussianBlur(image, (0, 0), 2.5), EMPTY_MASK),
    "lesion with empty mask": lambda image: (paste_lesion(image, 30, make_tissue(1030))[0], EMPTY_MASK),
    "small lesion": lambda image: paste_lesion(image, 14, make_tissue(1014)),
}


@pytest.fixture(scope="module")
def index_samples(phantom, write_dataset, tmp_path_factory):
    """A function that writes (image, mask) pairs as a dataset and indexes it."""

    def write_and_index(pairs):
        samples = [(image, mask, {}) for image, mask in pairs]
        return index_dataset(write_dataset(tmp_path_factory.mktemp("set"), phantom, samples))

    return write_and_index


@pytest.fixture(scope="module")
def real(index_samples):
    return index_samples((make_tissue(seed), make_lesion_mask(14)) for seed in range(16))


@pytest.fixture(scope="module")
def copies(index_samples):
    return index_samples(transform(make_tissue(seed)) for seed, transform in enumerate(COPY_TRANSFORMS.values()))


@pytest.mark.slow
def test_find_matches_identifies_originals_of_transformed_copies(copies, real):
    matches = find_matches(copies, real)
    similarities = dict(zip(COPY_TRANSFORMS, matches.similarity, strict=True))
    assert matches.nearest.tolist() == list(range(len(COPY_TRANSFORMS)))
    assert [name for name, similarity in similarities.items() if similarity < MIN_COPY_THRESHOLD] == []


@pytest.mark.slow
def test_copy_index_is_memory_mapped_with_same_matches(monkeypatch, copies, real):
    indices = np.array([6, 1, 0])
    expected = find_matches(copies.select(indices), real)
    monkeypatch.setattr(memory_map, "MAX_IN_MEMORY_BYTES", 0)
    mapped = index_dataset(real.dataset)
    subset = copies.select(indices)
    (lesion,) = mapped.lesions[0]
    arrays = [mapped.thumbnails, mapped.keypoints.descriptors, subset.thumbnails, subset.keypoints.descriptors]
    arrays += [lesion.crop.image, lesion.template.crop.image, lesion.get_keypoints().descriptors]
    assert all(array.ctypes.data in memory_map._maps_by_address for array in arrays)
    matches = find_matches(subset, mapped)
    assert matches.nearest.tolist() == indices.tolist()
    assert matches.similarity == pytest.approx(expected.similarity)


@pytest.mark.slow
def test_find_matches_ignores_shared_border_and_mask(index_samples, real):
    images = [make_tissue(seed) for seed in range(100, 112)]
    images += [np.full((SIZE, SIZE, 3), level, np.uint8) * FOV_MASK for level in (0, 150)]
    query = index_samples((image, make_lesion_mask(14)) for image in images)
    assert find_matches(query, real).similarity.max() < MIN_COPY_THRESHOLD


@pytest.mark.slow
def test_find_matches_searches_only_selected_frames(copies, real):
    matches = find_matches(copies, real.select(np.array([9, 6, 12, 1])))
    flagged = np.flatnonzero(matches.similarity >= MIN_COPY_THRESHOLD)
    assert flagged.tolist() == [1, 6]
    assert matches.nearest[flagged].tolist() == [3, 1]


@pytest.mark.slow
def test_find_matches_locates_small_lesion_in_unmasked_image(index_samples):
    real = index_samples((make_fine_tissue(seed), make_lesion_mask(13)) for seed in range(8))
    images = [make_fine_tissue(100 + seed) for seed in range(8)]
    for index in range(4):
        images[index], _ = paste_lesion(make_fine_tissue(index), 13, images[index])
    unmasked = index_samples((image, np.full_like(EMPTY_MASK, IGNORE_INDEX)) for image in images)
    matches = find_matches(unmasked, real)
    assert (matches.similarity >= MIN_COPY_THRESHOLD).tolist() == [True] * 4 + [False] * 4
    assert matches.nearest[:4].tolist() == [0, 1, 2, 3]
    assert find_matches(unmasked, real.drop_masks()).similarity[:4].min() < MIN_COPY_THRESHOLD


@pytest.mark.slow
def test_find_matches_finds_second_source_behind_declared_parent(index_samples, real):
    composite = np.where(make_lesion_mask(30)[..., None], make_tissue(5), make_tissue(2))
    query = index_samples([(composite, EMPTY_MASK), (make_tissue(2), EMPTY_MASK)])
    matches = find_matches(query, real, [[2], [2]])
    assert matches.nearest[1] == 2
    assert matches.nearest_undeclared[0] == 5
    assert (matches.undeclared_similarity >= MIN_COPY_THRESHOLD).tolist() == [True, False]


@pytest.mark.slow
def test_find_matches_identifies_originals_of_warped_copies(index_samples, real, rng):
    images = [warp_image(make_tissue(seed), rng) for seed in range(6)]
    images[5] = rotate_pixels(images[5], 70)[::-1]
    matches = find_matches(index_samples((image, EMPTY_MASK) for image in images), real)
    assert matches.nearest.tolist() == list(range(6))
    assert matches.similarity.min() >= MAX_COPY_THRESHOLD


@pytest.mark.slow
def test_find_matches_ignores_status_bar_but_not_copies_that_have_it(index_samples, rng):
    real = index_samples((make_frame_with_status_bar(seed), EMPTY_MASK) for seed in range(10))
    images = [make_frame_with_status_bar(seed) for seed in (100, 101, 102, 103, 4, 5)]
    images[5] = warp_image(images[5], rng)
    query = index_samples((image, EMPTY_MASK) for image in images)
    assert (find_matches(query, real).similarity >= MIN_COPY_THRESHOLD).tolist() == [False] * 4 + [True] * 2
    two_frames = real.select(np.arange(2))  # too few to show that the bar is shared
    assert find_matches(query, two_frames).similarity[:4].min() >= MIN_COPY_THRESHOLD


@pytest.mark.slow
def test_find_matches_searches_frame_duplicated_in_many_groups(index_samples):
    real = index_samples((make_fine_tissue(seed), EMPTY_MASK) for seed in (0, 0, 0, 0, 0, 0, 1, 2))
    composite, _ = paste_lesion(make_fine_tissue(0), 30, make_fine_tissue(100))
    assert find_matches(index_samples([(composite, EMPTY_MASK)]), real).similarity[0] >= MIN_COPY_THRESHOLD


@pytest.mark.slow
@pytest.mark.parametrize("has_mask", [False, True])
def test_find_matches_outlines_pasted_region_in_both_images(index_samples, real, has_mask):
    radius = 14 if has_mask else 30
    composite, mask = paste_lesion(make_tissue(3), radius, make_tissue(1014))
    (regions,) = find_matches(index_samples([(composite, mask * has_mask)]), real).undeclared_regions
    for polygon, expected in zip(regions, (mask, make_lesion_mask(radius)), strict=True):
        region = cv2.fillPoly(EMPTY_MASK.copy(), [(polygon * SIZE).round().astype(np.int32)], 1)
        assert (region & expected).sum() > 0.5 * (region | expected).sum()


def test_calibrate_copy_threshold_stays_within_limits():
    assert calibrate_copy_threshold(np.ones(20)) == MAX_COPY_THRESHOLD
    assert calibrate_copy_threshold(np.zeros(3)) == MIN_COPY_THRESHOLD
    assert MIN_COPY_THRESHOLD < calibrate_copy_threshold(np.linspace(0, 0.62, 100)) < MAX_COPY_THRESHOLD
