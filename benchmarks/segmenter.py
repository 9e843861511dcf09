"""Compare the default segmenter with a standard segmentation_models.pytorch training loop, on a prepared dataset.

    python benchmarks/segmenter.py DATA ours:224:900:8 linknet:mobilenetv3_large_100:160:600:8

`ours:SIZE:STEPS:BATCH` is endosynth's fine-tuned segmenter; `dinov2-middle`, `multilayer` or `probe` in place of `ours`
selects a model on cached features. `DECODER:ENCODER:SIZE:STEPS:BATCH` is the reference loop. Each is timed from the
files to trained weights, and scored by the same code at the resolution of the masks.

    python benchmarks/segmenter.py DATA ours:168:350:4 --synthetic IMAGES

trains each model twice: on all real frames outside the scored and test splits, and on the unfiltered IMAGES alone.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.data.leakage import check_declared_leakage
from endosynth.downstream.comparison.splits import concatenate_datasets
from endosynth.downstream.inference.predictor import Predictor
from endosynth.downstream.metrics import compute_mask_metrics
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.tasks import probabilities_to_mask
from endosynth.stats.jackknife import estimate_over_groups_and_seeds, make_jackknife_masks


class SegmentationDataset(torch.utils.data.Dataset):
    def __init__(self, dataset, transform):
        self.dataset = dataset
        self.transform = transform

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        image, mask = self.transform(self.dataset.read_image(index), tv_tensors.Mask(self.dataset.read_mask(index)))
        return image, mask.long()


def train_default_segmenter(train, model, size, steps, batch_size):
    """Return a function from an image to class probabilities.

    The reference loop selects no checkpoint, so this one validates only its last step, on one training frame.
    """
    splits = {"train": train, "val": train.select([0])}
    dataset = concatenate_datasets(
        [replace(subset, table=subset.table.assign(split=split)) for split, subset in splits.items()]
    )
    settings = CompareSettings(model=model, steps=steps, size=size, batch=batch_size, reviews=1, least_views=600)
    predictor = Predictor.fit(dataset, settings, seed=0)
    return lambda image: predictor.predict_probabilities([image])[0]


def train_reference_segmenter(train, decoder, encoder, size, steps, batch_size):
    """Return a function from an image to class probabilities."""
    torch.manual_seed(0)
    resizing = [v2.ToImage(), v2.Resize((size, size))]
    augmentation = [
        v2.RandomHorizontalFlip(),
        v2.RandomAffine(180, (0.1, 0.1), (0.8, 1.3), interpolation=v2.InterpolationMode.BILINEAR),
        v2.ColorJitter(0.2, 0.2, 0.2),
    ]
    normalization = [v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    dataset = SegmentationDataset(train, v2.Compose(resizing + augmentation + normalization))
    network = smp.create_model(decoder, f"tu-{encoder}", True, classes=2)
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
    dice_loss = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE_INDEX)
    sampler = RandomSampler(dataset, num_samples=steps * batch_size)
    for images, masks in DataLoader(dataset, batch_size, sampler=sampler):
        logits = network(images)
        loss = dice_loss(logits, masks) + F.cross_entropy(logits, masks, ignore_index=IGNORE_INDEX)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    network.eval()
    preprocess = v2.Compose(resizing + normalization)
    return lambda image: network(preprocess(image)[None]).softmax(1)[0].numpy()


def train_segmenter(model_spec, train):
    name, *parameters = (int(part) if part.isdigit() else part for part in model_spec.split(":"))
    if name in ("ours", "dinov2-middle", "multilayer", "probe"):
        return train_default_segmenter(train, "dinov2" if name == "ours" else name, *parameters)
    return train_reference_segmenter(train, name, *parameters)


@torch.no_grad()
def compute_jackknife_dice(segment_image, dataset):
    """Return the mean Dice score on all frames, and then with each block of groups excluded."""
    scores = []
    for index in range(len(dataset)):
        ground_truth = dataset.read_mask(index)
        predicted = probabilities_to_mask(segment_image(dataset.read_image(index)), ground_truth.shape)
        scores.append(compute_mask_metrics(predicted, ground_truth, 2)[0])
    subsets = np.vstack([np.ones(len(dataset)), make_jackknife_masks(dataset.table["group"], 100)])
    return subsets @ scores / subsets.sum(1)


def format_interval(jackknife_values, dataset):
    estimate = estimate_over_groups_and_seeds(jackknife_values[None], dataset.table["group"].nunique(), (0, np.inf))
    return f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"


def run_benchmark(arguments):
    real = Dataset.open(arguments.data)
    scored_frames = real.split(arguments.split)
    train_split = real.split("train")
    training_sets = {"real": train_split.select(range(len(train_split))[: arguments.frames])}
    if arguments.synthetic:
        training_sets["real"] = real.split(*{"train", "val"} - {arguments.split})
        training_sets["synthetic"] = Dataset.open(arguments.synthetic)
        check_declared_leakage(training_sets["synthetic"], real)
    for model_spec in arguments.models:
        dice = {}
        for origin, train in training_sets.items():
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            segment_image = train_segmenter(model_spec, train)
            duration = f"{time.perf_counter() - wall_start:.0f} s ({time.process_time() - cpu_start:.0f} CPU-s)"
            dice[origin] = compute_jackknife_dice(segment_image, scored_frames)
            interval = format_interval(dice[origin], scored_frames)
            print(f"{model_spec}, {len(train)} {origin}: {duration}, Dice {interval}", flush=True)
        if arguments.synthetic:
            ratio = format_interval(dice["synthetic"] / dice["real"], scored_frames)
            print(f"{model_spec}: ratio of synthetic to real {ratio}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--split", default="test", help="The split to score. Use val to select settings.")
    parser.add_argument("--frames", type=int, help="Use only this many of the training frames.")
    parser.add_argument("--synthetic", type=Path, metavar="IMAGES", help="The output of `endosynth generate`.")
    run_benchmark(parser.parse_args())
