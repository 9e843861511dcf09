"""Non-rigid alignment of two images that differ by a smooth warp, by dense optical flow (Kroeger et al. 2016)."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from endosynth.matching.alignment import AlignedPair

_MIN_SIZE = 48  # pixels; the flow could fit a smaller overlap to any image


class _FlowStage(NamedTuple):
    band: tuple[float, float]  # the two sigmas of the band-pass filter
    finest_level: int  # of the image pyramid; 0 is the full resolution
    smoothing: float  # the sigma of the blur that keeps the flow from fitting unrelated detail


_STAGES = (_FlowStage((1.5, 6), finest_level=1, smoothing=5), _FlowStage((1.2, 2.6), finest_level=0, smoothing=3))


def align_nonrigidly(pair: AlignedPair) -> AlignedPair:
    """Return `pair` with the smooth displacement that remains after its affine alignment removed."""
    if min(pair.fixed.shape) < _MIN_SIZE:
        return pair
    # (height, width, 2): the x and y of each pixel, in the layout that cv2.remap expects.
    grid = np.ascontiguousarray(np.indices(pair.fixed.shape, np.float32)[::-1].transpose(1, 2, 0))
    coordinates = grid
    aligned = pair
    for stage in _STAGES:
        fixed, warped = (_quantize_detail(detail) for detail in aligned.extract_details(stage.band))
        estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        estimator.setFinestScale(stage.finest_level)
        flow = cv2.GaussianBlur(estimator.calc(fixed, warped, None), (0, 0), stage.smoothing)
        # The flows are composed, so that the image is interpolated only once.
        coordinates = cv2.remap(coordinates, grid + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        is_valid = cv2.remap(pair.overlap_mask, coordinates, None, cv2.INTER_LINEAR) > 0.99
        aligned = replace(
            pair,
            warped=cv2.remap(pair.warped, coordinates, None, cv2.INTER_LINEAR),
            overlap_mask=pair.overlap_mask * is_valid,
        )
    return aligned


def _quantize_detail(detail: np.ndarray) -> np.ndarray:
    """Map detail of about unit variance to uint8, with 0 at gray level 128 and 40 gray levels per unit."""
    return (40 * detail + 128).clip(0, 255).astype(np.uint8)
