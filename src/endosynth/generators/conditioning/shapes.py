"""New mask shapes, made by blending training masks. No generated mask is a displaced copy of one patient's outline.

Outlines are interpolated as signed distance fields (Raya and Udupa, 1990), which are negative inside a shape.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import cv2
import numpy as np
import torch

from endosynth.generators.conditioning.masks import (
    OUTSIDE_FOV,
    compute_centroid,
    get_class_ids,
    get_foreground,
    sample_elastic_grid,
    touches_fov_edge,
)
from endosynth.training.augmentation import sample_symmetric_uniform

# The weight of the donor's distance field in a blend.
_DONOR_WEIGHT = 0.5
_MAX_BLENDED_COMPONENTS = 8
_MAX_STRETCH = 1.25
_MAX_SHIFT = 0.1  # as a fraction of the image
_MAX_ORIENTED_ROTATION = math.radians(15)
_ELASTIC_DISPLACEMENT = 0.2  # relative to the square root of the foreground area
_MAX_ELASTIC_DISPLACEMENT = 0.08  # relative to the long side of the image
# The increase of the distance field per unit of distance past the border of the source label map.
_TAPER_SLOPE = 0.4
# A blend is rejected if its visible foreground is smaller than this fraction of the requested area.
_MIN_VISIBLE_FRACTION = 0.7
# The minimum strength and number of images for a class to count as oriented; see `find_oriented_classes`.
_MIN_ORIENTATION_STRENGTH = 0.4
_MIN_ORIENTATION_COUNT = 5


def find_oriented_classes(class_centroids: Iterable[Mapping[int, np.ndarray]]) -> frozenset[int]:
    """Return the IDs of the classes that lie in one direction from the image center, as the liver does in laparoscopy.

    `class_centroids` has each image's centroids by class ID.
    The strength of that preference is the length of the mean offset, relative to the mean length of the offsets.
    """
    offsets_by_class = defaultdict(list)
    for centroids in class_centroids:
        for class_id, centroid in centroids.items():
            offsets_by_class[class_id].append(centroid - 0.5)
    oriented_classes = set()
    for class_id, offsets in offsets_by_class.items():
        min_length = _MIN_ORIENTATION_STRENGTH * np.linalg.norm(offsets, axis=1).mean()
        if len(offsets) >= _MIN_ORIENTATION_COUNT and np.linalg.norm(np.mean(offsets, axis=0)) > min_length:
            oriented_classes.add(class_id)
    return frozenset(oriented_classes)


def blend_label_maps(
    source: np.ndarray, donor: np.ndarray | None, pixel_count: int, rng: torch.Generator, *, is_oriented: bool
) -> np.ndarray | None:
    """Return a new label map with the field of view and classes of `source`, or None if this attempt lost a class.

    Args:
        source: A label map with a foreground.
        donor: A label map whose largest lesion is blended into each lesion of `source`.
        pixel_count: The area of the new foreground.
        rng: The source of randomness.
        is_oriented: Whether to rotate only slightly. Otherwise any rotation about the image center is possible.
    """
    outside = source == OUTSIDE_FOV
    foreground = get_foreground(source)
    # A lesion that the edge of the view cuts off is extended past it, so that the cut does not move into the view.
    class_ids = _extend_classes(source, outside) if touches_fov_edge(source) else source * foreground
    grid = _sample_source_grid(source, pixel_count, rng, is_oriented=is_oriented)
    field = _compute_blended_field(class_ids > 0, foreground, donor, rng)
    field = cv2.remap(field, grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    # Past the border of `source`, the outline tapers off instead of continuing as a stripe.
    # `overshoot` is the distance (x, y) by which each grid position lies outside `source`.
    overshoot = cv2.absdiff(grid, cv2.min(cv2.max(grid, (0, 0, 0, 0)), (*source.shape[::-1], 0, 0)))
    field += (overshoot[..., 0] + overshoot[..., 1]) * (_TAPER_SLOPE / math.sqrt(np.count_nonzero(foreground)))
    visible_values = field[~outside]
    if (visible_values < 0).sum() < _MIN_VISIBLE_FRACTION * pixel_count:
        return None
    # The level set that encloses exactly `pixel_count` pixels.
    is_foreground = np.zeros(len(visible_values), bool)
    is_foreground[np.argpartition(visible_values, pixel_count - 1)[:pixel_count]] = True

    source_classes = get_class_ids(source)
    label_map = np.full(source.shape, OUTSIDE_FOV, np.uint8)
    if len(source_classes) == 1:
        label_map[~outside] = is_foreground * min(source_classes)
        return label_map
    nearest_classes = _extend_classes(class_ids, class_ids == 0)
    nearest_classes = cv2.remap(nearest_classes, grid, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    label_map[~outside] = is_foreground * nearest_classes[~outside]
    return label_map if get_class_ids(label_map) == source_classes else None


def _extend_classes(class_ids: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """Approximate `fill_from_nearest`, several times faster and without importing SciPy."""
    _, nearest = cv2.distanceTransformWithLabels(holes.view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    return class_ids[~holes].take(nearest - 1)  # the labels number the other pixels in row-major order, from 1


def _sample_source_grid(source: np.ndarray, pixel_count: int, rng: torch.Generator, *, is_oriented: bool) -> np.ndarray:
    """Return float32 (height, width, 2): the position in `source` of each pixel of the new label map."""
    rotation, flip, stretch, shift_x, shift_y = sample_symmetric_uniform(rng, 5).tolist()
    if is_oriented:
        orientation = _create_orthogonal_matrix(rotation * _MAX_ORIENTED_ROTATION, is_mirrored=False)
    else:
        orientation = _create_orthogonal_matrix(rotation * math.pi, is_mirrored=flip < 0)
    # The centroid rotates in fractions of the width and height, so that it stays inside a non-square image.
    centroid = compute_centroid(source)
    new_centroid = 0.5 + orientation @ (centroid - 0.5) + np.array([shift_x, shift_y]) * _MAX_SHIFT
    scale = math.sqrt(pixel_count / get_foreground(source).sum())
    matrix = orientation * scale * _MAX_STRETCH ** np.array([stretch, -stretch])
    image_size = source.shape[::-1]
    displacement = min(_ELASTIC_DISPLACEMENT * math.sqrt(pixel_count), _MAX_ELASTIC_DISPLACEMENT * max(image_size))
    inverse = np.linalg.inv(matrix)
    offset = centroid * image_size - inverse @ (new_centroid * image_size)
    grid = sample_elastic_grid(source.shape, displacement, rng).astype(np.float32)
    return cv2.transform(grid, np.column_stack([inverse, offset]))


def _compute_blended_field(
    extended_foreground: np.ndarray, foreground: np.ndarray, donor: np.ndarray | None, rng: torch.Generator
) -> np.ndarray:
    """Return the union of the lesions as a distance field, in which each lesion's unit is the root of its area."""
    donor_lesion = None if donor is None else _split_components(get_foreground(donor))[0]
    fields = []
    for component in _split_components(extended_foreground):
        visible_part = component & foreground
        field = _compute_signed_distance(component)
        if donor_lesion is not None and visible_part.any():
            aligned_donor = _align_shape(donor_lesion, visible_part, rng)
            if aligned_donor.any():
                field = cv2.addWeighted(
                    field, 1 - _DONOR_WEIGHT, _compute_signed_distance(aligned_donor), _DONOR_WEIGHT, 0
                )
        fields.append(field / math.sqrt(max(visible_part.sum(), 1)))
    return cv2.GaussianBlur(np.minimum.reduce(fields), (3, 3), 0)


