"""The base class of typed settings and results."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from endosynth.errors import InputError


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def validate_input(cls, values: Any, source: object) -> Self:
        """Validate user-supplied `values`.

        Raises:
            InputError: With one line per invalid key. The message starts with `source`, which is a file path or a
                description such as "The configuration".
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = [_format_validation_error(details) for details in error.errors()]
            raise InputError("\n  ".join([f"{source} is not valid:", *problems])) from None

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Convert stored `content` from format version 1. Subclasses whose keys have changed override this."""
        return content


def _format_validation_error(details: Mapping[str, Any]) -> str:
    if details["type"] == "extra_forbidden":
        cause = "Unknown key. Check its spelling and its section."
    else:
        cause = details["msg"].removeprefix("Value error, ")
    key = ".".join(map(str, details["loc"]))
    return f"{key}: {cause}" if key else cause


def deep_merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated recursively with `overrides`. An override of None keeps the base value."""
    result = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            result[key] = deep_merge(result.get(key, {}), value)
        elif value is not None:
            result[key] = value
    return result
