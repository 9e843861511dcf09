from dataclasses import replace

from endosynth.auditing.privacy.rare_prompts import find_rare_prompts


def test_find_rare_prompts_flags_texts_of_one_or_two_groups(phantom):
    def make_dataset(texts, groups):
        return replace(phantom, table=phantom.table[: len(texts)].assign(text=texts, group=list(groups)))

    real = make_dataset(["polyp|Roe", "Roe", "Roe", "polyp", "polyp"], "aaabc")
    images = make_dataset(["Roe", "polyp|Roe", "polyp", "typed", ""], "vwxyz")
    assert find_rare_prompts(images, real) == [True, True, False, False, False]
