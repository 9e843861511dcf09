"""Replacement of the class names and prompts that may identify a patient with numbers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from endosynth.data.boxes import BOXES_COLUMN, format_boxes, list_box_classes, read_boxes
from endosynth.data.clinical_terms import CLINICAL_TERMS, MODIFIERS
from endosynth.data.dataset import SEPARATOR, Dataset
from endosynth.io.names import split_camel_case

_WORD = re.compile(r"[0-9]+|[^0-9\s_,.;:()<>=+%'/-]+")  # any other symbol is part of a word, which makes it unknown
_SMALL_NUMBER = re.compile(r"[0-9]{1,2}")  # a grade or a size; a longer one could be a year or a record number
_MAX_NUMBER_COUNT = 2  # three could be a date
# Regular expressions of terms with punctuation or a person's name, and their replacements before word splitting.
_COMPOUND_TERMS = {r"\bz[ _-]line": "zline", r"\b(barrett|crohn)['’]s\b": r"\1s", r"\bmayo(?=[ _-]?[0-3]\b)": "class "}


class TextFilter:
    """Decides which texts may be exported. Each of `approved` is a whole text, or one word to allow in any text."""

    def __init__(self, approved: Iterable[str] = ()) -> None:
        self.approved = {text.strip().casefold() for text in approved}
        self._terms = CLINICAL_TERMS | self.approved

    def is_approved(self, text: str) -> bool:
        return text.strip().casefold() in self.approved

    def is_allowed(self, text: str) -> bool:
        if self.is_approved(text) or _SMALL_NUMBER.fullmatch(text):
            return True
        words = self._split_words(text)
        numbers = [word for word in words if _SMALL_NUMBER.fullmatch(word)]
        has_term = any(_is_listed(word, self._terms) for word in words)
        return has_term and len(numbers) <= _MAX_NUMBER_COUNT and all(map(self._is_known, words))

    def _is_known(self, word: str) -> bool:
        return _is_listed(word, self._terms) or word in MODIFIERS or bool(_SMALL_NUMBER.fullmatch(word))

    def _split_words(self, text: str) -> list[str]:
        """Return the lowercase words and numbers. Case changes separate words, except within an approved word."""
        for pattern, replacement in _COMPOUND_TERMS.items():
            text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
        words: list[str] = []
        for word in _WORD.findall(text):
            words += [word] if self._is_known(word.casefold()) else split_camel_case(word).split()
        return [word.casefold() for word in words]


class FilteredDataset(NamedTuple):
    dataset: Dataset
    replacements: dict[str, str]  # the original text of each numbered name or prompt; it must not be exported


def replace_unapproved_text(dataset: Dataset, text_filter: TextFilter) -> FilteredDataset:
    """Number the labels, mask classes, box classes and prompts that `text_filter` rejects. Class IDs do not change."""
    info = dataset.info
    labels = dataset.get_values("label")
    prompts = dataset.get_values("text")
    box_classes = list_box_classes(dataset)
    class_lists = [info.mask_classes[1:], box_classes, [*info.classes, *_flatten_texts(labels)], info.mask_classes[:1]]
    class_aliases = _create_aliases(class_lists, "class", text_filter)
    prompt_aliases = _create_aliases([_flatten_texts(prompts)], "prompt", text_filter)

    def rename_classes(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(class_aliases.get(name, name) for name in names)

    table = dataset.table.assign(
        label=[SEPARATOR.join(rename_classes(names)) for names in labels],
        text=[SEPARATOR.join(prompt_aliases.get(text, text) for text in texts) for texts in prompts],
    )
    if BOXES_COLUMN in table:
        table[BOXES_COLUMN] = [
            cell and format_boxes(box._replace(label=class_aliases.get(box.label, box.label)) for box in boxes)
            for cell, boxes in zip(table[BOXES_COLUMN], read_boxes(dataset), strict=True)
        ]
    renamed_info = info.model_copy(
        update={
            "classes": rename_classes(info.classes),
            "mask_classes": rename_classes(info.mask_classes),
            "box_classes": rename_classes(info.box_classes if info.mask_classes else box_classes),
        }
    )
    replacements = {alias: text for aliases in (class_aliases, prompt_aliases) for text, alias in aliases.items()}
    return FilteredDataset(replace(dataset, info=renamed_info, table=table), replacements)


def _create_aliases(text_lists: Sequence[Sequence[str]], noun: str, text_filter: TextFilter) -> dict[str, str]:
    """Name each rejected text after its position in its list, from 1, or after the next number that is not in use."""
    used_names = {text.casefold() for text in _flatten_texts(text_lists)}
    aliases = {}
    for texts in text_lists:
        for position, text in enumerate(dict.fromkeys(texts), 1):
            if text not in aliases and not text_filter.is_allowed(text):
                names = (f"{noun} {number}" for number in count(position))
                aliases[text] = next(name for name in names if name not in used_names)
                used_names.add(aliases[text])
    return aliases


def _flatten_texts(text_lists: Iterable[Iterable[str]]) -> list[str]:
    return [text for texts in text_lists for text in texts]


def _is_listed(word: str, terms: frozenset[str]) -> bool:
    return word in terms or word.removesuffix("s") in terms
