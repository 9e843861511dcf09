"""The `compare` command: whether a set of synthetic images improves a downstream model."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from endosynth.auditing.galleries import create_real_gallery, create_sample_gallery
from endosynth.data.dataset import Dataset
from endosynth.data.decode_cache import cache_decoded_images
from endosynth.data.leakage import check_declared_leakage, check_lineage_leakage
from endosynth.data.provenance import list_credits
from endosynth.downstream.comparison.compare import check_comparison, resolve_architectures
from endosynth.downstream.models.registry import is_factory_reference
from endosynth.downstream.models.user_model import import_architecture
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.tasks import create_task
from endosynth.errors import InputError
from endosynth.io.run_directory import RunDirectory
from endosynth.preparation.inputs import remove_on_input_error
from endosynth.preparation.opening import check_labels_are_known, open_real_dataset, open_synthetic_dataset
from endosynth.report.content import ReportContent
from endosynth.report.result import command
from endosynth.report.study_page import write_pages
from endosynth.study.comparison_stage import (
    ComparisonReport,
    create_comparison_galleries,
    run_comparison,
    select_audited_images,
)
from endosynth.study.leak_checks import check_starter_weights, find_ambiguous_test_copies
from endosynth.study.planning.overrides import load_overrides
from endosynth.study.planning.plan import Plan
from endosynth.study.planning.planner import plan_standalone_comparison
from endosynth.study.planning.saved_plan import load_or_create_plans, resolve_seed
from endosynth.study.refitting import RefitSpec
from endosynth.training.distributed import lock_shared_output_directory, run_main_process_first, run_on_main_process
from endosynth.training.tracking import use_tracker

logger = logging.getLogger(__name__)

_DEFAULT_BUDGET_SECONDS = 15 * 60
_GALLERY_IMAGE_COUNT = 12


@command
def compare(
    data: str | Path,
    synthetic: str | Path | None,
    out: str | Path,
    *,
    audit: str | Path | None = None,
    budget: str | float | None = None,
    config: str | Path | Mapping[str, Any] | None = None,
    seed: int | None = None,
    model: str | Sequence[str] | None = None,
    task: str | None = None,
    head: str | None = None,
    arms: Sequence[str] | None = None,
    size: int | str | None = None,
    steps: int | None = None,
    batch: int | None = None,
    learning_rate: float | str | None = None,
    seeds: int | None = None,
    views: int | None = None,
    least_views: int | None = None,
    reviews: int | None = None,
    balanced: bool | None = None,
    margin: float | None = None,
    hardest: int | None = None,
    mixes: Sequence[int] | None = None,
    schedules: Sequence[str] | None = None,
    max_unlabelled: int | None = None,
    starter_weights: bool | None = None,
    real_step_ratio: int | None = None,
    epochs: Sequence[int] | None = None,
    batches: Sequence[int] | None = None,
    shares: Sequence[int] | None = None,
    real_sizes: Sequence[int] | None = None,
    folds: int | None = None,
    centres: bool | None = None,
    by: Sequence[str] | None = None,
    final_fit: bool | None = None,
    tracker: str | None = None,
    device: str | None = None,
) -> ComparisonReport:
    """Train a model on each training set ("arm"), with and without `synthetic`, and test it on real images.

    Writes `results.json`, `report.html`, `private.html` and the best models in `best/`. Repeating the call resumes.
    The arguments from `model` on are also the keys of `[compare]` in `config`. One that is None takes its value from
    `config` or, failing that, from the planner.

    Args:
        data: Real images in any supported layout, or a prepared dataset.
        synthetic: Generated images with labels or masks. With None, only the real-only arms are trained.
        out: The output directory.
        audit: The output directory of `audit` for these images. Only the images that passed it are used.
        budget: The time budget, in seconds or as text such as "1h30m". The default is 15 minutes.
        config: A complete or partial plan: a TOML file or a dictionary. The other arguments take precedence over it.
        seed: The random seed. The default is the plan's seed, or 0.
        model: One or more architectures, such as "probe", "dinov2", "unet:resnet34" or a timm model name.
            "MODULE:FUNCTION" imports a function that returns the user's own `nn.Module`.
        task: "segmentation", "detection", "classification", "triplets" or "auto".
        head: A classifier's head: "linear" or "two-layer".
        arms: The arms to train. They must include the baseline, "real_strong".
        size: The long side of the model's input in pixels, or "auto".
        steps: The number of optimizer steps per training run.
        batch: The batch size.
        learning_rate: The learning rate of the pretrained layers, or "auto".
        seeds: The number of training runs per arm. A verdict needs at least 3.
        views: For a probe, the number of augmented copies of each image whose features are cached.
        least_views: For a probe, the minimum total number of augmented copies of a training set.
        reviews: The number of checkpoints scored on the validation split. The best one is kept.
        balanced: Whether to sample the classes with equal probability.
        margin: The smallest gain that matters. The verdict "no gain" needs the 95% CI to end below it.
        hardest: The percentage of the generated images to keep, favoring hard examples. It requires `audit`.
        mixes: Percentages of generated images per batch. The best on the validation split is used.
        schedules: When generated images are sampled: "throughout", or "first", so that training ends on real frames
            alone. The best on the validation split is used.
        max_unlabelled: The maximum number of unlabeled frames that the self-training arms use.
        starter_weights: Whether the arms with generated images use the bundled segmenter's weights.
        real_step_ratio: The arms without generated images train for this multiple of `steps`.
        epochs: Epoch counts for a grid search on the validation split, in place of `steps`.
        batches: Batch sizes for that grid search, in place of `batch`.
        shares: Numbers of generated images at which to also measure the gain, in percent of the real training set.
        real_sizes: Numbers of real training images at which to also measure the gain.
        folds: The number of folds for cross-validation by group.
        centres: Whether to run leave-one-center-out cross-validation.
        by: Subgroups for which to report the gain: "lesion_size", "class", "centre" or metadata columns.
        final_fit: Whether to end by training the best arm on the train and validation splits, as `run` does.
        tracker: A tracker of accelerate, such as "tensorboard", that receives the losses and validation scores.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    options = {
        "model": model,
        "task": task,
        "head": head,
        "arms": arms,
        "size": size,
        "steps": steps,
        "batch": batch,
        "learning_rate": learning_rate,
        "seeds": seeds,
        "views": views,
        "least_views": least_views,
        "reviews": reviews,
        "balanced": balanced,
        "margin": margin,
        "hardest": hardest,
        "mixes": mixes,
        "schedules": schedules,
        "max_unlabelled": max_unlabelled,
        "starter_weights": starter_weights,
        "real_step_ratio": real_step_ratio,
        "epochs": epochs,
        "batches": batches,
        "shares": shares,
        "real_sizes": real_sizes,
        "folds": folds,
        "centres": centres,
        "by": by,
        "final_fit": final_fit,
    }
    for name in filter(is_factory_reference, [model] if isinstance(model, str) else model or ()):
        import_architecture(name)
    overrides = load_overrides(config, budget=budget, seed=seed, sections={"compare": options})
    requested_plan = overrides.plans[0]
    _check_audit_is_given(requested_plan.compare, synthetic, audit)
    run_directory = RunDirectory(Path(out))

    def open_datasets() -> tuple[Dataset, Dataset]:
        real = open_real_dataset(Path(data), run_directory.data, resolve_seed(run_directory, overrides))
        if synthetic is None:
            return real, real.select(np.zeros(len(real), bool))
        audit_directory = Path(audit) if audit else None
        return real, open_usable_images(Path(synthetic), real, audit_directory, requested_plan, run_directory)

    with (
        lock_shared_output_directory(run_directory.root, "compare", {}),
        cache_decoded_images(run_directory.root),
        use_tracker(tracker, run_directory.root),
    ):
        real, images = run_main_process_first(open_datasets)
        is_resuming = run_directory.plan_file.exists()
        planner_overrides = overrides.with_defaults({"budget_seconds": _DEFAULT_BUDGET_SECONDS})
        plans = load_or_create_plans(
            run_directory, overrides, lambda: [plan_standalone_comparison(real, images, planner_overrides)]
        )
        plan = plans[0]
        if is_resuming:  # the planner checks a new plan, but a saved one may have been edited
            _check_audit_is_given(plan.compare, synthetic, audit)
            check_comparison(real, len(images), plan.compare, plan.seed)
        audit_cache = run_directory.feature_cache if audit else None
        report = run_comparison(real, images, plan, run_directory.root, audit_cache)
        run_on_main_process(lambda: _write_report(report, plan, real, images, run_directory, is_filtered=bool(audit)))
        return report


