"""Everything that needs a GPU: the throughput of `cascade` beside commit 2728154, the `gpu` tests and a short `run`.

python benchmarks/gpu.py BASELINE --out DIR [--only throughput,tests,run] [--data DATA] [--tiny]

BASELINE is a checkout of commit 2728154. The throughput jobs run one at a time; the tests and the run follow in
parallel. A failed job does not stop the others. Each writes a log to DIR, and DIR/results.json has the results so far.
Without --data, the run uses simulated frames. --tiny checks this script on a CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
PARTS = ("throughput", "tests", "run")
TINY_STAGE = {"widths": (16, 16, 16), "batch": 2}
TINY_SETTINGS = {"size": 64, "scene": TINY_STAGE | {"sampling_steps": 2}, "renderer": TINY_STAGE}
RUN_PLAN = """
[generator]
scene = {{steps = {steps}}}
renderer = {{steps = {steps}}}
[images]
count = 64
[compare]
model = "probe"
size = 112
steps = 20
seeds = 3
arms = ["real_light", "real_strong", "real_plus_synthetic", "synthetic_only"]
"""


def run_job(name, arguments, options, *, source=REPOSITORY, use_graphs=False):
    """Run Python with `arguments` and the package in `source`. Return the exit status, the time and the last line."""
    search_path = os.pathsep.join(filter(None, [str(source / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "ENDOSYNTH_CUDA_GRAPHS": str(int(use_graphs))}
    log_path = options.out / f"{name}.log"
    start_time = time.perf_counter()
    with log_path.open("w") as log:
        command = [sys.executable, *map(str, arguments)]
        try:
            status = subprocess.run(
                command, cwd=REPOSITORY, env=environment, stdout=log, stderr=log, timeout=options.timeout
            ).returncode
        except subprocess.TimeoutExpired:
            status = "timeout"
    lines = log_path.read_text().splitlines() or [""]
    last_line = next((line for line in reversed(lines) if line.startswith('{"')), lines[-1])
    result = {"status": status, "seconds": round(time.perf_counter() - start_time), "output": last_line}
    print(name, result, flush=True)
    return result


def list_throughput_jobs(options):
    """Return (name, source tree, settings, whether to capture graphs) for each measurement."""
    from endosynth.generators.registry import GENERATOR_SPECS

    planned = {**GENERATOR_SPECS["cascade"].gpu_settings, "noise": "counter"}
    batch_sizes = {stage: {"batch": planned[stage]["batch"]} for stage in ("scene", "renderer")}
    same_networks = batch_sizes | {"noise": "counter"}  # the release's widths and image size
    jobs = [
        ("release", options.baseline, {"renderer": {"batch": 8}}, False),  # its default on a GPU
        ("same-networks-eager", REPOSITORY, same_networks, False),
        ("same-networks-graphs", REPOSITORY, same_networks, True),
        ("planned-512-eager", REPOSITORY, planned, False),
        ("planned-512-graphs", REPOSITORY, planned, True),
        ("release-large-batches", options.baseline, batch_sizes, False),
    ]
    if options.tiny:
        return [(name, source, settings | TINY_SETTINGS, graphs) for name, source, settings, graphs in jobs[:3:2]]
    return jobs


def write_simulated_frames(directory, source, options, patient_count):
    """Write a prepared dataset in the format of the package in `source`."""
    size = 64 if options.tiny else 384
    code = (
        "import pathlib, sys; from endosynth.data.phantom import write_phantom; "
        f"write_phantom(pathlib.Path(sys.argv[1]), patients={patient_count}, frames=4, size={size})"
    )
    if not directory.exists():
        run_job(directory.name, ["-c", code, directory], options, source=source)
    return directory


def run_study(options):
    data = options.data or write_simulated_frames(options.out / "study-frames", REPOSITORY, options, 30)
    plan_path = options.out / "plan.toml"
    plan_path.write_text(RUN_PLAN.format(steps=4 if options.tiny else 150))
    arguments = ["-m", "endosynth", "run", data, "--out", options.out / "run", "--config", plan_path]
    return run_job("run", [*arguments, *(["--generator", "cascade:tiny"] if options.tiny else [])], options)


def run_tests(name, selection, options):
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", "gpu", "-k", selection]
    return run_job(name, [*arguments, "tests/generators/test_gpu.py"], options)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=lambda text: Path(text).resolve())
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--data", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", type=lambda text: text.split(","), default=PARTS)
    parser.add_argument("--timeout", type=float, default=300, help="for each job, in seconds")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if unknown_parts := set(options.only) - set(PARTS):
        parser.error(f"--only accepts {', '.join(PARTS)}, not {min(unknown_parts)}")
    return options


def main():
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(REPOSITORY / "src"))
    results = {}

    def record_result(name, result):
        results[name] = result
        (options.out / "results.json").write_text(json.dumps(results, indent=2))

    describe_device = "from endosynth.training.device import get_device; print(get_device())"
    record_result("device", run_job("device", ["-c", describe_device], options))
    if "throughput" in options.only:
        # The release cannot read a newer format, so it writes the frames for both.
        frames = write_simulated_frames(options.out / "throughput-frames", options.baseline, options, 10)
        for name, source, settings, use_graphs in list_throughput_jobs(options):
            arguments = [REPOSITORY / "benchmarks" / "gpu_throughput.py", frames, json.dumps(settings)]
            record_result(name, run_job(name, arguments, options, source=source, use_graphs=use_graphs))

    with ThreadPoolExecutor() as executor:
        futures = {}
        if "tests" in options.only:
            # Separate processes, because a failed graph capture can leave the CUDA context unusable.
            futures["tests"] = executor.submit(run_tests, "tests", "not graphs", options)
            futures["graph-tests"] = executor.submit(run_tests, "graph-tests", "graphs", options)
        if "run" in options.only:
            futures["run"] = executor.submit(run_study, options)
        for name, future in futures.items():
            record_result(name, future.result())
    sys.exit(any(result["status"] != 0 for result in results.values()))


if __name__ == "__main__":
    main()
