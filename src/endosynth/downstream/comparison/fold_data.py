"""The images of one fold, and the training sources that each arm makes of them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from endosynth.data.dataset import Dataset
from endosynth.data.origins import get_origin_categories
from endosynth.downstream.comparison.arms import Arm, list_trials, select_arms
from endosynth.downstream.comparison.results import Trial
from endosynth.downstream.comparison.splits import select_half, select_scored_frames
from endosynth.downstream.settings import CONTROL_ARM
from endosynth.downstream.training.batch_sources import NO_AUGMENTATION
from endosynth.downstream.training.pseudo_labels import select_unlabeled_frames
from endosynth.downstream.training.trainer import DataSource, DownstreamTrainer
from endosynth.training.augmentation import Augmentation
from endosynth.training.rng import create_rng, derive_seed


@dataclass(frozen=True)
class FoldData:
    trainer: DownstreamTrainer
    real: Dataset
    synthetic: Dataset
    seed: int
    _sources: dict[tuple[str, Augmentation], DataSource] = field(default_factory=dict)

    @cached_property
    def datasets(self) -> dict[str, Dataset]:
        """The "train", "val", "test" and "synthetic" images in use and, if an arm uses any, the "unlabelled" ones."""
        task = self.trainer.task
        settings = self.trainer.settings
        datasets = {
            "train": self.real.split("train"),
            "val": self.real.split("val"),
            "test": self.real.split("test"),
            "synthetic": self.synthetic,
        }
        if task.localizes_objects:
            datasets |= {name: select_scored_frames(datasets[name]) for name in ("val", "test")}
        datasets = {name: task.select_usable(dataset) for name, dataset in datasets.items()}
        if settings.uses_self_training and len(unlabeled := select_unlabeled_frames(self.real, task, settings)):
            datasets["unlabelled"] = unlabeled
        return datasets

    @cached_property
    def arms(self) -> dict[str, Arm]:
        return select_arms(self.trainer.settings, *map(self._count_images, ("train", "synthetic", "unlabelled")))

    @cached_property
    def trials(self) -> dict[str, list[Trial]]:
        real_count = self._count_images("train")
        unlabeled_count = self._count_images("unlabelled")
        generated_counts = Counter(get_origin_categories(self.datasets["synthetic"]).tolist())
        return {
            arm: list_trials(arm, self.trainer.settings, real_count, generated_counts, unlabeled_count)
            for arm in self.arms
        }

    def get_trainer(self, arm_name: str, trial: Trial) -> DownstreamTrainer:
        architecture = self.trainer.architecture
        if self.trainer.settings.starter_weights and not self.arms[arm_name].is_real_only:
            architecture = architecture.add_starter_weights()
        return replace(self.trainer, architecture=architecture, learning_rate_scale=trial.learning_rate_scale)

    def get_steps(self, arm_name: str, steps: int) -> int:
        """Return the steps that an arm trains for, at a grid point with `steps`."""
        return steps * self.trainer.settings.get_step_ratio(is_real_only=self.arms[arm_name].is_real_only)

    def get_source(self, name: str, augmentation: Augmentation = NO_AUGMENTATION) -> DataSource:
        if (name, augmentation) not in self._sources:
            self._sources[name, augmentation] = self._create_source(name, augmentation)
        return self._sources[name, augmentation]

    def get_training_sources(
        self, arm_name: str, trial: Trial, seed_index: int, pseudo_labels: torch.Tensor | None
    ) -> list[DataSource]:
        """Return the sources of one job, with generated images last. A self-training arm needs `pseudo_labels`."""
        arm = self.arms[arm_name]
        for name, augmentation in list(self._sources):
            if name == "train" and augmentation != arm.augmentation:
                del self._sources[name, augmentation]  # an earlier arm's; cached views take 100 kB each
        sources = []
        if "train" in arm.datasets:
            train = replace(self.get_source("train", arm.augmentation), mix_weight=trial.mix.get("real"))
            if arm_name == CONTROL_ARM:
                indices = select_half(train.dataset, derive_seed(self.seed, "half", seed_index))
                train = replace(train, indices=torch.from_numpy(indices))
            sources.append(train)
        if "unlabelled" in arm.datasets:
            unlabeled = self._create_source("unlabelled", arm.augmentation, pseudo_labels)
            sources.append(replace(unlabeled, mix_weight=trial.mix["pseudo"]))
        if "synthetic" in arm.datasets:
            synthetic = self.get_source("synthetic", arm.augmentation)
            synthetic = replace(synthetic, ends_early=trial.schedule == "first")
            if trial.mix:
                sources += synthetic.split_by_origin(trial.mix)
            else:
                sources.append(synthetic.limit_count(arm.max_synthetic_count))
        return sources

    def _create_source(self, name: str, augmentation: Augmentation, targets: torch.Tensor | None = None) -> DataSource:
        # The views do not depend on `targets`, so all teachers share one set of cached tokens.
        rng = create_rng(self.seed, "views", name)
        return self.trainer.create_source(self.datasets[name], augmentation, rng, targets)

    def _count_images(self, name: str) -> int:
        return len(self.datasets.get(name, ()))