def _check_audit_is_given(settings: CompareSettings, synthetic: str | Path | None, audit: str | Path | None) -> None:
    if settings.hardest < 100 and synthetic and not audit:
        raise InputError(
            f"--hardest selects images by the audit's label check. Run `endosynth audit` on {synthetic}, and pass "
            "its output directory to --audit."
        )


def open_usable_images(
    path: Path, real: Dataset, audit_directory: Path | None, plan: Plan, run_directory: RunDirectory
) -> Dataset:
    """Open and validate the generated images, and drop those that failed the audit or resemble a test frame."""
    with remove_on_input_error(run_directory.synthetic):
        images = open_synthetic_dataset(path, run_directory.synthetic, real)
        usable_images = select_audited_images(images, real, audit_directory) if audit_directory else images
        _check_images_suit_comparison(images, real, plan)
        if plan.compare.is_cross_validation:  # each fold generates new images, so only the provenance is used
            return usable_images
        # Check all the images: dropping the audit's copies first would hide a generator that saw the test split.
        check_declared_leakage(images, real)
        ambiguous_names = find_ambiguous_test_copies(images, real, run_directory.root)
    if ambiguous_names:
        logger.info(
            f"Excluded {len(ambiguous_names):,} images that resemble a test frame, such as {ambiguous_names[0]}"
        )
    return usable_images.select(~usable_images.table["file_name"].isin(ambiguous_names))


def _check_images_suit_comparison(images: Dataset, real: Dataset, plan: Plan) -> None:
    check_starter_weights(plan, images.info.lineage)
    for architecture in resolve_architectures(real, plan.compare).values():
        task = create_task(architecture.target)
        task.select_usable(images)  # raises if the images lack the task's masks or labels
        if not task.uses_masks:
            check_labels_are_known(images, real)
    if plan.compare.requires_refit:
        ancestors = RefitSpec.from_dataset(images, plan.generator.start_from).ancestors
        check_lineage_leakage(ancestors, real, "The generator", any_split=True)


def _write_report(
    report: ComparisonReport,
    plan: Plan,
    real: Dataset,
    images: Dataset,
    run_directory: RunDirectory,
    *,
    is_filtered: bool,
) -> None:
    content = ReportContent(
        command="compare",
        data=report.data.model_dump(),
        results=report.model_dump(),
        plan=plan.to_toml(shareable=True),
        credits=list_credits(images.info.lineage),
        filtered=is_filtered,
    )
    private_galleries = {
        "images": create_sample_gallery(images, np.arange(min(len(images), _GALLERY_IMAGE_COUNT))),
        "real": create_real_gallery(real),
        **create_comparison_galleries(report, real, run_directory.root),
    }
    # The images may contain real pixels, so the shareable page has no gallery.
    write_pages(run_directory.root, content, shareable_galleries={}, private_galleries=private_galleries)
