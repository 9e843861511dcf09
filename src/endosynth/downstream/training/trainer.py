"""Training and evaluation of one downstream model on a mix of datasets."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import AdamW

from endosynth.data.dataset import Dataset
from endosynth.data.loading import Frames, load_frames
from endosynth.data.origins import get_origin_categories
from endosynth.downstream.detection.task import DetectionTask
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.models.registry import get_architecture_spec
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.tasks import Task, create_task
from endosynth.downstream.training.batch_sources import (
    NO_AUGMENTATION,
    AugmentedBatchSource,
    Batch,
    BatchSource,
    CachedFeatureSource,
)
from endosynth.downstream.training.pseudo_labels import create_pseudo_labels
from endosynth.training.augmentation import Augmentation
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device
from endosynth.training.loop import TrainingTask, fit, warmup_cosine_schedule
from endosynth.training.rng import create_rng, seed_global_rng

LOSS_NAME = "training"
WEIGHT_DECAY = 0.05
_NEW_LAYER_LEARNING_RATE = 3e-3
_BATCH_NORM_BODY_LEARNING_RATE = 6e-4
_OTHER_BODY_LEARNING_RATE = 1e-4
_EARLY_END_FRACTION = 0.6  # of the steps
_LAYERWISE_DECAY = 0.85  # each transformer block's learning rate, relative to the block after it


@dataclass(frozen=True)
class DataSource:
    """A dataset that is loaded and ready for sampling."""

    dataset: Dataset
    labels: torch.Tensor  # multi-hot (n, classes)
    batches: BatchSource
    indices: torch.Tensor  # the images in use
    # This source's relative weight among the training samples. If no source has one, all images are equally likely.
    mix_weight: float | None = None
    ends_early: bool = False  # the last steps do not sample this source; such sources come last in a list

    def limit_count(self, max_count: int | None) -> Self:
        """Keep a random subset. The permutation is fixed, so a smaller subset is contained in a larger one."""
        if max_count is None:
            return self
        permutation = torch.randperm(len(self.dataset), generator=create_rng("share"))
        return replace(self, indices=permutation[:max_count])

    def split_by_origin(self, mix: Mapping[str, float]) -> list[Self]:
        """Return one source for the "edited" images and one for the "synthetic" images, weighted as in `mix`."""
        categories = get_origin_categories(self.dataset)
        sources = []
        for category, mix_weight in mix.items():
            indices = torch.from_numpy(np.flatnonzero(categories == category))
            if len(indices):
                sources.append(replace(self, indices=indices, mix_weight=mix_weight))
        return sources


@dataclass(frozen=True)
class DownstreamTrainer:
    architecture: Architecture
    settings: CompareSettings
    cache_directory: Path | None = None  # for a probe's DINOv2 tokens
    learning_rate_scale: float = 1.0
    # Decoded frames by root and file names. Copies made with `dataclasses.replace` share them.
    _loaded_frames: dict[tuple[Path, tuple[str, ...]], Frames] = field(default_factory=dict)

    @cached_property
    def task(self) -> Task:
        return create_task(self.architecture.target)

    def create_source(
        self,
        dataset: Dataset,
        augmentation: Augmentation | None = None,
        rng: torch.Generator | None = None,
        pseudo_labels: torch.Tensor | None = None,
    ) -> DataSource:
        """Load `dataset` at the network's input shape. For a probe, `rng` generates the cached augmented views.

        `pseudo_labels`, from `predict_pseudo_labels`, replace the dataset's annotations.
        """
        key = (dataset.root, tuple(dataset.table["file_name"]))
        if key not in self._loaded_frames:
            self._loaded_frames[key] = load_frames(dataset, self.architecture.shape, masks=self.task.uses_masks)
        frames = self._loaded_frames[key]
        labels = torch.from_numpy(dataset.get_label_matrix(self.architecture.target.classes)).float()
        if pseudo_labels is not None and self.task.uses_masks:
            frames = replace(frames, masks=pseudo_labels)
        elif pseudo_labels is not None:
            labels = pseudo_labels.float()
        images = AugmentedBatchSource(frames, labels, augmentation or NO_AUGMENTATION)
        if isinstance(self.task, DetectionTask):
            images = replace(images, boxes=self.task.load_targets(dataset))
        batches: BatchSource = images
        if self.architecture.uses_frozen_features:
            view_count = self.settings.get_view_count(len(dataset))
            rng = rng or create_rng("views")
            batches = CachedFeatureSource.from_images(
                images, view_count, rng, self.cache_directory, self.architecture.token_layers
            )
        return DataSource(dataset, labels, batches, torch.arange(len(dataset)))

    def compute_sampling_weights(self, sources: Sequence[DataSource]) -> torch.Tensor:
        """Return a weight for each image in use. Classes are balanced within each weighted source, then overall."""
        all_labels = []
        all_weights = []
        for source in sources:
            labels = source.labels[source.indices]
            weights = torch.ones(len(labels))
            if source.mix_weight is not None:
                weights = source.mix_weight * F.normalize(self._balance_classes(weights, labels), p=1, dim=0)
            all_labels.append(labels)
            all_weights.append(weights)
        return self._balance_classes(torch.cat(all_weights), torch.cat(all_labels))

    def create_training_task(
        self, sources: Sequence[DataSource], steps: int, batch_size: int, seed: int, pretrained: bool = True
    ) -> TrainingTask:
        with seed_global_rng(seed, "downstream"):
            network = self.architecture.build_network(pretrained)
        get_device().move_module(network)
        samples_by_step = self._sample_batches(sources, steps, batch_size, create_rng(seed, "order"))
        source_ids = torch.cat([torch.full_like(source.indices, index) for index, source in enumerate(sources)])
        image_indices = torch.cat([source.indices for source in sources])
        progress = 0.0

        def set_progress(completed_fraction: float) -> None:
            nonlocal progress
            progress = completed_fraction

        def compute_losses(rng: torch.Generator) -> Iterator[tuple[str, torch.Tensor]]:
            samples = samples_by_step[round(progress * steps) - 1]
            batches = []
            for source_id, source in enumerate(sources):
                source_samples = samples[source_ids[samples] == source_id]
                indices = image_indices[source_samples]
                if len(indices):
                    batches.append(source.batches.get_batch(indices, rng))
            batch = Batch.concatenate(batches)
            shape = self.architecture.get_training_shape(progress)
            if shape != self.architecture.shape:
                batch = batch._replace(images=F.interpolate(batch.images, shape, mode="bilinear", antialias=True))
            yield LOSS_NAME, self.task.compute_loss(network(*batch.inputs), batch.targets)

        optimizer = AdamW(self.create_parameter_groups(network), weight_decay=WEIGHT_DECAY, fused=True)
        schedule = warmup_cosine_schedule if self.architecture.uses_frozen_features else _long_warmup_schedule
        return TrainingTask(
            network, {LOSS_NAME: [optimizer]}, compute_losses, schedule=schedule, before_step=set_progress
        )

    def fit(
        self,
        sources: Sequence[DataSource],
        validation: DataSource,
        steps: int,
        batch_size: int,
        seed: int,
        *,
        description: str = "Training",
        checkpoint: Path | None = None,
    ) -> tuple[nn.Module, History]:
        """Train a network, and return it with the weights that scored best on `validation`.

        The history's scores are errors: 1 minus the task's primary metric.
        """

        def compute_validation_error(network: nn.Module) -> float:
            results = [
                self.task.compute_validation_results(logits, targets)
                for _, logits, targets in self.iterate_logits(network, validation)
            ]
            return 1 - self.task.compute_validation_score(np.concatenate(results), validation.dataset)

        training_task = self.create_training_task(sources, steps, batch_size, seed)
        history = fit(
            training_task,
            steps,
            seed,
            description=description,
            checkpoint=checkpoint,
            score=compute_validation_error,
            validation_count=self.settings.reviews,
        )
        network = training_task.network
        if isinstance(self.task, DetectionTask):
            self.task.calibrate_threshold(network, self.evaluate(network, validation), validation.dataset)
        return network, history

    def evaluate(
        self, network: nn.Module, source: DataSource, on_batch: Callable[[torch.Tensor, Dataset], None] | None = None
    ) -> np.ndarray:
        """Return the task's per-image results for an unaugmented source. `on_batch` gets logits and their frames."""
        results = []
        for indices, logits, _ in self.iterate_logits(network, source):
            frames = source.dataset.select(indices)
            results.append(self.task.compute_per_image_results(logits, frames))
            if on_batch:
                on_batch(logits, frames)
        per_image_results = np.concatenate(results)
        if isinstance(self.task, DetectionTask):
            self.task.record_threshold(network, per_image_results)
        return per_image_results

    def predict_pseudo_labels(self, network: nn.Module, source: DataSource) -> torch.Tensor:
        """Return training targets for the images of an unaugmented source."""
        batches = self.iterate_logits(network, source)
        return torch.cat([create_pseudo_labels(self.task, logits, self.architecture.shape) for _, logits, _ in batches])

    @torch.no_grad()
    def iterate_logits(
        self, network: nn.Module, source: DataSource
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Yield indices, logits and targets batch by batch, because a segmenter's logits take megabytes per image."""
        for indices in source.indices.split(self.settings.batch):
            batch = source.batches.get_batch(indices, create_rng("unaugmented"))
            with get_device().autocast():
                logits = network(*batch.inputs)
            yield indices, logits.float().cpu(), batch.targets.cpu()

    def _sample_batches(
        self, sources: Sequence[DataSource], steps: int, batch_size: int, rng: torch.Generator
    ) -> torch.Tensor:
        """Return indices (steps, batch_size) into the concatenation of all sources."""
        samples = _sample_systematically(self.compute_sampling_weights(sources), steps * batch_size, rng)
        final_sources = [source for source in sources if not source.ends_early]
        if len(final_sources) < len(sources):
            start = int(_EARLY_END_FRACTION * steps) * batch_size
            weights = self.compute_sampling_weights(final_sources)
            samples[start:] = _sample_systematically(weights, len(samples) - start, rng)
        return samples.view(steps, batch_size)

    def _balance_classes(self, weights: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.task.balance_weights(weights, labels) if self.settings.balanced else weights

    def create_parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        """Give new layers a high learning rate, and the pretrained `body` a low one, with layer-wise decay in a ViT."""
        body: Any = getattr(network, "body", nn.Module())
        body_learning_rate = self._choose_body_learning_rate(body)
        learning_rates = dict.fromkeys(network.parameters(), _NEW_LAYER_LEARNING_RATE)
        learning_rates |= dict.fromkeys(body.parameters(), body_learning_rate)
        is_vision_transformer = all(hasattr(body, name) for name in ("cls_token", "blocks", "patch_embed"))
        if is_vision_transformer:
            for depth, block in enumerate([*body.blocks[::-1], body.patch_embed]):
                learning_rates |= dict.fromkeys(block.parameters(), body_learning_rate * _LAYERWISE_DECAY**depth)
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter, learning_rate in learning_rates.items():
            if parameter.requires_grad:
                groups.setdefault(learning_rate, []).append(parameter)
        return [
            {"params": groups[learning_rate], "lr": learning_rate * self.learning_rate_scale}
            for learning_rate in sorted(groups)
        ]

    def _choose_body_learning_rate(self, body: nn.Module) -> float:
        if self.settings.learning_rate != "auto":
            return self.settings.learning_rate
        if learning_rate := get_architecture_spec(self.architecture.name).body_learning_rate:
            return learning_rate
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in body.modules())
        return _BATCH_NORM_BODY_LEARNING_RATE if has_batch_norm else _OTHER_BODY_LEARNING_RATE


def get_validation_score(history: History) -> float:
    """Return the primary metric of the best checkpoint, from a history returned by `DownstreamTrainer.fit`."""
    return 1 - min(error for _, error in history.scores)


def _long_warmup_schedule(progress: float) -> float:
    """Warm up for longer, so that the first noisy gradients from the new layers do not damage pretrained ones."""
    return warmup_cosine_schedule(progress) * min(1.0, progress / 0.1)


def _sample_systematically(weights: torch.Tensor, count: int, rng: torch.Generator) -> torch.Tensor:
    """Return `count` indices in proportion to `weights`, by shuffled systematic resampling of one epoch at a time.

    With equal weights, each epoch contains each index exactly once.
    """
    size = len(weights)
    cumulative_weights = (weights.double() / weights.sum()).cumsum(0)
    epochs = []
    for _ in range(math.ceil(count / size)):
        permutation = torch.randperm(size, generator=rng)
        offset = torch.rand((), generator=rng).double()
        epochs.append(torch.searchsorted(cumulative_weights, (permutation + offset) / size))
    return torch.cat(epochs)[:count].clamp_max(size - 1)
