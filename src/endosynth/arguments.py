"""Checking the arguments of public functions against their type annotations."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from endosynth.errors import InputError

_DESCRIPTIONS: dict[Any, str] = {
    str: "a string",
    Path: "a path",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    Sequence: "a list",
    Mapping: "a dictionary",
}


def check_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that an argument of the wrong type raises InputError.

    Only parameters annotated with the types in `_DESCRIPTIONS`, or unions of them, are checked. NumPy numbers are
    converted to Python's, and path-like objects, such as the result of a command, to paths.
    """

    @wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> R:
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(_convert_argument(element, parameter) for element in value)
            elif parameter.kind is not parameter.VAR_KEYWORD:
                bound.arguments[name] = _convert_argument(value, parameter)
        return function(*bound.args, **bound.kwargs)

    return call_checked


def _convert_argument(value: Any, parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    types = [get_origin(member) or member for member in members]
    if isinstance(value, os.PathLike) and (Path in types or str in types):
        return Path(value) if Path in types else os.fspath(value)
    if not all(expected in _DESCRIPTIONS for expected in types):
        return value
    if hasattr(value, "__array__") and hasattr(value, "tolist"):  # a NumPy or PyTorch scalar or vector
        value = value.tolist() if value.ndim <= 1 else value
    if any(_has_type(value, expected) for expected in types):
        return value
    expected_types = " or ".join(_DESCRIPTIONS[expected] for expected in types)
    raise InputError(f"The argument `{parameter.name}` must be {expected_types}, not {type(value).__name__}.")


def _has_type(value: Any, expected: Any) -> bool:
    if expected in (int, float):
        return isinstance(value, Integral if expected is int else Real) and not isinstance(value, bool)
    if expected is Sequence:  # a set or a dictionary view works too
        return isinstance(value, Collection) and not isinstance(value, Mapping)
    return isinstance(value, expected)