def _split_components(mask: np.ndarray) -> list[np.ndarray]:
    """Return the connected components of the boolean `mask`, largest first. Those past the limit are merged."""
    _, component_ids = cv2.connectedComponents(mask.view(np.uint8))
    areas = np.bincount(component_ids[mask])  # OpenCV's statistics take several times longer
    ids_by_area = 1 + np.argsort(-areas[1:], kind="stable")
    components = [component_ids == component_id for component_id in ids_by_area[:_MAX_BLENDED_COMPONENTS]]
    if len(ids_by_area) > _MAX_BLENDED_COMPONENTS:
        components.append(np.isin(component_ids, ids_by_area[_MAX_BLENDED_COMPONENTS:]))
    return components


def _align_shape(shape: np.ndarray, target: np.ndarray, rng: torch.Generator) -> np.ndarray:
    """Warp the boolean `shape` to the centroid and second moments of `target`, with a random rotation in between."""
    rotation, flip = sample_symmetric_uniform(rng, 2).tolist()
    shape_centroid, shape_axes = _fit_ellipse(shape)
    target_centroid, target_axes = _fit_ellipse(target)
    orientation = _create_orthogonal_matrix(rotation * math.pi, is_mirrored=flip < 0)
    matrix = target_axes @ orientation @ np.linalg.inv(shape_axes)
    affine = np.column_stack([matrix, target_centroid - matrix @ shape_centroid])
    return cv2.warpAffine(shape.view(np.uint8) * np.uint8(255), affine, target.shape[::-1]) > 127


def _fit_ellipse(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid (x, y) of the boolean `mask`, and the Cholesky factor of its covariance, in pixels."""
    moments = cv2.moments(mask.view(np.uint8))
    centroid = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]) / moments["m00"]
    return centroid, np.linalg.cholesky(covariance + np.eye(2) / 12)  # the variance within a pixel


def _compute_signed_distance(mask: np.ndarray) -> np.ndarray:
    inside, outside = (cv2.distanceTransform(part.view(np.uint8), cv2.DIST_L2, 5) for part in (mask, ~mask))
    return (outside - inside).clip(-max(mask.shape), max(mask.shape))


def _create_orthogonal_matrix(angle: float, *, is_mirrored: bool) -> np.ndarray:
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return rotation * [-1, 1] if is_mirrored else rotation
