"""The `prepare` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import endosynth
from endosynth.cli.options import (
    ClassMapOption,
    CropOption,
    FpsOption,
    GroupColumnOption,
    GroupPatternOption,
    JsonOption,
    LayoutOption,
    OutputOption,
    SeedOption,
    UnlabelledOption,
)
from endosynth.cli.output import format_report_path, print_result

_MAX_LISTED_CLASSES = 12


def prepare(
    data: Annotated[
        list[Path],
        Argument(
            metavar="DATA",
            help="Directories, zip files, metadata tables or videos. Each one is treated as a separate center.",
        ),
    ],
    out: OutputOption,
    test: Annotated[Path | None, Option(metavar="DATA", help="A separate dataset to use as the test split.")] = None,
    unlabelled: UnlabelledOption = None,
    folds: Annotated[
        int | None,
        Option(metavar="K", help="Split into K folds. If the dataset defines K folds already, those are used."),
    ] = None,
    fold: Annotated[
        int | None, Option(metavar="I", help="The fold (1 to K) to use as the test split.", show_default="1")
    ] = None,
    hold_out: Annotated[str | None, Option(metavar="CENTER", help="The center to use as the test split.")] = None,
    split: Annotated[
        bool, Option(help="Split into train, validation and test sets. With --no-split, all images are for training.")
    ] = True,
    patient_directories: Annotated[
        bool, Option("--patient-folders", help="Treat each directory that directly contains images as one patient.")
    ] = False,
    layout: LayoutOption = None,
    group_column: GroupColumnOption = None,
    group_pattern: GroupPatternOption = None,
    class_map: ClassMapOption = None,
    crop: CropOption = None,
    clean: Annotated[
        bool, Option(help="Crop to the endoscope's field of view, and remove burned-in text and scope-position insets.")
    ] = True,
    filter: Annotated[bool, Option(help="Exclude low-quality images from the training split.")] = True,
    quality_examples: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Train the quality filter on the example images in this directory's `good` and `bad` subdirectories.",
        ),
    ] = None,
    size: Annotated[
        int | None, Option(metavar="PIXELS", help="Maximum width and height of a stored image.", show_default="512")
    ] = None,
    fps: FpsOption = 1.0,
    cutouts: Annotated[
        bool, Option("--cutouts", help="Add copies of the training images that are black outside one mask class.")
    ] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="List and skip unusable files instead of stopping.")] = False,
    max_unpacked_gb: Annotated[float, Option(metavar="GB", help="Maximum uncompressed size of a zip file.")] = 20.0,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Clean real images and split them by patient."""
    result = endosynth.prepare(
        data,
        out,
        seed=seed,
        test=test,
        unlabelled=unlabelled,
        quality_examples=quality_examples,
        folds=folds,
        fold=fold,
        hold_out=hold_out,
        split=split,
        patient_folders=patient_directories,
        clean=clean,
        filter=filter,
        size=size,
        fps=fps,
        cutouts=cutouts,
        skip_bad=skip_bad,
        max_unpacked_gb=max_unpacked_gb,
        layout=layout,
        group_column=group_column,
        group_pattern=group_pattern,
        class_map=class_map,
        crop=crop,
    )
    lines = [_format_classes(result.classes)] if result.classes else []
    print_result(result, as_json, *lines, format_report_path(out))


def _format_classes(classes: Sequence[str]) -> str:
    text = f"Classes: {'; '.join(classes[:_MAX_LISTED_CLASSES])}"
    if len(classes) > _MAX_LISTED_CLASSES:
        text += f" and {len(classes) - _MAX_LISTED_CLASSES} more"
    return text
