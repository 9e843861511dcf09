"""The script that test_distributed.py runs in each process. It writes a log of its work to RANK.json.

Usage: distributed_worker.py DATA OUTPUT_DIRECTORY GENERATOR...
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
from feature_memo import install_feature_memo

import endosynth
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.generators.generation import generate as generate_module
from endosynth.study import validation_callbacks
from endosynth.training import memory_map

DEFAULT_TIMEOUT_SECONDS = 1
FIRST_PREVIEW_SECONDS = 3


def train_generators(data, output_directory, names):
    """The first preview takes longer than PyTorch's default timeout, which `main` shortens."""
    batch_sizes = set()
    preview_count = 0
    write_png = validation_callbacks.write_png

    def write_preview_slowly(*arguments):
        nonlocal preview_count
        if preview_count == 0:
            time.sleep(FIRST_PREVIEW_SECONDS)
        preview_count += 1
        write_png(*arguments)

    def record_batch_size(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.training and torch.is_grad_enabled():
            batch_sizes.add(len(inputs[0]))

    with (
        patch.object(validation_callbacks, "write_png", write_preview_slowly),
        torch.nn.modules.module.register_module_forward_pre_hook(record_batch_size),
    ):
        for name in names:
            endosynth.train(data, output_directory / name, config=output_directory / f"{name}.toml")
    return {"preview_count": preview_count, "batch_sizes": sorted(batch_sizes)}


def generate_images(model_directory, output_directory):
    write_image = generate_module.write_png_with_source_type
    with patch.object(generate_module, "write_png_with_source_type", wraps=write_image) as spy:
        endosynth.generate(model_directory, 11, output_directory / "generated", batch=2)
    return {"image_names": [call.args[0].name for call in spy.call_args_list]}


def run_study(output_directory):
    with patch.object(DownstreamTrainer, "fit", autospec=True, side_effect=DownstreamTrainer.fit) as spy:
        endosynth.run(output_directory / "few_frames", output_directory / "run", config=output_directory / "study.toml")
    return {"training_run_count": spy.call_count}


def main():
    install_feature_memo()
    torch.distributed.distributed_c10d.default_pg_timeout = timedelta(seconds=DEFAULT_TIMEOUT_SECONDS)
    memory_map.MAX_IN_MEMORY_BYTES = 0  # so that the processes share even these few frames through files
    data = sys.argv[1]
    output_directory = Path(sys.argv[2])
    names = sys.argv[3:]
    log = train_generators(data, output_directory, names)
    log |= generate_images(output_directory / names[0], output_directory)
    log |= run_study(output_directory)
    (output_directory / f"{os.environ['RANK']}.json").write_text(json.dumps(log))


if __name__ == "__main__":
    main()
