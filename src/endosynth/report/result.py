"""The base class of command results, their display in notebooks, and the `@command` decorator.

A notebook file stores its outputs and is often shared. A result therefore displays only what the shareable
`report.html` may contain, unless the user calls `private()`.
"""

__lazy_modules__ = ["endosynth.report.rendering"]

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from endosynth.arguments import check_arguments
from endosynth.device_selection import use_device
from endosynth.errors import InputError
from endosynth.progress import default_listener
from endosynth.report.rendering import render_notebook_fragment, render_template
from endosynth.schema import FrozenModel

if TYPE_CHECKING:
    from endosynth.report.thumbnails import Gallery

REPORT_PAGE = "report.html"
PRIVATE_PAGE = "private.html"

type Table = list[dict[str, str]]  # each row maps column headings to cell texts


@dataclass(frozen=True, repr=False)
class PrivateView:
    """An HTML page that a notebook displays in a sandboxed iframe."""

    page: str

    def _repr_html_(self) -> str:
        return render_template("notebook_private.html", page=self.page)


class Result(FrozenModel):
    """The return value of a command.

    `str(result)` is a summary without paths, class names or any other text that could identify a patient.
    """

    _output_directory: Path | None = None

    def __eq__(self, other: object) -> bool:
        """Compare the fields only, not the output directories."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __fspath__(self) -> str:
        """Return the output directory, so that a result can be passed wherever that path is accepted."""
        if self._output_directory is None:
            raise InputError(f"This {type(self).__name__} has no output directory. Pass a path instead.")
        return str(self._output_directory)

    def set_output_directory(self, directory: Path) -> Self:
        """Record the directory from which the notebook display reads pages and images."""
        self._output_directory = directory.resolve()
        return self

    def private(self) -> PrivateView:
        """Display `private.html`, or the images that may contain real pixels. The notebook is then patient data."""
        directory = self._get_existing_directory()
        if directory and (directory / PRIVATE_PAGE).exists():
            return PrivateView((directory / PRIVATE_PAGE).read_text("utf-8"))
        thumbnails = self._get_thumbnails(directory) if directory else []
        return PrivateView(render_template("summary_private.html", thumbnails=thumbnails))

    def _get_existing_directory(self) -> Path | None:
        """Return the output directory, or None if it was never set or no longer exists."""
        if self._output_directory and self._output_directory.is_dir():
            return self._output_directory
        return None

    def _get_thumbnails(self, directory: Path) -> "Gallery":
        """Return previews of the images in the output directory. Subclasses override this."""
        return []

    def _can_show_thumbnails(self, directory: Path) -> bool:
        """Return whether the thumbnails are free of patient data, so that they display without `private()`."""
        return False

    def _render_page(self) -> str:
        """Return the HTML page that a notebook displays. Results that have a report override this."""
        return self._render_summary(str(self))

    def _render_summary(self, text: str, table: Table | None = None, figure: str | None = None) -> str:
        """Return a page with `text`, an optional table and chart (a data URI), and the shareable thumbnails."""
        directory = self._get_existing_directory()
        thumbnails = self._get_thumbnails(directory) if directory else []
        can_show = directory is not None and self._can_show_thumbnails(directory)
        return render_template(
            "summary.html",
            text=text,
            table=table,
            figure=figure,
            thumbnails=thumbnails if can_show else [],
            has_hidden_thumbnails=bool(thumbnails) and not can_show,
        )

    def _repr_html_(self) -> str:
        return render_notebook_fragment(self._render_page())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Print the summary. IPython stores this text next to the HTML, and by default would list every field."""
        printer.text(str(self))


def command[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function: check its arguments, select `device`, show progress, record `out` in its result."""

    @check_arguments
    @wraps(function)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> R:
        with default_listener(), use_device(cast(str | None, kwargs.get("device"))):
            result = function(*args, **kwargs)
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        output_directory = bound.arguments.get("out")
        if isinstance(result, Result) and output_directory:
            result.set_output_directory(Path(output_directory))
        return result

    return run_command
