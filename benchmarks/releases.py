"""CPU time of `generate`, `prepare` and `audit` in this checkout and in another release, back to back.

    OMP_NUM_THREADS=1 python benchmarks/releases.py OLD_CHECKOUT DATA --out DIR [JOB...]

Each measurement is a new process that runs the command line. "Command" is that whole process. "Function" is the call
of the Python function within it, without the imports that precede the call. The old release writes the inputs of
`audit`, so that both releases can read them. DIR keeps the inputs for later runs.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

JOBS = ("generate-100", "generate-2000", "prepare-100", "prepare-2000", "audit-100", "audit-2000")
NEW_CHECKOUT = Path(__file__).resolve().parents[1]
REAL_FRAME_STRIDE = 3  # `audit` compares with a third of Kvasir-SEG
TIMED_COMMAND = """
import sys, time, endosynth, endosynth.cli
function = getattr(endosynth, sys.argv[1])

def call_timed(*args, **kwargs):
    start_time = time.process_time()
    result = function(*args, **kwargs)
    print(time.process_time() - start_time)
    return result

setattr(endosynth, sys.argv[1], call_timed)
endosynth.cli.main()
"""


def run_command(checkout, arguments):
    """Run a command with the source of `checkout`. Return the CPU seconds of the process and of the function."""
    command = [sys.executable, "-c", TIMED_COMMAND, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    start_times = os.times()
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    end_times = os.times()
    user_seconds = end_times.children_user - start_times.children_user
    system_seconds = end_times.children_system - start_times.children_system
    return user_seconds + system_seconds, float(process.stdout.splitlines()[0])


def copy_kvasir_subset(data_directory, directory, stride):
    """Copy every `stride`-th frame of Kvasir-SEG. The official split keeps the starter's frames out of the test set."""
    if directory.exists():
        return directory
    source = data_directory / "kvasir-seg"
    for subdirectory in ("images", "masks", "Data-split"):
        (directory / subdirectory).mkdir(parents=True)
    for list_name in ("Data-split/train.txt", "Data-split/val.txt"):
        names = (source / list_name).read_text().split()[::stride]
        (directory / list_name).write_text("\n".join(names))
        for name in names:
            for subdirectory in ("images", "masks"):
                shutil.copy(source / subdirectory / f"{name}.jpg", directory / subdirectory)
    return directory


def create_inputs(job, old_checkout, data_directory, directory):
    """Write the inputs of `job` unless they exist, and return its command-line arguments without `--out`."""
    if job.startswith("generate-"):
        return ["generate", "-n", job.removeprefix("generate-")]
    if job == "prepare-100":
        return ["prepare", copy_kvasir_subset(data_directory, directory / "kvasir-100", stride=10)]
    if job == "prepare-2000":
        return ["prepare", data_directory / "kvasir-v1"]
    image_count = job.removeprefix("audit-")
    frames = copy_kvasir_subset(data_directory, directory / "kvasir-third", REAL_FRAME_STRIDE)
    real = directory / "real"
    images = directory / f"generated-{image_count}"
    for output_directory, arguments in {real: ["prepare", frames], images: ["generate", "-n", image_count]}.items():
        if not (output_directory / "dataset.json").exists():
            run_command(old_checkout, [*arguments, "--out", output_directory])
    return ["audit", images, "--real", real]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old_checkout", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="by default, all")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_intermixed_args()
    for job in options.jobs or JOBS:
        arguments = create_inputs(job, options.old_checkout, options.data, options.out)
        times = []
        for release, checkout in {"old": options.old_checkout, "new": NEW_CHECKOUT}.items():
            output_directory = options.out / f"{job}-{release}"
            shutil.rmtree(output_directory, ignore_errors=True)
            times.append(run_command(checkout, [*arguments, "--out", output_directory]))
        for interface, old_seconds, new_seconds in zip(("command", "function"), *times, strict=True):
            print(f"{job}, {interface}: {old_seconds:.1f} s, now {new_seconds:.1f} s, {old_seconds / new_seconds:.2f}x")


if __name__ == "__main__":
    main()
