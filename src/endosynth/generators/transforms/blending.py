"""Cutting a lesion out of one image and blending it into another."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from scipy.signal import fftconvolve

_LOG_OFFSET = 12  # added before taking logarithms, so that noise in dark pixels does not give large ratios
_HIGHLIGHT_THRESHOLD = 200  # a pixel with every channel above this is a specular highlight
_MIN_MARGIN_PIXELS = 3.0


@dataclass(frozen=True)
class LesionPatch:
    """A lesion with a margin of the surrounding tissue, which contains its outline and its shadow."""

    pixels: np.ndarray  # uint8 (height, width, 3)
    class_ids: np.ndarray  # uint8 (height, width), 0 outside the lesion
    alpha: np.ndarray  # float (height, width): 1 on the lesion, falling to 0 across the margin

    @classmethod
    def extract(
        cls, image: np.ndarray, class_ids: np.ndarray, tissue_mask: np.ndarray, matrix: np.ndarray, blend_margin: float
    ) -> Self:
        """Cut out the lesion `class_ids` and apply the linear transform `matrix` (2, 2).

        The margin's width is `blend_margin` times the lesion's radius. It includes only pixels of `tissue_mask`.
        """
        points = np.argwhere(class_ids)[:, ::-1] @ matrix.T
        radius = math.sqrt(len(points) * abs(np.linalg.det(matrix)) / math.pi)
        margin_width = max(_MIN_MARGIN_PIXELS, blend_margin * radius)
        origin = points.min(0) - margin_width - 1
        affine = np.column_stack([matrix, -origin])
        patch_size = np.ceil(points.max(0) + margin_width + 2 - origin).astype(int)
        pixels = cv2.warpAffine(image, affine, patch_size, flags=cv2.INTER_CUBIC)
        patch_ids = cv2.warpAffine(class_ids, affine, patch_size, flags=cv2.INTER_NEAREST)
        usable = (tissue_mask | (class_ids > 0)).astype(np.uint8)
        usable = cv2.warpAffine(usable, affine, patch_size, flags=cv2.INTER_NEAREST)

        lesion_distance = cv2.distanceTransform((patch_ids == 0).astype(np.uint8), cv2.DIST_L2, 5)
        unusable_distance = cv2.distanceTransform(usable, cv2.DIST_L2, 5) - 1
        edge_distance = np.clip(np.minimum(margin_width - lesion_distance, unusable_distance), 0, None)
        ramp = np.where(patch_ids > 0, 1, edge_distance / (edge_distance + lesion_distance + 1e-6))
        return cls(pixels, patch_ids, alpha=ramp**2 * (3 - 2 * ramp))  # smoothstep

    @cached_property
    def margin_mask(self) -> np.ndarray:
        return (self.alpha > 0) & (self.class_ids == 0)

    def compute_placement_cost(self, background: np.ndarray) -> float:
        """Return how poorly `background`, a crop of the patch's shape, matches the margin.

        The cost adds differences in texture, brightness and color, and the overexposure that relighting would cause.
        """
        log_ratios = _to_log_intensity(background[self.margin_mask]) - _to_log_intensity(self.pixels[self.margin_mask])
        log_gain = log_ratios.mean(0)  # per channel
        relit_lesion = _to_log_intensity(self.pixels[self.class_ids > 0]) + log_gain
        overexposure = np.clip(relit_lesion - math.log(255 + _LOG_OFFSET), 0, None).mean()
        texture_cost = np.abs(log_ratios - log_gain).mean()
        return float(texture_cost + 0.3 * abs(log_gain.mean()) + log_gain.std() + 5 * overexposure)

    def blend_into(self, background: np.ndarray) -> np.ndarray:
        """Relight the patch to match `background`, a crop of the patch's shape, and alpha-blend the two.

        The intensity ratios on the margin are interpolated smoothly over the lesion, which approximates Poisson cloning
        (Farbman et al., 2011). Illumination is multiplicative, so ratios preserve the lesion's tint and relief.
        """
        is_matte = (self.pixels.min(2) < _HIGHLIGHT_THRESHOLD) & (background.min(2) < _HIGHLIGHT_THRESHOLD)
        is_reference = (self.margin_mask & is_matte)[..., None]
        height, width = background.shape[:2]
        offsets_y, offsets_x = np.ogrid[1 - height : height, 1 - width : width]
        smoothing = 0.02 * (self.class_ids > 0).sum() + 4  # keeps the margin's fine detail from streaking inward
        kernel = ((offsets_y**2 + offsets_x**2 + smoothing) / smoothing)[..., None] ** -1.5
        log_pixels = _to_log_intensity(self.pixels)
        log_ratios = (_to_log_intensity(background) - log_pixels) * is_reference
        ratio_sums = fftconvolve(log_ratios, kernel, "same", axes=(0, 1))
        weight_sums = fftconvolve(is_reference.astype(float), kernel, "same", axes=(0, 1))
        # Specular highlights stay white under any illumination.
        # `highlight` rises from 0 to 1 over the 40 intensity levels above the threshold.
        highlight = np.clip((self.pixels.min(2, keepdims=True) - float(_HIGHLIGHT_THRESHOLD)) / 40, 0, 1)
        relit = np.exp(log_pixels + (1 - highlight) * ratio_sums / (weight_sums + 1e-9)) - _LOG_OFFSET
        return (background + (relit.clip(0, 255) - background) * self.alpha[..., None]).round().astype(np.uint8)


def _to_log_intensity(pixels: np.ndarray) -> np.ndarray:
    return np.log(pixels.astype(np.float32) + _LOG_OFFSET)
