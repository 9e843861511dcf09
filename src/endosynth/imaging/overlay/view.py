"""The endoscopic view of a recorder's screen: one region, without panels and without other pictures in the margin."""

from collections.abc import Sequence

import cv2
import numpy as np

from endosynth.imaging.field_of_view import compute_non_black_mask, detect_field_of_view
from endosynth.imaging.overlay.panels import Panel

DETECTION_SIZE = 256
_MIN_THUMBNAIL_SYMMETRY = 0.88
_MIN_THUMBNAIL_FRACTION = 0.02  # of the view's area
_MAX_THUMBNAIL_EXTENT = 0.8  # of the view's height and width


def detect_view(image: np.ndarray, panels: Sequence[Panel], included_mask: np.ndarray | None = None) -> np.ndarray:
    """Return the bool (height, width) view of a uint8 (height, width, 3) frame of at most `DETECTION_SIZE` pixels.

    The pixels of the bool `included_mask` count as part of the view even if they are black.
    """
    is_panel = np.zeros(image.shape[:2], bool)
    for panel in panels:
        is_panel[panel.get_window(margin=1)] = True
    non_black_mask = compute_non_black_mask(image, is_excluded=is_panel)
    for thumbnail in _detect_thumbnails(non_black_mask):
        is_panel[thumbnail.get_window(margin=1)] = True
    if included_mask is not None:
        non_black_mask |= included_mask
    view_mask = detect_field_of_view(image, non_black_mask & ~is_panel) & ~is_panel
    return view_mask if view_mask.any() else np.ones_like(view_mask)


def _detect_thumbnails(non_black_mask: np.ndarray) -> list[Panel]:
    """Find round or octagonal pictures beside the view. A part that an instrument cuts off the view is asymmetric."""
    contours, _ = cv2.findContours(non_black_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if len(contours) < 2:
        return []
    view, *others = sorted(map(cv2.convexHull, contours), key=cv2.contourArea, reverse=True)
    _, _, view_width, view_height = cv2.boundingRect(view)
    thumbnails = []
    for hull in others:
        if cv2.contourArea(hull) <= _MIN_THUMBNAIL_FRACTION * cv2.contourArea(view):
            break
        left, top, width, height = cv2.boundingRect(hull)
        if max(width / view_width, height / view_height) > _MAX_THUMBNAIL_EXTENT:
            continue
        shape = cv2.fillConvexPoly(np.zeros((height, width), np.uint8), hull - (left, top), 1)
        symmetry = (shape & shape[::-1] & shape[:, ::-1]).sum() / shape.sum()
        is_in_view = cv2.pointPolygonTest(view, (left + width / 2, top + height / 2), measureDist=False) > 0
        if symmetry >= _MIN_THUMBNAIL_SYMMETRY and not is_in_view:
            thumbnails.append(Panel(left, top, left + width, top + height))
    return thumbnails
