"""Logging of losses and validation scores to one of accelerate's experiment trackers."""

__lazy_modules__ = ["accelerate.tracking"]

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from endosynth.errors import InputError

LOGS_DIRECTORY = "logs"
_PROJECT_NAME = "endosynth"


class _Session:
    """Starts its tracker on first use, when the command has locked the output directory."""

    def __init__(self, name: str, output_directory: Path) -> None:
        self._name = name
        self._output_directory = output_directory.resolve()
        self._tracker: Any = None
        self._call_count = 0

    def log_values(self, checkpoint: Path, step: int, values: Mapping[str, float]) -> None:
        if not checkpoint.resolve().is_relative_to(self._output_directory):
            return
        relative_path = checkpoint.resolve().relative_to(self._output_directory).with_suffix("")
        parts = [part for part in relative_path.parts if part not in ("cache", "checkpoints")]
        prefix = "/".join(parts).removesuffix("-checkpoint")
        if self._name != "tensorboard":  # other trackers drop values unless the step increases over the whole command
            values = {**values, "step": step}
            step = self._call_count
        self._call_count += 1
        self._get_tracker().log({f"{prefix}/{name}": value for name, value in values.items()}, step=step)

    def finish(self) -> None:
        if self._tracker is not None:
            self._tracker.finish()

    def _get_tracker(self) -> Any:
        if self._tracker is None:
            tracker_class = LOGGER_TYPE_TO_CLASS[self._name]
            directories = [str(self._output_directory / LOGS_DIRECTORY)]
            self._tracker = tracker_class(
                _PROJECT_NAME, *(directories if tracker_class.requires_logging_directory else [])
            )
            self._tracker.start()
        return self._tracker


_session: _Session | None = None


@contextmanager
def use_tracker(name: str | None, output_directory: Path) -> Iterator[None]:
    """Log all training with checkpoints in `output_directory` to the tracker `name`. None changes nothing."""
    global _session
    if name is None:
        yield
        return
    if name not in LOGGER_TYPE_TO_CLASS:
        raise InputError(f"There is no tracker {name!r}. Set --tracker to one of: {', '.join(LOGGER_TYPE_TO_CLASS)}.")
    if name not in map(str, get_available_trackers()):
        raise InputError(f"--tracker {name} needs the package {name}. Install it.")
    previous_session = _session
    _session = session = _Session(name, output_directory)
    try:
        yield
    finally:
        _session = previous_session
        session.finish()


def log_values(checkpoint: Path | None, step: int, values: Mapping[str, float]) -> None:
    """Log `values` if a tracker is in use. The path of `checkpoint` in the output directory names the training run."""
    if _session and checkpoint:
        _session.log_values(checkpoint, step, values)
