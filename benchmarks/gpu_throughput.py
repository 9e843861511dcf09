"""Print the images per second at which `cascade` trains and samples, as JSON. `gpu.py` starts this script.

python benchmarks/gpu_throughput.py DATASET SETTINGS_JSON

It works with this source tree or with that of commit 2728154, whichever is on PYTHONPATH. Sampling is timed at the
generator, with its default batch size, so it excludes the creation of masks and the writing of files. Several processes
can start at once: a lock beside DATASET lets one measure at a time.
"""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import timm  # noqa: F401  # imported before the lock is taken
import torch
from filelock import FileLock

from endosynth.data.dataset import Dataset
from endosynth.generators.cascade.generator import Cascade
from endosynth.generators.cascade.settings import CascadeSettings

SAMPLING_SECONDS = 2.0
RELEASE_SAMPLING_BATCH_SIZE = 16


def measure_current(dataset, settings):
    from endosynth.generators.conditioning.spec import ConditioningSpec
    from endosynth.generators.conditioning.tensors import TrainingTensors
    from endosynth.generators.generation.request import DEFAULT_BATCH_SIZE
    from endosynth.training.device import get_device

    conditioning = ConditioningSpec(
        classes=dataset.info.classes, mask_classes=dataset.info.mask_classes, text_conditioned=False
    )
    data = TrainingTensors.from_dataset(dataset, settings.size, conditioning)
    generator = Cascade(settings, conditioning)
    costs = generator.measure_stage_costs(data)
    batch_size = get_device().get_batch_size(DEFAULT_BATCH_SIZE, settings.size)
    return costs, measure_sampling(generator.eval().sample, data.sample_conditions, len(data), batch_size)


def measure_release(dataset, settings):
    """Like `measure_current`, with the names of commit 2728154."""
    from endosynth.generators.conditions import Examples, Vocabulary

    conditioning = Vocabulary(classes=dataset.info.classes, mask_classes=dataset.info.mask_classes, reads_text=False)
    data = Examples.load(dataset, settings.size, conditioning)
    generator = Cascade(settings, conditioning)
    costs = generator.time_stages(data)
    return costs, measure_sampling(generator.eval().draw, data.conditions, len(data), RELEASE_SAMPLING_BATCH_SIZE)


def measure_sampling(sample, sample_conditions, image_count, batch_size):
    """Return the images per second. `sample` returns CPU tensors, so each call waits for the device."""
    conditions = sample_conditions(torch.arange(batch_size) % image_count, torch.Generator())

    def sample_batch():
        sample(conditions, [torch.Generator().manual_seed(index) for index in range(batch_size)])

    sample_batch()
    batch_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < SAMPLING_SECONDS:
        sample_batch()
        batch_count += 1
    return batch_count * batch_size / (time.perf_counter() - start_time)


def main():
    dataset = Dataset.open(Path(sys.argv[1]))
    settings = CascadeSettings.model_validate_json(sys.argv[2])
    measure = measure_current if find_spec("endosynth.training") else measure_release
    if torch.cuda.is_available():
        torch.cuda.init()
    with FileLock(f"{dataset.root}.lock"):
        costs, sampling_rate = measure(dataset, settings)
    rates = {stage: getattr(settings, stage).batch / cost.seconds_per_step for stage, cost in costs.items()}
    print(json.dumps({name: round(rate, 1) for name, rate in (rates | {"sampling": sampling_rate}).items()}))


if __name__ == "__main__":
    main()
