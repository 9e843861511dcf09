"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_SEED_HELP = "Random seed."

DataArgument = Annotated[
    Path,
    Argument(metavar="DATA", help="Real images in any supported layout, or the output of `endosynth prepare`."),
]
OutputOption = Annotated[
    Path,
    Option(
        "--out",
        metavar="DIR",
        help="Output directory. It must be new or empty, unless you are repeating the command to resume it.",
    ),
]
SeedOption = Annotated[int, Option("--seed", metavar="N", min=0, help=_SEED_HELP)]
PlanSeedOption = Annotated[
    int | None, Option("--seed", metavar="N", min=0, help=_SEED_HELP, show_default="the seed in study.toml, or 0")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else, on standard output.")]
BudgetOption = Annotated[
    str | None,
    Option(metavar="TIME", help="Time budget, such as 90s, 45m or 2h. Step and image counts are chosen to fit it."),
]
ConfigOption = Annotated[
    Path | None,
    Option(metavar="study.toml", help="TOML file of settings: a complete plan, or only the keys to override."),
]
LayoutOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="How to read the data: class-directories, patient-directories, center-directories, images, or a format "
        "such as coco, yolo or voc.",
        show_default="detected",
    ),
]
GroupColumnOption = Annotated[
    str | None,
    Option(metavar="NAME", help="The table column that identifies the patient, or `none`.", show_default="detected"),
]
GroupPatternOption = Annotated[
    str | None,
    Option(
        metavar="REGEX",
        help="A regular expression that captures the patient or video ID in each file's path, or `none`.",
        show_default="detected",
    ),
]
ClassMapOption = Annotated[
    str | None,
    Option(metavar="OLD=NEW,...", help="Rename or merge classes. To remove one, map it to `background` or `ignore`."),
]
CropOption = Annotated[
    str | None, Option(metavar="L,T,R,B", help="The region to keep: its left, top, right and bottom edges in pixels.")
]
UnlabelledOption = Annotated[
    list[Path] | None,
    Option(metavar="PATH", help="Frames or videos without annotations, to train on too. Repeatable."),
]
FpsOption = Annotated[float, Option(metavar="N", help="Number of frames to extract per second of video.")]
TaskOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="segmentation, detection, classification or triplets (instrument, verb, target). By default it is "
        "inferred.",
    ),
]
FactoryOption = Annotated[
    str | None,
    Option(metavar="MODULE:FUNCTION", help="The --model that was given to `compare`, if the network is your own."),
]
SubgroupOption = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN,...",
        help="Also report the gain per subgroup of lesion_size, class, centre or any metadata column.",
    ),
]
TrackerOption = Annotated[
    str | None,
    Option(metavar="NAME", help="Log losses and validation scores to tensorboard or another tracker of accelerate."),
]
