import pytest

from endosynth.generators.conditioning.class_matching import find_parent_channel, find_parent_class
from endosynth.generators.conditioning.spec import ConditioningSpec

PARENT = ConditioningSpec(
    classes=("normal colon", "polyp", "z-line"), mask_classes=("background", "polyp"), text_conditioned=False
)
BOX_PARENT = ConditioningSpec(
    classes=("hook", "specimen bag"), mask_classes=(), box_classes=("specimen bag", "hook"), text_conditioned=False
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Polyps", "polyp"),
        ("lesion", "polyp"),
        ("Non-Polyp", "normal colon"),
        ("healthy", "normal colon"),
        ("normal-z-line", "z-line"),
        ("ulcer", None),
    ],
)
def test_find_parent_class(name, expected):
    assert find_parent_class(name, PARENT) == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("Hook,dissect,liver", "hook"), ("clipper,clip,cystic_duct", None), ("Hooks", "hook")]
)
def test_triplet_matches_its_instrument(name, expected):
    assert find_parent_class(name, BOX_PARENT) == expected


@pytest.mark.parametrize(("name", "expected"), [("hook", 2), ("SpecimenBag", 1), ("Hooks", 2), ("clipper", None)])
def test_find_parent_channel(name, expected):
    assert find_parent_channel(name, BOX_PARENT) == expected
