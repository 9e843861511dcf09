"""The peak private memory of `train`, `compare` and `audit` at two dataset sizes, extrapolated to 100,000 frames.

    python benchmarks/memory.py PREPARED --out DIR [--frames 3000] [--size 512] [--skip-transformers] [COMMAND...]

Private memory is Linux's RssAnon, sampled every 20 ms. It excludes the pages of memory-mapped files, which the system
evicts when it needs to. The datasets repeat the frames of PREPARED, which must have masks, through symbolic links.
Training takes a few steps with narrow networks. The size above which an array is memory-mapped is scaled with the
frame count, so that the same arrays are mapped as with 100,000 frames.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from endosynth.data.dataset import COLUMNS, Dataset, DatasetInfo

COMMANDS = ("train", "compare", "audit")
TARGET_FRAME_COUNT = 100_000
SPLIT_FRACTIONS = {"train": 0.68, "val": 0.16, "test": 0.16}  # 300 frames fill the 48 that `train` validates on
FRAMES_PER_GROUP = 5
SYNTHETIC_COUNT = 24
SCORED_COUNT = 24
PLAN = """
[generator]
size = {size}
scene = {{steps = 4, batch = 4, widths = [16, 16, 16], sampling_steps = 2}}
renderer = {{steps = 2, batch = 2, widths = [16, 16, 16]}}
[compare]
model = "probe"
size = 112
views = 1
steps = 4
seeds = 2
arms = ["real_strong", "real_plus_synthetic"]
"""
MEASURED_COMMAND = """
import endosynth.cli
from endosynth.training import memory_map

memory_map.MAX_IN_MEMORY_BYTES = int(memory_map.MAX_IN_MEMORY_BYTES * {scale})
if {skip_transformers}:
    from timm.models.vision_transformer import Block

    Block.forward = lambda self, tokens, *args, **kwargs: tokens
endosynth.cli.main()
"""


def link_frames(source, directory, counts_by_split, origin):
    """Create a dataset whose splits repeat those of `source`, with a separate name and fingerprint for each frame."""
    if directory.exists():
        return directory
    tables = []
    for split, count in counts_by_split.items():
        frames = source.split(split)
        tables.append(frames.select(np.arange(count) % len(frames)).table[list(COLUMNS)])
    table = pd.concat(tables, ignore_index=True)
    for column, subdirectory in (("file_name", "images"), ("mask_file_name", "masks")):
        (directory / subdirectory).mkdir(parents=True)
        names = [f"{subdirectory}/{index:06d}.png" for index in table.index]
        for name, source_name in zip(names, table[column], strict=True):
            (directory / name).symlink_to((source.root / source_name).resolve())
        table[column] = names
    table["group"] = table["split"] + (table.index // FRAMES_PER_GROUP).astype(str)
    table["fingerprint"] = [f"{origin[0]}{index:015x}" for index in table.index]
    info = DatasetInfo(classes=source.info.classes, mask_classes=source.info.mask_classes)
    Dataset.create(directory, info, table.assign(origin=origin, source=""))
    return directory


def measure_peak_bytes(code, arguments, log_path):
    with log_path.open("w") as log:
        process = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stdout=log, stderr=log)
        peak_kibibytes = 0
        while process.poll() is None:
            if match := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kibibytes = max(peak_kibibytes, int(match[1]))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{arguments[0]} failed. See {log_path}.")
    return peak_kibibytes * 1024


def measure_command(command, frame_count, options):
    source = Dataset.open(options.prepared)
    counts = {split: round(fraction * frame_count) for split, fraction in SPLIT_FRACTIONS.items()}
    real = link_frames(source, options.out / f"real-{frame_count}", counts, "real")
    synthetic = link_frames(source, options.out / "synthetic", {"train": SYNTHETIC_COUNT}, "synthetic")
    plan = options.out / "plan.toml"
    plan.write_text(PLAN.format(size=options.size))
    inputs = {
        "train": [real, "--config", plan],
        "compare": [real, "--synthetic", synthetic, "--config", plan],
        "audit": [synthetic, "--real", real, "--scored", SCORED_COUNT],
    }
    output_directory = options.out / f"{command}-{frame_count}"
    shutil.rmtree(output_directory, ignore_errors=True)
    code = MEASURED_COMMAND.format(scale=frame_count / TARGET_FRAME_COUNT, skip_transformers=options.skip_transformers)
    arguments = [command, *inputs[command], "--out", output_directory]
    peak_bytes = measure_peak_bytes(code, arguments, output_directory.with_suffix(".log"))
    print(f"{command}, {frame_count} frames: {peak_bytes / 1e6:.0f} MB", flush=True)
    return peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("commands", nargs="*", choices=COMMANDS, help="by default, all")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--frames", type=int, default=3000, help="of the larger dataset; the other has a tenth")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument(
        "--skip-transformers",
        action="store_true",
        help="skip the blocks of timm's vision transformers, which saves most of the time and keeps the feature sizes",
    )
    options = parser.parse_intermixed_args()
    small_count = options.frames // 10
    for command in options.commands or COMMANDS:
        small_bytes = measure_command(command, small_count, options)
        large_bytes = measure_command(command, options.frames, options)
        bytes_per_frame = (large_bytes - small_bytes) / (options.frames - small_count)
        target_bytes = large_bytes + max(0, bytes_per_frame) * (TARGET_FRAME_COUNT - options.frames)
        print(f"{command}: {bytes_per_frame / 1e3:.1f} kB per frame, {target_bytes / 1e9:.1f} GB extrapolated")


if __name__ == "__main__":
    main()
