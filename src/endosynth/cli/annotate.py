"""The `annotate` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import endosynth
from endosynth.cli.options import DataArgument, JsonOption, OutputOption, SeedOption
from endosynth.cli.output import print_result


def annotate(
    data: DataArgument,
    out: OutputOption,
    prompts: Annotated[
        Path | None, Option(metavar="TABLE", help="CSV file of boxes or points with which to prompt SAM.")
    ] = None,
    segmenter: Annotated[
        Path | None,
        Option(metavar="MODEL", help="Predict masks with the segmenter in this `compare` or `run` output directory."),
    ] = None,
    like: Annotated[
        Path | None, Option(metavar="DATA", help="Predict masks with a segmenter trained on this dataset's masks.")
    ] = None,
    shapes: Annotated[
        str | None,
        Option(
            metavar="likeliest|all",
            help="Prompt SAM with detected circles and contours: the most likely one in each image, or all of them.",
        ),
    ] = None,
    refine: Annotated[bool, Option(help="Refine the segmenter's masks with SAM.")] = True,
    healthy: Annotated[
        list[str] | None,
        Option(metavar="LABEL", help="A class label that means no lesion; its images get empty masks. Repeatable."),
    ] = None,
    sam: Annotated[
        str | None,
        Option(metavar="NAME", help="Segment Anything (SAM) checkpoint: a Hugging Face model name or a directory."),
    ] = None,
    size: Annotated[
        int | None, Option(metavar="PIXELS", help="SAM's input size.", show_default="224, or 320 for point prompts")
    ] = None,
    synthetic: Annotated[bool, Option("--synthetic", help="Treat DATA as a directory of generated images.")] = False,
    split: Annotated[
        bool, Option(help="Split DATA into train, validation and test sets, unless it is already prepared.")
    ] = True,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Predict segmentation masks for images that have none."""
    optional_values = {"shapes": shapes, "healthy": healthy, "sam": sam, "size": size}
    provided_values: dict[str, Any] = {name: value for name, value in optional_values.items() if value is not None}
    result = endosynth.annotate(
        data,
        out,
        prompts=prompts,
        segmenter=segmenter,
        like=like,
        refine=refine,
        synthetic=synthetic,
        split=split,
        seed=seed,
        **provided_values,
    )
    print_result(result, as_json, f"Mask classes: {', '.join(result.mask_classes[1:])}", f"Images and masks: {out}")
