"""A learned quality filter: an ImageNet ResNet-18, fine-tuned on the user's examples of good and bad frames."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from endosynth.data.dataset import read_dataset_image
from endosynth.errors import InputError
from endosynth.imaging.resize import letterbox_image
from endosynth.io.file_tree import FileTree
from endosynth.matching.duplicates import find_duplicates
from endosynth.preparation.convert import ConvertedFrame, convert_sources
from endosynth.preparation.results import QualityFilterScore
from endosynth.preparation.settings import PrepareSettings
from endosynth.preparation.sources.generic.directories import read_directories
from endosynth.preparation.sources.options import CLASS_DIRECTORIES, ReadOptions
from endosynth.preparation.splitting import assign_stratified_groups, count_strata_by_group
from endosynth.pretrained.hub import RESNET18, load_timm_model
from endosynth.pretrained.normalization import normalize_imagenet
from endosynth.progress import track
from endosynth.stats.proportions import compute_wilson_interval
from endosynth.training.device import get_device
from endosynth.training.loop import TrainingTask, fit
from endosynth.training.rng import seed_global_rng

LEARNED_QUALITY_ISSUE = "like the bad examples"
_IMAGE_SIZE = 128
_BATCH_SIZE = 16
_INFERENCE_BATCH_SIZE = 32
_LOADING_CHUNK_SIZE = 256
_LEARNING_RATE = 5e-4
_EPOCHS = 6
_MIN_STEPS = 30
_MAX_STEPS = 600
_MIN_EXAMPLES_PER_CLASS = 10
_SPLIT_RATIOS = (6, 2, 2)  # train, val, test


def apply_learned_filter(
    frames: Sequence[ConvertedFrame],
    *,
    test_frames: Sequence[ConvertedFrame],
    examples_tree: FileTree,
    dataset_directory: Path,
    temporary_directory: Path,
    settings: PrepareSettings,
) -> QualityFilterScore:
    """Train the filter, overwrite the `quality_issue` of all `frames`, and return the filter's held-out accuracy.

    Examples that duplicate one of `test_frames` are not used.
    """
    extracted_tree = examples_tree.extract_archive(temporary_directory / "examples-input", settings.max_unpacked_gb)
    examples_directory = temporary_directory / "examples"
    examples = _convert_examples(extracted_tree, examples_directory, settings)
    examples, group_ids = _group_examples(examples, test_frames)
    network, score = _train_classifier(examples, group_ids, examples_directory, settings.seed)
    for start in track(range(0, len(frames), _LOADING_CHUNK_SIZE), "Classifying frame quality"):
        chunk = frames[start : start + _LOADING_CHUNK_SIZE]
        logits = _predict_logits(network, _load_images(chunk, dataset_directory))
        for frame, logit in zip(chunk, logits.tolist(), strict=True):
            frame.quality_issue = LEARNED_QUALITY_ISSUE if logit > 0 else ""
    return score


def _convert_examples(tree: FileTree, output_directory: Path, settings: PrepareSettings) -> list[ConvertedFrame]:
    """Clean the examples in the same way as the frames to be classified."""
    source = read_directories(tree.unwrap(), ReadOptions(layout=CLASS_DIRECTORIES, strict=False))
    for record in source.records:
        record.labels = tuple(label.casefold() for label in record.labels)
    if {record.labels for record in source.records} != {("good",), ("bad",)}:
        raise InputError(f"{tree.root} must contain two directories, good and bad. Move the example frames into them.")
    return convert_sources([source], output_directory, settings)


def _group_examples(
    examples: Sequence[ConvertedFrame], test_frames: Sequence[ConvertedFrame]
) -> tuple[list[ConvertedFrame], np.ndarray]:
    """Return the examples that duplicate no test frame, and group IDs that are equal for duplicate examples."""
    descriptors = np.stack([frame.dct_descriptor for frame in [*test_frames, *examples]])
    test_clusters, example_clusters = np.split(find_duplicates(descriptors).cluster_ids, [len(test_frames)])
    usable_indices = np.flatnonzero(~np.isin(example_clusters, test_clusters))
    _, group_ids = np.unique(example_clusters[usable_indices], return_inverse=True)
    return [examples[index] for index in usable_indices.tolist()], group_ids


def _train_classifier(
    examples: Sequence[ConvertedFrame], group_ids: np.ndarray, directory: Path, seed: int
) -> tuple[nn.Module, QualityFilterScore]:
    is_bad = np.array([frame.record.labels == ("bad",) for frame in examples], bool)
    good_count = len(set(group_ids[~is_bad]))
    bad_count = len(set(group_ids[is_bad]))
    if min(good_count, bad_count) < _MIN_EXAMPLES_PER_CLASS:
        raise InputError(
            f"The quality filter needs {_MIN_EXAMPLES_PER_CLASS} good and {_MIN_EXAMPLES_PER_CLASS} bad examples that "
            f"differ from each other and from the test split, but has {good_count} and {bad_count}. Add examples."
        )
    counts = count_strata_by_group(group_ids, np.column_stack([is_bad, ~is_bad]))
    group_subsets = assign_stratified_groups(counts, _SPLIT_RATIOS, (1, 1, 1), np.random.default_rng(seed))
    train_indices, val_indices, test_indices = (
        torch.from_numpy(np.flatnonzero(group_subsets[group_ids] == subset)) for subset in range(3)
    )
    images = _load_images(examples, directory)
    targets = torch.from_numpy(is_bad).float()
    sampling_weights = torch.where(targets[train_indices] > 0, 1 / is_bad.sum(), 1 / (~is_bad).sum())
    device = get_device()
    with seed_global_rng(seed, "quality filter"):
        network = device.move_module(load_timm_model(RESNET18, num_classes=1))

    def compute_losses(rng: torch.Generator) -> Iterator[tuple[str, torch.Tensor]]:
        indices = train_indices[torch.multinomial(sampling_weights, _BATCH_SIZE, replacement=True, generator=rng)]
        rotation_count = int(torch.randint(4, (), generator=rng))
        batch = device.to_float_images(images[indices].rot90(rotation_count, (2, 3)))
        logits = network(normalize_imagenet(batch))[:, 0].float()
        yield "quality", F.binary_cross_entropy_with_logits(logits, targets[indices].to(device.torch_device))

    def compute_validation_loss(candidate: nn.Module) -> float:
        logits = _predict_logits(candidate, images[val_indices])
        return F.binary_cross_entropy_with_logits(logits, targets[val_indices]).item()

    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE)
    steps = int(np.clip(_EPOCHS * len(train_indices) // _BATCH_SIZE, _MIN_STEPS, _MAX_STEPS))
    task = TrainingTask(network, {"quality": [optimizer]}, compute_losses)
    fit(task, steps, seed, description="Training the quality filter", score=compute_validation_loss)

    is_correct = (_predict_logits(network, images[test_indices]) > 0) == (targets[test_indices] > 0)
    test_group_count = len(set(group_ids[test_indices.numpy()]))  # duplicates count once in the interval
    accuracy = compute_wilson_interval(float(is_correct.numpy().mean()), test_group_count)
    return network, QualityFilterScore(accuracy=accuracy, images=len(test_indices))


def _load_images(frames: Sequence[ConvertedFrame], directory: Path) -> torch.Tensor:
    """Return letterboxed uint8 images (n, 3, 128, 128)."""
    images = [letterbox_image(read_dataset_image(directory / frame.file_name), _IMAGE_SIZE) for frame in frames]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


@torch.no_grad()
def _predict_logits(network: nn.Module, images: torch.Tensor) -> torch.Tensor:
    """Return logits (n,) on the CPU. A positive logit means a bad frame."""
    device = get_device()
    batches = images.split(_INFERENCE_BATCH_SIZE)
    logits = [network(normalize_imagenet(device.to_float_images(batch))) for batch in batches]
    return torch.cat(logits)[:, 0].float().cpu()
