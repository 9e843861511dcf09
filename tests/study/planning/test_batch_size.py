"""The planner's batch sizes fit in the available memory, which these tests mock."""

import time
from types import SimpleNamespace

import pytest
import torch

from endosynth import InputError
from endosynth.downstream.settings import CompareSettings
from endosynth.generators.gan import base as gan_base
from endosynth.generators.gan.dcgan import Dcgan
from endosynth.generators.registry import parse_generator_settings
from endosynth.study.planning import comparison_costs
from endosynth.study.planning.batch_size import find_max_batch_sizes
from endosynth.study.planning.comparison import plan_comparison
from endosynth.study.planning.comparison_costs import SyntheticSetSpec
from endosynth.study.planning.overrides import PlanOverrides
from endosynth.study.planning.planner import plan_training
from endosynth.study.train import train_generator
from endosynth.training import loop, memory
from endosynth.training.device import Device

MB = 10**6
DEFAULT_BATCH_SIZES = {"light": 16, "heavy": 16}


@pytest.fixture
def set_free_memory(monkeypatch):
    def set_bytes(byte_count):
        monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=byte_count))

    return set_bytes


@pytest.fixture
def memory_trackers(monkeypatch):
    """The memory trackers of the planner's trial steps, which are timed as briefly as possible."""
    trackers = []

    def enforce_and_record():
        trackers.append(memory.enforce_memory_budget())
        return trackers[-1]

    monkeypatch.setattr(loop, "enforce_memory_budget", enforce_and_record)
    for module in (gan_base, comparison_costs):
        monkeypatch.setattr(module, "measure_step_seconds", lambda task, *_: loop.measure_step_seconds(task, 0))
    return trackers


def allocate_batches(batch_sizes):
    for stage, bytes_per_sample in {"light": MB // 10, "heavy": MB}.items():
        with memory.enforce_memory_budget():
            torch.zeros(batch_sizes[stage], bytes_per_sample, dtype=torch.uint8)
    return dict(batch_sizes)


def test_memory_tracker_counts_live_tensors_but_not_views():
    existing_tensor = torch.zeros(MB)
    weight = torch.ones(1000, requires_grad=True)
    with memory.MemoryTracker() as tracker:
        existing_tensor[:10].add_(1)
        for _ in range(3):
            (weight.expand(250, -1) * 2).exp().sum().backward()  # 1 MB for each result and for each gradient
    assert 2 * MB < tracker.peak_bytes < 3.1 * MB
    assert tracker.allocated_bytes < 0.01 * MB


@pytest.mark.parametrize(
    ("cgroup_line", "limit_file"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/jobs/7", "memory/jobs/7/memory.limit_in_bytes")],
)
def test_available_memory_respects_cgroup_limit(cgroup_line, limit_file, set_free_memory, tmp_path, monkeypatch):
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text(f"{900 * MB}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"3:cpuset:/\n{cgroup_line}\n")
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory.psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=500 * MB))
    set_free_memory(64_000 * MB)
    assert memory.get_available_memory(dataset_bytes=300 * MB) == pytest.approx(70 * MB)


def test_available_gpu_memory_includes_unused_reserved_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_device", lambda: Device(torch.device("cuda", 0), True))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (600, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 900)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 500)
    assert memory.get_available_memory(dataset_bytes=10**12) == pytest.approx(700)


@pytest.mark.slow
def test_find_max_batch_sizes_lowers_only_the_oversized_stage(set_free_memory):
    set_free_memory(10 * MB)
    batch_sizes, trial_result = find_max_batch_sizes("A model", DEFAULT_BATCH_SIZES, allocate_batches, 0)
    assert batch_sizes == trial_result == {"light": 16, "heavy": 4}


@pytest.mark.slow
def test_find_max_batch_sizes_allows_for_growth(set_free_memory):
    set_free_memory(10 * MB)
    batch_sizes, _ = find_max_batch_sizes("A model", DEFAULT_BATCH_SIZES, allocate_batches, 0, growth_factor=2.25)
    assert batch_sizes["heavy"] == 2


@pytest.mark.slow
def test_find_max_batch_sizes_raises_if_nothing_fits(set_free_memory):
    set_free_memory(10 * MB)
    with pytest.raises(InputError, match=r"A model does not fit .* Lower its `size`"):
        find_max_batch_sizes("A model", DEFAULT_BATCH_SIZES, allocate_batches, dataset_bytes=8 * MB)


@pytest.mark.slow
def test_plan_training_lowers_batch_sizes_to_fit_memory(few_frames, set_free_memory, memory_trackers):
    def create_plan(**training):
        generator = {"name": "dcgan", "size": 64, "width": 8, "critic_width": 8, "training": training}
        return plan_training(few_frames, PlanOverrides.from_values({"generator": generator}), time.perf_counter())

    plan = create_plan()
    assert (plan.generator.training.batch, plan.sampling_batch) == (8, 16)

    set_free_memory(1.3 * memory_trackers[0].peak_bytes)  # a step may use 70% of it
    assert create_plan().generator.training.batch == 4

    set_free_memory(MB // 10)
    plan = create_plan(batch=3)
    assert (plan.generator.training.batch, plan.sampling_batch) == (3, 1)
    with pytest.raises(InputError, match="dcgan does not fit"):
        create_plan()


@pytest.mark.slow
def test_validation_respects_sampling_batch_size(few_frames, get_tiny_settings, tmp_path, monkeypatch):
    batch_sizes = set()
    original_sample = Dcgan._sample_with_network

    def sample_and_record(generator, network, conditions, rngs):
        batch_sizes.add(len(rngs))
        return original_sample(generator, network, conditions, rngs)

    monkeypatch.setattr(Dcgan, "_sample_with_network", sample_and_record)
    settings = parse_generator_settings(get_tiny_settings("dcgan"))
    train_generator(few_frames, settings, 0, tmp_path, sampling_batch_size=5)
    assert max(batch_sizes) == 5


@pytest.mark.slow
def test_plan_comparison_lowers_batch_size_or_model_to_fit_memory(few_frames, set_free_memory, memory_trackers):
    def plan_settings(**values):
        return plan_comparison(few_frames, SyntheticSetSpec(10), CompareSettings(size=56, **values), 36_000, 0).settings

    assert plan_settings(model="probe").batch == 16
    set_free_memory(1.5 * memory_trackers[0].peak_bytes)  # the images use some of it, and a step 70% of the rest
    settings = plan_settings()
    assert settings.model in ("dinov2-middle", "multilayer", "probe")
    assert settings.batch < 16
    assert plan_settings(model="probe", batch=16).batch == 16
    with pytest.raises(InputError, match="resnet18 does not fit"):
        plan_settings(model="resnet18")
