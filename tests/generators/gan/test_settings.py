import pytest

from endosynth.errors import InputError
from endosynth.generators.registry import GENERATOR_SPECS, parse_generator_settings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "masks of 'healthy' .* are all empty"),
        ({"column": "centre"}, "no column 'centre'"),
        ({"column": "group"}, "Name two in generator.between"),
        ({"between": ("healthy", "ulcer")}, "have: healthy, polyp"),
    ],
)
def test_cyclegan_settings_reject_unusable_domains(phantom, overrides, message):
    with pytest.raises(InputError, match=message):
        parse_generator_settings({"name": "cyclegan", **overrides}).validate_dataset(phantom.split("train"))


@pytest.mark.parametrize(("name", "size"), [("pggan", 96), ("dcgan", 100)])
def test_settings_reject_size_unreachable_by_doubling(name, size):
    with pytest.raises(InputError, match="power of two"):
        GENERATOR_SPECS[name].settings_class.validate_input({"name": name, "size": size}, "study.toml")
