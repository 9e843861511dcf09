"""Push-pull inpainting (Gortler et al. 1996): smooth interpolation of masked pixels from their surroundings."""

import cv2
import numpy as np

_CONTEXT_MARGIN = 12  # pixels around the holes that contribute to the result


def inpaint_holes(image: np.ndarray, holes: np.ndarray, fov_mask: np.ndarray) -> np.ndarray:
    """Replace the pixels in `holes` by interpolating the surrounding pixels of `fov_mask`.

    `image` is uint8 (height, width, 3) or (height, width), and both masks are bool (height, width). The result does not
    depend on the original content of the holes.
    """
    if not holes.any():
        return image
    left, top, width, height = cv2.boundingRect(holes.view(np.uint8))
    window = np.s_[
        max(0, top - _CONTEXT_MARGIN) : top + height + _CONTEXT_MARGIN,
        max(0, left - _CONTEXT_MARGIN) : left + width + _CONTEXT_MARGIN,
    ]
    weight = (fov_mask[window] & ~holes[window]).astype(np.float32)
    channels = _interpolate_push_pull([channel * weight for channel in cv2.split(image[window])], weight)
    interpolated = cv2.merge([cv2.convertScaleAbs(channel) for channel in channels])  # rounds to uint8
    result = image.copy()
    cv2.copyTo(interpolated, holes[window].view(np.uint8), result[window])
    return result


def _interpolate_push_pull(channels: list[np.ndarray], weight: np.ndarray) -> list[np.ndarray]:
    """Fill low-weight pixels from the next coarser pyramid level. `channels` are premultiplied by `weight`."""
    inverse_weight = 1 / np.maximum(weight, 1e-6)
    if max(weight.shape) <= 2 or weight.min() > 0.5:
        return [channel * inverse_weight for channel in channels]
    coarse_channels = _interpolate_push_pull([cv2.pyrDown(channel) for channel in channels], cv2.pyrDown(weight))
    gain = np.minimum(2, inverse_weight)
    coarse_weight = 1 - weight * gain
    return [
        channel * gain + cv2.pyrUp(coarse, dstsize=weight.shape[::-1]) * coarse_weight
        for channel, coarse in zip(channels, coarse_channels, strict=True)
    ]
