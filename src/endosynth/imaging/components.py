"""The connected components of a binary mask."""

from typing import NamedTuple

import cv2
import numpy as np

from endosynth.imaging.field_of_view import get_bounding_window


class Component(NamedTuple):
    left: int
    top: int
    mask: np.ndarray  # bool: covers the bounding box


def find_largest_components(mask: np.ndarray, max_count: int) -> list[Component]:
    """Return up to `max_count` 8-connected components of a bool or uint8 `mask`, by decreasing area."""
    rows, columns = get_bounding_window(mask)  # OpenCV's statistics are slow on the background
    _, component_map, statistics, _ = cv2.connectedComponentsWithStats(mask[rows, columns].view(np.uint8))
    largest_first = 1 + np.argsort(-statistics[1:, cv2.CC_STAT_AREA], kind="stable")  # 0 is the background
    components = []
    for component_id in largest_first[:max_count].tolist():
        left, top, width, height, _ = statistics[component_id].tolist()
        component_mask = component_map[top : top + height, left : left + width] == component_id
        components.append(Component(columns.start + left, rows.start + top, component_mask))
    return components
