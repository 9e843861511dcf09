"""The `train` command and the training stage of a study."""

__lazy_modules__ = ["endosynth.report.charts.generators"]

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from endosynth.data.dataset import Dataset
from endosynth.data.decode_cache import cache_decoded_images
from endosynth.data.leakage import hash_frames
from endosynth.data.provenance import Credit, TrainingDataRecord
from endosynth.generators.conditioning.bank import ConditionBank
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.generation.request import DEFAULT_BATCH_SIZE
from endosynth.generators.registry import AnyGeneratorSettings, get_capabilities
from endosynth.generators.saved_model import (
    CARD_FILE,
    Model,
    ModelCard,
    create_initial_generator,
    read_model_card,
    resolve_model_directory,
)
from endosynth.generators.spec import GeneratorSettings
from endosynth.io.atomic import get_relative_path
from endosynth.io.output_directory import INPUTS_FILE, record_inputs
from endosynth.io.records import get_format_version, read_json, read_record
from endosynth.io.run_directory import CHECKPOINTS_DIRECTORY, PREVIEWS_DIRECTORY, RunDirectory
from endosynth.migration.plans import migrate_training_inputs
from endosynth.preparation.opening import open_real_dataset
from endosynth.progress import format_count
from endosynth.report.charts.generators import plot_training_curves
from endosynth.report.result import Result, command
from endosynth.report.thumbnails import Gallery, load_first_thumbnails
from endosynth.study.compatibility import check_required_inputs, select_usable_frames
from endosynth.study.planning.overrides import load_overrides
from endosynth.study.planning.planner import plan_training
from endosynth.study.planning.saved_plan import load_or_create_plans, resolve_seed
from endosynth.study.unlabeled_frames import combine_training_frames, label_frames, select_candidate_frames
from endosynth.study.validation_callbacks import create_validation_callbacks
from endosynth.training.checkpoints import History
from endosynth.training.distributed import (
    get_world_size,
    lock_shared_output_directory,
    run_main_process_first,
    run_on_main_process,
)
from endosynth.training.step import accumulate_gradients
from endosynth.training.tracking import use_tracker

_DEFAULT_BUDGET_SECONDS = 15 * 60
_PREVIEW_THUMBNAIL_SIZE = 512


class TrainingResult(Result):
    path: Path  # the model directory
    settings: AnyGeneratorSettings
    images: int  # number of training images
    history: dict[str, History]  # by stage

    @classmethod
    def from_card(cls, card: ModelCard, directory: Path) -> Self:
        return cls(path=directory, settings=card.settings, images=len(card.trained_on), history=card.history)

    def __str__(self) -> str:
        return f"Trained {self.settings.name} on {format_count(self.images, 'frame')}."

    def _render_page(self) -> str:
        history = self.model_dump()["history"]
        return self._render_summary(str(self), figure=plot_training_curves(history) if history else None)

    def _get_thumbnails(self, directory: Path) -> Gallery:
        return load_first_thumbnails(directory / PREVIEWS_DIRECTORY, size=_PREVIEW_THUMBNAIL_SIZE)


