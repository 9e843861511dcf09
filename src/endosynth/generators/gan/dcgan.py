"""One DCGAN (Radford et al., 2016) per class. They share only the optional feature critic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors
from endosynth.generators.gan.base import GanGenerator
from endosynth.generators.gan.feature_critic import create_feature_critic
from endosynth.generators.gan.networks import DcganNetwork, create_strided_critic
from endosynth.generators.gan.settings import DcganSettings, count_doublings
from endosynth.generators.gan.training import GanBatch, NamedLosses, compute_gan_losses, create_gan_task
from endosynth.generators.nn.samplers import sample_noise
from endosynth.training.device import get_device
from endosynth.training.loop import TrainingTask


class Dcgan(GanGenerator):
    settings: DcganSettings

    def __init__(self, settings: DcganSettings, conditioning: ConditioningSpec) -> None:
        super().__init__(settings, conditioning)
        self.initial_size = settings.size // 2 ** count_doublings(settings.size)
        widths = self._get_widths(settings.width)[::-1]
        self.network = nn.ModuleList(
            DcganNetwork(settings.latent_dim, self.initial_size, widths, settings.transposed_convolutions)
            for _ in range(max(1, len(conditioning.classes)))
        )

    def create_task(self, train_data: TrainingTensors) -> TrainingTask:
        settings = self.settings
        critics = nn.ModuleList(self._create_critic() for _ in self.network)
        feature_critic = create_feature_critic(train_data, settings.feature_critic_weight)
        indices_by_class: dict[int, list[int]] = {}
        for index, labels in enumerate(train_data.labels):
            indices_by_class.setdefault(self._get_class_id(labels), []).append(index)

        modules_by_loss: dict[str, nn.Module] = {}
        for class_id, indices in indices_by_class.items():
            if settings.whiten_colors:
                self.network[class_id].color_whitening.fit(train_data, indices)
            critic_loss_name, generator_loss_name = _get_loss_names(class_id)
            modules_by_loss[critic_loss_name] = critics[class_id]
            modules_by_loss[generator_loss_name] = self.network[class_id]

        def compute_losses(rng: torch.Generator) -> NamedLosses:
            for class_id, indices in sorted(indices_by_class.items()):
                batch = GanBatch.sample(train_data, indices, settings.training, rng, latent_dim=settings.latent_dim)
                network = self.network[class_id]
                yield from compute_gan_losses(
                    settings.training,
                    critics[class_id],
                    network.color_whitening,
                    batch,
                    real=batch.images,
                    fake=network(batch.latents),
                    feature_critic=feature_critic,
                    loss_names=_get_loss_names(class_id),
                )

        return create_gan_task(
            settings.training,
            network=self.network,
            auxiliary_modules=critics,
            modules_by_loss=modules_by_loss,
            compute_losses=compute_losses,
            feature_critic=feature_critic,
        )

    def estimate_step_seconds(self, train_data: TrainingTensors) -> float:
        """Extrapolate to all classes, because the images used for timing may not include every class."""
        timed_class_count = len(set(map(self._get_class_id, train_data.labels)))
        return super().estimate_step_seconds(train_data) * len(self.network) / timed_class_count

    def run_network(self, network: Any, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
        latents = sample_noise(rngs, torch.empty(1, self.settings.latent_dim)).to(get_device().torch_device)
        class_ids = torch.tensor([self._get_class_id(labels) for labels in conditions.labels])
        groups = [(class_ids == class_id).nonzero()[:, 0] for class_id in class_ids.unique()]
        images = torch.cat([network[int(class_ids[group[0]])](latents[group]) for group in groups])
        # `images` is grouped by class, so restore the order of `conditions`.
        return images[torch.cat(groups).argsort()]

    def _create_critic(self) -> nn.Module:
        widths = self._get_widths(self.settings.critic_width)
        head = nn.Conv2d(widths[-1], 1, self.initial_size)
        return create_strided_critic(widths, len(widths), self.settings.critic_norm, head)

    def _get_class_id(self, labels: Sequence[str]) -> int:
        return self.conditioning.classes.index(labels[0]) if labels else 0

    def _get_widths(self, finest_width: int) -> list[int]:
        """Return the channel count of each level, from the finest to the coarsest."""
        level_count = count_doublings(self.settings.size)
        return [min(self.settings.max_width, finest_width * 2**level) for level in range(level_count)]


def _get_loss_names(class_id: int) -> tuple[str, str]:
    """Loss names appear in the shareable report, so they contain the class number instead of the class name."""
    return f"critic {class_id + 1}", f"generator {class_id + 1}"
