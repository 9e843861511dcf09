"""The comparison stage, which `compare` and `run` share."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from endosynth.auditing.audit import audit_dataset, compute_digests, load_audit
from endosynth.auditing.results import AuditOutput
from endosynth.data.dataset import Dataset, DataSummary
from endosynth.data.unlabeled import open_unlabeled_frames
from endosynth.downstream.comparison.compare import compare_arms
from endosynth.downstream.comparison.results import Comparison
from endosynth.downstream.comparison.splits import make_folds
from endosynth.downstream.detection.outputs import create_detection_thumbnails
from endosynth.downstream.inference.overlays import create_overlay_thumbnails
from endosynth.downstream.inference.predictor import BEST_DIRECTORY, Predictor
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.tasks import create_task
from endosynth.downstream.training.hard_examples import add_agreement_column
from endosynth.io.atomic import hash_bytes
from endosynth.io.output_directory import record_inputs
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.migration.downstream import migrate_comparison_inputs
from endosynth.report.content import ReportContent
from endosynth.report.study_page import ReportedResult
from endosynth.report.thumbnails import Galleries
from endosynth.study.planning.plan import Plan
from endosynth.study.refitting import RefitSpec
from endosynth.training.device import get_device
from endosynth.training.distributed import run_main_process_first, run_on_main_process


class ComparisonReport(Comparison, ReportedResult):
    """The contents of a comparison's `results.json`: its scores, and the data and settings behind them."""

    format_version: int = FORMAT_VERSION
    data: DataSummary
    settings: CompareSettings
    seed: int
    device: str

    def _get_report_content(self) -> ReportContent:
        return ReportContent(command="compare", data=self.data.model_dump(), results=self.model_dump())


def run_comparison(
    real: Dataset,
    images: Dataset,
    plan: Plan,
    output_directory: Path,
    audit_cache: Path | None,
    shared_directory: Path | None = None,
) -> ComparisonReport:
    """Train and test every arm, unless `output_directory` has the results. The caller must hold its lock.

    If `images` were filtered by an audit, `audit_cache` is a feature cache directory, and the images of a retrained
    generator are audited too. Comparisons that differ only in `images` reuse the real-only arms in `shared_directory`.
    """
    run_directory = RunDirectory(output_directory)
    inputs = compute_digests(images, real) | {"compare": plan.compare.model_dump(), "seed": plan.seed}
    if unlabeled := open_unlabeled_frames(real):
        inputs["unlabelled"] = unlabeled.compute_digest()
    migrate_inputs = partial(migrate_comparison_inputs, default_settings=CompareSettings().model_dump())
    record_inputs(output_directory, inputs, migrate_v1=migrate_inputs)
    if shared_directory:
        real_only_inputs = inputs | {"images": None}
        shared_directory /= hash_bytes(json.dumps(real_only_inputs).encode())

    def refit_generator(fold: Dataset, split_name: str) -> Dataset:
        refit_directory = run_directory.get_refit_run(split_name)
        spec = RefitSpec.from_dataset(images, plan.generator.start_from)
        fold_images = spec.refit(fold, refit_directory.root, plan.sampling_batch, holds_out_center=plan.compare.centres)
        if audit_cache is None:
            return fold_images
        audit = run_audit(fold_images, fold, refit_directory.audit, audit_cache, plan.seed)
        return select_usable_images(fold_images, audit)

    if not run_directory.results_file.exists():
        comparison = Comparison()
        if real.task:
            refit = refit_generator if len(images) else None
            comparison = compare_arms(real, images, plan.compare, plan.seed, output_directory, refit, shared_directory)
        report = ComparisonReport(
            **dict(comparison), data=real.summarize(), settings=plan.compare, seed=plan.seed, device=str(get_device())
        )
        write_record(run_directory.results_file, report)
    remove_cache(run_directory)
    return read_record(run_directory.results_file, ComparisonReport)


def remove_cache(run_directory: RunDirectory) -> None:
    run_on_main_process(lambda: shutil.rmtree(run_directory.cache, ignore_errors=True))


def run_audit(images: Dataset, real: Dataset, output_directory: Path, cache_directory: Path, seed: int) -> AuditOutput:
    """Audit `images` in the main process. The other processes then load its result."""
    return run_main_process_first(
        lambda: audit_dataset(images, real, output_directory, cache=cache_directory, seed=seed)
    )


def select_usable_images(images: Dataset, audit: AuditOutput) -> Dataset:
    """Return the images that passed `audit`, with its label-agreement scores as a column for hard example mining."""
    agreement = np.array([verdict.mean_agreement for verdict in audit.image_verdicts], dtype=float)
    is_usable = np.array([verdict.is_usable for verdict in audit.image_verdicts], dtype=bool)
    return add_agreement_column(images, agreement).select(is_usable)


def select_audited_images(images: Dataset, real: Dataset, audit_directory: Path) -> Dataset:
    """Apply `select_usable_images` with a stored audit, which must be that of `images` against `real`."""
    return select_usable_images(images, load_audit(audit_directory, images, real))


def create_comparison_galleries(report: ComparisonReport, real: Dataset, comparison_directory: Path) -> Galleries:
    """Return the private page's galleries of the best segmenter's and detector's predictions on test frames."""
    galleries = {}
    for task, name, create_gallery in (
        ("segmentation", "overlays", create_overlay_thumbnails),
        ("detection", "detections", create_detection_thumbnails),
    ):
        if task in report.best:
            predictor = Predictor.load(comparison_directory / BEST_DIRECTORY / task)
            test_split = make_folds(real, report.settings, report.seed)[0].split("test")
            galleries[name] = create_gallery(predictor, create_task(predictor.target).select_usable(test_split))
    return galleries