@command
def train(
    data: str | Path,
    out: str | Path,
    *,
    generator: str | None = None,
    budget: str | float | None = None,
    start_from: str | Path | None = None,
    credit: str | None = None,
    terms: str | None = None,
    config: str | Path | Mapping[str, Any] | None = None,
    seed: int | None = None,
    tracker: str | None = None,
    device: str | None = None,
) -> TrainingResult:
    """Train a generator on the train split. Repeating the call resumes an interrupted run.

    Args:
        data: Real images in any supported layout, or a prepared dataset.
        out: The directory for the model.
        generator: A generator's name, or "name:preset". The default is "cascade".
        budget: The time budget, in seconds or as text such as "1h30m". The default is 15 minutes.
        start_from: A model or run directory to fine-tune, or "starter" for the bundled model.
        credit: The attribution of `data`, which is shown with everything that the model generates.
        terms: The terms of use of `data`, which are shown with the attribution.
        config: A complete or partial plan: a TOML file or a dictionary. The other arguments take precedence over it.
        seed: The random seed. The default is the plan's seed, or 0.
        tracker: A tracker of accelerate, such as "tensorboard", that receives the losses and validation scores.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    start_time = time.perf_counter()
    run_directory = RunDirectory(Path(out))
    overrides = load_overrides(
        config,
        budget=budget,
        seed=seed,
        generator=generator,
        start_from=start_from,
        sections={"credit": {"source": credit, "terms": terms}},
    )
    with (
        lock_shared_output_directory(run_directory.root, "train", {}),
        cache_decoded_images(run_directory.root),
        use_tracker(tracker, run_directory.root),
    ):
        real = run_main_process_first(
            lambda: open_real_dataset(Path(data), run_directory.data, resolve_seed(run_directory, overrides))
        )
        planner_overrides = overrides.with_defaults({"budget_seconds": _DEFAULT_BUDGET_SECONDS})
        plans = load_or_create_plans(
            run_directory, overrides, lambda: [plan_training(real, planner_overrides, start_time)]
        )
        plan = plans[0]
        _train_unless_finished(real, plan.generator, plan.seed, run_directory.root, plan.credit, plan.sampling_batch)
        return TrainingResult.from_card(read_record(run_directory.root / CARD_FILE, ModelCard), run_directory.root)


def train_generator(
    real: Dataset,
    settings: GeneratorSettings,
    seed: int,
    output_directory: Path,
    credit: Credit | None = None,
    sampling_batch_size: int = DEFAULT_BATCH_SIZE,
    *,
    holds_out_center: bool = False,
) -> Model:
    """Train and save a generator, or load it if `output_directory` has the finished model.

    The caller must hold the lock on `output_directory`. The test split of `real` is never read. Set
    `holds_out_center` if that split is a whole center, whose unlabeled frames must not be used either.
    """
    model = _train_unless_finished(
        real,
        settings,
        seed,
        output_directory,
        credit or Credit(),
        sampling_batch_size,
        holds_out_center=holds_out_center,
    )
    # With several processes, buffers such as batch statistics differ by rank, so all use the saved weights.
    if model is None or get_world_size() > 1:
        return Model.load(output_directory)
    return model


def _train_unless_finished(
    real: Dataset,
    settings: GeneratorSettings,
    seed: int,
    output_directory: Path,
    credit: Credit,
    sampling_batch_size: int,
    *,
    holds_out_center: bool = False,
) -> Model | None:
    """Return the newly trained model, or None if `output_directory` already has one with the same inputs."""
    checkpoint_directory = output_directory / CHECKPOINTS_DIRECTORY
    # A job of format version 1 resumes with the conditioning that it started with.
    inputs_path = output_directory / INPUTS_FILE
    is_version_1 = inputs_path.exists() and get_format_version(read_json(inputs_path)) == 1
    train_split = select_usable_frames(settings, real, "train", use_boxes=not is_version_1)
    val_split = select_usable_frames(settings, real, "val", use_boxes=not is_version_1)
    parent_card = read_model_card(settings.start_from) if settings.start_from else None
    parent_digest = parent_card.compute_digest(resolve_model_directory(settings.start_from)) if parent_card else ""
    inputs = {
        "train": train_split.compute_digest(),
        "val": val_split.compute_digest(),
        "parent": parent_digest,
        "seed": seed,
        "generator": settings.model_dump(exclude={"start_from"}),  # the parent's directory may move
        "credit": credit.model_dump(),
    }
    unlabeled = select_candidate_frames(settings, real, holds_out_center=holds_out_center)
    if len(unlabeled):
        inputs["unlabelled"] = unlabeled.compute_digest()
    record_inputs(output_directory, inputs, migrate_v1=migrate_training_inputs)

    model = None
    if not (output_directory / CARD_FILE).exists():
        check_required_inputs(settings, train_split)
        conditioning = ConditioningSpec.from_dataset(train_split, get_capabilities(settings))
        if is_version_1:
            conditioning = conditioning.model_copy(update={"box_classes": (), "mask_sampling": "move"})
        model_labeled = label_frames(unlabeled, train_split, seed, output_directory)
        training_frames = combine_training_frames(train_split, model_labeled)
        train_data = TrainingTensors.from_dataset(training_frames, settings.size, conditioning)
        val_data = TrainingTensors.from_dataset(val_split, settings.size, conditioning)
        data_record = TrainingDataRecord(
            train=_hash_frames_sorted(train_split, model_labeled),
            val=_hash_frames_sorted(val_split),
            credit=credit,
            public=real.info.phantom,
        )
        generator = create_initial_generator(settings, conditioning, seed)
        callbacks = create_validation_callbacks(val_data, output_directory / PREVIEWS_DIRECTORY, sampling_batch_size)
        with accumulate_gradients(settings.micro_batches):
            history = generator.fit(train_data, val_data, checkpoint_directory, seed, callbacks)

        parent_lineage = parent_card.lineage if parent_card else ()
        is_cutout = train_split.table["origin"] == "pseudosynthetic"
        cutout_indices = tuple(train_split.table.index[is_cutout])
        # New masks are derived from the given ones only: confident model-labeled masks have larger lesions.
        condition_bank = ConditionBank.from_training_tensors(train_data, cutout_indices).select(range(len(train_split)))
        card = ModelCard(
            settings=settings,
            conditioning=conditioning,
            seed=seed,
            phantom=real.info.phantom and (parent_card is None or parent_card.phantom),
            grayscale=_is_grayscale(train_data),
            history=history,
            data_directory=get_relative_path(real.root, output_directory),
            file_names=tuple(train_split.table["file_name"]),
            cutout_indices=cutout_indices,
            trained_on=tuple(train_split.get_fingerprints()),
            labels=condition_bank.labels,
            prompts=condition_bank.prompts,
            parent=parent_digest,
            lineage=(*parent_lineage, data_record),
        )
        model = Model(card, generator.eval(), condition_bank, output_directory)
        run_on_main_process(model.save)
    run_on_main_process(lambda: shutil.rmtree(checkpoint_directory, ignore_errors=True))
    return model


def _hash_frames_sorted(*datasets: Dataset) -> dict[str, str]:
    return dict(sorted(item for frames in filter(None, datasets) for item in hash_frames(frames).items()))


def _is_grayscale(data: TrainingTensors) -> bool:
    return all((image == image[:1]).all() for image in data.images)
