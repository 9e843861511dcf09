"""Time every command and its Python function, on a small input and on one ten times as large, and against peers.

    python benchmarks/commands.py DATA --out DIR [--only NAME ...] [--frames 30] [--images 20] [--model MODEL]

DATA is CVC-ClinicDB, or any directory with two subdirectories: frames, and PNG masks with the same names. Training
runs a few fixed steps, so that the timings show the work that grows with the input. Repeat the command to resume.
`--only` also runs the dependencies of its jobs. Two jobs run only if it names them: `demo`, and `default-run`, which is
`endosynth run DATA` without options.

Each job runs once, in a new process. The command-line measurements cover that whole process. The function measurements
cover the call of the Python function without its imports, as in a notebook that has already loaded the libraries.
"""

import argparse
import os
import sys
from pathlib import Path

from commands_jobs import DEFAULT_JOBS, JOBS, PEER_COMPARISONS, STAGE_FILES, JobFailedError, JobRunner

from endosynth.io.output_directory import lock_output_directory

TIMING_NOISE_FACTOR = 1.1
MIN_MEMORY_MB = 10  # smaller differences are allocator noise
FUNCTION_COLUMNS = ["Function, wall", "CPU", "Peak MB"]


def try_measure(measure, name):
    """Return the measurements, or None if the job failed."""
    try:
        return measure(name)
    except JobFailedError:
        return None


def format_cell(results, *keys, format_spec=".1f"):
    """Format the value at the nested `keys` of each input size's measurements."""

    def format_value(value):
        if value is None:
            return "failed"
        for key in keys:
            if key not in value:
                return "–"
            value = value[key]
        return format(value, format_spec)

    return " / ".join(map(format_value, results))


def format_function_cells(results):
    return [
        format_cell(results, "function", "wall"),
        format_cell(results, "function", "cpu"),
        format_cell(results, "peak", format_spec=",.0f"),
    ]


def format_growth(results, scale):
    """Say whether the function's CPU time or added memory grew faster than its input. Start-up costs are excluded."""
    if len(results) < 2 or None in results:
        return "–"
    small, large = results
    note = ""
    if "exported_count" in small:
        scale = large["exported_count"] / small["exported_count"]
        note = f"; {format_cell(results, 'exported_count', format_spec=',')} exported"
    ratios = {
        "time": large["function"]["cpu"] / small["function"]["cpu"],
        "memory": large["function"]["memory"] / max(small["function"]["memory"], MIN_MEMORY_MB),
    }
    superlinear = [name for name, ratio in ratios.items() if ratio > TIMING_NOISE_FACTOR * scale]
    verdict = f"**{' and '.join(superlinear)}**" if superlinear else "no"
    return f"{verdict} (×{ratios['time']:.1f}, ×{ratios['memory']:.1f}{note})"


def format_title(job_name):
    return "`--help`" if job_name == "help" else f"`{job_name.replace('readers-', 'readers ')}`"


def print_table(header, rows):
    if not rows:
        return
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def print_report(command_results, peer_results, sizes, scale):
    thread_count = os.environ.get("OMP_NUM_THREADS", "not set")
    summary = f"Cores: {os.process_cpu_count()}. OMP_NUM_THREADS: {thread_count}. Times are in seconds."
    if scale > 1:
        summary += f" Pairs of values are for the input as given and for one {scale} times as large."
    print(f"{summary}\n")

    command_rows = []
    stage_rows = []
    for name, results in command_results.items():
        title = format_title(name)
        description = JOBS[name].input_description.format(**sizes) or "–"
        process_cells = [format_cell(results, "wall"), format_cell(results, "cpu")]
        growth = format_growth(results, scale)
        command_rows.append([title, description, *process_cells, *format_function_cells(results), growth])
        if all(result and "stages" in result for result in results):
            stage_cells = [format_cell(results, "stages", stage, format_spec=".0f") for stage in STAGE_FILES]
            stage_rows.append([title, *stage_cells])
    peer_rows = [
        [f"`{name}`", PEER_COMPARISONS[name].description, label, *format_function_cells([result])]
        for (name, label), result in peer_results.items()
    ]
    growth_column = "Grew faster than the input? (time, memory)"
    print_table(["Command", "Input", "Command line, wall", "CPU", *FUNCTION_COLUMNS, growth_column], command_rows)
    print_table(["Wall time of", *STAGE_FILES], stage_rows)
    print_table(["Command", "Task", "Implementation", *FUNCTION_COLUMNS], peer_rows)


def run_benchmark(options):
    """Measure the jobs and print the tables. Return whether every job succeeded."""
    small_runner = JobRunner(options, scale=1)
    runners = [small_runner]
    if options.times > 1:
        runners.append(JobRunner(options, scale=options.times))

    command_results = {}
    for name in options.only:
        job_runners = runners if JOBS[name].input_description else [small_runner]
        command_results[name] = [try_measure(runner.measure_command, name) for runner in job_runners]

    peer_results = {}
    for name, comparison in PEER_COMPARISONS.items():
        if options.peers and name in options.only:
            for function_name, label in comparison.implementations.items():
                peer_results[name, label] = try_measure(small_runner.measure_peer, function_name)

    print_report(command_results, peer_results, small_runner.sizes, options.times)
    return None not in peer_results.values() and all(None not in results for results in command_results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(DEFAULT_JOBS), metavar="NAME")
    parser.add_argument("--frames", type=int, default=30, help="Number of real frames in the small input.")
    parser.add_argument("--images", type=int, default=20, help="Number of generated images in the small input.")
    parser.add_argument("--times", type=int, default=10, help="Size ratio of the large input to the small; 1 for none.")
    parser.add_argument("--model", type=Path, help="Model for `generate`, instead of the output of the `train` job.")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="Do not time other libraries.")
    options = parser.parse_args()
    job = {name: str(getattr(options, name)) for name in ("data", "frames", "images", "model")}
    with lock_output_directory(options.out, "commands", job):
        has_succeeded = run_benchmark(options)
    if not has_succeeded:
        sys.exit("Some jobs failed. Repeat the command to retry only those.")


if __name__ == "__main__":
    main()
