"""The `run` command: prepare, plan, train, generate, audit, compare and report."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from endosynth.data.dataset import Dataset
from endosynth.data.decode_cache import cache_decoded_images
from endosynth.data.provenance import PrepareProvenance
from endosynth.downstream.comparison.compare import check_comparison
from endosynth.io.atomic import write_file
from endosynth.io.records import read_record
from endosynth.io.run_directory import RunDirectory
from endosynth.preparation.opening import open_real_dataset
from endosynth.preparation.prepare import prepare
from endosynth.report.result import command
from endosynth.study.comparison_stage import remove_cache
from endosynth.study.planning.overrides import AUTOMATIC_START, load_overrides
from endosynth.study.planning.plan import Plan
from endosynth.study.planning.planner import plan_study
from endosynth.study.planning.saved_plan import load_or_create_plans, resolve_seed
from endosynth.study.ranking import Ranking, rank_studies
from endosynth.study.stages import StudyResult, run_stages
from endosynth.study.starter_selection import apply_automatic_starter
from endosynth.training.distributed import lock_shared_output_directory, run_on_main_process
from endosynth.training.tracking import use_tracker

logger = logging.getLogger(__name__)


@command
def run(
    data: str | Path,
    out: str | Path,
    *,
    budget: str | float | None = None,
    generator: str | Sequence[str] | None = None,
    task: str | None = None,
    test: str | Path | None = None,
    unlabelled: str | Path | Sequence[str | Path] | None = None,
    start_from: str | Path | None = AUTOMATIC_START,
    config: str | Path | Mapping[str, Any] | None = None,
    seed: int | None = None,
    layout: str | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    class_map: str | Mapping[str, str] | None = None,
    crop: str | Sequence[int] | None = None,
    tracker: str | None = None,
    device: str | None = None,
) -> StudyResult | Ranking:
    """Run a complete study and write `out/report.html`. Repeating the call resumes an interrupted run.

    Args:
        data: Real images in any supported layout, or a prepared dataset.
        out: The run directory.
        budget: The time budget, in seconds or as text such as "1h30m". The default is 45 minutes.
        generator: A generator's name, or "name:preset". Several generators share the budget and are ranked.
        task: The comparison's task: "segmentation", "detection", "classification", "triplets" or "auto".
        test: A separate dataset to use as the test split.
        unlabelled: One or more inputs with frames or videos that have no annotations, for the self-training arms
            and for fine-tuning the generator.
        start_from: A model or run directory to fine-tune, or the name of a bundled model. "auto" fine-tunes a bundled
            model if one fits the data and has not seen it, and "scratch" never does.
        config: A complete or partial plan: a TOML file or a dictionary. The other arguments take precedence over it.
        seed: The random seed. The default is the plan's seed, or 0.
        layout: The layout of `data` and `test`, as in `prepare`.
        group_column: The table column that identifies the patient, as in `prepare`.
        group_pattern: A regular expression that captures the group in each file's path, as in `prepare`.
        class_map: New class names by old name, as in `prepare`.
        crop: The (left, top, right, bottom) pixel coordinates of the region to keep, as in `prepare`.
        tracker: A tracker of accelerate, such as "tensorboard", that receives the losses and validation scores.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.

    Returns:
        A `StudyResult` for one generator, or a `Ranking` for several.
    """
    start_time = time.perf_counter()
    run_directory = RunDirectory(Path(out))
    overrides = load_overrides(
        config,
        budget=budget,
        seed=seed,
        generator=generator,
        start_from=start_from,
        sections={"compare": {"task": task}},
        allow_several=True,
    )
    prepare_options = {
        "test": test,
        "unlabelled": unlabelled,
        "layout": layout,
        "group_column": group_column,
        "group_pattern": group_pattern,
        "class_map": class_map,
        "crop": crop,
    }
    with (
        lock_shared_output_directory(run_directory.root, "run", {}),
        cache_decoded_images(run_directory.root),
        use_tracker(tracker, run_directory.root),
    ):
        logger.info("Preparing the data")
        real = _prepare_real_data(data, prepare_options, run_directory, resolve_seed(run_directory, overrides))
        is_resuming = run_directory.plan_file.exists()
        plans = load_or_create_plans(
            run_directory, overrides, lambda: plan_study(real, apply_automatic_starter(real, overrides), start_time)
        )
        if is_resuming and real.task:  # the planner checks a new plan, but a saved one may have been edited
            check_comparison(real, plans[0].images.count, plans[0].compare, plans[0].seed)
        if len(plans) > 1:
            return _run_and_rank(real, plans, run_directory)
        return run_stages(real, plans[0], run_directory, has_external_test_set=_has_external_test_set(real))


def _prepare_real_data(data: str | Path, options: Mapping[str, Any], run_directory: RunDirectory, seed: int) -> Dataset:
    # A run that was moved to another machine can resume from its prepared copy, without the original data.
    is_prepared_copy = Path(data).resolve() == run_directory.data.resolve()
    if any(options.values()) or not is_prepared_copy:
        run_on_main_process(lambda: prepare(data, run_directory.data, seed=seed, **options))
    return open_real_dataset(run_directory.data, run_directory.data, seed)


def _has_external_test_set(real: Dataset) -> bool:
    provenance = real.info.made_by
    return isinstance(provenance, PrepareProvenance) and bool(provenance.test)


def _run_and_rank(real: Dataset, plans: Sequence[Plan], run_directory: RunDirectory) -> Ranking:
    studies = {}
    for name, plan in zip(_create_directory_names(plans), plans, strict=True):
        study_directory = run_directory.get_generator_run(name)
        write_file(study_directory.plan_file, plan.to_toml())
        studies[name] = run_stages(
            real, plan, study_directory, has_external_test_set=_has_external_test_set(real), parent_run=run_directory
        )
    run_on_main_process(lambda: rank_studies(studies, run_directory))
    remove_cache(run_directory)
    return read_record(run_directory.results_file, Ranking)


def _create_directory_names(plans: Sequence[Plan]) -> list[str]:
    """Return each generator's name, with a suffix for repeats: "dcgan", "dcgan-2" and so on."""
    occurrences: Counter[str] = Counter()
    names = []
    for plan in plans:
        name = plan.generator.name
        occurrences[name] += 1
        names.append(name if occurrences[name] == 1 else f"{name}-{occurrences[name]}")
    return names
