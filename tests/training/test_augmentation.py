import torch
from hypothesis import given
from hypothesis import strategies as st

from endosynth.training.augmentation import STRONG, Augmentation, apply_symmetries, augment_batch, crop_images
from endosynth.training.rng import create_rng


@given(st.integers(0, 10**6))
def test_augment_batch_keeps_masks_aligned_with_images(seed):
    masks = torch.zeros(4, 64, 64, dtype=torch.uint8)
    masks[:, 14:40, 24:44] = 3
    images = (masks > 0)[:, None].expand(-1, 3, -1, -1).float()
    geometric_only = STRONG.model_copy(update={"color": 0})
    augmented_images, augmented_masks = augment_batch(images, masks, geometric_only, create_rng(seed))
    assert set(augmented_masks.unique().tolist()) == {0, 3}
    assert not torch.equal(augmented_masks, masks)
    assert ((augmented_images[:, 0] > 0.5) != (augmented_masks == 3)).float().mean() < 0.003


def test_augment_batch_is_identity_by_default():
    images = torch.rand(2, 3, 16, 16, generator=create_rng(0))
    augmented_images, _ = augment_batch(images, None, Augmentation(), create_rng(1))
    assert torch.allclose(augmented_images, images, atol=1e-5)


def test_apply_symmetries_matches_transpose_and_rot90():
    image = torch.arange(18).view(2, 3, 3)
    expected = [(image.mT if symmetry > 3 else image).rot90(symmetry, (1, 2)) for symmetry in range(8)]
    assert torch.equal(apply_symmetries(image.expand(8, -1, -1, -1), torch.arange(8)), torch.stack(expected))


def test_crop_images_matches_slicing():
    images = torch.arange(120).view(2, 2, 5, 6)
    expected = torch.stack([images[0, :, 0:3, 3:6], images[1, :, 2:5, 1:4]])
    assert torch.equal(crop_images(images, torch.tensor([[0, 3], [2, 1]]), 3), expected)


def test_crop_images_with_wrap_matches_roll():
    images = torch.arange(32).view(1, 2, 4, 4)
    assert torch.equal(crop_images(images, torch.tensor([[-1, 2]]), 4, wrap=True), images.roll((1, -2), (2, 3)))
