"""The search for real lesions anywhere in generated images that have no mask to locate their lesions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import cv2
import numpy as np

from endosynth.auditing.privacy.matches import trace_convex_outline, transform_points
from endosynth.data.dataset import Dataset
from endosynth.imaging.field_of_view import compute_non_black_hull
from endosynth.imaging.resize import limit_image_size
from endosynth.matching.alignment import AlignedPair
from endosynth.matching.blob_keypoints import PATCH_RADIUS, detect_blob_keypoints
from endosynth.matching.keypoints import Keypoints, MaskedImage
from endosynth.matching.retrieval import KeypointMatch, find_distinctive_matches
from endosynth.parallel import parallel_map
from endosynth.progress import track

# These values were tuned on Kvasir-SEG.
_MAX_FRAME_SIZE = 384  # pixels on the long side
_MAX_TEMPLATE_SIZE = 80  # pixels
_SCALES = (0.8, 0.9, 1, 1.12, 1.25)  # of a pasted lesion, relative to its size in the real frame
_KEYPOINTS_PER_FRAME = 2048
_KEYPOINTS_PER_SCALE = 24  # of each template
_CANDIDATE_COUNT = 4
_PROBE_COUNT = 3
_ENERGY_OFFSET = 28  # less than for a full patch, because the matched keypoint's neighborhood is excluded

_CHUNK_SIZE = 500  # images in memory, at 300 kB each
_SIZE_SAMPLE_COUNT = 5  # images that are read to estimate the size of a set's frames


class PastedLesion(NamedTuple):
    image_index: int
    template_index: int
    similarity: float
    outline: np.ndarray  # (n, 2): x and y of the template in the image, as fractions of the image's size


@dataclass(frozen=True)
class LesionTemplate:
    """A grayscale crop of the interior of a lesion."""

    crop: MaskedImage
    frame_size: int  # the long side of the lesion's frame, at the scale of `crop`

    @classmethod
    def from_crop(cls, crop: np.ndarray, lesion_mask: np.ndarray, frame_size: int) -> Self:
        """Create a template from a grayscale `crop` and its uint8 `lesion_mask`, cut from a frame of `frame_size`."""
        reduced_size = min(frame_size, _MAX_FRAME_SIZE)
        full_template = cls(MaskedImage(crop, lesion_mask), frame_size)
        lesion = full_template.rescale(reduced_size)
        shape = lesion.fov_mask.shape
        # Center the window on the point that is farthest from the lesion's boundary.
        center = np.unravel_index(cv2.distanceTransform(lesion.fov_mask, cv2.DIST_L2, 3).argmax(), shape)
        corner = np.minimum(np.subtract(center, _MAX_TEMPLATE_SIZE // 2), np.subtract(shape, _MAX_TEMPLATE_SIZE))
        top, left = np.maximum(corner, 0)
        window = np.s_[top : top + _MAX_TEMPLATE_SIZE, left : left + _MAX_TEMPLATE_SIZE]
        return cls(lesion.map_arrays(lambda array: array[window]), reduced_size)

    def rescale(self, frame_size: int) -> MaskedImage:
        """Return the crop as it appears in a frame whose long side is `frame_size`."""
        if frame_size == self.frame_size:
            return self.crop
        width_and_height = [
            max(2, round(length * frame_size / self.frame_size)) for length in self.crop.fov_mask.shape[::-1]
        ]
        return MaskedImage(
            cv2.resize(self.crop.image, width_and_height, interpolation=cv2.INTER_AREA),
            cv2.resize(self.crop.fov_mask, width_and_height, interpolation=cv2.INTER_AREA),
        )


def find_pasted_lesions(images: Dataset, templates: Sequence[LesionTemplate]) -> Iterator[PastedLesion]:
    """Yield candidate pairs of an image (the query) and a template, compared at the lower of the two resolutions."""
    if not len(images) or not templates:
        return
    frame_size = _choose_frame_size(images, templates)

    def detect_template_keypoints(template: LesionTemplate) -> Keypoints:
        crop = template.rescale(frame_size)
        per_scale = [detect_blob_keypoints(crop.gray, crop.fov_mask, _KEYPOINTS_PER_SCALE, scale) for scale in _SCALES]
        return Keypoints.concatenate(per_scale)

    def load_frame(index: int) -> MaskedImage:
        image = images.read_image(index)
        gray = limit_image_size(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), frame_size)
        hull = compute_non_black_hull(image[::2, ::2].copy())
        return MaskedImage(gray, cv2.resize(hull.view(np.uint8), gray.shape[::-1]))

    def detect_frame_keypoints(frame: MaskedImage) -> Keypoints:
        return detect_blob_keypoints(frame.gray, frame.fov_mask, _KEYPOINTS_PER_FRAME)

    def score_match(frames: list[MaskedImage], start: int, match: KeypointMatch) -> PastedLesion:
        template = templates[match.reference_index].rescale(frame_size)
        frame = frames[match.query_index]
        outline = transform_points(trace_convex_outline(template.fov_mask), match.transform)
        return PastedLesion(
            image_index=start + match.query_index,
            template_index=match.reference_index,
            similarity=_compute_similarity(template, frame, match),
            outline=outline / frame.fov_mask.shape[::-1],
        )

    template_keypoints = Keypoints.stack(
        parallel_map(detect_template_keypoints, templates), len(templates), _KEYPOINTS_PER_SCALE * len(_SCALES)
    )
    for start in track(range(0, len(images), _CHUNK_SIZE), "Searching for pasted lesions"):
        frames = list(parallel_map(load_frame, range(start, min(start + _CHUNK_SIZE, len(images)))))
        keypoints = Keypoints.stack(parallel_map(detect_frame_keypoints, frames), len(frames), _KEYPOINTS_PER_FRAME)
        matches = find_distinctive_matches(keypoints, template_keypoints, _CANDIDATE_COUNT, _PROBE_COUNT)
        del keypoints  # free it before the next chunk is loaded
        yield from parallel_map(partial(score_match, frames, start), matches)


def _choose_frame_size(images: Dataset, templates: Sequence[LesionTemplate]) -> int:
    """Return the smaller of the two sets' median frame sizes."""
    indices = np.linspace(0, len(images) - 1, min(len(images), _SIZE_SAMPLE_COUNT)).astype(int)
    image_sizes = [max(images.read_image(index).shape) for index in indices]
    template_sizes = [template.frame_size for template in templates]
    return int(min(np.median(image_sizes), np.median(template_sizes)))


def _compute_similarity(template: MaskedImage, frame: MaskedImage, match: KeypointMatch) -> float:
    """Compare the aligned pair without the matched keypoint: as the best of millions, it is similar by chance."""
    width_and_height = template.fov_mask.shape[::-1]
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    warped = cv2.warpAffine(frame.gray, match.transform, width_and_height, flags=flags)
    warped_mask = cv2.warpAffine(frame.fov_mask, match.transform, width_and_height, flags=flags)
    overlap_mask = (cv2.erode(warped_mask, None) & template.fov_mask).astype(np.float32)
    pair = AlignedPair(template.gray, warped, overlap_mask).refine()
    keypoint = (round(match.reference_point.real), round(match.reference_point.imag))
    weight = cv2.circle(np.ones_like(pair.overlap_mask), keypoint, PATCH_RADIUS, 0, cv2.FILLED)
    return pair.compute_best_patch_similarity(weight, _ENERGY_OFFSET)
