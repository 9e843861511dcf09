from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endosynth.generators.conditioning.bank import ConditionBank, compress_label_map
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, get_class_ids, get_foreground
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.training.rng import create_rng


def make_label_map(center, radius, class_id):
    fov_mask = cv2.circle(np.zeros((80, 96), np.uint8), (48, 40), 44, 1, -1)
    lesion = cv2.circle(np.zeros_like(fov_mask), center, radius, class_id, -1)
    return np.where(fov_mask, lesion, OUTSIDE_FOV).astype(np.uint8)


LABEL_MAPS = [
    make_label_map((40, 40), radius=10, class_id=1),
    make_label_map((60, 30), radius=14, class_id=2),
    make_label_map((10, 40), radius=25, class_id=1),
    make_label_map((48, 40), radius=2, class_id=1),
]
BANK = ConditionBank(
    conditioning=ConditioningSpec(classes=(), mask_classes=("background", "a", "b"), text_conditioned=False),
    encoded_label_maps=[compress_label_map(label_map) for label_map in LABEL_MAPS],
    labels=[[]] * 4,
    prompts=[[]] * 4,
    prompt_embeddings={},
)


@given(st.integers(0, 3), st.integers(0, 10**6))
def test_sampled_label_map_is_new_but_keeps_fov_classes_and_approximate_area(index, seed):
    sampled = BANK.sample_spec([index], create_rng(seed), None, None).label_map
    source = LABEL_MAPS[index]
    assert np.array_equal(sampled == OUTSIDE_FOV, source == OUTSIDE_FOV)
    assert set(np.unique(sampled)) == set(np.unique(source))
    assert not np.array_equal(sampled, source)
    assert 0.3 < get_foreground(sampled).sum() / get_foreground(source).sum() < 3


@pytest.mark.parametrize(
    ("class_ids", "expected_labels", "expected_prompt"), [([1, 2], ["a", "b"], ""), ([], [], ""), ([2], ["b"], "b")]
)
def test_sample_spec_labels_a_given_mask_by_its_classes(class_ids, expected_labels, expected_prompt):
    conditioning = BANK.conditioning.model_copy(update={"classes": ("a", "b", "healthy")})
    labels = [["a"], ["b"], ["a"], ["a"]]
    bank = replace(BANK, conditioning=conditioning, labels=labels, prompts=labels)
    mask = np.maximum(*(label_map * get_foreground(label_map) for label_map in LABEL_MAPS[:2]))
    mask = mask * np.isin(mask, class_ids)
    spec = bank.sample_spec(bank.find_candidates(None, None, get_class_ids(mask)), create_rng(0), None, mask)
    assert (spec.labels, spec.prompt) == (expected_labels, expected_prompt)
