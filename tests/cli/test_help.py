import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.main import get_command
from typer.testing import CliRunner

from endosynth.cli import build_app, main


@pytest.mark.slow
def test_help_imports_only_typer():
    command = [sys.executable, "-X", "importtime", "-m", "endosynth", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_packages = {line.split()[-1].partition(".")[0] for line in process.stderr.splitlines()}
    assert "download" in process.stdout
    assert "typer" in imported_packages
    assert not imported_packages & {"torch", "numpy", "pandas", "pydantic", "filelock", "rich", "huggingface_hub"}


@pytest.mark.parametrize(("arguments", "command"), [(["-h"], "readers"), (["readers", "-h"], "analyze")])
def test_help_does_not_truncate_command_summaries(arguments, command):
    listing = CliRunner().invoke(build_app(), arguments).stdout.partition("Commands:")[2]
    assert command in listing
    assert "..." not in listing


def test_help_describes_every_parameter():
    commands = get_command(build_app()).commands
    for command in [*commands.values(), *commands["readers"].commands.values()]:
        assert not [parameter.name for parameter in command.params if not parameter.help], command.name


def test_version_matches_citation():
    cited_version = yaml.safe_load((Path(__file__).parents[2] / "CITATION.cff").read_text())["version"]
    assert CliRunner().invoke(build_app(), ["--version"]).stdout == f"endosynth {cited_version}\n"


def test_main_reports_out_of_memory(monkeypatch, capsys):
    def raise_memory_error(**_):
        raise MemoryError

    monkeypatch.setattr("endosynth.cli.build_app", lambda: raise_memory_error)
    with pytest.raises(SystemExit):
        main()
    assert "lower --batch" in capsys.readouterr().err
