"""The `readers create` command: builds a study directory from real and generated datasets."""

# These load PyTorch, which serving and analyzing a study do not need.
__lazy_modules__ = ["endosynth.preparation.opening", "endosynth.readers.creation.images"]

import logging
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from endosynth.data.dataset import Dataset, is_dataset
from endosynth.errors import InputError
from endosynth.io.atomic import get_relative_path
from endosynth.io.output_directory import create_temporary_directory, lock_output_directory
from endosynth.io.records import write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.preparation.opening import open_images, open_real_dataset
from endosynth.readers.creation import sampling
from endosynth.readers.creation.images import write_attention_checks, write_study_images
from endosynth.readers.creation.results import CreatedStudy, summarize_study
from endosynth.readers.design import (
    DEFAULT_CONSENT,
    GRID_TILE_COUNT,
    SECRETS_FILE,
    STUDY_FILE,
    Design,
    LinkedRun,
    ReaderStudy,
    ScreenLayout,
    Secrets,
)
from endosynth.report.result import command
from endosynth.schema import FrozenModel

logger = logging.getLogger(__name__)

_DEFAULT_SITE_COLUMN = "site"
_IDENTIFYING_COLUMNS = ("file_name", "mask_file_name", "group", "source", "text")  # a prompt can quote a report


class _SamplingSettings(FrozenModel):
    per_class: Annotated[int, Field(ge=2, le=1000)] | None
    site_column: str | None
    use_test: bool
    unseen: bool
    seed: Annotated[int, Field(ge=0)]


class _InputPaths(NamedTuple):
    real: Path
    generated: list[Path]
    run: Path | None  # the run whose report will include the results


@command
def create(
    data: Path | str,
    out: Path | str,
    *,
    synthetic: Sequence[Path | str] | Path | str = (),
    design: ScreenLayout = "binary",
    per_class: int | None = None,
    confidence: bool = False,
    ratings: Sequence[str] = (),
    notes: bool = False,
    time_limit: float | None = None,
    attention_check: bool | None = None,
    consent: str = DEFAULT_CONSENT,
    site_column: str | None = None,
    use_test: bool = False,
    unseen: bool = False,
    precision: float = 0.05,
    seed: int = 0,
) -> CreatedStudy:
    """Sample and blind the images of a reader study.

    Args:
        data: A run directory, or real frames. Real images are sampled from the validation split, and for a
            starter's images also from the training split. Frames that a generator saw are left out.
        out: The study directory to create.
        synthetic: One or more generated datasets. Required unless `data` is a run directory.
        design: "binary", "three-way" or "grid".
        per_class: The number of images in each class. By default, as many as are available, up to 50.
        confidence: Ask for the reader's confidence, from 1 to 5.
        ratings: The names of qualities to rate from 1 to 5.
        notes: Offer a free-text note on each screen.
        time_limit: The display time of each screen, in seconds.
        attention_check: Add screens that state the answer to give. By default, only in a grid.
        consent: The consent text.
        site_column: The column of `metadata.csv` with the anatomical site.
        use_test: Also sample real images from the test split.
        unseen: Declare that generators without a training record never saw the real frames.
        precision: The half-width of the 95% CI for which the required number of readers is estimated.
        seed: The seed of the image sample.
    """
    output_directory = Path(out)
    design_values = {
        "layout": design,
        "confidence": confidence,
        "ratings": ratings,
        "notes": notes,
        "time_limit": time_limit,
        "attention_check": design == "grid" if attention_check is None else attention_check,
        "consent": consent,
    }
    questions = Design.validate_input(design_values, "The design")
    settings = _SamplingSettings.validate_input(
        {"per_class": per_class, "site_column": site_column, "use_test": use_test, "unseen": unseen, "seed": seed},
        "The options",
    )
    if not 0.01 <= precision <= 0.25:
        raise InputError(f"--precision {precision} is not between 0.01 and 0.25. For ±5 points, pass 0.05.")
    paths = _resolve_input_paths(Path(data), synthetic)

    with create_temporary_directory() as temporary_directory:
        real = open_real_dataset(paths.real, temporary_directory / "real", seed)
        generated_sets = _open_generated_sets(paths.generated, temporary_directory, real)
        effective_settings = settings
        splits = _choose_splits(paths.real, generated_sets, settings)
        held_out = sampling.select_unseen_frames(real, generated_sets, splits, assume_unseen=unseen)
        if not use_test and _is_starter_training_set(real, held_out, generated_sets, per_class):
            logger.warning(f"The starter saw most frames of {paths.real}, so the study also uses the test split.")
            effective_settings = settings.model_copy(update={"use_test": True})
            held_out = sampling.select_unseen_frames(real, generated_sets, [*splits, "test"], assume_unseen=unseen)
        held_out = sampling.select_comparable_frames(held_out, generated_sets)
        pools = sampling.build_pools(real, held_out, generated_sets, design)
        class_size = sampling.choose_class_size(pools, design, per_class)
        _check_site_column(site_column, paths.real, real, generated_sets)
        digests = [generated.compute_digest() for generated in generated_sets.values()]
        job = {**questions.model_dump(), **settings.model_dump(), "real": real.compute_digest(), "synthetic": digests}
        linked_run = None
        if paths.run:
            relative_path = get_relative_path(paths.run, output_directory)
            linked_run = LinkedRun(directory=relative_path, synthetic_digest=digests[0])
        with lock_output_directory(output_directory, "readers create", job):
            if not (output_directory / STUDY_FILE).exists():
                _write_study(output_directory, real, pools, class_size, questions, effective_settings, linked_run)

    max_per_class = min(sampling.get_capacity_by_class(pools).values())
    created = summarize_study(output_directory, precision, max_per_class)
    logger.info(created.notice)
    return created


