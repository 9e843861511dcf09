"""Detection of icons and captions inside the view: sharp detail that is the same in frames of different scenes."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from endosynth.imaging.field_of_view import get_bounding_window

_SCENE_SIZE = (32, 32)
_MAX_SCENE_CORRELATION = 0.35  # frames that correlate less show different scenes
_MIN_SCENE_COUNT = 8
_MIN_DETAIL_CONTRAST = 14  # gray levels from the local mean
_MIN_OCCURRENCES = 6  # the number of scenes that must show a graphic
# The fraction of the scenes that must show a pixel of a graphic. Strong detail is rarely repeated by chance.
_MIN_FREQUENCY_BY_CONTRAST = {_MIN_DETAIL_CONTRAST: 0.25, 25: 0.07}
_MIN_GRAPHIC_PIXELS = 8
_MIN_TEMPLATE_CORRELATION = 0.45  # to detect a known graphic in a frame
_MIN_EXACT_CORRELATION = 0.7  # to count a scene as an occurrence of a candidate graphic
_VIEW_MARGIN_KERNEL = np.ones((9, 9), np.uint8)
_GROUPING_KERNEL = np.ones((5, 9), np.uint8)


@dataclass(frozen=True)
class Graphic:
    """The arrays cover `window`, a region of the frame."""

    window: tuple[slice, slice]
    mask: np.ndarray  # bool: covers whole words and icons
    template: np.ndarray  # float32: the mean detail, or 0 where it is not evaluated

    def is_present(self, image: np.ndarray) -> bool:
        return self.compute_correlation(image) > _MIN_TEMPLATE_CORRELATION

    def compute_correlation(self, image: np.ndarray) -> float:
        is_evaluated = self.template != 0
        detail = np.tanh(_extract_detail(image[self.window])[is_evaluated] / _MIN_DETAIL_CONTRAST)
        template = self.template[is_evaluated]
        return float(detail @ template / (np.linalg.norm(detail) * np.linalg.norm(template) + 1e-6))


def find_static_graphics(images: Sequence[np.ndarray], view_masks: Sequence[np.ndarray]) -> list[Graphic] | None:
    """Return the graphics in uint8 frames of equal size, or None if the frames show too few different scenes."""
    indices = _select_distinct_scenes(images, view_masks)
    if len(indices) < _MIN_SCENE_COUNT:
        return None
    is_interior = np.stack([_remove_margin(view_masks[index]) for index in indices])
    details = np.stack([_extract_detail(images[index]) for index in indices]) * is_interior
    scene_counts = is_interior.sum(axis=0)
    static_signs = np.zeros(scene_counts.shape, np.float32)
    for contrast, min_frequency in _MIN_FREQUENCY_BY_CONTRAST.items():
        # Highlights and vessels at one position are bright in some scenes and dark in others, and cancel.
        net_counts = (details > contrast).sum(axis=0) - (details < -contrast).sum(axis=0)
        is_frequent = np.abs(net_counts) >= np.maximum(_MIN_OCCURRENCES, min_frequency * scene_counts)
        static_signs[is_frequent] = np.sign(net_counts[is_frequent])
    is_static = static_signs != 0
    region_count, region_ids = cv2.connectedComponents(cv2.dilate(is_static.view(np.uint8), _GROUPING_KERNEL))
    graphics = []
    for region_id in range(1, region_count):
        region_mask = region_ids == region_id
        static_pixel_count = np.count_nonzero(is_static & region_mask)
        if static_pixel_count >= _MIN_GRAPHIC_PIXELS:
            window = get_bounding_window(region_mask)
            patches = np.tanh(details[:, *window] / _MIN_DETAIL_CONTRAST) * region_mask[window]
            agreement = (patches * static_signs[window]).sum(axis=(1, 2))
            template = patches[agreement > agreement.max() / 2].mean(axis=0)
            graphic = Graphic(window, region_mask[window], template)
            # An instrument that returns to the same position is similar each time, but a graphic is identical.
            correlations = np.array([graphic.compute_correlation(images[index]) for index in indices])
            if np.count_nonzero(correlations > _MIN_EXACT_CORRELATION) >= _MIN_OCCURRENCES:
                graphics.append(graphic)
    return graphics


def _remove_margin(view_mask: np.ndarray) -> np.ndarray:
    """Exclude the outline of the view and the frame's border, which are static too."""
    return cv2.erode(view_mask.view(np.uint8), _VIEW_MARGIN_KERNEL, borderType=cv2.BORDER_CONSTANT, borderValue=0)


def _extract_detail(image: np.ndarray) -> np.ndarray:
    """Return the high-pass filtered brightness, float32 (height, width), in gray levels."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    return gray - cv2.blur(gray, (5, 5))


def _select_distinct_scenes(images: Sequence[np.ndarray], view_masks: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of mutually dissimilar frames. While the camera rests, tissue and instruments are static."""
    descriptors = []
    for image, view_mask in zip(images, view_masks, strict=True):
        gray = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), _SCENE_SIZE, interpolation=cv2.INTER_AREA)
        is_interior = cv2.erode(cv2.resize(view_mask.view(np.uint8), _SCENE_SIZE), None, iterations=2)
        signs = np.sign(gray - cv2.blur(gray.astype(np.float32), (5, 5))) * is_interior
        descriptors.append(signs.ravel() / (np.linalg.norm(signs) + 1e-6))
    similarity = np.stack(descriptors) @ np.stack(descriptors).T
    indices: list[int] = []
    for index in range(len(images)):
        if (similarity[index, indices] < _MAX_SCENE_CORRELATION).all():
            indices.append(index)
    return indices
