"""The scene model and the renderer, combined into one generator."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from endosynth.generators.base import Generator, StageCost, ValidationCallbacks
from endosynth.generators.cascade.appearance import AppearanceEncoder, extract_class_tokens
from endosynth.generators.cascade.finetuning import adapt_state_dict
from endosynth.generators.cascade.renderer import Renderer
from endosynth.generators.cascade.renderer_training import create_renderer_task
from endosynth.generators.cascade.scene import KnownScenes, SceneModel
from endosynth.generators.cascade.scene_training import ContextFn, create_scene_task, create_validation_loss
from endosynth.generators.cascade.settings import APPEARANCE_WIDTH, SCENE_DOWNSCALE, CascadeSettings
from endosynth.generators.conditioning.masks import OUTSIDE_FOV
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.conditioning.tensors import Conditions, TrainingTensors, downscale_and_fill, encode_label_maps
from endosynth.generators.conditioning.vector_table import ConditionVectorTable
from endosynth.generators.nn.samplers import sample_noise
from endosynth.generators.nn.unet import upsample
from endosynth.io.tensors import load_tensors, save_tensors
from endosynth.migration.generators import V1_APPEARANCE_FILE
from endosynth.training import loop
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device, to_uint8
from endosynth.training.distributed import run_on_main_process
from endosynth.training.loop import TrainingTask
from endosynth.training.rng import seed_global_rng
from endosynth.training.weight_interpolation import copy_weights, interpolate_weights

_APPEARANCE_FILE = "appearance.safetensors"
_SCENE_TIME_FRACTION = 0.45
_RENDERER_TIME_FRACTION = 0.55
_RENDERER_VALIDATION_COUNT = 2
_RENDERER_SCORE_TOLERANCE = 0.25  # about the relative noise of a score on so few images
_CPU_RENDER_BATCH_SIZE = 4  # small enough for the activations to stay in the CPU cache
_TIMED_IMAGE_COUNT = 16


class Cascade(Generator):
    settings: CascadeSettings

    def __init__(self, settings: CascadeSettings, conditioning: ConditioningSpec) -> None:
        super().__init__(settings, conditioning)
        self.appearance = AppearanceEncoder()
        self.scene = SceneModel(settings.size // SCENE_DOWNSCALE, conditioning, settings.scene)
        self.renderer = Renderer(conditioning, settings.renderer)

    def load_pretrained(self, parent: Generator) -> None:
        adapted = adapt_state_dict(self.state_dict(), self.conditioning, parent)
        self.load_state_dict(adapted)
        self.is_finetuning = True

    def measure_stage_costs(self, train_data: TrainingTensors) -> dict[str, StageCost]:
        sample_context = self._create_context_fn(
            train_data, torch.zeros(len(train_data), APPEARANCE_WIDTH), get_device().torch_device
        )
        scene_seconds = loop.measure_step_seconds(self._create_scene_task(train_data, sample_context))
        # Fine-tuning skips the reconstruction phase, whose steps are faster than typical ones.
        renderer_seconds = loop.measure_step_seconds(
            create_renderer_task(
                self.renderer, train_data, sample_context, is_finetuning=True, lesion_weight=self.settings.lesion_weight
            )
        )
        timed_tensors = (train_data.images[:_TIMED_IMAGE_COUNT], train_data.label_maps[:_TIMED_IMAGE_COUNT])
        if get_device().is_accelerator:  # the first call loads kernels, which takes far longer than running them
            extract_class_tokens(*timed_tensors)
        start_time = time.perf_counter()
        tokens = extract_class_tokens(*timed_tensors)
        setup_seconds = (time.perf_counter() - start_time) / len(tokens)
        return {
            "scene": StageCost(scene_seconds, _SCENE_TIME_FRACTION, setup_seconds_per_image=setup_seconds),
            "renderer": StageCost(
                renderer_seconds,
                _RENDERER_TIME_FRACTION,
                preview_count=_RENDERER_VALIDATION_COUNT,
                scoring_count=_RENDERER_VALIDATION_COUNT,
            ),
        }

    def fit(
        self,
        train_data: TrainingTensors,
        val_data: TrainingTensors,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> dict[str, History]:
        train_codes, val_codes = self._load_or_fit_appearance(train_data, val_data, checkpoint_directory)
        sample_context = self._create_context_fn(train_data, train_codes, get_device().torch_device)
        initial_weights = copy_weights(self.scene)
        compute_val_loss = create_validation_loss(
            val_data, self._create_context_fn(val_data, val_codes, torch.device("cpu"))
        )
        scene_history = loop.fit(
            self._create_scene_task(train_data, sample_context),
            self.settings.scene.steps,
            seed,
            description="Training the scene model",
            checkpoint=checkpoint_directory / "scene.safetensors",
            score=compute_val_loss,
            validation_count=min(8, 1 + self.settings.scene.steps // 100),
        )
        if self.is_finetuning:  # the renderer is not interpolated, since it would lose the texture of the new data
            interpolate_weights(self.scene, initial_weights, compute_val_loss)
        renderer_history = self._fit_renderer(train_data, sample_context, checkpoint_directory, seed, validation)
        return {"scene": scene_history, "renderer": renderer_history}

    def sample(self, conditions: Conditions, rngs: Sequence[torch.Generator]) -> torch.Tensor:
        return self._sample_with_renderer(self.renderer, conditions, rngs)

    def inpaint(
        self, images: torch.Tensor, regions: torch.Tensor, conditions: Conditions, rngs: Sequence[torch.Generator]
    ) -> torch.Tensor:
        # Dilate the region by one scene pixel, for the lesion's shadow. `soft_regions` then feathers the edge.
        scene_regions = F.max_pool2d(regions[:, None].float(), SCENE_DOWNSCALE)
        scene_regions = F.max_pool2d(scene_regions, kernel_size=3, stride=1, padding=1)
        device = get_device().torch_device
        known = KnownScenes(
            scenes=downscale_and_fill(images, conditions.label_maps, SCENE_DOWNSCALE).to(device),
            weights=1 - scene_regions.to(device),
        )
        generated = self._sample_with_renderer(self.renderer, conditions, rngs, known)
        soft_regions = F.avg_pool2d(F.pad(scene_regions, (1, 1, 1, 1), mode="replicate"), kernel_size=3, stride=1)
        alpha = upsample(soft_regions, SCENE_DOWNSCALE) * (conditions.label_maps != OUTSIDE_FOV)[:, None]
        return images.float().lerp(generated.float(), alpha).round().byte()

    def _create_scene_task(self, train_data: TrainingTensors, sample_context: ContextFn) -> TrainingTask:
        return create_scene_task(
            self.scene,
            train_data,
            sample_context,
            is_finetuning=self.is_finetuning,
            lesion_weight=self.settings.lesion_weight,
        )

    def _create_context_fn(
        self, data: TrainingTensors, appearance_codes: torch.Tensor, device: torch.device
    ) -> ContextFn:
        table = ConditionVectorTable.from_training_tensors(data, device)
        appearance_codes = appearance_codes.to(device)

        def sample_context(indices: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
            noisy_codes = self.appearance.add_noise(appearance_codes[indices], rng)
            return torch.cat([noisy_codes, table.sample_vectors(indices, rng)], 1)

        return sample_context

    def _load_or_fit_appearance(
        self, train_data: TrainingTensors, val_data: TrainingTensors, checkpoint_directory: Path
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the appearance codes of both sets.

        They are saved with the checkpoints: recomputed on another device, the PCA axes could change sign.
        """
        v1_path = checkpoint_directory / V1_APPEARANCE_FILE
        path = v1_path if v1_path.exists() else checkpoint_directory / _APPEARANCE_FILE

        def fit_and_save() -> None:
            if not path.exists():
                train_codes, val_codes = self.appearance.fit_codes(train_data, val_data, keep_axes=self.is_finetuning)
                save_tensors(path, {"train": train_codes, "val": val_codes, **self.appearance.state_dict()})

        run_on_main_process(fit_and_save)
        tensors = load_tensors(path)
        train_codes = tensors.pop("train")
        val_codes = tensors.pop("val")
        self.appearance.load_state_dict(tensors)
        return train_codes, val_codes

    def _fit_renderer(
        self,
        train_data: TrainingTensors,
        sample_context: ContextFn,
        checkpoint_directory: Path,
        seed: int,
        validation: ValidationCallbacks,
    ) -> History:
        def score_renderer(renderer: nn.Module) -> float:
            assert validation.score is not None
            return validation.score(partial(self._sample_with_renderer, renderer))

        def preview_renderer(renderer: nn.Module, step: int) -> None:
            validation.preview(partial(self._sample_with_renderer, renderer), f"renderer-{step:06d}")

        with seed_global_rng(seed, "discriminator"):
            task = create_renderer_task(
                self.renderer,
                train_data,
                sample_context,
                is_finetuning=self.is_finetuning,
                lesion_weight=self.settings.lesion_weight,
            )
        return loop.fit(
            task,
            self.settings.renderer.steps,
            seed,
            description="Training the renderer",
            checkpoint=checkpoint_directory / "renderer.safetensors",
            score=score_renderer if validation.score else None,
            preview=preview_renderer,
            validation_count=_RENDERER_VALIDATION_COUNT,
            tolerance=_RENDERER_SCORE_TOLERANCE,
        )

    @torch.no_grad()
    def _sample_with_renderer(
        self,
        renderer: nn.Module,
        conditions: Conditions,
        rngs: Sequence[torch.Generator],
        known: KnownScenes | None = None,
    ) -> torch.Tensor:
        device = get_device()
        rngs = self.prepare_rngs(rngs)
        label_maps = device.move_tensor(conditions.label_maps)
        condition_vectors = device.move_tensor(conditions.condition_vectors)
        appearance_codes = sample_noise(rngs, condition_vectors.new_empty(1, APPEARANCE_WIDTH))
        if known is not None:  # with the mean code, an inpainted lesion takes its appearance from its surroundings
            appearance_codes = torch.zeros_like(appearance_codes)
        context = torch.cat([appearance_codes, condition_vectors], 1)
        label_channels = encode_label_maps(label_maps, self.conditioning.channel_count, SCENE_DOWNSCALE)
        scenes = self.scene.sample(
            label_channels, context, rngs, known=known, guidance=conditions.guidance, steps=conditions.steps
        )
        noise_levels = scenes.new_full((len(scenes), 1), self.settings.renderer.scene_noise)
        batch_size = device.get_batch_size(_CPU_RENDER_BATCH_SIZE, self.settings.size)
        images = []
        for start in range(0, len(scenes), batch_size):
            batch = slice(start, start + batch_size)
            noise_fn = partial(sample_noise, rngs[batch])
            with device.autocast():
                rendered = renderer(scenes[batch], label_channels[batch], context[batch], noise_levels[batch], noise_fn)
            images.append(to_uint8(rendered) * (label_maps[batch] != OUTSIDE_FOV)[:, None])
        return torch.cat(images).cpu()
