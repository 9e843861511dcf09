"""Cropping a frame to its field of view (FOV) and removing the overlay, with its mask and boxes kept aligned."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from endosynth.data.dataset import IGNORE_INDEX
from endosynth.imaging.field_of_view import compute_non_black_hull, detect_field_of_view
from endosynth.imaging.inpainting import inpaint_holes
from endosynth.imaging.overlay.recorder import RecorderOverlay
from endosynth.imaging.overlay.view import DETECTION_SIZE
from endosynth.imaging.resize import limit_image_size, resize_image
from endosynth.imaging.text_detection.detector import detect_text
from endosynth.io.annotations import LabeledBox

_MIN_REFINED_FOV_FRACTION = 0.7

type _Bounds = tuple[int, int, int, int]  # left, top, width and height, in pixels


@dataclass(frozen=True)
class CleanedFrame:
    image: np.ndarray  # uint8 (height, width, 3)
    mask: np.ndarray | None  # uint8 (height, width) of class IDs
    boxes: tuple[LabeledBox, ...]
    fov_mask: np.ndarray  # bool (height, width)
    input_fov_mask: np.ndarray  # the FOV of the uncropped input, downscaled
    graphics_mask: np.ndarray | None = None  # bool (height, width): the icons and captions that the recorder drew
    had_text: bool = False
    crop_window: tuple[float, float, float, float] = (0, 0, 1, 1)  # left, top, right, bottom, as fractions of the input


def clean_frame(
    image: np.ndarray,
    mask: np.ndarray | None,
    boxes: tuple[LabeledBox, ...],
    max_size: int,
    *,
    resize_only: bool = False,
    region: tuple[slice, slice] = np.s_[:, :],
    overlay: RecorderOverlay | None = None,
) -> CleanedFrame:
    """Crop to the FOV, downscale to `max_size`, inpaint text and icons, and set everything outside the FOV to black.

    Only the rows and columns in `region` are used. `overlay` is what other frames of this size have in common.
    With `resize_only`, the region is only downscaled. The mask never affects the image, because the cleaning would
    otherwise leak the label into the pixels.
    """
    overlay = overlay or RecorderOverlay()
    small_image = limit_image_size(image[region], DETECTION_SIZE)

    def map_to_frame(small_mask: np.ndarray) -> np.ndarray:
        frame_mask = np.zeros(image.shape[:2], bool)
        frame_mask[region] = _upscale_mask(small_mask, image[region])
        return frame_mask

    if resize_only:
        input_fov_mask = detect_field_of_view(small_image)
        frame = CleanedFrame(image, mask, boxes, map_to_frame(input_fov_mask), input_fov_mask)
        top, bottom, _ = region[0].indices(image.shape[0])
        left, right, _ = region[1].indices(image.shape[1])
        return _crop_and_resize(frame, (left, top, right - left, bottom - top), max_size)
    layout = overlay.detect_layout(small_image)
    graphics_mask = map_to_frame(layout.graphics_mask) if layout.graphics_mask.any() else None
    frame = CleanedFrame(image, mask, boxes, map_to_frame(layout.view_mask), layout.view_mask, graphics_mask)
    frame = _crop_to_fov(frame, max_size)
    frame = _remove_overlay(frame, overlay.expects_text)
    return _crop_to_fov(frame, max_size)  # removing text can reduce the FOV


def _remove_overlay(frame: CleanedFrame, expects_text: bool) -> CleanedFrame:
    image = frame.image
    fov_mask = frame.fov_mask
    overlay_mask = detect_text(image, expects_text=expects_text)
    had_text = bool(overlay_mask.any())
    if had_text:
        fov_mask = _exclude_border_text(image, fov_mask, overlay_mask)
    if frame.graphics_mask is not None:
        overlay_mask |= frame.graphics_mask
    image = inpaint_holes(image, overlay_mask & fov_mask, fov_mask)
    mask = frame.mask
    if mask is not None:
        is_hidden_foreground = (overlay_mask | ~fov_mask) & (mask > 0)
        mask = np.where(is_hidden_foreground, np.uint8(IGNORE_INDEX), mask)
    return replace(frame, image=_apply_mask(image, fov_mask), mask=mask, fov_mask=fov_mask, had_text=had_text)


def _exclude_border_text(image: np.ndarray, fov_mask: np.ndarray, text_mask: np.ndarray) -> np.ndarray:
    """Remove the parts of `fov_mask` that were included only because text in the border was taken for tissue."""
    small_image = limit_image_size(_apply_mask(image, fov_mask), DETECTION_SIZE)
    is_text = cv2.dilate(cv2.resize(text_mask.view(np.uint8), small_image.shape[1::-1]), None) > 0
    text_free_hull = compute_non_black_hull(_apply_mask(small_image, ~is_text))
    is_border = compute_non_black_hull(small_image) & ~text_free_hull
    is_border = (cv2.dilate(is_border.view(np.uint8), None, iterations=2) > 0) & ~text_free_hull
    refined_mask = fov_mask & ~_upscale_mask(is_border, image)
    is_plausible = np.count_nonzero(refined_mask) > _MIN_REFINED_FOV_FRACTION * np.count_nonzero(fov_mask)
    return refined_mask if is_plausible else fov_mask


def _apply_mask(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return cv2.bitwise_and(image, image, mask=mask.view(np.uint8))


def _upscale_mask(mask: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Resize a bool mask to the height and width of `image`."""
    return cv2.resize(mask.view(np.uint8) * np.uint8(255), image.shape[1::-1]) > 127


