"""Measure the gain from generated images on CholecT50, with the plans `plans/gain-cholect50*.toml`.

    python benchmarks/gain_laparoscopy.py PREPARED OUT [--jobs 5]

PREPARED is the output of `endosynth prepare cholect50`. Each of its operations is the test split of one study. The next
operation gives 20 validation frames, and the others give 80 training frames. A study is a detection `run`, followed by
the laparoscopy paper's sweep over the proportion of generated images, on triplets. Intervals are over operations.
Repeating the command resumes it.
"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
from scipy import stats

import endosynth
from endosynth.data.dataset import Dataset, is_dataset

PLANS_DIRECTORY = Path(__file__).parent / "plans"
TRAINING_FRAME_COUNT = 80
VALIDATION_FRAME_COUNT = 20
ARMS = ("real_strong", "real_plus_synthetic")


def write_fold(frames, index, directory):
    table = frames.table
    operations = sorted(set(table["group"]))
    is_test = table["group"] == operations[index]
    is_validation = table["group"] == operations[(index + 1) % len(operations)]
    parts = [
        table[~is_test & ~is_validation].sample(TRAINING_FRAME_COUNT, random_state=index).assign(split="train"),
        table[is_validation].sample(VALIDATION_FRAME_COUNT, random_state=index).assign(split="val"),
        table[is_test].assign(split="test"),
    ]
    Dataset(frames.root, frames.info, pd.concat(parts, ignore_index=True)).copy_to(directory)


def run_study(prepared, output_directory, index):
    """Return the results of the detection study and of the triplet sweep."""
    directory = output_directory / f"operation-{index + 1}"
    run_directory = directory / "run"
    if not is_dataset(directory / "frames"):
        write_fold(Dataset.open(prepared), index, directory / "frames")
    endosynth.run(directory / "frames", run_directory, config=PLANS_DIRECTORY / "gain-cholect50.toml")
    endosynth.compare(
        run_directory / "data",
        run_directory / "synthetic",
        directory / "triplets",
        audit=run_directory / "audit",
        config=PLANS_DIRECTORY / "gain-cholect50-triplets.toml",
    )
    return [json.loads((directory / name / "results.json").read_bytes()) for name in ("run", "triplets")]


def format_row(name, scores):
    """Format the mean of each arm and of their difference, from one row of `scores` per operation."""
    baseline, treatment = (100 * scores[arm] for arm in ARMS)
    gains = treatment - baseline
    low, high = stats.t.interval(0.95, len(gains) - 1, gains.mean(), gains.sem())
    return (
        f"| {name} | {baseline.mean():.1f} | {treatment.mean():.1f} | {gains.mean():+.1f} ({low:+.1f} to {high:+.1f}) |"
    )


def summarize_results(detection_results, triplet_results):
    lines = ["| Score | Real frames | With generated images | Gain (95% CI) |", "|---|---|---|---|"]
    scores = pd.DataFrame({arm: result["arms"][arm]["map50"]["value"] for arm in ARMS} for result in detection_results)
    lines.append(format_row("mAP50", scores))
    class_scores = pd.DataFrame(
        {"name": result["architecture"]["target"]["classes"][entry["class_index"]], "box_count": entry["box_count"]}
        | {arm: entry["arms"][arm]["value"] for arm in ARMS}
        for result in detection_results
        for entry in result["class_scores"]
    )
    for name, box_count in class_scores.groupby("name")["box_count"].sum().sort_values().items():
        lines.append(format_row(f"AP50 of {name}, {box_count} boxes", class_scores[class_scores["name"] == name]))
    for percent in triplet_results[0]["shares"]:
        contrasts = [result["shares"][percent] for result in triplet_results]
        rows = [(contrast["baseline"]["value"], contrast["with_synthetic"]["value"]) for contrast in contrasts]
        lines.append(format_row(f"Triplet mAP, {percent}% generated", pd.DataFrame(rows, columns=ARMS)))
    lines.append("")
    for result in detection_results:
        lines.append(f"- From {result['plan']['generator']['start_from'] or 'scratch'}: {result['image_counts']}")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prepared", type=Path, metavar="PREPARED")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--jobs", type=int, default=1, help="The number of studies that run at once.")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // options.jobs)))
    operation_count = Dataset.open(options.prepared).table["group"].nunique()
    with ProcessPoolExecutor(options.jobs, get_context("spawn"), max_tasks_per_child=1) as executor:
        results = list(executor.map(partial(run_study, options.prepared, options.out), range(operation_count)))
    summary = summarize_results(*zip(*results, strict=True))
    (options.out / "summary.md").write_text(summary, encoding="utf-8")
    print(summary)


if __name__ == "__main__":
    main()
