import pytest
import torch

from endosynth.errors import InputError
from endosynth.generators.base import Generator
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.registry import build_generator, parse_generator_settings

CONDITIONING = ConditioningSpec(classes=("a", "b"), mask_classes=("background", "polyp"), text_conditioned=False)


def build_dcgan(seed, size=32, **conditioning_changes):
    settings = parse_generator_settings({"name": "dcgan", "size": size})
    return build_generator(settings, CONDITIONING.model_copy(update=conditioning_changes), seed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": ("a", "c")}, r"different classes \(a, b\) from the data \(a, c\)"),
        ({"mask_classes": ()}, r"different mask classes \(polyp\) from the data \(none\)"),
        ({"text_conditioned": True}, "without prompts"),
        ({"size": 64}, r"Keep its size \(32\)"),
    ],
)
def test_load_pretrained_rejects_different_conditioning_or_architecture(changes, message):
    with pytest.raises(InputError, match=message):
        Generator.load_pretrained(build_dcgan(seed=1, **changes), build_dcgan(seed=0))


def test_load_pretrained_accepts_renamed_single_class():
    parent = build_dcgan(seed=0)
    child = build_dcgan(seed=1, mask_classes=("background", "lesion"))
    Generator.load_pretrained(child, parent)
    assert all(map(torch.equal, child.parameters(), parent.parameters()))
