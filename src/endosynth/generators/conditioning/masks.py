"""Label maps, and new ones made by deforming and moving real ones.

A label map is a uint8 (height, width) array of mask class IDs, with OUTSIDE_FOV outside the field of view (FOV).
"""

__lazy_modules__ = ["scipy.ndimage"]

import math
from functools import lru_cache

import cv2
import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.imaging.field_of_view import detect_field_of_view
from endosynth.training.augmentation import sample_symmetric_uniform

OUTSIDE_FOV = 254

# The maximum factors by which `move_lesion` stretches one axis and scales the whole lesion.
_MAX_STRETCH = 1.15
_MAX_SCALE = 1.2
_MAX_CLIPPED_FRACTION = 0.02  # of a moved lesion that may fall outside the free area


def create_label_map(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `mask` with the outside of the image's FOV marked, and ignored pixels set to the nearest class."""
    # Erode the FOV, because its outermost pixels are blended with the black border.
    fov_mask = cv2.erode(detect_field_of_view(image).astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
    return np.where(fov_mask, fill_from_nearest(mask, mask == IGNORE_INDEX), OUTSIDE_FOV).astype(np.uint8)


def fill_from_nearest(class_ids: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """Replace the pixels selected by the boolean `holes` by the nearest other pixel, or by 0 if there is none."""
    if holes.all():
        return np.zeros_like(class_ids)
    if not holes.any():
        return class_ids
    nearest_indices = distance_transform_edt(holes, return_distances=False, return_indices=True)
    return class_ids[tuple(nearest_indices)]


def get_foreground[T: (np.ndarray, torch.Tensor)](label_map: T) -> T:
    return (label_map != 0) & (label_map != OUTSIDE_FOV)


def get_class_ids(label_map: np.ndarray) -> frozenset[int]:
    """Return the foreground class IDs that occur in `label_map`."""
    histogram = cv2.calcHist([label_map], [0], None, [256], [0, 256])
    return frozenset(np.flatnonzero(histogram).tolist()) - {0, OUTSIDE_FOV}


def compute_centroid(label_map: np.ndarray) -> np.ndarray:
    """Return the centroid (x, y) of the foreground, as fractions of the width and height."""
    moments = cv2.moments(get_foreground(label_map).view(np.uint8))
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"] / label_map.shape[::-1]


def compute_foreground_fraction(label_map: np.ndarray) -> float:
    """Return the area of the foreground as a fraction of the FOV."""
    fov_pixel_count = int(np.count_nonzero(label_map != OUTSIDE_FOV))
    return int(np.count_nonzero(get_foreground(label_map))) / max(fov_pixel_count, 1)


def get_edge_zone(outside_fov: np.ndarray) -> np.ndarray:
    """Return the boolean `outside_fov`, extended by the 4 pixels along the edge of the FOV and of the image."""
    return cv2.dilate(outside_fov.view(np.uint8), np.ones((9, 9), np.uint8), borderValue=1).view(bool)


def touches_fov_edge(label_map: np.ndarray) -> bool:
    return bool((get_foreground(label_map) & get_edge_zone(label_map == OUTSIDE_FOV)).any())


def has_movable_lesion(label_map: np.ndarray) -> bool:
    """Return whether there is a foreground with a complete outline. A lesion cut by the FOV edge cannot be moved."""
    return bool(get_foreground(label_map).any()) and not touches_fov_edge(label_map)


def deform_label_map(label_map: np.ndarray, rng: torch.Generator) -> np.ndarray:
    """Apply a random elastic deformation to the classes and keep the FOV fixed. For masks that cannot be moved."""
    outside = label_map == OUTSIDE_FOV
    # Pixels are displaced by up to about 7% of the long side.
    grid = sample_elastic_grid(label_map.shape, 0.07 * max(label_map.shape), rng)
    deformed = _resample_class_ids(fill_from_nearest(label_map, outside), grid, cv2.BORDER_REPLICATE)
    return np.where(outside, label_map, deformed)


def move_lesion(
    label_map: np.ndarray,
    free_area: np.ndarray,
    center: np.ndarray,
    rng: torch.Generator,
    pixel_count: int | None = None,
) -> np.ndarray | None:
    """Randomly rotate, scale and deform the foreground of `label_map`, and move it to `center` (x, y, in 0..1).

    Returns class IDs in the shape of the boolean `free_area`, or None if the lesion does not fit into that area.
    `pixel_count` sets its approximate new area, instead of a random scale.
    """
    rotation, scale, stretch, flip = sample_symmetric_uniform(rng, 4).tolist()
    cos = math.cos(rotation * math.pi)
    sin = math.sin(rotation * math.pi)
    axis_scales = [math.copysign(_MAX_STRETCH**stretch, flip), _MAX_STRETCH**-stretch]
    foreground = get_foreground(label_map)
    inverse_scale = math.sqrt(foreground.sum() / pixel_count) if pixel_count else _MAX_SCALE**scale
    matrix = np.array([[cos, -sin], [sin, cos]]) * axis_scales * inverse_scale
    grid = sample_elastic_grid(free_area.shape, 0.2 * math.sqrt(pixel_count or foreground.sum()), rng)
    grid = (grid - center * free_area.shape[::-1]) @ matrix.T + compute_centroid(label_map) * label_map.shape[::-1]
    class_ids = _resample_class_ids(label_map * foreground, grid, cv2.BORDER_CONSTANT)
    lesion = class_ids > 0
    if not lesion.any() or lesion[~free_area].sum() > _MAX_CLIPPED_FRACTION * lesion.sum():
        return None
    return class_ids * free_area


def sample_elastic_grid(shape: tuple[int, ...], max_displacement: float, rng: torch.Generator) -> np.ndarray:
    """Return each pixel's (x, y), smoothly displaced by up to about `max_displacement` pixels."""
    control_points = sample_symmetric_uniform(rng, 5, 5, 2).numpy() * max_displacement
    displacement = cv2.resize(control_points, shape[::-1], interpolation=cv2.INTER_CUBIC)
    return _get_pixel_grid(shape) + displacement


@lru_cache(maxsize=64)
def _get_pixel_grid(shape: tuple[int, ...]) -> np.ndarray:
    return np.stack(np.meshgrid(np.arange(shape[1]), np.arange(shape[0])), -1).astype(np.float64)


def _resample_class_ids(class_ids: np.ndarray, grid: np.ndarray, border_mode: int) -> np.ndarray:
    resampled = cv2.remap(class_ids, grid.astype(np.float32), None, cv2.INTER_NEAREST, borderMode=border_mode)
    return cv2.medianBlur(resampled, 3)  # smooths the jagged edges of nearest-neighbor resampling
