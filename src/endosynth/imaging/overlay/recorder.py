"""The overlay of a recorder, estimated from what stays the same across its frames."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import cv2
import numpy as np

from endosynth.imaging.field_of_view import compute_max_channel
from endosynth.imaging.overlay.graphics import Graphic, find_static_graphics
from endosynth.imaging.overlay.panels import Panel, PanelDetector
from endosynth.imaging.overlay.view import detect_view
from endosynth.imaging.text_detection.detector import detect_text

MIN_SAMPLE_COUNT = 8
_MIN_PANEL_OCCURRENCES = 2
_MAX_PANEL_COUNT = 16
_MAX_VIEW_MAP_COUNT = 48
_MIN_TEXT_FREE_SAMPLES = 20
_MIN_TEXT_OCCURRENCES = 2
_MIN_MATCHING_OUTLINES = 3
_MIN_SHARED_OUTLINE = 0.5
_MAX_MISMATCHED_OUTLINE = 0.03
_MAX_DARK_BRIGHTNESS = 60
_OUTSIDE, _INSIDE, _ON_OUTLINE = range(3)


class ScreenLayout(NamedTuple):
    """Bool (height, width) masks of one frame."""

    view_mask: np.ndarray
    graphics_mask: np.ndarray  # icons and fixed captions that are drawn over the view


@dataclass(frozen=True, kw_only=True)
class RecorderOverlay:
    """What frames of one size have in common. The default instance is empty and analyzes each frame alone.

    The frames may come from several recorders, so each element applies only to the frames that confirm it.
    All images are uint8 (height, width, 3), downscaled to `DETECTION_SIZE`.
    """

    panels: Sequence[Panel] = ()
    graphics: Sequence[Graphic] = ()
    view_maps: np.ndarray | None = None  # uint8 (samples, height, width) of `_OUTSIDE`, `_INSIDE` or `_ON_OUTLINE`
    expects_text: bool = True  # False if many different scenes show that nothing is normally drawn over the view

    @classmethod
    def estimate(cls, samples: Sequence[np.ndarray]) -> Self:
        """Estimate the overlay from frames of equal size."""
        if len(samples) < MIN_SAMPLE_COUNT:
            return cls()
        detectors = [PanelDetector.from_image(image) for image in samples]
        detected_panels = [detector.detect_panels() for detector in detectors]
        counts = Counter(panel for panels in detected_panels for panel in panels).most_common(_MAX_PANEL_COUNT)
        known_panels = [panel for panel, count in counts if count >= _MIN_PANEL_OCCURRENCES]
        view_masks = [
            detect_view(image, [*panels, *detector.confirm_panels(known_panels)])
            for image, detector, panels in zip(samples, detectors, detected_panels, strict=True)
        ]
        graphics = find_static_graphics(samples, view_masks)
        sample_stride = 1 + len(samples) // _MAX_VIEW_MAP_COUNT
        return cls(
            panels=known_panels,
            graphics=graphics or (),
            view_maps=np.stack([_create_view_map(view_mask) for view_mask in view_masks[::sample_stride]]),
            expects_text=graphics is None or bool(graphics) or not _is_text_free(samples, view_masks),
        )

    def detect_layout(self, image: np.ndarray) -> ScreenLayout:
        detector = PanelDetector.from_image(image)
        panels = [*detector.detect_panels(), *detector.confirm_panels(self.panels)]
        view_mask = detect_view(image, panels)
        dark_parts = self._find_dark_parts(image, view_mask)
        if dark_parts is not None:
            view_mask = detect_view(image, panels, included_mask=dark_parts)
        graphics_mask = np.zeros_like(view_mask)
        for graphic in self.graphics:
            if graphic.is_present(image):
                graphics_mask[graphic.window] |= graphic.mask
        return ScreenLayout(view_mask, graphics_mask)

    def _find_dark_parts(self, image: np.ndarray, view_mask: np.ndarray) -> np.ndarray | None:
        """Return the parts of the view that are too dark to detect, as known from samples with the same outline."""
        if self.view_maps is None:
            return None
        rows, columns = np.nonzero(_find_outline(view_mask))
        if not len(rows):
            return None
        values = self.view_maps[:, rows, columns]
        shares_outline = (values == _ON_OUTLINE).mean(axis=1) >= _MIN_SHARED_OUTLINE
        contains_view = (values == _OUTSIDE).mean(axis=1) <= _MAX_MISMATCHED_OUTLINE
        # A bright part of the outline is the true end of the view, even if another recorder's view is wider.
        brightness = compute_max_channel(image)
        is_bright = cv2.dilate(brightness, None)[rows, columns] >= _MAX_DARK_BRIGHTNESS
        keeps_bright_outline = ((values == _INSIDE) & is_bright).mean(axis=1) <= _MAX_MISMATCHED_OUTLINE
        matching_maps = self.view_maps[shares_outline & contains_view & keeps_bright_outline]
        if len(matching_maps) < _MIN_MATCHING_OUTLINES:
            return None
        is_usually_inside = (matching_maps == _INSIDE).sum(axis=0, dtype=np.uint8) > len(matching_maps) // 2
        is_dark_inside = is_usually_inside & (brightness < _MAX_DARK_BRIGHTNESS)
        return is_dark_inside if (is_dark_inside & ~view_mask).any() else None


def _is_text_free(samples: Sequence[np.ndarray], view_masks: Sequence[np.ndarray]) -> bool:
    """Return whether there are enough samples to show that text in the view is an exception."""
    if len(samples) < _MIN_TEXT_FREE_SAMPLES:
        return False
    views = (image * view_mask[..., None] for image, view_mask in zip(samples, view_masks, strict=True))
    views_with_text = (view for view in views if detect_text(view, expects_text=False).any())
    return len(list(islice(views_with_text, _MIN_TEXT_OCCURRENCES))) < _MIN_TEXT_OCCURRENCES


def _find_outline(view_mask: np.ndarray) -> np.ndarray:
    """Return the outermost pixels of the view, except where it ends at the frame's border."""
    return view_mask & (cv2.erode(view_mask.view(np.uint8), None) == 0)


def _create_view_map(view_mask: np.ndarray) -> np.ndarray:
    view_map = view_mask.astype(np.uint8)
    view_map[cv2.dilate(_find_outline(view_mask).view(np.uint8), None) > 0] = _ON_OUTLINE
    return view_map
