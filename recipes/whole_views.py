"""Replacing the fields of view that a position indicator or a warp has cut into with whole ones."""

from collections.abc import Sequence

import cv2
import numpy as np

from endosynth.generators.conditioning.masks import OUTSIDE_FOV, fill_from_nearest

MIN_SYMMETRY = 0.98  # the IoU of a whole view with its mirror images
THUMBNAIL_SIZE = 48
EXTRAPOLATION_SIGMA = 0.03  # as a fraction of the long side


def complete_views(label_maps: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Give each label map whose view is not symmetric the most similar whole view among `label_maps`."""
    views = [label_map != OUTSIDE_FOV for label_map in label_maps]
    whole_views = [view for view in views if is_whole_view(view)]
    if not whole_views:
        raise SystemExit("No training image has a whole field of view. Remove --whole-views.")
    thumbnails = np.stack([resize_view(view, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)) for view in whole_views])
    completed = []
    for label_map, view in zip(label_maps, views, strict=True):
        if not is_whole_view(view):
            mirrored_view = view | view[::-1] | view[:, ::-1]
            similarities = compute_iou(thumbnails, resize_view(mirrored_view, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)))
            view = resize_view(whole_views[similarities.argmax()], view.shape)
        completed.append(np.where(fill_convex_hull(view), extrapolate_classes(label_map), OUTSIDE_FOV).astype(np.uint8))
    return completed


def fill_convex_hull(view: np.ndarray) -> np.ndarray:
    """Fill the notches that are too small to break the symmetry."""
    pixels = view.astype(np.uint8)
    return cv2.fillConvexPoly(pixels, cv2.convexHull(cv2.findNonZero(pixels)), 1) > 0


def is_whole_view(view: np.ndarray) -> bool:
    return min(compute_iou(view, view[::-1]), compute_iou(view, view[:, ::-1])) >= MIN_SYMMETRY


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first & second).sum((-2, -1)) / (first | second).sum((-2, -1))


def resize_view(view: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(view * np.uint8(255), shape[::-1], interpolation=cv2.INTER_LINEAR) > 127


def extrapolate_classes(label_map: np.ndarray) -> np.ndarray:
    """Return class IDs for every pixel. A lesion that the edge of the view cuts continues a little past it."""
    outside = label_map == OUTSIDE_FOV
    is_lesion = (label_map > 0) & ~outside
    sigma = EXTRAPOLATION_SIGMA * max(label_map.shape)
    is_near_lesion = cv2.GaussianBlur(is_lesion.astype(np.float32), (0, 0), sigma) > 0.2
    return np.where(outside, fill_from_nearest(label_map, outside) * is_near_lesion, label_map)
