"""Validation of a generation request against a model, and the assignment of conditions to each image."""

import itertools
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from endosynth.errors import InputError
from endosynth.generators.conditioning.bank import SampleSpec
from endosynth.generators.conditioning.mask_files import MaskInput, create_mask_readers
from endosynth.generators.conditioning.masks import get_class_ids
from endosynth.generators.generation.request import (
    BALANCED_MIX,
    REAL_MIX,
    GenerationRequest,
    allocate_labels,
    parse_mix,
    resolve_class_name,
)
from endosynth.generators.saved_model import Model
from endosynth.generators.spec import Control
from endosynth.io.atomic import hash_bytes

# The minimum difference between the bounds of `lesion_area`, in pixels.
_MIN_AREA_RANGE_PIXELS = 4
_MAX_PROMPTS_FILE_BYTES = 20_000_000
_UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")


class ConditionScheduler:
    """Assigns labels, prompts and masks to images in rotation. The assignment depends only on the image's index.

    The constructor reads every prompt and mask, so that invalid input is rejected before anything is written.
    """

    def __init__(
        self, model: Model, request: GenerationRequest, *, prompts: Sequence[str] | None, masks: MaskInput | None
    ) -> None:
        has_prompt = prompts is not None
        has_mask = masks is not None
        if request.mix != BALANCED_MIX and (request.label is not None or has_prompt or has_mask):
            raise InputError("A label, a prompt or a mask already determines the class. Remove --mix.")
        _check_controls(model, request, has_prompt=has_prompt, has_mask=has_mask)

        self._model = model
        self._area_range = request.lesion_area
        self._prompts = [] if prompts is None else _strip_prompts(prompts)
        model.condition_bank.embed_prompts(self._prompts)
        model.condition_bank.check_prompts(self._prompts)
        card = model.card
        self._mask_readers = [] if masks is None else create_mask_readers(masks, card.conditioning, card.settings.size)
        self._labels = self._schedule_labels(request)
        self._find_candidates = cache(self._compute_candidates)
        if self._area_range:
            self._check_lesion_area(request)
        # For the provenance, which records the content of the masks but not their paths.
        self.masks_digest = self._validate_and_hash_masks() if has_mask else None

    def get_label(self, index: int) -> str | None:
        """Return the label of image `index`: None for any class, and "" for an image without a label."""
        return self._labels[index] if self._labels else None

    def get_prompt(self, index: int) -> str | None:
        return self._prompts[index % len(self._prompts)] if self._prompts else None

    def get_candidates(self, index: int) -> list[int]:
        """Return the indices of the training images that match the label and prompt of image `index`."""
        return self._find_candidates(self.get_label(index), self.get_prompt(index), None)

    def sample_spec(self, index: int, rng: torch.Generator) -> SampleSpec:
        prompt = self.get_prompt(index)
        mask = self._mask_readers[index % len(self._mask_readers)]() if self._mask_readers else None
        class_ids = None if mask is None else get_class_ids(mask)
        candidates = self._find_candidates(self.get_label(index), prompt, class_ids)
        return self._model.condition_bank.sample_spec(candidates, rng, prompt, mask, self._area_range)

    def _compute_candidates(self, label: str | None, prompt: str | None, class_ids: frozenset[int] | None) -> list[int]:
        bank = self._model.condition_bank
        candidates = bank.find_candidates(label, prompt, class_ids)
        if self._area_range:  # a class without lesions, such as healthy mucosa, is unaffected
            return bank.masks.filter_by_area(candidates, self._area_range) or candidates
        return candidates

    def _check_lesion_area(self, request: GenerationRequest) -> None:
        model = self._model
        if not model.card.conditioning.mask_classes or model.get_generation_method(request.mode) == "transform":
            raise InputError(f"This {model.card.settings.name} model does not sample masks. Remove --lesion-area.")
        if self._mask_readers:
            raise InputError("A mask already determines the lesion's area. Remove --lesion-area or --mask.")
        assert request.lesion_area is not None
        min_area, max_area = request.lesion_area
        if (max_area - min_area) * model.card.settings.size**2 < _MIN_AREA_RANGE_PIXELS:
            raise InputError(f"The range {min_area:g},{max_area:g} spans too few pixels. Widen --lesion-area.")
        conditions = itertools.product(set(self._labels) or [None], set(self._prompts) or [None])
        class_ids = model.condition_bank.masks.class_ids
        candidate_lists = (self._find_candidates(label, prompt, None) for label, prompt in conditions)
        if not any(class_ids[index] for candidates in candidate_lists for index in candidates):
            raise InputError("The requested images have no lesion. Remove --lesion-area, or request another class.")

    def _validate_and_hash_masks(self) -> str:
        mask_hashes = []
        for read_mask in self._mask_readers:
            mask = read_mask()
            self._find_candidates(self.get_label(0), None, get_class_ids(mask))  # raises if it contradicts the label
            mask_hashes.append(hash_bytes(mask.tobytes()))
        return hash_bytes("".join(mask_hashes).encode())

    def _schedule_labels(self, request: GenerationRequest) -> list[str]:
        """Return the label of each image, or an empty list if the labels are not constrained."""
        model = self._model
        method = model.get_generation_method(request.mode)
        training_labels = model.condition_bank.list_training_labels(movable_only=method == "inpaint")
        training_classes = {name for labels in training_labels for name in labels}
        classes = sorted(training_classes.intersection(model.generator.get_available_labels()))
        if request.label is not None:
            return [resolve_class_name(request.label, classes)] * request.count
        if request.has_class_weights:
            return allocate_labels(parse_mix(request.mix, classes), request.count)
        if request.mix == REAL_MIX or self._prompts or self._mask_readers:
            return []
        is_multi_label = any(len(labels) > 1 for labels in training_labels)
        if not classes or "labels" not in model.capabilities.controls or (is_multi_label and method == "transform"):
            return []
        # With masks or multiple labels, an image without a label shows no finding, and counts as another class.
        unlabeled_is_negative = is_multi_label or bool(model.card.conditioning.label_map_classes)
        if method == "sample" and unlabeled_is_negative and not all(training_labels):
            classes.append("")
        return allocate_labels(dict.fromkeys(classes, 1.0), request.count)


