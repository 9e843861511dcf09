"""The command line: argument parsing and terminal output.

Commands import their implementation only when they are called, so that `endosynth --help` starts quickly.
"""

import sys
from typing import Annotated

import typer

import endosynth
from endosynth.cli import annotate, audit, compare, download, external, generate, prepare, readers, study
from endosynth.cli.device_option import add_device_option

_BAD_INPUT_EXIT_STATUS = 2

# `--help` lists the commands in this order, which is the order of a study's stages.
_COMMANDS = (
    study.demo,
    study.run,
    prepare.prepare,
    study.train,
    generate.generators,
    generate.generate,
    generate.sweep,
    annotate.annotate,
    audit.audit,
    compare.compare,
    compare.predict,
    external.export_model,
    external.export_arms,
    external.evaluate,
    audit.export,
    audit.verify,
    download.download,
)
_COMMANDS_WITH_DEVICE = set(_COMMANDS) - {
    generate.generators,
    audit.export,
    audit.verify,
    download.download,
    external.export_model,
    external.evaluate,
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"endosynth {endosynth.__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Generate synthetic endoscopy images, and measure whether they are realistic, private and useful."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_parse_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for command in _COMMANDS:
        app.command()(add_device_option(command) if command in _COMMANDS_WITH_DEVICE else command)
    app.add_typer(readers.app, name="readers")
    return app


def _get_out_of_memory_errors() -> tuple[type[BaseException], ...]:
    """Return the out-of-memory exception types, without importing PyTorch if the command has not."""
    torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return MemoryError, torch_error


def main() -> None:
    try:
        build_app()(prog_name="endosynth")
    except (endosynth.InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT_EXIT_STATUS)
    except _get_out_of_memory_errors():
        message = "Error: Out of memory. Free some memory, lower --batch, or lower `batch` or `size` in study.toml."
        print(message, file=sys.stderr)
        sys.exit(_BAD_INPUT_EXIT_STATUS)
