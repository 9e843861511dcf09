"""The commands that plan and train: `demo`, `run` and `train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import endosynth
from endosynth.cli.options import (
    BudgetOption,
    ClassMapOption,
    ConfigOption,
    CropOption,
    DataArgument,
    GroupColumnOption,
    GroupPatternOption,
    JsonOption,
    LayoutOption,
    OutputOption,
    PlanSeedOption,
    TaskOption,
    TrackerOption,
    UnlabelledOption,
)
from endosynth.cli.output import format_report_path, print_result

_GENERATOR_HELP = "A generator listed by `endosynth generators`. NAME:paper uses the settings of its paper."
_GENERATORS_HELP = f"{_GENERATOR_HELP} To rank several generators, separate their names with commas."

StartFromOption = Annotated[
    str | None,
    Option(
        "--from",
        metavar="MODEL",
        help="Fine-tune this model: the output directory of `train` or `run`, or `starter` for the bundled model.",
    ),
]


RunStartFromOption = Annotated[
    str | None,
    Option(
        "--from",
        metavar="MODEL",
        help="Fine-tune this model: the output directory of `train` or `run`, or a bundled one such as `starter`. "
        "`auto` uses a bundled model if one fits the data, and `scratch` never does.",
        show_default="auto",
    ),
]


def demo(out: OutputOption = Path("runs/demo"), seed: PlanSeedOption = None, as_json: JsonOption = False) -> None:
    """Run a small study on simulated colonoscopy images.

    It needs no data and takes about three minutes on two CPU cores.
    """
    result = endosynth.demo(out, seed=seed)
    print_result(result, as_json, format_report_path(out))


def run(
    data: DataArgument,
    out: OutputOption,
    budget: BudgetOption = None,
    generator: Annotated[
        list[str] | None, Option(metavar="NAME", help=_GENERATORS_HELP, show_default="cascade")
    ] = None,
    task: TaskOption = None,
    test: Annotated[Path | None, Option(metavar="DATA", help="A separate dataset to use as the test split.")] = None,
    unlabelled: UnlabelledOption = None,
    layout: LayoutOption = None,
    group_column: GroupColumnOption = None,
    group_pattern: GroupPatternOption = None,
    class_map: ClassMapOption = None,
    crop: CropOption = None,
    start_from: RunStartFromOption = None,
    config: ConfigOption = None,
    seed: PlanSeedOption = None,
    tracker: TrackerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a complete study on your data.

    Runs `prepare`, `train`, `generate`, `audit` and `compare`, and writes report.html. The default budget is
    45 minutes. Repeat the command to resume.
    """
    result = endosynth.run(
        data,
        out,
        budget=budget,
        generator=generator,
        task=task,
        test=test,
        unlabelled=unlabelled,
        layout=layout,
        group_column=group_column,
        group_pattern=group_pattern,
        class_map=class_map,
        crop=crop,
        start_from=start_from,
        config=config,
        seed=seed,
        tracker=tracker,
    )
    print_result(result, as_json, format_report_path(out))


def train(
    data: DataArgument,
    out: OutputOption,
    generator: Annotated[str | None, Option(metavar="NAME", help=_GENERATOR_HELP, show_default="cascade")] = None,
    budget: BudgetOption = None,
    start_from: StartFromOption = None,
    credit: Annotated[
        str | None,
        Option(metavar="TEXT", help="Attribution for the training data, shown in dataset cards and reports."),
    ] = None,
    terms: Annotated[
        str | None, Option(metavar="TEXT", help="Terms of use of the training data, shown with the attribution.")
    ] = None,
    config: ConfigOption = None,
    seed: PlanSeedOption = None,
    tracker: TrackerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a generator on the training split.

    The default budget is 15 minutes. Repeat the command to resume.
    """
    result = endosynth.train(
        data,
        out,
        generator=generator,
        budget=budget,
        start_from=start_from,
        credit=credit,
        terms=terms,
        config=config,
        seed=seed,
        tracker=tracker,
    )
    print_result(result, as_json, f"Model: {out}")
