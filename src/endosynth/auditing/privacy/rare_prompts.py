"""Detection of prompts that so few real groups have that they may describe an individual patient."""

from collections import defaultdict

from endosynth.data.dataset import Dataset

_MIN_GROUP_COUNT = 3


def find_rare_prompts(images: Dataset, real: Dataset) -> list[bool]:
    """Return whether each image has a prompt that is the text of only one or two real groups."""
    groups_by_text = defaultdict(set)
    for texts, group in zip(real.get_values("text"), real.get_groups(), strict=True):
        for text in texts:
            groups_by_text[text].add(group)
    rare_texts = {text for text, groups in groups_by_text.items() if len(groups) < _MIN_GROUP_COUNT}
    return [not rare_texts.isdisjoint(texts) for texts in images.get_values("text")]
