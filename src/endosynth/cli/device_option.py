"""The `--device` option, which every command that runs a network has."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option

from endosynth.device_selection import use_device

_DeviceOption = Annotated[
    str | None,
    Option(metavar="NAME", help="Compute on cpu, cuda, cuda:N or mps.", show_default="cuda if available, else cpu"),
]


def add_device_option(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with an additional parameter, `device`, that selects the device while it runs."""

    @wraps(command)
    def run_on_device(*args: Any, device: str | None = None, **kwargs: Any) -> None:
        with use_device(device):
            command(*args, **kwargs)

    signature = inspect.signature(command)
    parameter = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_DeviceOption)
    run_on_device.__signature__ = signature.replace(parameters=[*signature.parameters.values(), parameter])  # type: ignore[attr-defined]
    run_on_device.__annotations__ = {**command.__annotations__, "device": _DeviceOption}
    return run_on_device
