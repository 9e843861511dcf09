"""The registry of generators by name, and the parsing and redaction of their settings. Does not load PyTorch."""

__lazy_modules__ = ["endosynth.training.rng"]

import re
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_origin

from pydantic import BaseModel, BeforeValidator, SerializeAsAny

from endosynth.errors import InputError
from endosynth.generators.cascade import specs as cascade_specs
from endosynth.generators.diffusion import specs as diffusion_specs
from endosynth.generators.gan import specs as gan_specs
from endosynth.generators.spec import (
    Capabilities,
    GenerationMethod,
    GeneratorSettings,
    GeneratorSpec,
    PretrainedWeights,
)
from endosynth.generators.stable_diffusion import specs as stable_diffusion_specs
from endosynth.generators.starters import STARTERS
from endosynth.generators.transforms import specs as transform_specs
from endosynth.schema import deep_merge
from endosynth.training.rng import seed_global_rng

if TYPE_CHECKING:
    from endosynth.generators.base import Generator
    from endosynth.generators.conditioning.spec import ConditioningSpec

DEFAULT_GENERATOR = "cascade"
REDACTED = "(withheld)"

# A name is also a directory name, and `--generator` gives commas and colons a meaning.
_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_-]*")
_BUILT_IN_SPECS = (
    *cascade_specs.SPECS,
    *gan_specs.SPECS,
    *diffusion_specs.SPECS,
    *stable_diffusion_specs.SPECS,
    *transform_specs.SPECS,
)

GENERATOR_SPECS: dict[str, GeneratorSpec] = {spec.name: spec for spec in _BUILT_IN_SPECS}


def register_generator(spec: GeneratorSpec) -> GeneratorSpec:
    """Make a generator available by name to every command in this process, and return `spec`.

    A model can be loaded only after its generator has been registered. Registering a name again replaces the earlier
    spec, so that a notebook cell can be rerun, but a built-in generator cannot be replaced.
    """
    if not _NAME_PATTERN.fullmatch(spec.name):
        raise InputError(
            f"Invalid generator name {spec.name!r}. Use lowercase letters, digits, hyphens and underscores."
        )
    if any(spec.name == built_in.name for built_in in _BUILT_IN_SPECS):
        raise InputError(f"{spec.name!r} is the name of a built-in generator. Register yours under another name.")
    default_values = {"name": spec.name, **spec.default_settings}
    spec.settings_class.validate_input(default_values, f"The default configuration of the generator {spec.name}")
    GENERATOR_SPECS[spec.name] = spec
    return spec


def get_generator_spec(name: object) -> GeneratorSpec:
    if not isinstance(name, str) or name not in GENERATOR_SPECS:
        raise InputError(
            f"There is no generator called {name!r}. Choose from: {', '.join(GENERATOR_SPECS)}. "
            "For a generator of your own, call `endosynth.register_generator` first."
        )
    return GENERATOR_SPECS[name]


def parse_generator_settings(values: Any) -> Any:
    """Validate complete or partial settings with the class of the generator named by `values["name"]`.

    Anything but a mapping is returned unchanged, since this is also a pydantic field validator.
    """
    if not isinstance(values, Mapping):
        return values
    spec = get_generator_spec(values.get("name", DEFAULT_GENERATOR))
    return spec.settings_class.model_validate(deep_merge({"name": spec.name, **spec.default_settings}, values))


# The type of a pydantic field that holds the settings of any registered generator.
AnyGeneratorSettings = Annotated[SerializeAsAny[GeneratorSettings], BeforeValidator(parse_generator_settings)]


def apply_preset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the key `preset` in `values`, such as "paper", by that preset's settings. Other keys take precedence."""
    overrides = dict(values)
    preset_name = overrides.pop("preset", None)
    if preset_name is None:
        return overrides
    spec = get_generator_spec(overrides.get("name", DEFAULT_GENERATOR))
    if not isinstance(preset_name, str) or preset_name not in spec.presets:
        raise InputError(
            f"The generator {spec.name} has no preset {preset_name!r}. Choose from: {', '.join(spec.presets)}."
        )
    # A preset is the same on every device, so it pins the keys of `gpu_settings` to their CPU defaults.
    cpu_defaults = _select_keys(parse_generator_settings({"name": spec.name}), spec.gpu_settings)
    return deep_merge(deep_merge(cpu_defaults, spec.presets[preset_name]), overrides)


def _get_default_values(spec: GeneratorSpec) -> dict[str, Any]:
    return parse_generator_settings({"name": spec.name}).model_dump()


def _select_keys(settings: Any, template: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the keys in `template`, at any depth, including those that `model_dump` omits."""
    values = dict(settings)
    return {
        key: _select_keys(values[key], nested) if isinstance(nested, Mapping) else values[key]
        for key, nested in template.items()
    }


def get_capabilities(settings: GeneratorSettings) -> Capabilities:
    return settings.adjust_capabilities(get_generator_spec(settings.name).capabilities)


def describe_generator(settings: GeneratorSettings) -> str:
    """Return the generator's sentences for the methods section of a report."""
    return f"{get_generator_spec(settings.name).description} {settings.describe_options()}".rstrip()


def get_generation_method(settings: GeneratorSettings, mode: str) -> GenerationMethod:
    """Return the generator's default method for the mode "synthetic", and "inpaint" for any other mode."""
    methods = get_capabilities(settings).methods
    if mode == "synthetic":
        return methods[0]
    if "inpaint" not in methods:
        raise InputError(
            f"The generator {settings.name} cannot inpaint real images. Remove --edit and the mode `{mode}`, "
            "or run `endosynth generators` to find one that can."
        )
    return "inpaint"


def list_pretrained_weights(settings: GeneratorSettings) -> list[PretrainedWeights]:
    """Return the pretrained models that the generator needs with these settings."""
    weights = get_generator_spec(settings.name).pretrained_weights
    return list(weights(settings) if callable(weights) else weights)


def build_generator(settings: GeneratorSettings, conditioning: "ConditioningSpec", seed: int) -> "Generator":
    """Instantiate an untrained generator, with initial weights determined by `seed`."""
    class_or_path = get_generator_spec(settings.name).generator_class
    generator_class = resolve_name(class_or_path) if isinstance(class_or_path, str) else class_or_path
    with seed_global_rng(seed, "generator"):
        return generator_class(settings, conditioning)


def get_shareable_settings(settings: GeneratorSettings) -> dict[str, Any]:
    """Return the settings with every string redacted that does not occur in the generator's spec.

    Such a string came from the user, and may be a class name, a prompt, a center or a path.
    """
    spec = get_generator_spec(settings.name)
    public_settings = [_get_default_values(spec), spec.gpu_settings, *spec.presets.values()]
    return redact_free_text(settings, {*STARTERS, *_iterate_strings(public_settings)})


def redact_free_text(value: Any, public_strings: set[str]) -> Any:
    """Convert settings to plain values, replacing by REDACTED each one that has a string not in `public_strings`.

    `Literal` fields cannot hold free text and are kept.
    """
    if not isinstance(value, BaseModel):
        return value if public_strings.issuperset(_iterate_strings(value)) else REDACTED
    redacted = {}
    for name, field_value in value:
        is_literal = get_origin(type(value).model_fields[name].annotation) is Literal
        redacted[name] = field_value if is_literal else redact_free_text(field_value, public_strings)
    return redacted


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _iterate_strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _iterate_strings(element)
