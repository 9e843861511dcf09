"""Progressive growing (Karras et al., 2018): training starts at 4 px, and each doubling is faded in and stabilized."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from endosynth.errors import InputError
from endosynth.generators.base import Generator
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors
from endosynth.generators.gan.base import GanGenerator
from endosynth.generators.gan.feature_critic import create_feature_critic
from endosynth.generators.gan.progressive_networks import ProgressiveCritic, ProgressiveNetwork, downsample_to_depth
from endosynth.generators.gan.settings import PgganSettings, count_doublings
from endosynth.generators.gan.training import GanBatch, NamedLosses, compute_gan_losses, create_gan_task
from endosynth.generators.nn.samplers import sample_noise
from endosynth.training.device import get_device
from endosynth.training.loop import TrainingTask, measure_step_seconds


class GrowthSchedule:
    """The width and batch size of each level, and the network's depth over the course of training.

    A level is one resolution, from 4 px at level 0. The depth is the current level, fractional during a fade-in.
    Level 0 has one phase. Every other level has a fade-in phase and a stabilization phase. With
    `phase_length_decay` = 1, all phases train on the same number of images.
    """

    def __init__(self, settings: PgganSettings) -> None:
        max_level = count_doublings(settings.size)
        levels = range(max_level + 1)
        self.widths = [min(settings.max_width, settings.width * 2 ** (max_level - level)) for level in levels]
        self.batch_sizes = [
            settings.training.batch * 2 ** round(settings.batch_halvings * (1 - level / max_level)) for level in levels
        ]
        # The depth at each phase boundary is 0, 0, 1, 1, 2, 2, ...; a phase belongs to the level at which it ends.
        self._boundary_depths = [level for level in levels for _ in range(2)]
        phase_lengths = [
            settings.phase_length_decay**-level / self.batch_sizes[level] for level in self._boundary_depths[1:]
        ]
        boundaries = np.cumsum([0, *phase_lengths])
        self._boundary_progress = boundaries / boundaries[-1]

    def get_depth(self, progress: float) -> float:
        """Return the depth after the fraction `progress` of all steps."""
        return float(np.interp(progress, self._boundary_progress, self._boundary_depths))

    def get_level_fractions(self) -> list[float]:
        """Return the fraction of all steps spent on each level."""
        level_ends = self._boundary_progress[1::2]
        return np.diff([0, *level_ends]).tolist()


class Pggan(GanGenerator):
    settings: PgganSettings

    def __init__(self, settings: PgganSettings, conditioning: ConditioningSpec) -> None:
        super().__init__(settings, conditioning)
        self.growth_schedule = GrowthSchedule(settings)
        self.network = ProgressiveNetwork(settings.latent_dim, conditioning.vector_width, self.growth_schedule.widths)

    def load_pretrained(self, parent: Generator) -> None:
        raise InputError("Progressive growing always restarts at 4 px, which would overwrite the pretrained weights.")

    def create_task(self, train_data: TrainingTensors) -> TrainingTask:
        settings = self.settings
        network = self.network
        indices = range(len(train_data))
        critic = ProgressiveCritic(self.conditioning.vector_width, self.growth_schedule.widths)
        feature_critic = create_feature_critic(train_data, settings.feature_critic_weight)
        if settings.whiten_colors:
            network.color_whitening.fit(train_data, indices)
        depth = float(network.depth)  # a copy on the host, so that a step does not read the buffer

        def compute_losses(rng: torch.Generator) -> NamedLosses:
            batch_size = self.growth_schedule.batch_sizes[math.ceil(depth)]
            batch = GanBatch.sample(
                train_data, indices, settings.training, rng, latent_dim=settings.latent_dim, batch_size=batch_size
            )
            yield from compute_gan_losses(
                settings.training,
                partial(critic, condition_vectors=batch.condition_vectors, depth=depth),
                network.color_whitening,
                batch,
                real=downsample_to_depth(batch.images, depth),
                fake=network(batch.latents, batch.condition_vectors, depth),
                feature_critic=feature_critic,
                loss_names=("critic", "generator"),
            )

        def update_depth(progress: float) -> None:
            nonlocal depth
            # Round to float32, so that `depth` equals the value in the buffer.
            depth = float(np.float32(self.growth_schedule.get_depth(progress)))
            network.depth.fill_(depth)

        task = create_gan_task(
            settings.training,
            network=network,
            auxiliary_modules=critic,
            modules_by_loss={"critic": critic, "generator": network},
            compute_losses=compute_losses,
            feature_critic=feature_critic,
        )
        return replace(task, before_step=update_depth)

    def estimate_step_seconds(self, train_data: TrainingTensors) -> float:
        """Time each level separately, because steps become slower as the resolution grows."""
        mean_seconds = 0.0
        for level, fraction in enumerate(self.growth_schedule.get_level_fractions()):
            self.network.depth.fill_(level)
            fixed_depth_task = replace(self.create_task(train_data), before_step=lambda progress: None)
            mean_seconds += fraction * measure_step_seconds(fixed_depth_task, seconds=0.3)
        return mean_seconds

    def run_network(self, network: Any, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
        condition_vectors = conditions.condition_vectors.to(get_device().torch_device)
        latents = sample_noise(rngs, condition_vectors.new_empty(1, self.settings.latent_dim))
        images = network(latents, condition_vectors)
        # Previews are sampled before the network has grown to full size.
        return F.interpolate(images.float(), self.settings.size, mode="bilinear")