def _resolve_input_paths(data: Path, synthetic: Sequence[Path | str] | Path | str) -> _InputPaths:
    generated = [Path(synthetic)] if isinstance(synthetic, str | Path) else [Path(path) for path in synthetic]
    paths = _InputPaths(data, generated, run=None)
    run = RunDirectory(data)
    if is_dataset(run.data) and not is_dataset(data):
        generator_runs = run.list_generator_runs()
        run_outputs = [generator_run.synthetic for generator_run in generator_runs or [run]]
        if not all(map(is_dataset, run_outputs)):
            raise InputError(f"{data} has no generated images yet. Finish `endosynth run` first.")
        # The report of a run with several generators is a ranking, which has no reader section.
        paths = _InputPaths(run.data, [*run_outputs, *generated], run=None if generator_runs else data)
    for path in (paths.real, *paths.generated):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if not paths.generated:
        raise InputError(f"{data} is not a run directory. Pass the generated images with --synthetic.")
    return paths


def _open_generated_sets(paths: Sequence[Path], temporary_directory: Path, real: Dataset) -> dict[str, Dataset]:
    """Return the datasets by the name that results will show: the generator's name, or else the directory's."""
    generated_sets: dict[str, Dataset] = {}
    opened_paths = set()
    for number, path in enumerate(paths, start=1):
        if path.resolve() in opened_paths:
            raise InputError(f"{path} was passed twice. Pass each generated dataset once.")
        opened_paths.add(path.resolve())
        generated = open_images(path, temporary_directory / str(number), reference_info=real.info)
        generator = generated.info.made_by.get_generator()
        name = generator.name if generator and generator.name else path.resolve().name
        generated_sets[f"{name} ({number})" if name in generated_sets else name] = generated
    return generated_sets


def _choose_splits(real_path: Path, generated_sets: Mapping[str, Dataset], settings: _SamplingSettings) -> list[str]:
    splits = ["val"]
    if settings.use_test:
        splits.append("test")
    # Unprepared input was split only just now, so --unseen applies to its training split as well.
    is_declared_unseen = settings.unseen and not is_dataset(real_path)
    # A starter was not trained on this dataset's split. The frames that it saw are identified by their hashes.
    if is_declared_unseen or all(map(sampling.is_from_starter, generated_sets.values())):
        splits.append("train")
    return splits


def _is_starter_training_set(
    real: Dataset, unseen: Dataset, generated_sets: Mapping[str, Dataset], per_class: int | None
) -> bool:
    """Return whether starters saw so much of `real` that too few frames remain outside the test split.

    A starter's weights are fixed, so no generator in the study can be tuned on the test frames that readers see.
    """
    if not all(map(sampling.is_from_starter, generated_sets.values())):
        return False
    return len(unseen) < min(per_class or GRID_TILE_COUNT, len(real.split("train", "val")) / 2)


def _check_site_column(
    site_column: str | None, real_path: Path, real: Dataset, generated_sets: Mapping[str, Dataset]
) -> None:
    if site_column in _IDENTIFYING_COLUMNS:
        raise InputError(
            f"The column {site_column!r} of {real_path} can identify a patient, and sites appear in the shareable "
            "report. Pass another --site-column, such as label."
        )
    if site_column and site_column not in real.table:
        usable_columns = [column for column in real.table if column not in _IDENTIFYING_COLUMNS]
        raise InputError(f"{real_path} has no column {site_column!r}. Set --site-column to one of {usable_columns}.")
    column = site_column or _DEFAULT_SITE_COLUMN
    for name, generated in generated_sets.items():
        if column in real.table and column not in generated.table:
            logger.warning(f"The images of {name} have no column {column!r}, so the results by site exclude them.")


def _write_study(
    directory: Path,
    real: Dataset,
    pools: Sequence[sampling.ImagePool],
    class_size: int,
    design: Design,
    settings: _SamplingSettings,
    linked_run: LinkedRun | None,
) -> None:
    directory.chmod(0o700)  # the directory holds real frames, the ground truth and the secret links
    site_column = settings.site_column or _DEFAULT_SITE_COLUMN
    items, outline = write_study_images(
        directory, real, pools, per_class=class_size, site_column=site_column, seed=settings.seed
    )
    classes = sampling.list_classes(pools)
    if design.attention_check:
        items += write_attention_checks(directory, design.layout, classes)
    tokens = Secrets(invitation=secrets.token_urlsafe(18), organizer=secrets.token_urlsafe(24))
    write_record(directory / SECRETS_FILE, tokens)
    study = ReaderStudy(
        design=design,
        classes=classes,
        items=tuple(items),
        image_size=max(outline.width, outline.height),
        outline=outline,
        phantom=real.info.phantom,
        uses_test=settings.use_test,
        uses_starter=any(pool.generator and sampling.is_from_starter(pool.images) for pool in pools),
        run=linked_run,
    )
    write_record(directory / STUDY_FILE, study)
