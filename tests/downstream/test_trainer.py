from dataclasses import replace

import pytest
import torch

from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.training.batch_sources import Batch, CachedFeatureSource
from endosynth.downstream.training.trainer import DataSource, DownstreamTrainer


def create_unloaded_source(dataset):
    return DataSource(dataset, torch.from_numpy(dataset.get_label_matrix()).float(), None, torch.arange(len(dataset)))


def test_sampling_weights_follow_mix_and_balance_classes(phantom, make_label_only_dataset):
    real = make_label_only_dataset(["polyp"] + ["healthy"] * 9)
    generated = make_label_only_dataset(["polyp", "healthy"] * 20)
    generated.table.loc[:3, "origin"] = "edited"
    sources = [
        replace(create_unloaded_source(real), mix_weight=50),
        *create_unloaded_source(generated).split_by_origin({"real": 50, "edited": 30, "synthetic": 20}),
    ]
    settings = CompareSettings(task="classification")
    trainer = DownstreamTrainer(Architecture.from_model_name("probe", phantom, settings), settings)
    weights = trainer.compute_sampling_weights(sources)
    probabilities = weights / weights.sum()
    assert [block.sum().item() for block in probabilities.split([10, 4, 36])] == pytest.approx([0.5, 0.3, 0.2])
    assert probabilities[0].item() == pytest.approx(0.25)


def test_cached_feature_source_works_under_cpu_bfloat16_autocast():
    view = Batch(torch.zeros(2, 3, 4, 4, dtype=torch.uint8), torch.ones(2, 2, 8).half(), torch.zeros(2, 2))
    with torch.autocast("cpu", torch.bfloat16):
        batch = CachedFeatureSource([view], flip_axes=()).get_batch(torch.arange(2), torch.Generator())
    assert batch.tokens.cpu().equal(torch.ones(2, 2, 8))


def test_source_that_ends_early_is_absent_from_last_steps(phantom, make_label_only_dataset):
    real = create_unloaded_source(make_label_only_dataset(["polyp", "healthy"]))
    settings = CompareSettings(task="classification")
    trainer = DownstreamTrainer(Architecture.from_model_name("probe", phantom, settings), settings)
    samples = trainer._sample_batches([real, replace(real, ends_early=True)], 10, 4, torch.Generator())
    assert (samples >= 2).sum(1).tolist() == [2] * 6 + [0] * 4
