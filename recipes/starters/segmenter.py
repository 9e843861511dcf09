"""Train the bundled weights of `dinov2-middle` on generated polyps. No real frame is read.

    python recipes/starters/segmenter.py OUT

The result is OUT/weights.safetensors. Repeating the command resumes it.
"""

import argparse
from pathlib import Path

import torch
from torch.nn import functional as F

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.data.loading import load_frames
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.models.starter_weights import compress_weights
from endosynth.downstream.settings import MIDDLE_BLOCKS_MODEL, CompareSettings
from endosynth.downstream.tasks import infer_target
from endosynth.downstream.training.batch_sources import AugmentedBatchSource, Batch, CachedFeatureSource
from endosynth.downstream.training.trainer import DataSource, DownstreamTrainer
from endosynth.io.tensors import save_tensors
from endosynth.pretrained.dinov2 import DINOV2_MODEL
from endosynth.training.augmentation import STRONG
from endosynth.training.loop import fit
from endosynth.training.rng import create_rng

IMAGE_COUNTS = {"starter": 2250, "starter:0.1": 2000}  # two generators, so that neither's artifacts are a reliable cue
SHAPE = (168, 168)
VIEW_COUNT = 2
STEPS = 3000
BATCH_SIZE = 4
MIN_RESOLUTION = 56
MAX_NOISE_DEVIATION = 0.02


class DegradedBatchSource(AugmentedBatchSource):
    """Adds random blur and noise, which hide the fine texture by which a generated lesion could be recognized."""

    def get_batch(self, indices: torch.Tensor, rng: torch.Generator) -> Batch:
        batch = super().get_batch(indices, rng)
        return batch._replace(images=torch.cat([degrade_image(image, rng) for image in batch.images.split(1)]))


def degrade_image(image: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    resolution = int(torch.randint(MIN_RESOLUTION, SHAPE[0] + 1, (), generator=rng))
    downscaled = F.interpolate(image, resolution, mode="bilinear", antialias=True)
    blurred = F.interpolate(downscaled, SHAPE, mode="bicubic")
    noise = torch.randn(image.shape, generator=rng) * MAX_NOISE_DEVIATION * torch.rand((), generator=rng)
    return (blurred + noise.to(image.device)).clamp(0, 1)


def create_source(images: Dataset, architecture: Architecture, seed: int, cache_directory: Path) -> DataSource:
    labels = torch.zeros(len(images), 0)
    source = DegradedBatchSource(load_frames(images, SHAPE), labels, STRONG)
    rng = create_rng(seed, "views")
    batches = CachedFeatureSource.from_images(source, VIEW_COUNT, rng, cache_directory, architecture.token_layers)
    return DataSource(images, labels, batches, torch.arange(len(images)))


def train_segmenter(output_directory: Path) -> None:
    datasets = []
    for seed, (model, count) in enumerate(IMAGE_COUNTS.items()):
        directory = output_directory / f"images-{seed}"
        endosynth.generate(model, count, directory, seed=seed)
        datasets.append(Dataset.open(directory))
    target = infer_target(datasets[0], "segmentation")
    architecture = Architecture(
        name=MIDDLE_BLOCKS_MODEL, encoder=DINOV2_MODEL, target=target, shape=SHAPE, head="linear"
    )
    sources = [
        create_source(images, architecture, seed, output_directory / "tokens") for seed, images in enumerate(datasets)
    ]
    task = DownstreamTrainer(architecture, CompareSettings()).create_training_task(sources, STEPS, BATCH_SIZE, seed=0)
    fit(task, STEPS, seed=0, checkpoint=output_directory / "checkpoint.safetensors")
    weights = compress_weights(task.network.cpu(), architecture.build_network())
    save_tensors(output_directory / "weights.safetensors", weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    train_segmenter(parser.parse_args().out)
