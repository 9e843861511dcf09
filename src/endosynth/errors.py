"""The exception that is shown to users without a traceback."""


class InputError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython displays instead of the traceback."""
        return [f"InputError: {self}"]
