"""The commands for working with other tools: `export-model`, `export-arms` and `evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import endosynth
from endosynth.cli.compare import split_items
from endosynth.cli.options import FactoryOption, JsonOption, OutputOption, SubgroupOption
from endosynth.cli.output import format_report_path, print_result

_PREPARED_DATA_HELP = "The output of `endosynth prepare`, or the `data` directory of a run."

_TaskOption = Annotated[
    str | None,
    Option(metavar="NAME", help="segmentation, classification, triplets or detection.", show_default="inferred"),
]


def export_model(
    run: Annotated[Path, Argument(metavar="RUN", help="The output directory of `run` or `compare`.")],
    out: OutputOption,
    task: _TaskOption = None,
    factory: FactoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export a trained model as ONNX and safetensors.

    Also writes its preprocessing and a model card. The weights count as patient data.
    """
    result = endosynth.export_model(run, out, task=task, factory=factory)
    print_result(result, as_json, f"Model card: {out / 'README.md'}")


def export_arms(
    data: Annotated[Path, Argument(metavar="DATA", help=_PREPARED_DATA_HELP)],
    synthetic: Annotated[Path, Option(metavar="IMAGES", help="Generated images with labels, masks or boxes.")],
    out: OutputOption,
    export_format: Annotated[str, Option("--format", metavar="NAME", help="Layout: nnunet or yolo.")] = "nnunet",
    task: _TaskOption = None,
    audit: Annotated[
        Path | None,
        Option(metavar="DIR", help="The output directory of `audit`. Only the images that passed it are exported."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Export each arm's training set for nnU-Net or YOLO.

    The output has real frames, so it is patient data. `evaluate` scores the predictions for its test frames.
    """
    result = endosynth.export_arms(data, synthetic, out, format=export_format, task=task, audit=audit)
    print_result(result, as_json, *(f"{arm}: {out / name}" for arm, name in result.directories.items()))


def evaluate(
    predictions: Annotated[
        list[Path],
        Argument(
            metavar="PREDICTIONS...",
            help="Directories named after arms, such as real_strong and real_plus_synthetic, or their parent. "
            "Each has a subdirectory per seed, with PNG masks, YOLO text files or predictions.csv.",
        ),
    ],
    real: Annotated[Path, Option(metavar="DATA", help=_PREPARED_DATA_HELP)],
    out: OutputOption,
    task: _TaskOption = None,
    margin: Annotated[float, Option(metavar="FRACTION", help="The smallest gain that matters.")] = 0.02,
    by: SubgroupOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score test predictions that were made elsewhere.

    Reports the same paired intervals and verdict as `compare`.
    """
    result = endosynth.evaluate(predictions, real, out, task=task, margin=margin, by=split_items(by))
    print_result(result, as_json, format_report_path(out))
