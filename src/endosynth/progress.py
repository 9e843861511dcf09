"""Progress bars and log messages, displayed on standard error or in a notebook cell.

Modules write messages with `logging.getLogger(__name__)`. A handler on the "endosynth" logger forwards them to the
active `Listener`. They do not propagate to the root logger, because they may name patients. To record them, add a
handler to the "endosynth" logger.
"""

__lazy_modules__ = ["rich.console", "rich.progress", "rich.table", "rich.text"]

import logging
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

logger = logging.getLogger(__name__)

_REFRESHES_PER_SECOND = 2


class Listener:
    """Receives messages and progress updates. This base class discards them."""

    def show_message(self, message: str) -> None:
        """Handle one log message."""

    def track[T](self, items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
        """Yield `items`, reporting each as one unit of progress."""
        return iter(items)

    def display(self) -> AbstractContextManager[object]:
        """Return a context manager that is entered for as long as this listener is active."""
        return nullcontext()


class Terminal(Listener):
    """Prints messages to standard error, with progress bars if it is a terminal. Only rank 0 prints."""

    def __init__(self) -> None:
        is_main_process = os.environ.get("RANK", "0") == "0"
        console = Console(stderr=True, force_jupyter=False, quiet=not is_main_process)
        self.progress_bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=_REFRESHES_PER_SECOND,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )

    def show_message(self, message: str) -> None:
        self.progress_bars.console.out(message, highlight=False)

    def track[T](self, items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
        task_id = self.progress_bars.add_task(description, total=len(items) if isinstance(items, Sized) else total)
        try:
            for item in items:
                yield item
                self.progress_bars.advance(task_id)
        finally:
            self.progress_bars.remove_task(task_id)

    def display(self) -> AbstractContextManager[object]:
        return self.progress_bars


class Notebook(Terminal):
    """Updates one cell output, without the ipywidgets dependency of Rich's live display.

    The output is cleared at the end, because messages may name patients and notebooks are often shared.
    """

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        super().__init__()
        warnings.filterwarnings("ignore", "IProgress not found")  # raised by tqdm bars, which are not displayed
        self.output = DisplayHandle()
        self.messages: list[str] = []
        self.last_refresh_time = 0.0

    def show_message(self, message: str) -> None:
        self.messages.append(message)
        self._refresh_output()

    def track[T](self, items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
        for item in super().track(items, description, total):
            if time.monotonic() > self.last_refresh_time + 1 / _REFRESHES_PER_SECOND:
                self._refresh_output()
            yield item

    @contextmanager
    def display(self) -> Iterator[None]:
        self.output.display({"text/plain": ""}, raw=True)
        try:
            yield
        finally:
            self.output.update({"text/plain": ""}, raw=True)

    def _refresh_output(self) -> None:
        grid = Table.grid()
        grid.add_row(Text("\n".join(self.messages)))
        grid.add_row(self.progress_bars.get_renderable())
        self.output.update(grid)
        self.last_refresh_time = time.monotonic()


_active_listener: ContextVar[Listener] = ContextVar("active_listener")


class _ListenerHandler(logging.Handler):
    """Forwards log records to the active listener."""

    def emit(self, record: logging.LogRecord) -> None:
        _active_listener.get(Listener()).show_message(record.getMessage())


def configure_logging() -> None:
    """Route the package's log records to the active listener. Called once, by `import endosynth`."""
    package_logger = logging.getLogger("endosynth")
    package_logger.addHandler(_ListenerHandler(logging.INFO))
    package_logger.propagate = False
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send all messages and progress updates within the block to `listener`."""
    token = _active_listener.set(listener)
    try:
        with listener.display():
            yield
    finally:
        _active_listener.reset(token)


@contextmanager
def default_listener() -> Iterator[None]:
    """Activate a `Notebook` listener in Jupyter and a `Terminal` elsewhere, unless a listener is already active."""
    if _active_listener.get(None) is not None:
        yield
        return
    with listening(Notebook() if Console().is_jupyter else Terminal()):
        try:
            yield
        except KeyboardInterrupt:
            logger.warning("Interrupted. Run the same command again to resume.")
            raise


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` while advancing a progress bar. Pass `total` if `items` has no length."""
    return _active_listener.get(Listener()).track(items, description, total)


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 file" or "1,200 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
