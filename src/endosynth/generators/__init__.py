"""Image generators: their base class, their registry and the built-in implementations.

The names that an external generator needs are exported here. Calling the package, `endosynth.generators()`, lists the
registered generators.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from endosynth.generators.base import Generator as Generator
    from endosynth.generators.registry import register_generator as register_generator
    from endosynth.generators.spec import Capabilities as Capabilities
    from endosynth.generators.spec import GeneratorSettings as GeneratorSettings
    from endosynth.generators.spec import GeneratorSpec as GeneratorSpec
    from endosynth.generators.spec import PretrainedWeights as PretrainedWeights

# Imported on first access, so that listing the generators does not load PyTorch.
_MODULE_BY_EXPORT = {
    "Capabilities": "spec",
    "Generator": "base",
    "GeneratorSettings": "spec",
    "GeneratorSpec": "spec",
    "PretrainedWeights": "spec",
    "register_generator": "registry",
}

__all__ = [*_MODULE_BY_EXPORT]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


class _CallablePackage(ModuleType):
    """Implements `endosynth.generators()`. Importing this package would overwrite a function of the same name."""

    def __call__(self) -> Any:
        """List the registered generators and their capabilities."""
        return import_module(f"{__name__}.listing").list_generators()


sys.modules[__name__].__class__ = _CallablePackage
