"""Lesions cropped by their masks, so that their surroundings have no effect on their comparison."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import cv2
import numpy as np

from endosynth.auditing.privacy.matches import trace_convex_outline
from endosynth.auditing.privacy.pasted_lesions import LesionTemplate
from endosynth.data.dataset import IGNORE_INDEX
from endosynth.imaging.components import find_largest_components
from endosynth.imaging.resize import limit_image_size
from endosynth.matching.alignment import AlignedPair, estimate_alignment
from endosynth.matching.keypoints import Keypoints, MaskedImage, detect_keypoints
from endosynth.parallel import parallel_map
from endosynth.progress import track
from endosynth.training.memory_map import ArrayArena

_KEYPOINTS_PER_LESION = 96
_MAX_LESIONS_PER_FRAME = 3
_MAX_LESION_SIZE = 80  # pixels on the long side of a crop
_MIN_LESION_AREA = 150  # pixels; a smaller lesion cannot be recognized
_LESION_EROSION = 2  # pixels of the boundary, which blending alters
_LESION_PADDING = 4  # pixels around the bounding box


@dataclass(frozen=True)
class Lesion:
    crop: MaskedImage
    get_keypoints: Callable[[], Keypoints]  # cached, and called only if both sets have lesions
    template: LesionTemplate
    outline: np.ndarray  # (n, 2): x and y as fractions of the size of the frame


def crop_lesions(image: np.ndarray, mask: np.ndarray, arena: ArrayArena) -> list[Lesion]:
    """Return the largest connected components of the mask's foreground, without their boundary pixels.

    The pixels and the keypoints of the lesions are stored in `arena`.
    """
    kernel_size = 2 * _LESION_EROSION + 1
    foreground = ((mask > 0) & (mask != IGNORE_INDEX)).view(np.uint8)
    interior = cv2.erode(foreground, np.ones((kernel_size, kernel_size), np.uint8))
    lesions = []
    for left, top, component_mask in find_largest_components(interior, _MAX_LESIONS_PER_FRAME):
        if np.count_nonzero(component_mask) < _MIN_LESION_AREA:
            continue
        height, width = component_mask.shape
        window = np.s_[
            max(top - _LESION_PADDING, 0) : top + height + _LESION_PADDING,
            max(left - _LESION_PADDING, 0) : left + width + _LESION_PADDING,
        ]
        frame_mask = np.zeros_like(interior)
        frame_mask[top : top + height, left : left + width] = component_mask
        lesion_mask = frame_mask[window].copy()
        gray = cv2.cvtColor(image[window], cv2.COLOR_RGB2GRAY)
        pixels = limit_image_size(gray, _MAX_LESION_SIZE)
        crop = MaskedImage(pixels, cv2.resize(lesion_mask, pixels.shape[::-1])).map_arrays(arena.store)
        template = LesionTemplate.from_crop(gray, lesion_mask, max(image.shape))
        lesions.append(
            Lesion(
                crop=crop,
                get_keypoints=cache(partial(_detect_lesion_keypoints, crop, arena)),
                template=replace(template, crop=template.crop.map_arrays(arena.store)),
                outline=(trace_convex_outline(lesion_mask) + np.array([window[1].start, window[0].start]))
                / mask.shape[::-1],
            )
        )
    return lesions


def _detect_lesion_keypoints(crop: MaskedImage, arena: ArrayArena) -> Keypoints:
    return detect_keypoints(crop, _MAX_LESION_SIZE, _KEYPOINTS_PER_LESION).map_arrays(arena.store)


def stack_lesion_keypoints(lesions: list[Lesion]) -> Keypoints:
    per_lesion = parallel_map(lambda lesion: lesion.get_keypoints(), lesions)
    return Keypoints.stack(track(per_lesion, "Indexing lesions", len(lesions)), len(lesions), _KEYPOINTS_PER_LESION)


def compare_lesions(query: Lesion, reference: Lesion) -> float:
    """Return the similarity of the best patch of the aligned crops."""
    alignment = estimate_alignment(query.get_keypoints(), reference.get_keypoints(), min_inliers=1)
    if alignment is None:
        return 0
    pair = AlignedPair.from_transform(query.crop, reference.crop, alignment.transform)
    return pair.refine().compute_best_patch_similarity()
