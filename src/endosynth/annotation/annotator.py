"""Selection of the method that provides each frame's mask, and prediction of that mask."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from endosynth.annotation.classes import (
    MaskClasses,
    NegativeLabelMatcher,
    find_detection_negatives,
    infer_negative_labels,
)
from endosynth.annotation.prompts import Prompt, PromptsByFrame, read_stored_boxes
from endosynth.annotation.pseudo_labels import extract_regions, refine_with_sam
from endosynth.annotation.sam import MaskPrediction, Sam
from endosynth.annotation.settings import AnnotateSettings
from endosynth.annotation.shape_proposals import segment_all_shapes, segment_likeliest_shapes
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.data.leakage import check_leakage
from endosynth.downstream.inference.predictor import Predictor
from endosynth.errors import InputError
from endosynth.io.annotations import BACKGROUND
from endosynth.io.names import normalize_name

logger = logging.getLogger(__name__)

# "kept": the frame has a mask. "label": a negative label implies an empty mask. "none": the mask stays unknown.
type MaskMethod = Literal["kept", "boxes", "points", "label", "segmenter", "shapes", "none"]

_SAM_SIZE_FOR_BOXES = 224
_SAM_SIZE_FOR_POINTS = 320  # a point does not bound the object, so SAM needs more detail


class FrameMask(NamedTuple):
    mask: np.ndarray  # uint8 (height, width) of class IDs; IGNORE_INDEX where the class is unknown
    confidence: float | None  # the minimum over the frame's objects


class LazySegmenter(NamedTuple):
    """A segmenter that is loaded or trained only if a frame needs it."""

    classes: tuple[str, ...]  # with the background first
    trained_on: tuple[str, ...]  # the fingerprints of its training frames
    get_frame_hashes: Callable[[], Mapping[str, str]]  # those frames' perceptual hashes, by fingerprint
    load: Callable[[], Predictor]


@dataclass(frozen=True, kw_only=True)
class Annotator:
    dataset: Dataset
    has_mask: np.ndarray  # a boolean per frame
    table_prompts: PromptsByFrame  # from `--prompts`; they replace a frame's stored boxes
    segmenter: LazySegmenter | None
    masked_examples: Dataset  # training frames with masks, which show the labels that imply an empty mask
    settings: AnnotateSettings

    @cached_property
    def methods(self) -> list[MaskMethod]:
        """The method for each frame."""
        fallback_method = self._select_fallback_method()
        methods: list[MaskMethod] = []
        for index, is_negative in enumerate(self._negative_matcher.find_negative_frames(self.dataset)):
            prompts = self._prompts.get(index)
            if self.has_mask[index]:
                methods.append("kept")
            elif prompts:
                methods.append("boxes" if all(prompt.box for prompt in prompts) else "points")
            elif is_negative or index in self._prompts:
                methods.append("label")
            else:
                methods.append(fallback_method)
        return methods

    @cached_property
    def classes(self) -> MaskClasses:
        names = [prompt.label for prompts in self._prompts.values() for prompt in prompts]
        if self._active_segmenter:
            names += self._active_segmenter.classes[1:]
        if not self._existing_classes and not any(names):
            labels = self.dataset.info.classes
            lesion_labels = [label for label in labels if not self._negative_matcher.is_negative_label(label)]
            if len(lesion_labels) == 1:
                names = lesion_labels
        box_classes = self.dataset.info.box_classes
        if not self._existing_classes and not set(names).isdisjoint(box_classes):
            return MaskClasses.from_names((BACKGROUND, *box_classes), names)  # keeps the class IDs of the input
        return MaskClasses.from_names(self._existing_classes, names)

    @property
    def trained_on(self) -> tuple[str, ...]:
        """The fingerprints of the real frames that influence the new masks, through the segmenter."""
        return self._active_segmenter.trained_on if self._active_segmenter else ()

    def check_inputs(self) -> None:
        """Raise InputError for anything that would otherwise fail after some masks are written."""
        self._check_classes()
        if self._active_segmenter and len(self.dataset.split("test")):
            check_leakage(
                self._active_segmenter.get_frame_hashes(),
                self.dataset,
                ["test"],
                subject="The segmenter",
                remedy="It would leak them into the other masks. Give a segmenter that was trained on this dataset's "
                "train split, or on other patients.",
            )
        negative_labels = list(filter(self._negative_matcher.is_negative_label, self._all_labels))
        if negative_labels:
            logger.info(f"These labels are interpreted as no lesion: {', '.join(negative_labels)}.")
        has_sam_prompts = not {"boxes", "points", "shapes"}.isdisjoint(self.methods)
        if has_sam_prompts or (self.settings.refine and self._active_segmenter):
            _ = self._sam  # load SAM now, so that a wrong name is reported before anything is written

    def predict_mask(self, index: int) -> FrameMask:
        """Return the mask of a frame whose method is not "kept"."""
        image = self.dataset.read_image(index)
        match self.methods[index]:
            case "none":
                return _create_constant_mask(image, IGNORE_INDEX)
            case "label":
                return _create_constant_mask(image, 0)
            case "segmenter":
                return self._predict_with_segmenter(image, index)
            case "shapes":
                return self._predict_from_shapes(image)
            case _:
                return self._predict_from_prompts(image, index)

    def _predict_from_prompts(self, image: np.ndarray, index: int) -> FrameMask:
        embedding = self._sam.encode_image(image)
        prompts = self._prompts[index]
        predictions = [embedding.predict_mask(prompt) for prompt in prompts]
        class_ids = [self._find_class_id(prompt, index) for prompt in prompts]
        result = _combine_regions(image, list(zip(class_ids, predictions, strict=True)))
        for prompt, prediction in zip(prompts, predictions, strict=True):
            if not prediction.region.any():  # the prompt marks an object, so its area must not become background
                result.mask[prompt.get_allowed_region(*result.mask.shape) & (result.mask == 0)] = IGNORE_INDEX
        return result

    def _predict_from_shapes(self, image: np.ndarray) -> FrameMask:
        segment_shapes = segment_all_shapes if self.settings.shapes == "all" else segment_likeliest_shapes
        predictions = segment_shapes(self._sam.encode_image(image))
        return _combine_regions(image, [(1, prediction) for prediction in predictions])

    def _predict_with_segmenter(self, image: np.ndarray, index: int) -> FrameMask:
        probabilities = self._predictor.predict_probability_maps([image])[0]
        probabilities[1:] *= image.any(2)  # black pixels are outside the field of view
        regions = [
            (self._segmenter_class_ids[output_index - 1], prediction)
            for output_index, prediction in extract_regions(probabilities)
        ]
        if not regions and not any(map(self._is_lesion_label, self._frame_labels[index])):
            return _create_constant_mask(image, 0, confidence=float(1 - probabilities[1:].max()))
        if regions and self.settings.refine:
            embedding = self._sam.encode_image(image)
            regions = [(class_id, refine_with_sam(prediction, embedding)) for class_id, prediction in regions]
        return _combine_regions(image, regions)

    def _select_fallback_method(self) -> MaskMethod:
        """Return the method for frames that have no mask, no prompt and no negative label."""
        if self.settings.shapes:
            return "shapes"
        if self.segmenter:
            return "segmenter"
        # Masks from shapes are inaccurate, so they are not mixed with better masks unless requested.
        has_better_masks = self.has_mask.any() or any(self._prompts.values())
        return "none" if has_better_masks else "shapes"

    def _check_classes(self) -> None:
        class_names = ", ".join(self.classes.foreground_names)
        for index, prompts in self._prompts.items():
            if any(self._find_class_id(prompt, index) is None for prompt in prompts):
                raise InputError(
                    f"A box or point in {self.dataset.table['file_name'].iat[index]} has no label, but the masks have "
                    f"several classes. Add a `label` column with one of: {class_names}."
                )
        if "shapes" in self.methods and len(self.classes.foreground_names) > 1:
            raise InputError(
                f"Shape detection cannot distinguish these classes: {class_names}. "
                "Give --prompts, --like or --segmenter."
            )
        if self._active_segmenter and None in self._segmenter_class_ids:
            raise InputError(
                f"The segmenter's class has no name, but the masks have several classes: {class_names}. "
                "Give a segmenter with named classes."
            )

    def _find_class_id(self, prompt: Prompt, index: int) -> int | None:
        return self.classes.find_class_id([prompt.label] if prompt.label else self._frame_labels[index])

    def _is_lesion_label(self, label: str) -> bool:
        name = normalize_name(label)
        is_mask_class = name in map(normalize_name, self.classes.foreground_names)
        return is_mask_class or self._negative_matcher.overrides.get(name) is False

    @cached_property
    def _prompts(self) -> PromptsByFrame:
        """The prompts of the frames that lack a mask. An empty list means that the frame shows no lesion."""
        negative_indices = np.flatnonzero(find_detection_negatives(self.dataset, self._stored_prompts)).tolist()
        prompts: PromptsByFrame = {index: [] for index in negative_indices}
        for index, frame_prompts in [*self._stored_prompts.items(), *self.table_prompts.items()]:
            lesions = [prompt for prompt in frame_prompts if not self._negative_matcher.is_negative_label(prompt.label)]
            located_lesions = [prompt for prompt in lesions if prompt.box or prompt.points]
            has_only_negative_labels = bool(frame_prompts) and not lesions
            if located_lesions or has_only_negative_labels:
                prompts[index] = located_lesions
        return {index: frame_prompts for index, frame_prompts in prompts.items() if not self.has_mask[index]}

    @cached_property
    def _negative_matcher(self) -> NegativeLabelMatcher:
        normalized_labels = set(map(normalize_name, self._all_labels))
        overrides = infer_negative_labels(self.masked_examples)
        for label in self.settings.healthy:
            if normalize_name(label) not in normalized_labels:
                raise InputError(
                    f"No frame has the label {label!r}. Give --healthy one of: {', '.join(self._all_labels)}."
                )
            overrides[normalize_name(label)] = True
        return NegativeLabelMatcher(self._existing_classes[1:] or self.dataset.info.classes, overrides)

    @cached_property
    def _stored_prompts(self) -> PromptsByFrame:
        return read_stored_boxes(self.dataset)

    @cached_property
    def _all_labels(self) -> list[str]:
        """The distinct labels of frames and of prompts."""
        labels = set(self.dataset.info.classes)
        for prompts in (*self._stored_prompts.values(), *self.table_prompts.values()):
            labels.update(prompt.label for prompt in prompts)
        return sorted(labels - {""})

    @cached_property
    def _frame_labels(self) -> list[list[str]]:
        return self.dataset.get_values("label")

    @property
    def _existing_classes(self) -> tuple[str, ...]:
        return self.dataset.info.mask_classes or (self.segmenter.classes if self.segmenter else ())

    @cached_property
    def _active_segmenter(self) -> LazySegmenter | None:
        """The segmenter, if any frame uses it."""
        return self.segmenter if "segmenter" in self.methods else None

    @cached_property
    def _segmenter_class_ids(self) -> list[int | None]:
        """The output class ID of each of the segmenter's foreground classes."""
        assert self.segmenter is not None
        return [self.classes.find_class_id([name]) for name in self.segmenter.classes[1:]]

    @cached_property
    def _predictor(self) -> Predictor:
        assert self.segmenter is not None
        return self.segmenter.load()

    @cached_property
    def _sam(self) -> Sam:
        default_size = _SAM_SIZE_FOR_POINTS if "points" in self.methods else _SAM_SIZE_FOR_BOXES
        return Sam(self.settings.sam, self.settings.size or default_size)


def _create_constant_mask(image: np.ndarray, value: int, confidence: float | None = None) -> FrameMask:
    return FrameMask(np.full(image.shape[:2], value, np.uint8), confidence)


def _combine_regions(image: np.ndarray, regions: Sequence[tuple[int | None, MaskPrediction]]) -> FrameMask:
    """Combine (class ID, prediction) pairs into one mask, with small objects on top of large ones.

    If all regions are empty the mask is unknown, because a failed detection does not prove that there is no lesion.
    """
    nonempty_regions = [(class_id, prediction) for class_id, prediction in regions if prediction.region.any()]
    if not nonempty_regions:
        return _create_constant_mask(image, IGNORE_INDEX)
    mask = np.zeros(image.shape[:2], np.uint8)
    for class_id, prediction in sorted(nonempty_regions, key=lambda pair: -pair[1].region.sum()):
        mask[prediction.region] = IGNORE_INDEX if class_id is None else class_id
    return FrameMask(mask, min(prediction.confidence for _, prediction in nonempty_regions))
