"""The commands that train and apply downstream models: `compare` and `predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import endosynth
from endosynth.cli.options import (
    BudgetOption,
    ConfigOption,
    DataArgument,
    FactoryOption,
    FpsOption,
    JsonOption,
    OutputOption,
    PlanSeedOption,
    SubgroupOption,
    TaskOption,
    TrackerOption,
)
from endosynth.cli.output import format_report_path, print_result


def compare(
    data: DataArgument,
    out: OutputOption,
    synthetic: Annotated[
        Path | None,
        Option(
            metavar="IMAGES",
            help="Generated images with labels or masks, from any tool. Without them, only real images are used.",
        ),
    ] = None,
    audit: Annotated[
        Path | None,
        Option(metavar="DIR", help="The output directory of `audit`. Only the images that passed it are used."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...",
            help="Architectures to train, such as dinov2-middle, dinov2, unet, fpn:resnet34, vit, rendezvous or any "
            "timm model name. MODULE:FUNCTION imports a function that returns your own torch.nn.Module.",
        ),
    ] = None,
    task: TaskOption = None,
    arms: Annotated[
        list[str] | None,
        Option(
            metavar="ARM,...",
            help="Training sets to compare, from real_none, real_classic, real_light, real_strong (required), "
            "real_half, real_plus_pseudo, real_plus_synthetic, real_plus_synthetic_plus_pseudo and synthetic_only.",
            show_default="as many as the budget allows",
        ),
    ] = None,
    seeds: Annotated[
        int | None,
        Option(metavar="N", help="Number of training runs per arm. A verdict needs at least 3.", show_default="5"),
    ] = None,
    hardest: Annotated[
        int | None,
        Option(
            metavar="PERCENT",
            help="Train on only this percentage of the generated images, favoring hard examples. Requires --audit.",
        ),
    ] = None,
    mixes: Annotated[
        list[str] | None,
        Option(
            metavar="PERCENT,...",
            help="Percentage of generated images in each batch. If several are given, the one with the best "
            "validation score is used.",
        ),
    ] = None,
    shares: Annotated[
        list[str] | None,
        Option(
            metavar="PERCENT,...",
            help="Also measure the gain with this many generated images, as percentages of the real training set, "
            "such as 10,25,50.",
        ),
    ] = None,
    real_sizes: Annotated[
        list[str] | None,
        Option(metavar="N,...", help="Also measure the gain with only this many real training images."),
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="K", help="Run K-fold cross-validation, keeping each patient or video in one fold.")
    ] = None,
    leave_one_center_out: Annotated[
        bool, Option("--centres", help="Run leave-one-center-out cross-validation: test on each center in turn.")
    ] = False,
    by: SubgroupOption = None,
    budget: BudgetOption = None,
    config: ConfigOption = None,
    seed: PlanSeedOption = None,
    tracker: TrackerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure whether generated images improve a model.

    Trains the same model on several training sets ("arms"), with and without the generated images, and tests each on
    real images. The default budget is 15 minutes. Repeat the command to resume.
    """
    result = endosynth.compare(
        data,
        synthetic,
        out,
        audit=audit,
        budget=budget,
        config=config,
        seed=seed,
        tracker=tracker,
        model=split_items(model),
        task=task,
        arms=split_items(arms),
        seeds=seeds,
        hardest=hardest,
        mixes=_parse_integers(mixes, "--mixes"),
        shares=_parse_integers(shares, "--shares"),
        real_sizes=_parse_integers(real_sizes, "--real-sizes"),
        folds=folds,
        centres=leave_one_center_out or None,  # an absent flag must not override study.toml
        by=split_items(by),
    )
    print_result(result, as_json, format_report_path(out))


def predict(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="The output directory of `compare`, `run` or `export-model`.")
    ],
    images: Annotated[Path, Argument(metavar="IMAGES", help="Images, videos or DICOM files.")],
    out: OutputOption,
    fps: FpsOption = 1.0,
    factory: FactoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Apply the best model of a comparison to new images."""
    result = endosynth.predict(model, images, out, fps=fps, factory=factory)
    print_result(result, as_json, f"Table: {out / 'predictions.csv'}")


def split_items(option_values: list[str] | None) -> list[str] | None:
    """Flatten the values of a repeatable, comma-separated option. Return None if there are none."""
    items = [item.strip() for value in option_values or () for item in value.split(",")]
    return [item for item in items if item] or None


def _parse_integers(option_values: list[str] | None, option_name: str) -> list[int] | None:
    items = split_items(option_values)
    if items is None:
        return None
    try:
        return [int(item.removesuffix("%")) for item in items]
    except ValueError:
        raise endosynth.InputError(f"{option_name} takes whole numbers, such as 10,25,50.") from None
