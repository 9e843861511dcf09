"""`dreambooth-lora`: low-rank adapters (Hu et al., 2022) on the U-Net's attention layers, with prior preservation."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

from endosynth.errors import InputError
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import TrainingTensors
from endosynth.generators.stable_diffusion.finetuning import LossFn, StableDiffusion
from endosynth.generators.stable_diffusion.loading import load_pipeline
from endosynth.generators.stable_diffusion.loss import FinetuningBatch, compute_denoising_loss
from endosynth.generators.stable_diffusion.settings import DreamboothSettings
from endosynth.io.tensors import Tensors, add_prefix, load_tensors, save_tensors, select_prefix
from endosynth.training.distributed import distribute_jobs
from endosynth.training.rng import create_rng, seed_global_rng

ADAPTER_FILE = Path("adapter", "pytorch_lora_weights.safetensors")  # the file name that `load_lora_weights` expects
_CLASS_IMAGES_PER_FILE = 4


class DreamboothLora(StableDiffusion):
    settings: DreamboothSettings

    def __init__(self, settings: DreamboothSettings, conditioning: ConditioningSpec) -> None:
        super().__init__(settings, conditioning)
        # The global RNG is seeded during construction, but the adapter is created later, with the pipeline.
        self._adapter_seed = int(torch.randint(2**62, ()))

    def _load_trainable_pipeline(self, base: str, variant: str = "") -> Any:
        pipeline = load_pipeline(base, self.settings.inpainting, variant)
        config = LoraConfig(
            r=self.settings.rank,
            lora_alpha=self.settings.rank,  # diffusers assumes alpha = rank for a file without metadata
            init_lora_weights="gaussian",
            target_modules=["to_q", "to_k", "to_v", "to_out.0"],
        )
        with seed_global_rng(self._adapter_seed):
            pipeline.unet.add_adapter(config)
        return pipeline

    def _get_adapter_weights(self) -> Tensors:
        return add_prefix("unet", get_peft_model_state_dict(self.pipeline.unet))

    def _save_diffusers_files(self, directory: Path) -> None:
        save_tensors(directory / ADAPTER_FILE, self._get_adapter_weights())

    def _load_diffusers_files(self, directory: Path) -> None:
        path = directory / ADAPTER_FILE
        saved_weights = load_tensors(path, migrate=False)
        # peft ignores unknown keys, which would silently leave the base checkpoint unchanged.
        actual = {(name, weight.shape) for name, weight in saved_weights.items()}
        expected = {(name, weight.shape) for name, weight in self._get_adapter_weights().items()}
        if actual != expected:
            example_name, _ = min(actual ^ expected)
            raise InputError(
                f"{path} does not match {self.settings.base}: {len(actual - expected)} tensors are unexpected and "
                f"{len(expected - actual)} are missing, such as {example_name}. Restore it, or train again."
            )
        set_peft_model_state_dict(self.pipeline.unet, select_prefix("unet", saved_weights))

    def _create_training_loss_fn(self, train_data: TrainingTensors, checkpoint_directory: Path, seed: int) -> LossFn:
        instance_loss_fn = super()._create_training_loss_fn(train_data, checkpoint_directory, seed)
        if not self.settings.prior.weight:
            return instance_loss_fn
        return self._add_prior_loss(instance_loss_fn, self._sample_class_images(checkpoint_directory, seed))

    def _create_timing_loss_fn(self, train_data: TrainingTensors) -> LossFn:
        instance_loss_fn = super()._create_timing_loss_fn(train_data)
        if not self.settings.prior.weight:
            return instance_loss_fn
        return self._add_prior_loss(instance_loss_fn, train_data.images)  # any images cost the same time

    def _add_prior_loss(self, instance_loss_fn: LossFn, class_images: torch.Tensor) -> LossFn:
        prior = self.settings.prior
        training = self.settings.training

        def compute_loss(rng: torch.Generator) -> torch.Tensor:
            images = class_images[torch.randint(len(class_images), (training.batch,), generator=rng)] / 255
            batch = FinetuningBatch(
                images=images, inpainting_masks=torch.ones_like(images[:, :1]), prompts=[prior.prompt] * training.batch
            )
            return instance_loss_fn(rng) + prior.weight * compute_denoising_loss(self.pipeline, batch, training, rng)

        return compute_loss

    def _sample_class_images(self, checkpoint_directory: Path, seed: int) -> torch.Tensor:
        """Return uint8 images (n, 3, size, size) from the base checkpoint. They are cached for a resumed run."""
        prior = self.settings.prior
        size = self.settings.size
        starts = range(0, prior.image_count, _CLASS_IMAGES_PER_FILE)
        paths_by_start = {start: checkpoint_directory / f"prior-{start:05d}.safetensors" for start in starts}

        def write_images(start: int) -> None:
            stop = min(start + _CLASS_IMAGES_PER_FILE, prior.image_count)
            rngs = [create_rng(seed, "prior", index) for index in range(start, stop)]
            prompts = [prior.prompt] * len(rngs)
            if self.settings.inpainting:  # mask the whole image, so that its content is irrelevant
                ones = torch.ones(len(rngs), 3, size, size)
                images = self._run_pipeline(prompts, rngs, image=ones, mask_image=ones[:, :1])
            else:
                images = self._run_pipeline(prompts, rngs)
            save_tensors(paths_by_start[start], {"images": (images * 255).round().byte()})

        missing_starts = [start for start, path in paths_by_start.items() if not path.exists()]
        self.pipeline.unet.disable_adapters()
        distribute_jobs(missing_starts, write_images, "Sampling class images for prior preservation")
        self.pipeline.unet.enable_adapters()
        return torch.cat([load_tensors(path)["images"] for path in paths_by_start.values()])
