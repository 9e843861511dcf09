"""Recognition of class names, to tell them from the names of people."""

import re

from endosynth.data.clinical_terms import CLINICAL_TERMS, MODIFIERS
from endosynth.io.names import split_camel_case

_CLASS_WORDS = CLINICAL_TERMS | MODIFIERS


def is_clinical_text(text: str) -> bool:
    """Return whether `text` has only clinical terms or modifiers such as `severe`, and is not just initials."""
    words = re.findall(r"[^\W\d_]+", split_camel_case(text).casefold())
    has_only_class_words = all(word in _CLASS_WORDS or word.removesuffix("s") in _CLASS_WORDS for word in words)
    return has_only_class_words and any(len(word) > 1 for word in words)
