"""The text prompts that generators are trained and sampled with."""

import re
from collections.abc import Sequence

import numpy as np

from endosynth.data.dataset import Dataset

# Words that say nothing about what an image shows: the wording of a request, and sizes, colors and positions.
_GENERIC_WORDS = re.compile(
    r"\b(an?|the|of|with|in|on|and|from|(image|photo|photograph|picture|frame)s?|generate|create|(contain|show)(s|ing)?"
    r"|small|large|big|left|right|upper|lower|center|centre|red|pink|white|yellow|orange|green|blue|black|brown)\b",
    re.IGNORECASE,
)


def get_training_prompts(dataset: Dataset) -> list[list[str]]:
    """Return the prompts of each image. If the dataset has none, use the label names or the mask class names."""
    prompts = dataset.get_values("text")
    if any(prompts):
        return prompts
    class_names = dataset.get_values("label")
    mask_classes = dataset.info.mask_classes
    if not any(class_names) and mask_classes:
        class_ids = (np.unique(dataset.read_mask(index)) for index in range(len(dataset)))
        class_names = [[mask_classes[i] for i in image_ids if 0 < i < len(mask_classes)] for image_ids in class_ids]
    return [[", ".join(names).replace("_", " ")] if names else [] for names in class_names]


def prepend_missing_labels(labels: Sequence[str], prompt: str) -> str:
    """Prefix `prompt` with the labels that it does not mention, for models that are conditioned on text alone."""
    # Drop the empty parts of a triplet such as "grasper,null_verb,null_target".
    names = [re.sub(r",null_\w+", "", label).replace("_", " ") for label in labels]
    prompt_words = _extract_words(prompt)
    missing_names = [name for name in names if not _extract_words(name) <= prompt_words]
    return ", ".join(filter(None, [*missing_names, prompt]))


def extract_subject(prompt: str) -> str:
    """Return `prompt` without generic words, such as "cat" for "a photo of a white cat", unless nothing remains."""
    return " ".join(re.findall(r"[^\W_]+", _GENERIC_WORDS.sub("", prompt))) or prompt


def mentions_position(prompt: str) -> bool:
    """Return whether `prompt` names a side of the image."""
    return not _extract_words(prompt).isdisjoint({"left", "right", "upper", "lower", "top", "bottom"})


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))
