"""The training task and validation loss of the scene model."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Optimizer

from endosynth.generators.cascade.scene import AUGMENTATION_LABEL_WIDTH, SceneModel
from endosynth.generators.cascade.settings import FINETUNING_LEARNING_RATE_SCALE, SCENE_DOWNSCALE
from endosynth.generators.conditioning.tensors import TrainingTensors, downscale_and_fill, encode_label_maps
from endosynth.training.augmentation import make_affine_matrices, sample_symmetric_uniform, warp_images
from endosynth.training.batch_loader import BatchLoader
from endosynth.training.device import get_device
from endosynth.training.distributed import get_rank_slice
from endosynth.training.loop import TrainingTask
from endosynth.training.muon import create_muon_optimizers
from endosynth.training.rng import create_rng

# Maps image indices to their noisy appearance codes, concatenated with their condition vectors. The indices, the
# generator and the result are on one device.
type ContextFn = Callable[[torch.Tensor, torch.Generator], torch.Tensor]

_GUIDE_STEP_FRACTION = 0.2  # the probability that a step also trains the guide network
_AUGMENTATION_PROBABILITY = 0.7
# About four times a typical norm. On new data, an outlier can otherwise dominate Muon's momentum and cause divergence.
_MAX_FINETUNING_GRADIENT_NORM = 2.0
_VALIDATION_SAMPLE_COUNT = 256
_CPU_VALIDATION_BATCH_SIZE = 32
_MAX_CALIBRATION_IMAGES = 2048


def create_scene_task(
    model: SceneModel,
    train_data: TrainingTensors,
    sample_context: ContextFn,
    *,
    is_finetuning: bool,
    lesion_weight: float,
) -> TrainingTask:
    """Calibrate `model` on `train_data`, move it to the device and return the task that trains it and its guide."""
    settings = model.settings
    device = get_device()
    scenes_and_labels = _compute_large_scenes(train_data)
    calibration_stride = math.ceil(len(train_data) / _MAX_CALIBRATION_IMAGES)
    model.calibrate(F.avg_pool2d(scenes_and_labels[::calibration_stride], 2)[:, :3], keep_axes=is_finetuning)
    device.move_module(model)
    loader = BatchLoader([scenes_and_labels], settings.batch)
    is_guide_step = False

    def schedule_guide(progress: float) -> None:
        nonlocal is_guide_step
        is_guide_step = _sample_guide_step(create_rng("guide", progress))

    def compute_losses(rng: torch.Generator) -> Iterator[tuple[str, torch.Tensor]]:
        indices, (batch,) = loader.sample_batch(rng)
        augmentation_labels, matrices = _sample_augmentations(settings.batch, rng)
        augmented = F.avg_pool2d(warp_images(batch, matrices), 2)
        context = torch.cat([augmentation_labels, sample_context(indices, rng)], 1)
        inputs = (augmented[:, :3], augmented[:, 3:], context, rng, get_rank_slice(settings.batch))
        yield "scene", model.compute_loss(*inputs, lesion_weight=lesion_weight)
        # The host cannot branch on an accelerator's random numbers without waiting for them.
        should_train_guide = is_guide_step if device.is_accelerator else _sample_guide_step(rng)
        if should_train_guide:
            yield "guide", model.compute_loss(*inputs, guidance=0, lesion_weight=lesion_weight)

    learning_rate = settings.learning_rate * (FINETUNING_LEARNING_RATE_SCALE if is_finetuning else 1)
    optimizers: dict[str, Sequence[Optimizer]] = {
        "scene": create_muon_optimizers(model.main, learning_rate, learning_rate / 5, weight_decay=0.02),
        "guide": create_muon_optimizers(model.guide, learning_rate, learning_rate / 5, weight_decay=0.02),
    }
    return TrainingTask(
        network=model,
        optimizers=optimizers,
        compute_losses=compute_losses,
        ema_span=0.05,
        max_gradient_norm=_MAX_FINETUNING_GRADIENT_NORM if is_finetuning else 0,
        before_step=schedule_guide,
        uses_device_rng=True,
        prefetch=loader.prefetch,
        get_graph_key=(lambda: is_guide_step) if loader.is_resident else None,
    )


def _sample_guide_step(rng: torch.Generator) -> bool:
    return bool(torch.rand((), generator=rng) < _GUIDE_STEP_FRACTION)


def _compute_large_scenes(data: TrainingTensors) -> torch.Tensor:
    """Return the scenes followed by their label channels, at twice the resolution so that rotated ones stay sharp."""
    device = get_device()
    downscale = SCENE_DOWNSCALE // 2

    def downscale_chunk(images: torch.Tensor, label_maps: torch.Tensor) -> torch.Tensor:
        label_maps = device.move_tensor(label_maps)
        scenes = downscale_and_fill(device.move_tensor(images), label_maps, downscale)
        return torch.cat([scenes, encode_label_maps(label_maps, data.conditioning.channel_count, downscale)], 1)

    return data.map_chunks(downscale_chunk, "large scenes")


def _sample_augmentations(count: int, rng: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Return augmentation labels (count, AUGMENTATION_LABEL_WIDTH) and the matching affine matrices (count, 2, 3).

    The labels are two flips and a quarter turn (0 or 1), then a rotation and a zoom (-1..1). The network receives them
    in training and zeros in sampling, so the augmentations do not leak into its samples (Karras et al., 2022).
    """
    labels = sample_symmetric_uniform(rng, count, AUGMENTATION_LABEL_WIDTH)
    is_enabled = torch.rand(labels.shape, generator=rng, device=rng.device) < _AUGMENTATION_PROBABILITY
    labels = labels * is_enabled
    labels[:, :3] = (labels[:, :3] > 0).float()
    flip_signs = 1 - 2 * labels[:, :2]
    # The rotation is at most 0.3 radians beyond the quarter turn, and the zoom is between 1 and 1.3.
    angle = labels[:, 2] * math.pi / 2 + labels[:, 3] * 0.3
    zoom = 1 + 0.3 * labels[:, 4].abs()
    shift = sample_symmetric_uniform(rng, count, 2) * (1 - 1 / zoom[:, None])
    return labels, make_affine_matrices(flip_signs, angle, zoom, shift)


