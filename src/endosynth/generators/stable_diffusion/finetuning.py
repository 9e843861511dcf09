"""`stable-diffusion`: fine-tunes every weight of the U-Net. The text encoder and the VAE stay frozen."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import AdamW

from endosynth.errors import InputError
from endosynth.generators.base import Generator, StageCost, ValidationCallbacks
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, get_foreground
from endosynth.generators.conditioning.prompts import prepend_missing_labels
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors, choose_random
from endosynth.generators.stable_diffusion.loading import load_pipeline
from endosynth.generators.stable_diffusion.loss import FinetuningBatch, compute_denoising_loss
from endosynth.generators.stable_diffusion.resizing import fit_square_to_fov, stretch_fov_to_square
from endosynth.generators.stable_diffusion.settings import MAX_SAMPLING_STEPS, StableDiffusionSettings
from endosynth.io.tensors import Tensors
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device
from endosynth.training.loop import TrainingTask, fit, measure_step_seconds
from endosynth.training.rng import create_rng

_PIPELINE_DIRECTORY = "pipeline"
_CPU_BATCH_SIZE = 4  # for inference; classifier-free guidance doubles it inside the U-Net
_MAX_BATCH_SIZE = 16  # for inference; the VAE's activations are far larger than those of the other generators
_MAX_VALIDATION_IMAGES = 32
_VALIDATION_COUNT = 2
_UNUSED_CLASS_ID = OUTSIDE_FOV + 1  # occurs in no label map

type LossFn = Callable[[torch.Generator], torch.Tensor]


class StableDiffusion(Generator):
    settings: StableDiffusionSettings

    @cached_property
    def pipeline(self) -> Any:
        """The diffusers pipeline. It is loaded on first use, because a saved model replaces it and needs no `base`."""
        return self._load_trainable_pipeline(self.settings.base, self.settings.variant)

    def load_pretrained(self, parent: Generator) -> None:
        """Copy the parent's U-Net. All conditioning is text, so the parent's classes may differ."""
        assert isinstance(parent, StableDiffusion)
        architecture_keys = {"base", "variant", "inpainting", "rank"}
        parent_architecture = parent.settings.model_dump(include=architecture_keys)
        if self.settings.model_dump(include=architecture_keys) != parent_architecture:
            raise InputError(f"The parent model was fine-tuned with {parent_architecture}. Keep these settings.")
        self.pipeline.unet.load_state_dict(parent.pipeline.unet.state_dict())
        self.is_finetuning = True

    def measure_stage_costs(self, train_data: TrainingTensors) -> dict[str, StageCost]:
        step_seconds = measure_step_seconds(self._create_task(self._create_timing_loss_fn(train_data)))
        return {"training": StageCost(step_seconds, time_fraction=1.0, preview_count=_VALIDATION_COUNT)}

    def fit(
        self,
        train_data: TrainingTensors,
        val_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> dict[str, History]:
        """Fine-tune, and select the checkpoint by validation loss, which is far cheaper than scoring samples."""
        train_indices = self._find_trainable_indices(train_data)
        val_indices = self._find_trainable_indices(val_data)

        def sample_previews(conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
            if not self.settings.inpainting:
                return self.sample(conditions, rngs)
            indices = torch.tensor([choose_random(train_indices, rng) for rng in rngs])
            real_conditions = train_data.sample_conditions(indices, create_rng("review"))
            regions = get_foreground(real_conditions.label_maps)
            return self.inpaint(train_data.images[indices], regions, real_conditions, rngs)

        history = fit(
            self._create_task(self._create_training_loss_fn(train_data, checkpoint_directory, seed)),
            self.settings.training.steps,
            seed,
            description=f"Fine-tuning {self.settings.name}",
            checkpoint=checkpoint_directory / "training.safetensors",
            score=(lambda _: self._compute_validation_loss(val_data, val_indices)) if val_indices else None,
            preview=lambda _, step: validation.preview(sample_previews, f"training-{step:06d}"),
            validation_count=_VALIDATION_COUNT,
        )
        return {"training": history}

    def sample(self, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
        squares = self._run_pipeline(self._build_prompts(conditions), rngs, conditions.guidance, conditions.steps)
        return fit_square_to_fov(squares, conditions.label_maps)

    def inpaint(
        self, images: torch.Tensor, regions: torch.Tensor, conditions: Conditions, rngs: Sequence[torch.Generator]
    ) -> torch.Tensor:
        """Inpaint one mask class at a time, because a prompt cannot assign classes to parts of a region."""
        images = images.clone()
        region_classes = conditions.label_maps * (regions & get_foreground(conditions.label_maps))
        for class_id in region_classes[region_classes > 0].unique():
            class_regions = region_classes == class_id
            indices = class_regions.flatten(1).any(1).nonzero()[:, 0].tolist()
            class_conditions = replace(
                conditions,
                label_maps=conditions.label_maps[indices],
                labels=[conditions.labels[index] for index in indices],
                prompts=[conditions.prompts[index] for index in indices],
            )
            class_rngs = [rngs[index] for index in indices]
            images[indices] = self._inpaint_class(images[indices], class_regions[indices], class_conditions, class_rngs)
        return images

    def export_weights(self, directory: Path) -> Tensors:
        """Write the weights in the diffusers format, and return their digest, which ties those files to the model."""
        self._save_diffusers_files(directory)
        return {"digest": self._compute_unet_digest()}

    def restore_weights(self, directory: Path, tensors: Tensors) -> None:
        self._load_diffusers_files(directory)
        if not torch.equal(self._compute_unet_digest(), tensors["digest"]):
            raise InputError(
                f"The fine-tuned weights in {directory}, or their base checkpoint, have changed since training. "
                "Restore them, or train again."
            )

    def _load_trainable_pipeline(self, base: str, variant: str = "") -> Any:
        pipeline = load_pipeline(base, self.settings.inpainting, variant)
        pipeline.unet.requires_grad_(True)
        return pipeline

    def _save_diffusers_files(self, directory: Path) -> None:
        self.pipeline.save_pretrained(directory / _PIPELINE_DIRECTORY, safe_serialization=True)

    def _load_diffusers_files(self, directory: Path) -> None:
        path = directory / _PIPELINE_DIRECTORY
        if not path.is_dir():  # diffusers would interpret a missing path as a model ID
            raise InputError(f"{path} is missing. Restore it, or train again.")
        self.pipeline = self._load_trainable_pipeline(str(path))

    def _compute_unet_digest(self) -> torch.Tensor:
        digest = hashlib.sha256()
        for _, weight in sorted(self.pipeline.unet.state_dict().items()):
            digest.update(weight.cpu().contiguous().numpy().data)
        return torch.tensor(list(digest.digest()), dtype=torch.uint8)

    def _create_task(self, loss_fn: LossFn) -> TrainingTask:
        unet = self.pipeline.unet
        settings = self.settings.training
        if settings.gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        parameters = nn.ParameterList(parameter for parameter in unet.parameters() if parameter.requires_grad)
        optimizer_class: Any = partial(AdamW, fused=True) if get_device().is_cuda else AdamW
        if settings.optimiser == "adamw-8bit":
            from endosynth.generators.stable_diffusion.adamw_8bit import ResumableAdamW8bit  # optional dependency

            optimizer_class = ResumableAdamW8bit

        def compute_losses(rng: torch.Generator) -> Iterator[tuple[str, torch.Tensor]]:
            yield "denoising", loss_fn(rng)

        return TrainingTask(
            network=parameters,
            optimizers={"denoising": [optimizer_class(list(parameters), settings.learning_rate)]},
            compute_losses=compute_losses,
            max_gradient_norm=1.0,
        )

    def _create_training_loss_fn(self, train_data: TrainingTensors, checkpoint_directory: Path, seed: int) -> LossFn:
        indices = self._find_trainable_indices(train_data)
        if not indices:
            raise InputError(
                f"The masks of {train_data.dataset.root} are all empty, so there is nothing to train inpainting on."
            )
        return self._create_instance_loss_fn(train_data, indices)

    def _create_timing_loss_fn(self, train_data: TrainingTensors) -> LossFn:
        """Return a loss with the cost of the training loss. The images used for timing may all have empty masks."""
        indices = self._find_trainable_indices(train_data) or range(len(train_data))
        return self._create_instance_loss_fn(train_data, indices)

    def _create_instance_loss_fn(self, train_data: TrainingTensors, indices: Sequence[int]) -> LossFn:
        """Return the denoising loss on random batches of the real images at `indices`."""
        settings = self.settings.training

        def compute_loss(rng: torch.Generator) -> torch.Tensor:
            batch_indices = torch.tensor([choose_random(indices, rng) for _ in range(settings.batch)])
            batch = self._create_batch(train_data, batch_indices, rng, settings.prompt_dropout)
            return compute_denoising_loss(self.pipeline, batch, settings, rng)

        return compute_loss

    def _compute_validation_loss(self, val_data: TrainingTensors, indices: list[int]) -> float:
        rng = create_rng("validation")
        positions = torch.linspace(0, len(indices) - 1, min(len(indices), _MAX_VALIDATION_IMAGES)).round().long()
        losses = []
        for batch_indices in torch.tensor(indices)[positions].split(self._inference_batch_size):
            batch = self._create_batch(val_data, batch_indices, rng)
            loss = compute_denoising_loss(self.pipeline, batch, self.settings.training, rng, split_across_ranks=False)
            losses.append(loss)
        return float(torch.stack(losses).mean())

    def _find_trainable_indices(self, data: TrainingTensors) -> list[int]:
        """Return all indices or, for an inpainting checkpoint, those of the images with a nonempty mask."""
        if not self.settings.inpainting:
            return list(range(len(data)))
        return [index for index, label_map in enumerate(data.label_maps) if get_foreground(label_map).any()]

    def _create_batch(
        self, data: TrainingTensors, indices: torch.Tensor, rng: torch.Generator, prompt_dropout: float = 0
    ) -> FinetuningBatch:
        conditions = data.sample_conditions(indices, rng)
        keeps_prompt = (torch.rand(len(indices), generator=rng) >= prompt_dropout).tolist()
        if self.settings.inpainting:
            images = data.images[indices] / 255
            regions = _sample_class_regions(conditions.label_maps, rng)
            prompts = self._build_prompts(conditions, regions)
        else:
            images = stretch_fov_to_square(data.images[indices], conditions.label_maps)
            regions = get_foreground(conditions.label_maps)
            prompts = self._build_prompts(conditions)
        return FinetuningBatch(
            images=images,
            inpainting_masks=self._dilate_regions(regions),
            prompts=[prompt if keep else "" for prompt, keep in zip(prompts, keeps_prompt, strict=True)],
        )

    def _build_prompts(self, conditions: Conditions, regions: torch.Tensor | None = None) -> list[str]:
        """Join the subject, the labels and the prompt of each image.

        With inpainting `regions`, the labels are the mask classes inside the region plus the image-level labels that
        are not mask classes.
        """
        mask_classes = self.conditioning.mask_classes
        prompts = []
        for index, (labels, prompt) in enumerate(zip(conditions.labels, conditions.prompts, strict=True)):
            if regions is not None:
                class_ids = conditions.label_maps[index][regions[index]].unique().tolist()
                region_labels = [mask_classes[class_id] for class_id in class_ids if 0 < class_id < len(mask_classes)]
                labels = region_labels + [label for label in labels if label not in mask_classes]
            parts = [self.settings.subject, prepend_missing_labels(labels, prompt)]
            prompts.append(", ".join(part for part in parts if part))
        return prompts

    @property
    def _inference_batch_size(self) -> int:
        return min(_MAX_BATCH_SIZE, get_device().get_batch_size(_CPU_BATCH_SIZE, self.settings.size))

    @property
    def _margin(self) -> int:
        """Pixels by which an inpainting mask extends beyond its region, so that it includes the lesion's outline."""
        return max(1, self.settings.size // 64)

    def _dilate_regions(self, regions: torch.Tensor) -> torch.Tensor:
        """Dilate regions (n, size, size) by the margin, and return float masks (n, 1, size, size)."""
        return F.max_pool2d(regions[:, None].float(), 2 * self._margin + 1, stride=1, padding=self._margin)

    def _inpaint_class(
        self, images: torch.Tensor, regions: torch.Tensor, conditions: Conditions, rngs: Sequence[torch.Generator]
    ) -> torch.Tensor:
        prompts = self._build_prompts(conditions, regions)
        masks = self._dilate_regions(regions)
        generated = self._run_pipeline(
            prompts, rngs, conditions.guidance, conditions.steps, image=images / 255, mask_image=masks
        )
        # The VAE alters every pixel slightly, so only the masked region is pasted back, with a feathered edge.
        outer_masks = self._dilate_regions(masks[:, 0])
        alpha = F.avg_pool2d(outer_masks, 2 * self._margin + 1, stride=1, padding=self._margin, count_include_pad=False)
        alpha = alpha * (conditions.label_maps != OUTSIDE_FOV)[:, None]
        return images.float().lerp(generated * 255, alpha).round().byte()

    @torch.no_grad()
    def _run_pipeline(
        self,
        prompts: Sequence[str],
        rngs: Sequence[torch.Generator],
        guidance: float | None = None,
        steps: int | None = None,
        **inpainting_inputs: torch.Tensor,
    ) -> torch.Tensor:
        """Return images (n, 3, size, size) in 0..1 on the CPU. Inpainting requires `image` and `mask_image`."""
        settings = self.settings
        batches = []
        for start in range(0, len(prompts), self._inference_batch_size):
            batch_slice = slice(start, start + self._inference_batch_size)
            with get_device().autocast():
                output = self.pipeline(
                    prompt=list(prompts[batch_slice]),
                    generator=list(rngs[batch_slice]),
                    height=settings.size,
                    width=settings.size,
                    guidance_scale=settings.guidance if guidance is None else guidance,
                    num_inference_steps=min(steps or settings.sampling_steps, MAX_SAMPLING_STEPS),
                    output_type="pt",
                    **{name: tensor[batch_slice] for name, tensor in inpainting_inputs.items()},
                )
            batches.append(output.images.float().cpu())
        images = torch.cat(batches)
        if not images.isfinite().all():  # these would otherwise be saved as black images
            raise InputError(
                f"{settings.base} generated NaN or infinite values. Check its files, or lower the guidance scale."
            )
        return images


def _sample_class_regions(label_maps: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    """Return the region of one random foreground class per label map, since `inpaint` also handles one at a time."""
    class_ids = []
    for label_map, foreground in zip(label_maps, get_foreground(label_maps), strict=True):
        present_ids = label_map[foreground].unique().tolist()
        class_ids.append(choose_random(present_ids or [_UNUSED_CLASS_ID], rng))
    return label_maps == torch.tensor(class_ids)[:, None, None]