def _crop_to_fov(frame: CleanedFrame, max_size: int) -> CleanedFrame:
    left, top, width, height = cv2.boundingRect(frame.fov_mask.view(np.uint8))
    if width == 0 or height == 0:
        height, width = frame.fov_mask.shape
        return _crop_and_resize(frame, (0, 0, width, height), max_size)
    return _crop_and_resize(frame, (left, top, width, height), max_size)


def _crop_and_resize(frame: CleanedFrame, bounds: _Bounds, max_size: int) -> CleanedFrame:
    """Apply the same geometric change to the image, the masks, the boxes and the crop window."""
    height, width = frame.fov_mask.shape
    left, top, crop_width, crop_height = bounds
    region = np.s_[top : top + crop_height, left : left + crop_width]
    image = np.ascontiguousarray(limit_image_size(frame.image[region], max_size))

    def crop_mask(mask: np.ndarray) -> np.ndarray:
        return resize_image(mask[region].view(np.uint8), image.shape[:2]).view(mask.dtype)

    boxes = [_crop_box(box, bounds, width, height) for box in frame.boxes]
    window_left, window_top, window_right, window_bottom = frame.crop_window
    x_scale = (window_right - window_left) / width
    y_scale = (window_bottom - window_top) / height
    return replace(
        frame,
        image=image,
        mask=None if frame.mask is None else crop_mask(frame.mask),
        fov_mask=crop_mask(frame.fov_mask),
        graphics_mask=None if frame.graphics_mask is None else crop_mask(frame.graphics_mask),
        boxes=tuple(box for box in boxes if box.right > box.left and box.bottom > box.top),
        crop_window=(
            window_left + left * x_scale,
            window_top + top * y_scale,
            window_left + (left + crop_width) * x_scale,
            window_top + (top + crop_height) * y_scale,
        ),
    )


def _crop_box(box: LabeledBox, bounds: _Bounds, image_width: int, image_height: int) -> LabeledBox:
    left, top, crop_width, crop_height = bounds
    return LabeledBox(
        label=box.label,
        left=_clamp_fraction((box.left * image_width - left) / crop_width),
        top=_clamp_fraction((box.top * image_height - top) / crop_height),
        right=_clamp_fraction((box.right * image_width - left) / crop_width),
        bottom=_clamp_fraction((box.bottom * image_height - top) / crop_height),
    )


def _clamp_fraction(value: float) -> float:
    return min(1.0, max(0.0, value))