def create_validation_loss(val_data: TrainingTensors, sample_context: ContextFn) -> Callable[[nn.Module], float]:
    """Return a function that computes a scene model's loss on `val_data`, always with the same noise.

    `sample_context` must work on the CPU.
    """
    rng = create_rng("scene score")
    device = get_device().torch_device
    indices = torch.randint(len(val_data), (_VALIDATION_SAMPLE_COUNT,), generator=rng)
    scene_chunks = []
    label_chunks = []
    for chunk in indices.split(_CPU_VALIDATION_BATCH_SIZE):
        label_maps = val_data.label_maps[chunk].to(device)
        scene_chunks.append(downscale_and_fill(val_data.images[chunk].to(device), label_maps, SCENE_DOWNSCALE))
        label_chunks.append(encode_label_maps(label_maps, val_data.conditioning.channel_count, SCENE_DOWNSCALE))
    scenes = torch.cat(scene_chunks)
    label_channels = torch.cat(label_chunks)
    batch_size = get_device().get_batch_size(_CPU_VALIDATION_BATCH_SIZE, val_data.images.shape[-1])
    context = F.pad(sample_context(indices, rng), (AUGMENTATION_LABEL_WIDTH, 0)).to(device)

    def compute_validation_loss(model: nn.Module) -> float:
        assert isinstance(model, SceneModel)
        losses = []
        for start in range(0, _VALIDATION_SAMPLE_COUNT, batch_size):
            batch = slice(start, start + batch_size)
            loss = model.compute_loss(scenes, label_channels, context, create_rng("scene score noise"), batch)
            losses.append(loss.item())
        return fmean(losses)

    return compute_validation_loss
