"""The commands that check images before they are used or shared: `audit`, `export` and `verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import endosynth
from endosynth.cli.options import JsonOption, OutputOption, SeedOption
from endosynth.cli.output import format_report_path, print_result


def audit(
    images: Annotated[Path, Argument(metavar="IMAGES", help="Generated images, from endosynth or any other tool.")],
    real: Annotated[Path, Option(metavar="DATA", help="The real dataset on which their generator was trained.")],
    out: OutputOption,
    encoder: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=WEIGHTS]",
            help="Feature extractor with which to score realism in addition to DINOv2: inception (FID), "
            "clean-inception (clean-FID), clip or timm/MODEL. Repeatable.",
        ),
    ] = None,
    scored: Annotated[
        int,
        Option(
            metavar="N",
            help="Maximum number of generated images, and of real images per split, used for the realism scores.",
        ),
    ] = 2000,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="Directory in which to cache image features for later audits.")
    ] = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Check images for realism, copies and wrong labels.

    A copy is a generated image that reproduces a real one, and so could expose a patient.
    """
    result = endosynth.audit(images, real, out, encoders=encoder or (), scored=scored, cache=cache, seed=seed)
    print_result(result, as_json, format_report_path(out))


def export(
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="The output directory of `run`, or generated images from any tool.")
    ],
    out: OutputOption,
    export_format: Annotated[
        str, Option("--format", metavar="NAME", help="Dataset format: imagefolder, coco, yolo or nnunet.")
    ] = "imagefolder",
    real: Annotated[
        Path | None, Option(metavar="DATA", help="Audit the images against this real dataset before exporting them.")
    ] = None,
    audit_directory: Annotated[
        Path | None,
        Option(
            "--audit",
            metavar="DIR",
            help="The output directory of `audit` for these images. By default, one next to IMAGES is used.",
        ),
    ] = None,
    include: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN",
            help="Also export `edited` or `pseudosynthetic` images, which contain real pixels. Repeatable.",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A metadata column to export. Repeatable.", show_default="label, text"),
    ] = None,
    approve: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help="A class name, prompt or word that identifies no patient. Text that is neither approved nor made of "
            "known clinical terms is replaced with a number. Repeatable.",
        ),
    ] = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Write an audited, watermarked dataset for sharing."""
    result = endosynth.export(
        images,
        out,
        format=export_format,
        real=real,
        audit=audit_directory,
        include=include or (),
        columns=column,
        approve=approve or (),
        seed=seed,
    )
    print_result(result, as_json, f"Directory to share: {out}")


def verify(
    images: Annotated[list[Path], Argument(metavar="IMAGE", help="Image files, or directories of image files.")],
    as_json: JsonOption = False,
) -> None:
    """Check whether images are marked as generated.

    Reads the invisible watermark and the metadata that `export` writes.
    """
    result = endosynth.verify(images)
    descriptions = {image.path: image.format_status() for image in result.images}
    lines = []
    if len(set(descriptions.values())) > 1:
        lines = [f"{path}: {description}" for path, description in descriptions.items()]
    print_result(result, as_json, *lines)
