import numpy as np
import pytest
import torch

from endosynth.auditing.mask_agreement import PatchMasks, calibrate_mask_threshold, fit_mask_probe

GRID_SIZE = 16


def make_masks(sizes, corner=1):
    """Return a square mask with each side length in `sizes`, in patches."""
    coverage = torch.zeros(len(sizes), GRID_SIZE, GRID_SIZE)
    for mask, size in zip(coverage, sizes, strict=True):
        mask[corner : corner + size, corner : corner + size] = 1
    return PatchMasks(coverage.flatten(1)[..., None], torch.ones(len(sizes), GRID_SIZE**2))


def make_tokens(masks, rng):
    """Return noisy tokens whose first dimension is raised inside the masks."""
    tokens = torch.from_numpy(rng.normal(size=(*masks.visible.shape, 8))).float()
    tokens[..., :1] += 6 * masks.coverage
    return tokens


@pytest.fixture
def is_accepted(rng):
    """A function (true lesions, claimed masks) that applies a check fitted on 40 frames."""
    real = make_masks(rng.integers(2, 9, 40))
    weights, responses = fit_mask_probe(make_tokens(real, rng), real, np.arange(40))
    threshold = calibrate_mask_threshold(real.compute_agreement(responses))

    def check_masks(lesions, masks):
        return (masks.compute_agreement(make_tokens(lesions, rng) @ weights[:-1] + weights[-1]) >= threshold).tolist()

    return check_masks


def test_mask_check_accepts_correct_masks_of_any_size(is_accepted):
    masks = make_masks([0, 1, 3, 8, 12, 16], corner=0)
    assert is_accepted(masks, masks) == [True] * 6


def test_mask_check_rejects_masks_of_any_size_over_plain_tissue(is_accepted):
    assert is_accepted(make_masks([0, 0, 0, 4]), make_masks([2, 4, 8, 4], corner=7)) == [False] * 4


def test_mask_check_rejects_empty_mask_of_frame_with_lesion(is_accepted):
    assert is_accepted(make_masks([5]), make_masks([0])) == [False]


def test_fit_mask_probe_scores_each_group_without_fitting_it(rng):
    masks = make_masks([4] * 10)
    tokens = make_tokens(masks, rng)
    tokens[:2] = tokens[:2].roll(1, dims=2)  # only the first group marks lesions in the second dimension
    _, responses = fit_mask_probe(tokens, masks, np.arange(10) // 2)
    agreement = masks.compute_agreement(responses)
    assert agreement[:2].max() < 0.15 < 0.5 < agreement[2:].min()


def test_calibrate_mask_threshold_is_lowered_only_by_many_low_scores():
    assert calibrate_mask_threshold(np.r_[0, 0, np.full(38, 0.6)]) == calibrate_mask_threshold(np.full(40, 0.6))
    assert calibrate_mask_threshold(np.r_[np.full(8, 0.1), np.full(32, 0.6)]) == 0.1


def compute_step_agreement(lesions, masks, lesion_response):
    """Return the agreement with responses of `lesion_response` inside `lesions` and 0.3 elsewhere."""
    return masks.compute_agreement(0.3 + (lesion_response - 0.3) * lesions.coverage)


def test_compute_agreement_needs_less_contrast_for_large_mask():
    masks = make_masks([3, 8], corner=4)
    small_agreement, large_agreement = compute_step_agreement(masks, masks, 0.5)
    assert large_agreement > 1.15 * small_agreement


def test_compute_agreement_compares_mask_without_outline_with_background_response():
    masks = make_masks([GRID_SIZE], corner=0)
    assert compute_step_agreement(masks, masks, 0.3) == pytest.approx(0, abs=1e-6)
    assert 0.4 < compute_step_agreement(masks, masks, 0.9) <= 0.6


def test_compute_agreement_prefers_step_at_outline_to_smooth_peak():
    masks = make_masks([8], corner=4)
    squared_offsets = (torch.arange(GRID_SIZE) - 7.5) ** 2
    peak = 0.3 + 0.6 * torch.exp(-(squared_offsets[:, None] + squared_offsets) / 32).view(1, -1, 1)
    assert masks.compute_agreement(peak) < 0.6 * compute_step_agreement(masks, masks, 0.6)


def test_compute_agreement_ignores_responses_outside_field_of_view():
    lesions = make_masks([6], corner=4)
    masks = PatchMasks(lesions.coverage, make_masks([12], corner=4).coverage[..., 0])
    responses = 0.3 + 0.4 * masks.coverage
    with_bright_border = responses + (1 - masks.visible[..., None])
    assert masks.compute_agreement(with_bright_border) == masks.compute_agreement(responses) > 0.4


def test_compute_agreement_is_below_threshold_for_mask_larger_than_lesion():
    lesions = make_masks([8], corner=4)
    threshold = calibrate_mask_threshold(compute_step_agreement(lesions, lesions, 0.9))
    assert compute_step_agreement(lesions, make_masks([12], corner=2), 0.9) < threshold
