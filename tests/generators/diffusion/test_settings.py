import pytest

from endosynth.errors import InputError
from endosynth.generators.diffusion.settings import ImagenSettings
from endosynth.generators.registry import get_capabilities, parse_generator_settings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"size": 64, "base": {"patch_size": 16}}, "base needs a multiple of 64 px, not 32"),
        ({"upsampler": {"crop_size": 20}}, "upsampler.crop_size needs a multiple of 8"),
        ({"base_size": 256}, "base_size must be below size"),
        ({"upsampler": {"sampling_noise_level": 0.5}}, "sampling_noise_level must not be above"),
        ({"base": {"edm": {"sigma_min": 90}}}, "sigma_min must be below"),
    ],
)
def test_settings_reject_inconsistent_values(overrides, message):
    with pytest.raises(InputError, match=message):
        ImagenSettings.validate_input({"name": "imagen", **overrides}, "The plan")


def test_polyp_ddpm_without_class_conditioning_has_no_label_control():
    settings = parse_generator_settings({"name": "polyp-ddpm", "classes": False})
    assert "labels" not in get_capabilities(settings).controls
