"""The final model: the best arm of a comparison, trained again on the train and validation splits together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from endosynth.data.dataset import Dataset
from endosynth.data.leakage import hash_frames
from endosynth.downstream.comparison.experiment import FoldResult
from endosynth.downstream.comparison.fold_data import FoldData
from endosynth.downstream.comparison.results import BestModel, Trial
from endosynth.downstream.comparison.statistics import CrossValidationResult
from endosynth.downstream.detection.task import get_recorded_threshold, set_score_threshold
from endosynth.downstream.inference.predictor import CARD_FILE, FINAL_DIRECTORY, Predictor, PredictorCard
from endosynth.downstream.settings import CONTROL_ARM, CompareSettings
from endosynth.downstream.training.hard_examples import select_hard_examples
from endosynth.downstream.training.trainer import DataSource, DownstreamTrainer
from endosynth.io.run_directory import RunDirectory
from endosynth.training.distributed import run_on_main_process
from endosynth.training.loop import fit
from endosynth.training.rng import create_rng, derive_seed


def fit_final_models(
    real: Dataset,
    synthetic: Dataset,
    results: Mapping[str, CrossValidationResult],
    settings: CompareSettings,
    seed: int,
    output_directory: Path,
    token_directory: Path,
) -> dict[str, BestModel]:
    """For each task, train the model and arm with the best mean validation score, and save it in `final/TASK`.

    `results` are by model. A second call resumes. The test split is not used.
    """
    images = select_hard_examples(synthetic, real.split("train"), settings.hardest, seed)
    candidates: dict[str, list[tuple[BestModel, FoldData]]] = {}
    for model, result in results.items():
        data = FoldData(DownstreamTrainer(result.architecture, settings, token_directory), real, images, seed)
        for arm, score in result.average_validation_scores(result.folds).items():
            if arm != CONTROL_ARM and arm in data.arms and "train" in data.arms[arm].datasets:
                candidate = BestModel(model=model, arm=arm, validation_score=score)
                candidates.setdefault(result.architecture.target.task, []).append((candidate, data))
    final_models = {}
    for task in sorted(candidates):
        best, data = max(candidates.pop(task), key=lambda candidate: candidate[0].validation_score)
        final_fit = _FinalFit(
            best=best,
            data=data,
            fold=results[best.model].folds[0],
            checkpoint_directory=RunDirectory(output_directory).cache / FINAL_DIRECTORY / task,
            output_directory=output_directory / FINAL_DIRECTORY / task,
        )
        run_on_main_process(final_fit.run)
        final_models[task] = best
    return final_models


@dataclass(frozen=True)
class _FinalFit:
    best: BestModel
    data: FoldData
    fold: FoldResult  # provides the hyperparameters that the comparison selected
    checkpoint_directory: Path
    output_directory: Path

    def run(self) -> None:
        if (self.output_directory / CARD_FILE).exists():
            return
        architecture = self.data.get_trainer(self.best.arm, self._get_trial(self.best.arm)).architecture
        network = self._fit_arm(self.best.arm)
        if architecture.target.task == "detection":  # no held-out frames remain to calibrate it on
            thresholds = map(get_recorded_threshold, self.fold.per_image_results[self.best.arm])
            set_score_threshold(network, fmean(thresholds))
        seen_frames = hash_frames(self.data.real.split("train", "val"))
        if self.data.arms[self.best.arm].teacher:
            seen_frames |= hash_frames(self.data.datasets["unlabelled"])
        card = PredictorCard.from_score(architecture, self.best.arm, self.best.validation_score, self.data.real)
        card = card.model_copy(update={"perceptual_hashes": seen_frames, "is_final": True})
        Predictor(card, network).save(self.output_directory)

    def _get_trial(self, arm: str) -> Trial:
        return next(trial for trial in self.fold.tuning[arm] if trial.selected)

    def _fit_arm(self, arm: str) -> nn.Module:
        """Train `arm`, after its teacher if it has one. There is no validation, so the last weights are kept."""
        trial = self._get_trial(arm)
        trainer = self.data.get_trainer(arm, trial)
        pseudo_labels = None
        if teacher_arm := self.data.arms[arm].teacher:
            pseudo_labels = self._predict_pseudo_labels(teacher_arm)
        train, *other_sources = self.data.get_training_sources(arm, trial, 0, pseudo_labels)
        sources = [*self._add_validation_frames(train, arm), *other_sources]
        seed = derive_seed(self.data.seed, "final")
        steps = self.data.get_steps(arm, self.fold.steps)
        task = trainer.create_training_task(sources, steps, self.fold.batch_size, seed)
        checkpoint = self.checkpoint_directory / f"{arm}-checkpoint.safetensors"
        fit(task, steps, seed, description="Training the final model", checkpoint=checkpoint)
        return task.network

    def _predict_pseudo_labels(self, teacher_arm: str) -> torch.Tensor:
        teacher = self._fit_arm(teacher_arm)
        return self.data.trainer.predict_pseudo_labels(teacher, self.data.get_source("unlabelled"))

    def _add_validation_frames(self, train: DataSource, arm: str) -> list[DataSource]:
        """Return two sources that divide the weight of `train`. Separate sources let it keep its cached features."""
        settings = self.data.trainer.settings
        view_settings = {"views": settings.get_view_count(len(train.dataset)), "least_views": 1}
        trainer = replace(self.data.trainer, settings=settings.model_copy(update=view_settings))
        rng = create_rng(self.data.seed, "views", "val")
        sources = [train, trainer.create_source(self._validation_frames, self.data.arms[arm].augmentation, rng)]
        if train.mix_weight is None:
            return sources
        frame_weight = train.mix_weight / sum(len(source.dataset) for source in sources)
        return [replace(source, mix_weight=frame_weight * len(source.dataset)) for source in sources]

    @cached_property
    def _validation_frames(self) -> Dataset:
        return self.data.trainer.task.select_usable(self.data.real.split("val"))
