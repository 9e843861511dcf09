"""The conditioning inputs of a model, and their encoding as vectors."""

from collections.abc import Sequence
from typing import Literal, Self

import torch

from endosynth.data.boxes import has_box_annotation, list_box_classes
from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.spec import Capabilities
from endosynth.io.annotations import BACKGROUND
from endosynth.pretrained.text_encoders import SENTENCE_WIDTH
from endosynth.schema import FrozenModel

# Multiplies the text embedding in a condition vector, whose class entries are 0 or 1.
_TEXT_EMBEDDING_SCALE = 4
_MAX_LISTED_CLASSES = 12  # in an error message
_MIN_BOX_ANNOTATED_FRACTION = 0.5


class ConditioningSpec(FrozenModel):
    """The conditions that a model is trained with."""

    classes: tuple[str, ...]
    mask_classes: tuple[str, ...]  # the background first; empty without masks
    text_conditioned: bool
    box_classes: tuple[str, ...] = ()  # if the label maps are filled boxes; `mask_classes` is then empty
    # "blend" creates new shapes. "move" moves or deforms one training mask, as models of format version 1 do.
    mask_sampling: Literal["blend", "move"] = "blend"

    @classmethod
    def from_dataset(cls, dataset: Dataset, capabilities: Capabilities) -> Self:
        """Select the conditions that the dataset provides and the generator supports."""
        info = dataset.info
        box_classes = list_box_classes(dataset) if should_learn_boxes(dataset, capabilities) else ()
        if max(len(info.mask_classes), 1 + len(box_classes)) > OUTSIDE_FOV:
            raise InputError(f"{dataset.root} has more than {OUTSIDE_FOV} mask or box classes. Merge some of them.")
        uses_classes = "labels" in capabilities.controls or len(info.classes) == 1
        has_prompts = bool((dataset.table["text"] != "").any())
        requires_prompts = "prompts" in capabilities.required_inputs
        return cls(
            classes=info.classes if uses_classes else (),
            mask_classes=info.mask_classes if capabilities.generates_masks else (),
            text_conditioned=requires_prompts or (has_prompts and "prompts" in capabilities.controls),
            box_classes=box_classes,
        )

    @property
    def label_map_classes(self) -> tuple[str, ...]:
        """The class names by label map value, background first. Empty if there are neither masks nor boxes."""
        return (BACKGROUND, *self.box_classes) if self.box_classes else self.mask_classes

    @property
    def channel_count(self) -> int:
        """The channels of an encoded label map: the field of view, and one for each foreground class."""
        return max(1, len(self.label_map_classes))

    @property
    def vector_width(self) -> int:
        """The length of a condition vector."""
        text_width = SENTENCE_WIDTH if self.text_conditioned else 0
        return 1 + len(self.classes) + text_width

    def encode_conditions(self, labels: Sequence[Sequence[str]], text_embeddings: torch.Tensor) -> torch.Tensor:
        """Return condition vectors (n, vector_width) for each image's labels and text embedding (n, SENTENCE_WIDTH).

        A vector is a constant 1, so that all zeros can mean "unconditional", then the multi-hot classes, then the text.
        """
        multi_hot = [[True, *(name in image_labels for name in self.classes)] for image_labels in labels]
        class_vectors = torch.tensor(multi_hot).float()
        if not self.text_conditioned:
            return class_vectors
        return torch.cat([class_vectors, text_embeddings * _TEXT_EMBEDDING_SCALE], 1)

    def describe_mismatch(self, parent: "ConditioningSpec") -> str:
        """Return why weights trained with the conditioning `parent` cannot be reused, or "" if they can."""
        if mismatch := _describe_class_mismatch("classes", self.classes, parent.classes):
            return mismatch
        if mismatch := _describe_class_mismatch("mask classes", self.mask_classes[1:], parent.mask_classes[1:]):
            return mismatch
        if mismatch := _describe_class_mismatch("box classes", self.box_classes, parent.box_classes):
            return mismatch
        if self.text_conditioned and not parent.text_conditioned:
            return "The parent model was trained without prompts."
        if parent.text_conditioned and not self.text_conditioned:
            return "The parent model was trained with prompts, but the data has none."
        return ""


def should_learn_boxes(train_split: Dataset, capabilities: Capabilities) -> bool:
    """Return whether the generator is conditioned on boxes: there are no masks, and most images are annotated.

    Such a generator skips the other images, so a few boxes in a classification dataset are ignored instead.
    """
    if not capabilities.generates_boxes or train_split.info.mask_classes or not list_box_classes(train_split):
        return False
    return bool(has_box_annotation(train_split).mean() >= _MIN_BOX_ANNOTATED_FRACTION)


def _describe_class_mismatch(noun: str, classes: tuple[str, ...], parent_classes: tuple[str, ...]) -> str:
    is_single_class = len(classes) == len(parent_classes) == 1  # a sole class matches under any name
    if classes == parent_classes or is_single_class:
        return ""
    return (
        f"The parent model has different {noun} ({_format_classes(parent_classes)}) "
        f"from the data ({_format_classes(classes)})."
    )


def _format_classes(classes: tuple[str, ...]) -> str:
    return ", ".join(classes[:_MAX_LISTED_CLASSES]) or "none"
