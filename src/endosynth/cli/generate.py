"""The commands that list generators and sample from them: `generators`, `generate` and `sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import endosynth
from endosynth.cli.options import JsonOption, OutputOption, SeedOption
from endosynth.cli.output import print_result
from endosynth.generators.starters import STARTERS

_MODEL_HELP = f"The output directory of `train` or `run`, or a bundled model: {', '.join(STARTERS)}."

# MODEL is a string, because `Path` would normalize the directory `./starter` to the keyword `starter`.
ModelArgument = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
OptionalModelArgument = Annotated[str | None, Argument(metavar="MODEL", help=_MODEL_HELP, show_default="starter")]
PromptsOption = Annotated[
    Path | None, Option(metavar="FILE", help="Text file with one prompt per line. The prompts are used in rotation.")
]


def generators(as_json: JsonOption = False) -> None:
    """List the generators with their inputs and outputs."""
    from endosynth.generators.listing import list_generators

    print_result(list_generators(), as_json)


def generate(
    count: Annotated[int, Option("-n", metavar="N", help="Number of images to generate.")],
    out: OutputOption,
    model: OptionalModelArgument = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="Text prompt, for a model that was trained with prompts.")
    ] = None,
    prompts: PromptsOption = None,
    label: Annotated[str | None, Option(metavar="NAME", help="Generate only images of this class.")] = None,
    mask: Annotated[
        Path | None,
        Option(metavar="PNG", help="Segmentation mask to condition on, or a directory of masks to use in rotation."),
    ] = None,
    mix: Annotated[
        str,
        Option(
            metavar="RATIOS",
            help="Class proportions: `balanced`, `real` (as in the training data), or ratios like polyp=3,healthy=1.",
        ),
    ] = "balanced",
    lesion_area: Annotated[
        str | None,
        Option(metavar="MIN,MAX", help="Area of each mask, as fractions of the field of view, such as 0.005,0.02."),
    ] = None,
    size: Annotated[
        int | None, Option(metavar="PIXELS", help="Resize every image to fit this square, and pad it with black.")
    ] = None,
    guidance: Annotated[
        float | None,
        Option(metavar="X", help="Guidance scale. Higher values follow the class or prompt more closely."),
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Number of sampling steps.")] = None,
    edit: Annotated[
        Path | None,
        Option(metavar="DATA", help="Inpaint new lesions into the training images of this prepared dataset."),
    ] = None,
    data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The model's training dataset, if it has moved. Only generators that transform real images need it.",
        ),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Batch size. It affects memory and speed, not the images.",
            show_default="set by the device",
        ),
    ] = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Generate images with their labels, masks and boxes.

    Repeat the command to resume.
    """
    result = endosynth.generate(
        model,
        count,
        out,
        prompt=prompt,
        prompts=prompts,
        label=label,
        mask=mask,
        mix=mix,
        lesion_area=lesion_area,
        size=size,
        guidance=guidance,
        steps=steps,
        edit=edit,
        data=data,
        batch=batch,
        seed=seed,
    )
    print_result(result, as_json, f"Images: {out / 'images'}")


def sweep(
    model: ModelArgument,
    real: Annotated[
        Path,
        Option(
            metavar="DATA", help="The dataset that the model was trained on. Its validation split is the reference."
        ),
    ],
    out: OutputOption,
    count: Annotated[int, Option("-n", metavar="N", help="Number of images per guidance scale.")] = 100,
    guidance: Annotated[
        list[float] | None,
        Option(metavar="X", help="A guidance scale to try. Repeatable.", show_default="1, 3, 5, 7, 10"),
    ] = None,
    prompts: PromptsOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Score a generator at several guidance scales.

    Generates images from the same noise at each scale, and writes their realism scores and an image grid.
    """
    from endosynth.study.sweep import DEFAULT_GUIDANCE_SCALES, IMAGE_GRID_FILE

    scales = guidance or DEFAULT_GUIDANCE_SCALES
    result = endosynth.sweep(model, real, out, n=count, guidance=scales, prompts=prompts, seed=seed)
    print_result(result, as_json, f"Image grid: {out / IMAGE_GRID_FILE}")
