"""One generator's study, from its plan to its report. Each stage has its own directory and skips finished work."""

import logging
from typing import Any

from endosynth.auditing.results import Audit
from endosynth.data.dataset import Dataset, is_dataset
from endosynth.data.provenance import list_credits
from endosynth.data.unlabeled import open_model_labeled_frames, select_trainable_unlabeled_frames
from endosynth.generators.generation.parent_sampler import MODEL_COLUMN, PARENT_MODEL
from endosynth.generators.generation.request import GenerationRequest
from endosynth.generators.registry import describe_generator, get_capabilities, get_generation_method
from endosynth.generators.starters import STARTERS
from endosynth.io.records import write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.migration.plans import migrate_study_result
from endosynth.report.content import GeneratorSummary, ReportContent
from endosynth.report.study_page import read_galleries, write_pages
from endosynth.study.comparison_stage import (
    ComparisonReport,
    create_comparison_galleries,
    remove_cache,
    run_audit,
    run_comparison,
    select_usable_images,
)
from endosynth.study.compatibility import needs_annotation, select_usable_frames
from endosynth.study.generation_stage import generate_study_images
from endosynth.study.leak_checks import check_parent_overlap
from endosynth.study.planning.plan import Plan
from endosynth.study.train import train_generator
from endosynth.training.checkpoints import History
from endosynth.training.distributed import lock_shared_output_directory, run_on_main_process

logger = logging.getLogger(__name__)


class StudyResult(ComparisonReport):
    """The contents of a run's `results.json`: the comparison, the audit, the plan and the training curves."""

    audit: Audit
    plan: Plan
    training: dict[str, History]  # by stage

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_study_result(content)

    def _get_report_content(self) -> ReportContent:
        results = self.model_dump()
        return ReportContent(
            command="run", data=results["data"], audit=results["audit"], results=results, training=results["training"]
        )


def run_stages(
    real: Dataset,
    plan: Plan,
    run_directory: RunDirectory,
    *,
    has_external_test_set: bool = False,
    parent_run: RunDirectory | None = None,
) -> StudyResult:
    """Train, generate, audit, compare and write the report. The caller must hold the lock on the run.

    In a run with several generators, `parent_run` is that run. Its cache holds what the generators share: the
    features of the real images and the real-only arms.
    """
    check_parent_overlap(plan, real)
    images, history = _train_and_generate(real, plan, run_directory)

    logger.info("Auditing")
    feature_cache = (parent_run or run_directory).feature_cache
    audit = run_audit(images, real, run_directory.audit, feature_cache, plan.seed)

    logger.info("Comparing arms")
    shared_directory = parent_run.cache if parent_run else None
    with lock_shared_output_directory(run_directory.comparison, "compare", {}):
        usable_images = select_usable_images(images, audit)
        report = run_comparison(real, usable_images, plan, run_directory.comparison, feature_cache, shared_directory)
    remove_cache(run_directory)

    result = StudyResult(**dict(report), audit=audit.result, plan=plan, training=history)
    run_on_main_process(lambda: _write_results(result, real, images, run_directory, has_external_test_set))
    return result


def _train_and_generate(real: Dataset, plan: Plan, run_directory: RunDirectory) -> tuple[Dataset, dict[str, History]]:
    """Return the images and the training history. The model is not returned, so that its memory is released."""
    logger.info(f"Training {plan.generator.name}")
    with lock_shared_output_directory(run_directory.model, "train", {}):
        model = train_generator(real, plan.generator, plan.seed, run_directory.model, plan.credit, plan.sampling_batch)

    logger.info("Generating images")
    run_on_main_process(lambda: _remove_stale_reader_results(run_directory))
    images = generate_study_images(
        model,
        real,
        GenerationRequest(**dict(plan.images), seed=plan.seed),
        run_directory,
        batch_size=plan.sampling_batch,
        annotate_settings=plan.masks if needs_annotation(plan, real) else None,
    )
    return images, model.card.history


def _remove_stale_reader_results(run_directory: RunDirectory) -> None:
    """Delete the reader results before new images are generated. The reader study's directory keeps its own copy."""
    if not is_dataset(run_directory.synthetic):
        run_directory.readers_file.unlink(missing_ok=True)


def _write_results(
    result: StudyResult, real: Dataset, images: Dataset, run_directory: RunDirectory, has_external_test_set: bool
) -> None:
    results = result.model_dump()
    content = ReportContent(
        command="run",
        data=results["data"],
        audit=results["audit"],
        results=results,
        training=results["training"],
        generator=_summarize_generator(result.plan, real, images, run_directory),
        plan=result.plan.to_toml(shareable=True),
        credits=list_credits(images.info.lineage),
        filtered=True,
        tested_elsewhere=has_external_test_set,
    )
    shareable_galleries, private_galleries = read_galleries(run_directory.audit)
    private_galleries |= create_comparison_galleries(result, real, run_directory.comparison)
    write_pages(run_directory.root, content, shareable_galleries, private_galleries)
    write_record(run_directory.results_file, result)  # written last, because it marks the run as finished


def _summarize_generator(plan: Plan, real: Dataset, images: Dataset, run_directory: RunDirectory) -> GeneratorSummary:
    settings = plan.generator
    model_labeled = open_model_labeled_frames(run_directory.model, select_trainable_unlabeled_frames(real))
    return GeneratorSummary(
        name=settings.name,
        method=describe_generator(settings),
        size=settings.size,
        count=plan.images.count,
        mode="both" if plan.images.mode == "both" else get_generation_method(settings, plan.images.mode),
        makes_masks=get_capabilities(settings).generates_masks and bool(real.info.mask_classes),
        fine_tuned=bool(settings.start_from),
        from_starter=settings.start_from in STARTERS,
        annotated=needs_annotation(plan, real),
        training_frame_count=len(select_usable_frames(settings, real, "train")),
        model_labeled_frame_count=len(model_labeled),
        parent_image_count=list(images.table.get(MODEL_COLUMN, ())).count(PARENT_MODEL),
    )
