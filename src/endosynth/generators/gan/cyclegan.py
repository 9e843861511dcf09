"""Unpaired translation between two classes or centers (Zhu et al., 2017). It preserves geometry, and so masks."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.generators.base import StageCost, TransformedImage, ValidationCallbacks
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, create_label_map
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors, choose_random
from endosynth.generators.gan.base import GanGenerator, to_masked_uint8
from endosynth.generators.gan.label_classifier import LabelTransferClassifier
from endosynth.generators.gan.networks import Translator, create_strided_critic
from endosynth.generators.gan.objectives import OBJECTIVES
from endosynth.generators.gan.settings import CycleganSettings
from endosynth.generators.gan.training import GanBatch, NamedLosses, create_gan_task, to_signed_images
from endosynth.generators.transforms.source_images import find_real_indices
from endosynth.imaging.resize import get_letterbox_window, letterbox_image, resize_long_side
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device
from endosynth.training.loop import TrainingTask

logger = logging.getLogger(__name__)

_CLASSIFIER_IMAGE_COUNT = 150  # per domain, to fit the label classifier
_LOGGED_IMAGE_COUNT = 20  # per domain, to report how many translations change class
_MAX_ATTEMPTS = 64  # translations tried per output image


class ImagePool(nn.Module):
    """A replay buffer that replaces half of the critic's fake images with earlier ones (Shrivastava et al., 2017)."""

    images: torch.Tensor
    stored_count: torch.Tensor

    def __init__(self, capacity: int, image_size: int) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(capacity, 3, image_size, image_size))
        self.register_buffer("stored_count", torch.tensor(0))

    def forward(self, new_images: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        capacity = len(self.images)
        output = new_images.detach().clone()
        if not capacity:
            return output
        # `slot < capacity` with probability 0.5. `torch.where` avoids reading `stored_count` from the device.
        slots = (2 * capacity * torch.rand(len(new_images), generator=rng).double()).long()
        for index, slot in enumerate(slots.tolist()):
            is_filling = self.stored_count < capacity
            position = torch.where(is_filling, self.stored_count, slot % capacity)[None]
            stored = self.images.index_select(0, position)
            new_image = new_images[index : index + 1].detach()
            if slot < capacity:
                output[index : index + 1] = torch.where(is_filling, new_image, stored)
            else:
                new_image = torch.where(is_filling, new_image, stored)
            self.images.index_copy_(0, position, new_image)
            self.stored_count += is_filling
        return output


class Cyclegan(GanGenerator):
    """Domains 0 and 1 are in alphabetical order. `network[domain]` translates from `domain` to `1 - domain`."""

    settings: CycleganSettings

    def __init__(self, settings: CycleganSettings, conditioning: ConditioningSpec) -> None:
        super().__init__(settings, conditioning)
        self.network = nn.ModuleList(
            Translator(settings.width, settings.residual_blocks, settings.predict_residual) for _ in range(2)
        )
        self.domains_are_classes = settings.column == "label"
        # Between two classes, a single score separates domain 1 from domain 0.
        self.label_classifier = LabelTransferClassifier(1 if self.domains_are_classes else len(conditioning.classes))

    def create_task(self, train_data: TrainingTensors) -> TrainingTask:
        settings = self.settings
        objective = OBJECTIVES[settings.training.objective]
        indices_by_domain = list(settings.find_domains(train_data.dataset).values())
        critics = nn.ModuleList(self._create_critic() for _ in range(2))
        pools = nn.ModuleList(ImagePool(settings.image_pool_size, settings.size) for _ in range(2))

        def compute_losses(rng: torch.Generator) -> NamedLosses:
            batches = [GanBatch.sample(train_data, indices, settings.training, rng) for indices in indices_by_domain]
            reals = [batch.images * batch.fov_masks for batch in batches]
            # Critics see the intersection of both fields of view, so they cannot identify a center by its border.
            shared_fov_batch = replace(batches[0], fov_masks=batches[0].fov_masks * batches[1].fov_masks)
            prepare_critic_input = shared_fov_batch.prepare_critic_input

            translations = []
            generator_losses = []
            for domain, (batch, real) in enumerate(zip(batches, reals, strict=True)):
                inverse_translator = self.network[1 - domain]
                translation = self.network[domain](real) * batch.fov_masks
                loss = objective.compute_generator_loss(critics[1 - domain], prepare_critic_input(translation))
                loss = loss + settings.cycle_weight * F.l1_loss(inverse_translator(translation) * batch.fov_masks, real)
                if settings.identity_weight:
                    loss = loss + settings.identity_weight * F.l1_loss(inverse_translator(real) * batch.fov_masks, real)
                translations.append(translation)
                generator_losses.append(loss)
            yield "generator", torch.stack(generator_losses).sum()

            critic_losses = []
            for domain, batch in enumerate(batches):
                real = prepare_critic_input(reals[domain])
                fake = pools[domain](prepare_critic_input(translations[1 - domain]), rng)
                loss = objective.compute_critic_loss(critics[domain], real, fake, batch.interpolation_weights)
                critic_losses.append(loss)
            yield "critic", torch.stack(critic_losses).mean()

        return create_gan_task(
            settings.training,
            network=self.network,
            auxiliary_modules=nn.ModuleList([critics, pools]),
            modules_by_loss={"generator": self.network, "critic": critics},
            compute_losses=compute_losses,
        )

    def measure_stage_costs(self, train_data: TrainingTensors) -> dict[str, StageCost]:
        self._fit_label_classifier(train_data)  # loads the ResNet-18, which must not be timed
        start = time.perf_counter()
        self._fit_label_classifier(train_data)
        # Halved, because the classifier uses only a subset of a full training set.
        setup_seconds = (time.perf_counter() - start) / len(train_data) / 2
        cost = super().measure_stage_costs(train_data)["training"]
        return {"training": replace(cost, scoring_count=0, setup_seconds_per_image=setup_seconds)}

    def fit(
        self,
        train_data: TrainingTensors,
        val_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> dict[str, History]:
        """Train and keep the final weights: a realism score would select the weights that change images least."""
        indices_by_domain = list(self.settings.find_domains(train_data.dataset).values())

        def sample_previews(network: Any, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
            translations = []
            for position, rng in enumerate(rngs):
                domain = position % 2
                index = choose_random(indices_by_domain[domain], rng)
                translation = _run_translator(network[domain], train_data.images[index], train_data.label_maps[index])
                translations.append(translation)
            return torch.stack(translations)

        self._fit_label_classifier(train_data)
        preview_only = replace(validation, score=None)
        histories = self.train_gan(train_data, checkpoint_directory, seed, preview_only, sample_previews)
        if self.domains_are_classes:
            self._log_class_changes(train_data.dataset)
        return histories

    def get_available_labels(self) -> tuple[str, ...]:
        if self.domains_are_classes and self.settings.between:
            return self.settings.between
        return self.conditioning.classes

    def transform(self, dataset: Dataset, label: str | None, rng: torch.Generator) -> TransformedImage:
        """Translate random source images until the label classifier assigns `label` to a translation."""
        domains = self.settings.find_domains(dataset)
        names = list(domains)
        eligible_indices = set(find_real_indices(dataset, None if self.domains_are_classes else label))
        sources_by_domain = [
            [(domain, index) for index in indices if index in eligible_indices]
            for domain, indices in enumerate(domains.values())
        ]
        is_label_available = not self.domains_are_classes or label is None or label in names
        if not any(sources_by_domain) or not is_label_available:
            raise InputError(
                f"This model translates between {names[0]!r} and {names[1]!r}, and cannot generate {label!r}."
            )
        if self.domains_are_classes and label is None:  # sample the label in proportion to the class sizes
            domain, _ = choose_random(sources_by_domain[0] + sources_by_domain[1], rng)
            label = names[domain]

        nonempty_domains = [sources for sources in sources_by_domain if sources]
        for _ in range(_MAX_ATTEMPTS):
            sources = choose_random(nonempty_domains, rng)
            domain, index = choose_random(sources, rng)
            result = self._translate_image(dataset, index, domain, names)
            if result is not None and (label is None or label in result.labels):
                return result
        remedy = "Train for longer." if self.domains_are_classes else "Choose two centers with similar class ratios."
        raise InputError(
            f"{_MAX_ATTEMPTS} consecutive translations between {names[0]!r} and {names[1]!r} were discarded because "
            f"their class was ambiguous to a classifier fitted on the real frames. {remedy}"
        )

    def _translate_image(
        self, dataset: Dataset, index: int, domain: int, domain_names: Sequence[str]
    ) -> TransformedImage | None:
        """Translate the image at `index` out of `domain` and label it. Return None if its class is ambiguous."""
        size = self.settings.size
        source_name = domain_names[domain]
        target_name = domain_names[1 - domain]
        original = dataset.read_image(index)
        labels = dataset.select([index]).get_values("label")[0]
        mask = resize_long_side(dataset.read_mask(index), size) if self.conditioning.mask_classes else None

        letterboxed = letterbox_image(original, size)
        label_map = torch.from_numpy(create_label_map(letterboxed, np.zeros((size, size), np.uint8)))
        source = torch.from_numpy(letterboxed).permute(2, 0, 1)
        translation = _run_translator(self.network[domain], source, label_map)

        operations = f"translate {source_name} to {target_name}"
        if self.domains_are_classes:
            decision = self.label_classifier.classify_translation(source, translation, torch.tensor([domain == 1]))
            if decision.changed:
                labels = [target_name if name == source_name else name for name in labels]
                mask_classes = self.conditioning.mask_classes
                if mask is not None and source_name in mask_classes and target_name in mask_classes:
                    mask[mask == mask_classes.index(source_name)] = mask_classes.index(target_name)
            elif decision.unchanged:
                operations = f"translate towards {target_name}, still {source_name}"
            else:
                return None
        elif self.label_classifier.is_reliable.any():
            source_labels = torch.tensor([name in labels for name in self.conditioning.classes])
            decision = self.label_classifier.classify_translation(source, translation, source_labels)
            if decision.crossed_boundary.any():
                return None

        window = get_letterbox_window(original.shape[0], original.shape[1], size)
        return TransformedImage(
            image=translation.permute(1, 2, 0).numpy()[window].copy(),
            mask=mask,
            labels=labels,
            prompt="",
            source_indices=(index,),
            operations=operations,
        )

    def _create_critic(self) -> nn.Module:
        """Return a PatchGAN critic, in which each score has a receptive field of 70 px."""
        widths = [self.settings.critic_width * 2**level for level in range(4)]
        head = nn.Conv2d(widths[-1], 1, 4, padding=1)
        return create_strided_critic(widths, 3, self.settings.critic_norm, head)

    def _fit_label_classifier(self, train_data: TrainingTensors) -> None:
        dataset = train_data.dataset
        domains = self.settings.find_domains(dataset)
        groups = dataset.table["group"].tolist()
        indices = []
        for domain_indices in domains.values():
            indices += _select_evenly(sorted(domain_indices, key=groups.__getitem__), _CLASSIFIER_IMAGE_COUNT)
        classes = list(domains)[1:] if self.domains_are_classes else self.conditioning.classes
        labels = torch.from_numpy(dataset.get_label_matrix(classes))[indices]
        if (labels != labels[0]).any():
            self.label_classifier.fit(train_data.images[indices], labels, [groups[index] for index in indices])

    def _log_class_changes(self, dataset: Dataset) -> None:
        domains = self.settings.find_domains(dataset)
        names = list(domains)
        for domain, indices in enumerate(domains.values()):
            target_name = names[1 - domain]
            sampled_indices = _select_evenly(indices, _LOGGED_IMAGE_COUNT)
            results = [self._translate_image(dataset, index, domain, names) for index in sampled_indices]
            changed_count = sum(result is not None and target_name in result.labels for result in results)
            logger.info(
                f"{changed_count} of {len(results)} frames of {names[domain]} became {target_name} when translated."
            )


def _select_evenly(indices: list[int], max_count: int) -> list[int]:
    positions = np.linspace(0, len(indices) - 1, min(max_count, len(indices))).astype(int)
    return [indices[position] for position in positions]


@torch.no_grad()
def _run_translator(translator: nn.Module, image: torch.Tensor, label_map: torch.Tensor) -> torch.Tensor:
    """Translate one uint8 image (3, size, size)."""
    device = get_device()
    with device.autocast():
        masked = to_signed_images(image[None]) * (label_map != OUTSIDE_FOV).to(device.torch_device)
        return to_masked_uint8(translator(masked), label_map[None])[0]
