"""Printing a command's result on standard output."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from endosynth.report.result import Result


def print_result(result: "Result", as_json: bool, *extra_lines: str) -> None:
    """Print `result` from the main process.

    `extra_lines` follow the text summary and are omitted from JSON output. Unlike `str(result)`, they may contain
    paths and class names.
    """
    from endosynth.training.distributed import get_rank

    if get_rank() != 0:
        return
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        print(result, *extra_lines, sep="\n")


def format_report_path(output_directory: Path) -> str:
    return f"Report: {output_directory / 'report.html'}"
