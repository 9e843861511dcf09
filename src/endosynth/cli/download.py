"""The `download` command."""

from typing import Annotated

from typer import Option

import endosynth
from endosynth.cli.options import ConfigOption, JsonOption
from endosynth.cli.output import print_result


def download(
    generator: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Also download the weights that this generator (NAME or NAME:paper) needs."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Also download the weights that this `compare` architecture or trained generator directory needs.",
        ),
    ] = None,
    encoder: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also download the weights of this `audit` feature extractor.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download pretrained weights for offline use."""
    result = endosynth.download(generator=generator or (), model=model or (), encoder=encoder or (), config=config)
    directories = " and ".join(map(str, result.folders))
    print_result(result, as_json, f"To work offline on another machine, copy {directories} to it.")
