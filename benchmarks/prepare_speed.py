"""Time and memory of `prepare`. Each measurement runs in a separate process.

python benchmarks/prepare_speed.py --data DIRECTORY         # a real dataset, such as Kvasir-SEG
python benchmarks/prepare_speed.py --frames 10000 100000    # small random frames, 20 per patient
python benchmarks/prepare_speed.py --frames 10000 --no-ids  # the same, with groups that must be inferred
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

FRAME_SIZE = 32
FRAMES_PER_PATIENT = 20
PREPARE_SCRIPT = """
import sys, endosynth
result = endosynth.prepare(*sys.argv[1:])
print(result.images, "frames,", result.groups, "groups")
"""


def write_random_frames(directory, frame_count, has_ids):
    rng = np.random.default_rng(0)
    shape = (FRAME_SIZE, FRAME_SIZE)
    center = (FRAME_SIZE // 2, FRAME_SIZE // 2)
    fov_mask = cv2.circle(np.zeros(shape, np.uint8), center, FRAME_SIZE * 9 // 16, 1, cv2.FILLED)[..., None]
    for patient in range(frame_count // FRAMES_PER_PATIENT):
        patient_directory = directory / ("polyp" if patient % 2 else "healthy")
        if has_ids:
            patient_directory /= f"patient_{patient}"
        patient_directory.mkdir(parents=True, exist_ok=True)
        color = rng.normal((80, 100, 170), 12)
        texture_size = rng.integers(7, 16)
        for frame in range(FRAMES_PER_PATIENT):
            texture = rng.uniform(0.6, 1.3, (texture_size, texture_size))
            shading = cv2.resize(texture, shape, interpolation=cv2.INTER_CUBIC)
            image = (shading[..., None] * color * fov_mask).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(patient_directory / f"{patient}_{frame}.jpg"), image)


def measure_prepare(name, input_directory, output_directory):
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", PREPARE_SCRIPT, input_directory, output_directory])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"prepare failed on {name}")
    wall_seconds = time.perf_counter() - start_time
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(
        f"{name}: {wall_seconds:.0f} s wall, {cpu_seconds:.0f} s CPU, {usage.ru_maxrss / 1e6:.2f} GB, "
        f"load {os.getloadavg()[0]:.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--frames", type=int, nargs="*", default=[])
    parser.add_argument("--no-ids", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if arguments.data:
            measure_prepare(arguments.data.name, arguments.data, Path(temporary_directory, "real"))
        for frame_count in arguments.frames:
            input_directory = Path(temporary_directory, f"in-{frame_count}")
            write_random_frames(input_directory, frame_count, has_ids=not arguments.no_ids)
            measure_prepare(f"{frame_count:,} frames", input_directory, Path(temporary_directory, f"out-{frame_count}"))


if __name__ == "__main__":
    main()