def _check_controls(model: Model, request: GenerationRequest, *, has_prompt: bool, has_mask: bool) -> None:
    requested_controls: dict[Control, bool] = {
        "labels": request.label is not None or request.has_class_weights,
        "prompts": has_prompt,
        "masks": has_mask,
        "guidance": request.guidance is not None,
        "steps": request.steps is not None,
    }
    for control, is_requested in requested_controls.items():
        if is_requested and control not in model.capabilities.controls:
            raise InputError(
                f"The generator {model.card.settings.name} does not support {control}. Remove that option, "
                "or run `endosynth generators` to find one that does."
            )


def _strip_prompts(prompts: Sequence[str]) -> list[str]:
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError("Every prompt must be a string.")
    stripped_prompts = [prompt.strip() for prompt in prompts]
    if not stripped_prompts or not all(stripped_prompts):
        raise InputError("The prompt is empty. Write one, or remove --prompt.")
    return stripped_prompts


def read_prompts_file(path: Path) -> list[str]:
    """Read one prompt per line. Notepad and Excel write UTF-8 with a byte order mark, or UTF-16."""
    if not path.is_file() or path.stat().st_size > _MAX_PROMPTS_FILE_BYTES:
        raise InputError(f"{path} is not a text file of at most 20 MB. Pass --prompts a file with one prompt per line.")
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content.startswith(_UTF16_BYTE_ORDER_MARKS) else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, with one prompt per line.") from None
    prompts = [line.strip() for line in text.splitlines() if line.strip()]
    if not prompts:
        raise InputError(f"{path} is empty. Write one prompt per line.")
    return prompts
