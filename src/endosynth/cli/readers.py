"""The `readers` commands: `create`, `serve` and `analyze`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

import endosynth
from endosynth.cli.options import JsonOption, OutputOption, SeedOption
from endosynth.cli.output import print_result
from endosynth.errors import InputError

app = Typer(
    help="Run a blinded reader study in the browser.\n\nClinicians are asked to tell real images from generated ones.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def create(
    data: Annotated[
        Path,
        Argument(metavar="RUN_OR_DATA", help="The output directory of `run`, or real images in any supported layout."),
    ],
    out: OutputOption,
    synthetic: Annotated[
        list[Path] | None, Option(metavar="IMAGES", help="Generated images. Repeat the option for each generator.")
    ] = None,
    design: Annotated[
        Literal["binary", "three-way", "grid"],
        Option(
            help="binary: classify each image as real or synthetic. three-way: classify it as real, pseudosynthetic "
            "(an augmented real image) or synthetic. grid: select the real images among nine."
        ),
    ] = "binary",
    per_class: Annotated[
        int | None,
        Option(metavar="N", help="Number of images of each kind (real, synthetic).", show_default="up to 50"),
    ] = None,
    confidence: Annotated[bool, Option("--confidence", help="Ask readers to rate their confidence.")] = False,
    rating: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An attribute for readers to rate, such as texture. Repeatable."),
    ] = None,
    notes: Annotated[bool, Option("--notes", help="Ask readers to explain each answer in free text.")] = False,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Hide the images of each screen after this many seconds.")
    ] = None,
    attention_check: Annotated[
        bool | None,
        Option(
            help="Add control images that state the answer to give, to detect inattentive readers.",
            show_default="only in the grid design",
        ),
    ] = None,
    consent: Annotated[
        Path | None, Option(metavar="FILE", help="UTF-8 text file that replaces the default consent text.")
    ] = None,
    site_column: Annotated[
        str | None, Option(metavar="NAME", help="The metadata column that holds the anatomical site.")
    ] = None,
    use_test: Annotated[bool, Option("--use-test", help="Also sample real images from the test split.")] = False,
    unseen: Annotated[
        bool,
        Option(
            "--unseen",
            help="For generators with no record of their training data: confirm that none was trained on the "
            "real images.",
        ),
    ] = False,
    precision: Annotated[
        float,
        Option(metavar="X", help="Target half-width of the accuracy's 95% CI, used to estimate the number of readers."),
    ] = 0.05,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Sample and blind the images of a reader study."""
    result = endosynth.readers.create(
        data,
        out,
        synthetic=synthetic or (),
        design=design,
        per_class=per_class,
        confidence=confidence,
        ratings=rating or (),
        notes=notes,
        time_limit=time_limit,
        attention_check=attention_check,
        consent=_read_consent_text(consent),
        site_column=site_column,
        use_test=use_test,
        unseen=unseen,
        precision=precision,
        seed=seed,
    )
    print_result(result, as_json, f"Next: endosynth readers serve {shlex.quote(str(out))}")


@app.command()
def serve(
    study: Annotated[Path, Argument(metavar="STUDY", help="The output directory of `readers create`.")],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Address to listen on. The default is reachable only from this machine.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="Port to listen on; 0 for any free port.")] = 8000,
) -> None:
    """Start the web server of a reader study.

    Prints the invitation link for readers and the link to the organizer's page.
    """
    endosynth.readers.serve(study, host=host, port=port)


@app.command()
def analyze(
    source: Annotated[
        Path,
        Argument(
            metavar="STUDY_OR_CSV",
            help="The output directory of `readers create`, or a CSV file with the columns reader, image, truth and "
            "answer.",
        ),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Output directory.", show_default="STUDY/results; none for a CSV file")
    ] = None,
    margin: Annotated[
        float,
        Option(metavar="X", help="Equivalence margin: accuracy within X of 0.5 counts as indistinguishable."),
    ] = 0.1,
    include_unfinished: Annotated[
        bool, Option("--include-unfinished", help="Include the answers of readers who have not finished.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Test whether readers can identify generated images."""
    result = endosynth.readers.analyze(source, out, margin=margin, include_unfinished=include_unfinished)
    wrote_report = out is not None or source.is_dir()
    lines = [] if wrote_report else ["For all the tables, add --out DIR or --json."]
    print_result(result, as_json, *lines)


def _read_consent_text(path: Path | None) -> str:
    from endosynth.readers.design import DEFAULT_CONSENT

    if path is None:
        return DEFAULT_CONSENT
    try:
        return path.read_text("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as plain text in UTF-8.") from None
