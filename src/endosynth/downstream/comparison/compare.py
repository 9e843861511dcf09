"""The comparison of arms: the same model, steps and seeds on different training images, scored on real test frames."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from endosynth.data.dataset import Dataset
from endosynth.data.leakage import hash_frames
from endosynth.downstream.comparison.arms import select_arms
from endosynth.downstream.comparison.experiment import FoldExperiment, FoldResult
from endosynth.downstream.comparison.final_fit import fit_final_models
from endosynth.downstream.comparison.frame_scores import write_frame_scores
from endosynth.downstream.comparison.results import BestModel, Comparison
from endosynth.downstream.comparison.saved_predictions import write_test_predictions
from endosynth.downstream.comparison.splits import (
    concatenate_datasets,
    make_folds,
    select_scored_frames,
    subsample_train_split,
)
from endosynth.downstream.comparison.statistics import CrossValidationResult, ModelEvaluation
from endosynth.downstream.comparison.subgroups import find_subgroups
from endosynth.downstream.inference.predictor import BEST_DIRECTORY, CARD_FILE, WEIGHTS_FILE, PredictorCard
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import (
    BASELINE_ARM,
    MIDDLE_BLOCKS_MODEL,
    MULTILAYER_MODEL,
    SELF_TRAINING_ARM,
    SELF_TRAINING_TREATMENT_ARM,
    TREATMENT_ARM,
    CompareSettings,
)
from endosynth.downstream.tasks import Task, create_task
from endosynth.downstream.training.hard_examples import get_selected_count, select_hard_examples
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.io.records import read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.training.distributed import run_on_main_process

FULL_SIZE = 0  # the training set size that stands for all real training frames

# Maps a re-split real dataset and its name to the images of a generator that has seen only its train split.
type RefitFunction = Callable[[Dataset, str], Dataset]


def resolve_architectures(real: Dataset, settings: CompareSettings) -> dict[str, Architecture]:
    return {model: Architecture.from_model_name(model, real, settings) for model in settings.models}


def make_dataset_splits(real: Dataset, settings: CompareSettings, seed: int) -> dict[int, list[Dataset]]:
    """Return the folds for each training set size: first FULL_SIZE (0), then each of `settings.real_sizes`."""
    folds = make_folds(real, settings, seed)
    splits = {FULL_SIZE: folds}
    if settings.real_sizes:
        usable_folds = [_drop_unusable_training_frames(fold, settings) for fold in folds]
        for size in settings.real_sizes:
            splits[size] = [subsample_train_split(fold, size, seed) for fold in usable_folds]
    return splits


def check_comparison(real: Dataset, synthetic_count: int, settings: CompareSettings, seed: int) -> None:
    """Raise InputError, before any training, if the comparison cannot run with `synthetic_count` synthetic images."""
    architectures = resolve_architectures(real, settings)
    supports_starter_weights = any(architecture.supports_starter_weights for architecture in architectures.values())
    if settings.starter_weights and not supports_starter_weights:
        raise InputError(
            f"With `starter_weights`, `model` must include {MIDDLE_BLOCKS_MODEL} for segmentation, "
            f"or {MULTILAYER_MODEL} for classification."
        )
    folds = make_dataset_splits(real, settings, seed)[FULL_SIZE]
    if not synthetic_count and (settings.shares or settings.real_sizes or settings.by):
        raise InputError("--shares, --real-sizes and --by require synthetic images. Give them with --synthetic.")
    pooled_test = concatenate_datasets([fold.split("test") for fold in folds])
    for target in dict.fromkeys(architecture.target for architecture in architectures.values()):
        task = create_task(target)
        _check_split(task, pooled_test, "The test split")
        for fold_number, fold in enumerate(folds, 1):
            prefix = f"In fold {fold_number}, the" if settings.is_cross_validation else "The"
            _check_split(task, fold.split("train"), f"{prefix} train split")
            _check_split(task, fold.split("val"), f"{prefix} val split")
            if task.localizes_objects:  # one fold's test frames may have a single label, but not lack all objects
                _check_split(task, fold.split("test"), f"{prefix} test split")
        test = task.select_usable(select_scored_frames(pooled_test) if task.localizes_objects else pooled_test)
        if test.table["group"].nunique() < 2:
            raise InputError(
                f"{real.root} has fewer than two test groups to score {target.task} on. Add data from other patients."
            )
        if not settings.is_cross_validation:
            real_count = len(task.select_usable(real.split("train")))
            select_arms(settings, real_count, get_selected_count(settings.hardest, synthetic_count))  # checks `shares`
        for variable in settings.by:
            if not find_subgroups(test, variable):
                raise InputError(
                    f"--by {variable} has no value that occurs in two test groups. Use a coarser variable."
                )


def compare_arms(
    real: Dataset,
    synthetic: Dataset,
    settings: CompareSettings,
    seed: int,
    output_directory: Path,
    refit: RefitFunction | None = None,
    shared_directory: Path | None = None,
) -> Comparison:
    """Train and score every arm of a comparison that has passed `check_comparison`.

    Args:
        real: The real dataset, with train, validation and test splits.
        synthetic: The generated images. If it is empty, only the real-only arms run.
        settings: The settings for all arms.
        seed: The seed for splits, sampling and initial weights.
        output_directory: Receives the best predictors and the finished jobs, which a second call reuses.
        refit: Provides the generated images for folds and for smaller training sets. Without it, they have none.
        shared_directory: Holds the real-only arms and the cached tokens, so that comparisons which differ only in
            their synthetic images can reuse them.
    """
    settings = _adapt_settings(settings, has_synthetic=len(synthetic) > 0)
    architectures = resolve_architectures(real, settings)
    cache_directory = RunDirectory(output_directory).cache
    token_directory = (shared_directory or cache_directory) / "tokens"
    splits = make_dataset_splits(real, settings, seed)
    fold_results: dict[str, dict[int, list[FoldResult]]] = {
        model: {size: [] for size in splits} for model in architectures
    }
    for size, folds in splits.items():
        size_settings = settings
        if size != FULL_SIZE:
            size_settings = settings.model_copy(update={"arms": (BASELINE_ARM, TREATMENT_ARM), "shares": ()})
        for fold_number, fold in enumerate(folds, 1):
            split_name = f"fold-{fold_number}-real-{'all' if size == FULL_SIZE else size}"
            candidates = synthetic
            if fold is not real:
                candidates = refit(fold, split_name) if refit else synthetic.select(np.zeros(len(synthetic), bool))
            images = select_hard_examples(candidates, fold.split("train"), settings.hardest, seed)
            for model_number, (model, architecture) in enumerate(architectures.items(), 1):
                relative_path = Path(split_name, f"model-{model_number}")
                result = FoldExperiment(
                    trainer=DownstreamTrainer(architecture, size_settings, token_directory),
                    real=fold,
                    synthetic=images,
                    seed=seed,
                    jobs_directory=output_directory / "jobs" / relative_path,
                    temporary_directory=cache_directory / relative_path,
                    save_best=fold_number == 1 and size == FULL_SIZE,
                    shared_directory=shared_directory / relative_path if shared_directory else None,
                ).run()
                image_counts = result.image_counts | {"candidates": len(candidates)}
                fold_results[model][size].append(replace(result, image_counts=image_counts))

    evaluations = {}
    for model, architecture in architectures.items():
        pooled = {size: CrossValidationResult(architecture, results) for size, results in fold_results[model].items()}
        full = pooled.pop(FULL_SIZE)
        evaluations[model] = ModelEvaluation(full=full, subsampled=pooled, settings=settings)
    full_results = {model: evaluation.full for model, evaluation in evaluations.items()}
    write_frame_scores(output_directory, full_results)
    best_models = _export_best_models(evaluations, splits[FULL_SIZE][0], output_directory / BEST_DIRECTORY)
    primary_result = full_results[_select_primary_model(evaluations, settings)]
    run_on_main_process(lambda: write_test_predictions(output_directory, primary_result))
    comparison = _summarize_comparison(evaluations, settings, best_models)
    if not settings.final_fit:
        return comparison
    final_models = fit_final_models(real, synthetic, full_results, settings, seed, output_directory, token_directory)
    return comparison.model_copy(update={"final": final_models})


def _drop_unusable_training_frames(real: Dataset, settings: CompareSettings) -> Dataset:
    """Drop the training frames that lack a mask or a label which one of the models requires."""
    train = real.split("train")
    for architecture in resolve_architectures(real, settings).values():
        train = create_task(architecture.target).select_usable(train)
    return real.select((real.table["split"] != "train") | real.table["file_name"].isin(train.table["file_name"]))


def _check_split(task: Task, split: Dataset, description: str) -> None:
    problem = task.describe_missing_data(split)
    if problem:
        raise InputError(f"{description} of {split.root} has {problem}. Add data from other patients.")


def _adapt_settings(settings: CompareSettings, *, has_synthetic: bool) -> CompareSettings:
    if not has_synthetic:  # the audit may have rejected every image
        return settings.model_copy(update={"shares": (), "real_sizes": (), "by": ()})
    if settings.centres and TREATMENT_ARM in settings.arms and "centre" not in settings.by:
        return settings.model_copy(update={"by": (*settings.by, "centre")})
    return settings


def _summarize_comparison(
    evaluations: Mapping[str, ModelEvaluation], settings: CompareSettings, best_models: dict[str, BestModel]
) -> Comparison:
    primary_model = _select_primary_model(evaluations, settings)
    secondary_verdict_count = sum(evaluation.verdict_count for evaluation in evaluations.values())
    if TREATMENT_ARM in evaluations[primary_model].full.arms:
        secondary_verdict_count -= 1  # the primary verdict
    results = {
        model: evaluation.compute_result(secondary_verdict_count, is_primary_model=model == primary_model)
        for model, evaluation in evaluations.items()
    }
    primary_result = results.pop(primary_model)
    return Comparison(
        **dict(primary_result),
        model=primary_model,
        other_models=results,
        secondary_verdict_count=secondary_verdict_count,
        folds=len(evaluations[primary_model].full.folds),
        best=best_models,
    )


def _select_primary_model(evaluations: Mapping[str, ModelEvaluation], settings: CompareSettings) -> str:
    """Return the model with the best validation score among those with the same task as the first model.

    Under cross-validation every frame is also a test frame, so the first model is returned without selection.
    """
    first_model = settings.models[0]
    if settings.is_cross_validation:
        return first_model

    def get_task(model: str) -> str:
        return evaluations[model].full.architecture.target.task

    def get_score(model: str) -> float:
        scores = evaluations[model].full.validation_scores
        return float(np.mean([scores[arm] for arm in (BASELINE_ARM, TREATMENT_ARM) if arm in scores]))

    return max((model for model in evaluations if get_task(model) == get_task(first_model)), key=get_score)


def _export_best_models(
    evaluations: Mapping[str, ModelEvaluation], first_fold: Dataset, output_directory: Path
) -> dict[str, BestModel]:
    """For each task, copy the predictor with the best validation score of any model, arm and seed."""
    candidates = [
        (model, directory, read_record(directory / CARD_FILE, PredictorCard))
        for model, evaluation in evaluations.items()
        for directory in evaluation.full.folds[0].predictor_directories
    ]
    best_by_task = {}
    for model, directory, card in sorted(candidates, key=lambda candidate: candidate[2].validation_score):
        best_by_task[card.architecture.target.task] = (model, directory, card)  # a better one replaces it
    perceptual_hashes = hash_frames(first_fold.split("train", "val"))
    best_models: dict[str, BestModel] = {}
    for task in sorted(best_by_task):
        model, directory, card = best_by_task[task]
        write_file(output_directory / task / WEIGHTS_FILE, (directory / WEIGHTS_FILE).read_bytes())
        seen_frames = perceptual_hashes
        unlabeled = evaluations[model].full.folds[0].unlabeled
        if unlabeled and card.arm in (SELF_TRAINING_ARM, SELF_TRAINING_TREATMENT_ARM):
            seen_frames = perceptual_hashes | hash_frames(unlabeled)
        write_record(output_directory / task / CARD_FILE, card.model_copy(update={"perceptual_hashes": seen_frames}))
        best_models[task] = BestModel(model=model, arm=card.arm, validation_score=card.validation_score)
    return best_models
