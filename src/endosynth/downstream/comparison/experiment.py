"""All training jobs of one model on one fold: the grid search, each arm's trials, and then every seed.
The positive control and the self-training arms run last, because they depend on the results of other arms.

Each job stores its result in a file, so a resumed experiment skips finished jobs.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import nn

from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.fold_data import FoldData
from endosynth.downstream.comparison.results import GridResult, Trial, TrialResult
from endosynth.downstream.evaluation.prediction_files import encode_masks, get_case_ids, write_archive
from endosynth.downstream.inference.predictor import CARD_FILE, Predictor, PredictorCard
from endosynth.downstream.settings import BASELINE_ARM, CONTROL_ARM, TREATMENT_ARM, GridPoint
from endosynth.downstream.training.trainer import DownstreamTrainer, get_validation_score
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.io.tensors import load_tensors, save_tensors
from endosynth.schema import FrozenModel
from endosynth.training.checkpoints import History
from endosynth.training.distributed import distribute_jobs, run_on_main_process
from endosynth.training.rng import derive_seed

_RESULTS_TENSOR = "per_image_results"
_PSEUDO_LABELS_TENSOR = "pseudo_labels"


class _JobRecord(FrozenModel):
    """Written last, so it marks a job as finished."""

    format_version: int = FORMAT_VERSION
    history: History


@dataclass(frozen=True)
class _Job:
    arm: str
    steps: int
    batch_size: int
    trial_index: int = 0
    seed_index: int = 0
    is_final: bool = False  # only final jobs are evaluated on the test split; the others select hyperparameters
    teacher: Self | None = None  # the final job that provides the pseudo-labels

    @property
    def name(self) -> str:
        if self.is_final:
            return f"{self.arm}-{self.seed_index}"
        return f"grid-{self.steps}x{self.batch_size}-{self.arm}-{self.trial_index}"


@dataclass(frozen=True)
class FoldResult:
    test: Dataset
    unlabeled: Dataset | None  # the frames of the self-training arms
    image_counts: dict[str, int]  # the "train", "val", "test" and "synthetic" images used, and any "unlabelled" ones
    group_counts: dict[str, int]  # of the "train" and "val" images used
    steps: int
    batch_size: int
    grid: list[GridResult]
    tuning: dict[str, list[TrialResult]]  # by arm
    histories: dict[str, list[History]]  # by arm, then by seed
    per_image_results: dict[str, list[np.ndarray]]  # on `test`; by arm, then by seed
    predictor_directories: list[Path]  # the saved predictors, which include that of the best job
    mask_archives: dict[str, list[Path]] = field(default_factory=dict)  # of a segmenter on `test`; by arm, then by seed


@dataclass(frozen=True, kw_only=True)
class FoldExperiment:
    trainer: DownstreamTrainer
    real: Dataset
    synthetic: Dataset
    seed: int
    jobs_directory: Path  # for the results of finished jobs
    temporary_directory: Path  # for checkpoints and candidate predictors
    save_best: bool  # save the predictor of every job that is the best so far
    # Replaces both directories for the real-only arms, so that comparisons of other synthetic images can reuse them.
    shared_directory: Path | None = None

    def run(self) -> FoldResult:
        grid_point, grid = self._search_grid()
        arms = self._data.arms
        dependent_arms = [name for name, arm in arms.items() if arm.teacher or name == CONTROL_ARM]
        independent_arms = [name for name in arms if name not in dependent_arms]
        tuning: dict[str, list[TrialResult]] = {}
        jobs_by_arm: dict[str, list[_Job]] = {}
        for stage_arms in (independent_arms, dependent_arms):
            first_jobs = [self._create_first_job(arm, grid_point, jobs_by_arm) for arm in stage_arms]
            tuning |= self._run_trials(first_jobs)
            jobs_by_arm |= {job.arm: self._list_final_jobs(job, tuning[job.arm], jobs_by_arm) for job in first_jobs}
            self._run_jobs([job for jobs in jobs_by_arm.values() for job in jobs])
            run_on_main_process(self._remove_trial_checkpoints)
        directories = [self._get_temporary_directory(job) / job.name for jobs in jobs_by_arm.values() for job in jobs]
        datasets = self._data.datasets
        return FoldResult(
            test=datasets["test"],
            unlabeled=datasets.get("unlabelled"),
            image_counts={name: len(dataset) for name, dataset in datasets.items()},
            group_counts={name: datasets[name].table["group"].nunique() for name in ("train", "val")},
            steps=grid_point.steps,
            batch_size=grid_point.batch_size,
            grid=grid,
            tuning=tuning,
            histories={arm: list(map(self._read_history, jobs_by_arm[arm])) for arm in arms},
            per_image_results={arm: list(map(self._read_test_results, jobs_by_arm[arm])) for arm in arms},
            predictor_directories=[directory for directory in directories if (directory / CARD_FILE).exists()],
            mask_archives={arm: list(map(self._get_mask_archive_path, jobs_by_arm[arm])) for arm in arms},
        )

    @cached_property
    def _data(self) -> FoldData:
        return FoldData(self.trainer, self.real, self.synthetic, self.seed)

    def _search_grid(self) -> tuple[GridPoint, list[GridResult]]:
        """Select one grid point for all arms, by the mean validation score of the baseline and treatment arms."""
        points = self.trainer.settings.get_grid(len(self._data.datasets["train"]))
        if len(points) == 1:
            return points[0], []
        selection_arms = [arm for arm in (BASELINE_ARM, TREATMENT_ARM) if arm in self._data.arms]
        scores = self._score_jobs([[_Job(arm, *point) for arm in selection_arms] for point in points]).mean(1)
        results = [
            GridResult(steps=point.steps, batch_size=point.batch_size, validation_score=score)
            for point, score in zip(points, scores, strict=True)
        ]
        return points[scores.argmax()], results

    def _create_first_job(self, arm: str, grid_point: GridPoint, finished_jobs: dict[str, list[_Job]]) -> _Job:
        """Return the first trial of `arm`. The positive control has only one: that which the baseline selected."""
        if arm == CONTROL_ARM:
            return _Job(arm, *grid_point, trial_index=finished_jobs[BASELINE_ARM][0].trial_index)
        teacher_arm = self._data.arms[arm].teacher
        return _Job(arm, *grid_point, teacher=finished_jobs[teacher_arm][0] if teacher_arm else None)

    def _run_trials(self, first_jobs: list[_Job]) -> dict[str, list[TrialResult]]:
        trial_count = len(self._data.trials[BASELINE_ARM])
        results = {
            job.arm: [TrialResult(**dict(self._get_trial(job)), validation_score=None, selected=True)]
            for job in first_jobs
        }
        tuned_jobs = [job for job in first_jobs if trial_count > 1 and job.arm != CONTROL_ARM]
        job_matrix = [[replace(job, trial_index=index) for index in range(trial_count)] for job in tuned_jobs]
        for job, scores in zip(tuned_jobs, self._score_jobs(job_matrix), strict=True):
            best_index = int(scores.argmax())
            results[job.arm] = [
                TrialResult(**dict(trial), validation_score=scores[index], selected=index == best_index)
                for index, trial in enumerate(self._data.trials[job.arm])
            ]
        return results

    def _list_final_jobs(
        self, first_job: _Job, trial_results: list[TrialResult], finished_jobs: dict[str, list[_Job]]
    ) -> list[_Job]:
        trial_index = first_job.trial_index + [result.selected for result in trial_results].index(True)
        jobs = []
        for seed_index in range(self.trainer.settings.seeds):
            teacher = finished_jobs[first_job.teacher.arm][seed_index] if first_job.teacher else None
            jobs.append(
                replace(first_job, trial_index=trial_index, seed_index=seed_index, is_final=True, teacher=teacher)
            )
        return jobs

    def _score_jobs(self, job_matrix: list[list[_Job]]) -> np.ndarray:
        """Run the jobs, and return their validation scores in a matrix of the same shape."""
        self._run_jobs([job for row in job_matrix for job in row])
        return np.array([[get_validation_score(self._read_history(job)) for job in row] for row in job_matrix])

    def _run_jobs(self, jobs: list[_Job]) -> None:
        pending_jobs = [job for job in jobs if not self._is_finished(job)]
        distribute_jobs(pending_jobs, lambda job: self._run_job(job, jobs), "Comparing arms")

    def _run_job(self, job: _Job, all_jobs: list[_Job]) -> None:
        checkpoint = self._get_checkpoint_path(job)
        trial_checkpoint = self._get_checkpoint_path(replace(job, is_final=False))
        if job.is_final and job.seed_index == 0 and trial_checkpoint.exists():
            trial_checkpoint.replace(checkpoint)  # the selected trial has already trained this model
        trial = self._get_trial(job)
        trainer = self._data.get_trainer(job.arm, trial)
        pseudo_labels = None
        if job.teacher:
            pseudo_labels = load_tensors(self._get_pseudo_labels_path(job.teacher))[_PSEUDO_LABELS_TENSOR]
        network, history = trainer.fit(
            self._data.get_training_sources(job.arm, trial, job.seed_index, pseudo_labels),
            self._data.get_source("val"),
            self._data.get_steps(job.arm, job.steps),
            job.batch_size,
            derive_seed(self.seed, "repeat", job.seed_index),
            description=f"{trainer.architecture.name}, {job.arm}",
            checkpoint=checkpoint,
        )
        if job.is_final:
            self._save_outputs(job, network)
            if self.save_best and self._is_best_so_far(job, history, all_jobs):
                card = PredictorCard.from_training(trainer.architecture, job.arm, history, self.real)
                Predictor(card, network).save(self._get_temporary_directory(job) / job.name)
        write_record(self._get_record_path(job), _JobRecord(history=history))
        # The checkpoints of whole networks are too large to keep for every trial.
        if job.is_final or not trainer.architecture.uses_frozen_features:
            checkpoint.unlink()

    def _save_outputs(self, job: _Job, network: nn.Module) -> None:
        """Save the results on the test split and, if the job is a teacher, its pseudo-labels."""
        test = self._data.get_source("test")
        masks: list[bytes] = []

        def keep_masks(logits: torch.Tensor, frames: Dataset) -> None:
            masks.extend(encode_masks(self.trainer.task, logits, frames))

        keeps_masks = self.save_best and self.trainer.task.uses_masks and not self.trainer.settings.is_cross_validation
        results = self.trainer.evaluate(network, test, keep_masks if keeps_masks else None)
        if keeps_masks:
            names = [f"{case_id}.png" for case_id in get_case_ids(test.dataset)]
            write_archive(self._get_mask_archive_path(job), dict(zip(names, masks, strict=True)))
        save_tensors(self._get_test_results_path(job), {_RESULTS_TENSOR: torch.from_numpy(results)})
        if any(arm.teacher == job.arm for arm in self._data.arms.values()):
            pseudo_labels = self.trainer.predict_pseudo_labels(network, self._data.get_source("unlabelled"))
            save_tensors(self._get_pseudo_labels_path(job), {_PSEUDO_LABELS_TENSOR: pseudo_labels})

    def _remove_trial_checkpoints(self) -> None:
        for path in self.temporary_directory.glob("grid-*-checkpoint.safetensors"):
            if (self.jobs_directory / path.name.replace("-checkpoint.safetensors", ".json")).exists():
                path.unlink()

    def _is_best_so_far(self, job: _Job, history: History, all_jobs: list[_Job]) -> bool:
        """Compare only with jobs in the same directory, so that a shared directory holds its own best predictor."""
        if job.arm == CONTROL_ARM:
            return False
        directory = self._get_temporary_directory(job)
        other_scores = [
            get_validation_score(self._read_history(other_job))
            for other_job in all_jobs
            if self._get_temporary_directory(other_job) == directory
            and self._is_finished(other_job)
            and other_job.arm != CONTROL_ARM
        ]
        return all(get_validation_score(history) >= other_score for other_score in other_scores)

    def _get_trial(self, job: _Job) -> Trial:
        return self._data.trials[job.arm][job.trial_index]

    def _is_finished(self, job: _Job) -> bool:
        return self._get_record_path(job).exists()

    def _read_history(self, job: _Job) -> History:
        return read_record(self._get_record_path(job), _JobRecord).history

    def _read_test_results(self, job: _Job) -> np.ndarray:
        return load_tensors(self._get_test_results_path(job))[_RESULTS_TENSOR].numpy()

    def _get_shared_directory(self, job: _Job) -> Path | None:
        """The name includes the hyperparameters, because other synthetic images may lead to other ones."""
        if self.shared_directory is None or not self._data.arms[job.arm].is_real_only:
            return None
        parent = self._get_temporary_directory(job.teacher) if job.teacher else self.shared_directory
        return parent / f"{job.steps}x{job.batch_size}-rate-{self._get_trial(job).learning_rate_scale}"

    def _get_temporary_directory(self, job: _Job) -> Path:
        return self._get_shared_directory(job) or self.temporary_directory

    def _get_checkpoint_path(self, job: _Job) -> Path:
        return self._get_temporary_directory(job) / f"{job.name}-checkpoint.safetensors"

    def _get_pseudo_labels_path(self, job: _Job) -> Path:
        return self._get_temporary_directory(job) / f"{job.name}-pseudo-labels.safetensors"

    def _get_mask_archive_path(self, job: _Job) -> Path:
        return self._get_temporary_directory(job) / f"{job.name}-masks.zip"

    def _get_record_path(self, job: _Job) -> Path:
        return (self._get_shared_directory(job) or self.jobs_directory) / f"{job.name}.json"

    def _get_test_results_path(self, job: _Job) -> Path:
        return self._get_record_path(job).with_suffix(".safetensors")
