"""Measure the gain from generated images with three fixed protocols, whose plans are `plans/gain-*.toml`.

    python benchmarks/gain.py DATA OUT [--protocol clinicdb pranet cp-child-b] [--jobs 8]
    python benchmarks/gain.py phantom OUT

clinicdb    25 and 100 labeled frames of CVC-ClinicDB, with its other training frames unlabeled, in two folds by
            sequence.
pranet      The 1,450 training frames of Fan et al. (2020), tested on CVC-ColonDB, ETIS and CVC-300. Unlike in published
            results, `prepare` crops and cleans the test frames, and holds out some training frames for validation.
cp-child-b  Three draws of 25 polyp frames with 67 normal ones, tested on the official test split.

The segmentation protocols end with a reference comparison of one seed and four times the steps. Its arms are
`real_long`, which has only the real frames, and for `clinicdb` one that adds the real frames of Kvasir-SEG.

DATA has the directories that `gain_protocols.read_public_sources` reads. `phantom` checks the script at a tiny size.
Repeating the command resumes it. `--jobs` studies run at once, on the same GPU if there is one. The plans fix all step
counts, so the load does not change them. OUT/summary.md has the results of every condition that is complete.
"""

import argparse
import json
import os
import time
import tomllib
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from gain_protocols import (
    UNSEEN_SETS,
    Study,
    list_child_studies,
    list_clinicdb_studies,
    read_public_sources,
    render_phantom_sources,
    write_input,
)

import endosynth
from endosynth.downstream.comparison.frame_scores import FRAME_SCORES_FILE
from endosynth.report.text.formatting import format_estimate
from endosynth.stats.jackknife import decide_verdict, estimate_over_groups_and_seeds, make_jackknife_masks

PLANS_DIRECTORY = Path(__file__).parent / "plans"
PROTOCOLS = ("clinicdb", "pranet", "cp-child-b")
MARGIN = 0.02
LONG_ARM = "real_long"
KVASIR_ARM = "real_plus_kvasir_long"
REFERENCE_ARM_NAMES = {"real_strong": LONG_ARM, "real_plus_synthetic": KVASIR_ARM}
REFERENCE_STEP_RATIO = 4
CONTRASTS = (
    ("real_plus_synthetic_plus_pseudo", "real_strong"),
    ("real_plus_synthetic_plus_pseudo", "real_plus_pseudo"),
    ("real_plus_synthetic_plus_pseudo", LONG_ARM),
    ("real_plus_synthetic", "real_strong"),
    ("real_plus_synthetic", LONG_ARM),
    ("real_plus_pseudo", "real_strong"),
    (KVASIR_ARM, LONG_ARM),
    ("real_strong", "real_half"),
)


def run_study(study, plan, output_directory):
    """Run or resume one study, and return its wall time in seconds."""
    start_time = time.perf_counter()
    directory = output_directory / study.name
    write_input(study.labeled, directory / "labeled")
    unlabeled_directory = None
    if len(study.unlabeled):
        unlabeled_directory = directory / "unlabeled"
        write_input(study.unlabeled, unlabeled_directory)
    if not (directory / "run" / "results.json").exists():
        endosynth.run(directory / "labeled", directory / "run", unlabelled=unlabeled_directory, config=plan)
    if study.has_reference and not (directory / "reference" / "results.json").exists():
        kvasir_directory = output_directory / "kvasir" if study.protocol == "clinicdb" else None
        config = {"compare": create_reference_settings(plan)}
        endosynth.compare(directory / "run/data", kvasir_directory, directory / "reference", config=config)
    return time.perf_counter() - start_time


def create_reference_settings(plan):
    settings = tomllib.loads(plan.read_text())["compare"]
    return settings | {
        "arms": list(REFERENCE_ARM_NAMES),
        "steps": REFERENCE_STEP_RATIO * settings["steps"],
        "seeds": 1,
        "starter_weights": False,
    }


def run_studies(studies, get_plan, output_directory, job_count):
    """Return the names of the studies that failed. The others continue."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // job_count)))
    failed_names = []
    with ProcessPoolExecutor(job_count, get_context("spawn"), max_tasks_per_child=1) as executor:
        futures = {executor.submit(run_study, study, get_plan(study), output_directory): study for study in studies}
        for future in as_completed(futures):
            if future.exception():
                failed_names.append(futures[future].name)
                traceback.print_exception(future.exception())
            else:
                print(f"{futures[future].name}: {future.result():.0f} s", flush=True)
    return failed_names


def read_frame_scores(study, output_directory):
    """Return one row per arm, seed and test frame, with its `score`, its `stratum` and its resampling `group`."""
    directory = output_directory / study.name
    scores = pd.read_csv(directory / "run/comparison" / FRAME_SCORES_FILE)
    inputs = write_input(study.labeled, directory / "labeled").set_index("file")
    if study.has_reference:
        reference_scores = pd.read_csv(directory / "reference" / FRAME_SCORES_FILE)
        scores = pd.concat([scores, reference_scores.replace({"arm": REFERENCE_ARM_NAMES})])
    if study.protocol == "clinicdb":
        sequences = scores["source"].map(inputs["patient"])
        return scores.assign(
            source=f"{study.index}/" + scores["source"], score=scores["dice"], stratum="all", group=sequences
        )
    if study.protocol == "pranet":
        return scores.assign(score=scores["dice"], stratum=scores["source"].map(inputs["centre"]))
    # The draws share their test frames, so each one is a further set of training runs. Groups are those of one draw.
    is_correct = (scores["probability of polyp"] > 0.5) == (scores["label"] == "polyp")
    return scores.assign(
        score=is_correct.astype(float), stratum=scores["label"], seed=scores["seed"] + 100 * study.index
    )


def compute_jackknife_means(scores):
    """Return, by arm, the mean over strata of the mean score, as (seeds, 1 + blocks). Also return the group count."""
    frames = scores.drop_duplicates("source").set_index("source").sort_index()
    subsets = np.vstack([np.ones(len(frames)), make_jackknife_masks(frames["group"].to_numpy(), 100)])
    weights_by_stratum = [subsets * (frames["stratum"] == name).to_numpy() for name in frames["stratum"].unique()]
    means = {}
    for arm, arm_scores in scores.groupby("arm", sort=False):
        values = arm_scores.pivot(index="seed", columns="source", values="score").reindex(columns=frames.index)
        if values.notna().all(axis=None):  # a fold lacks an arm if its audit rejected every image
            stratum_means = [values.to_numpy() @ weights.T / weights.sum(1) for weights in weights_by_stratum]
            means[arm] = np.nanmean(stratum_means, 0)
    return means, frames["group"].nunique()


def summarize_scores(title, scores):
    means, group_count = compute_jackknife_means(scores)
    lines = [f"## {title}", "", f"{scores['source'].nunique()} test frames in {group_count} groups.", ""]
    lines += ["| Arm or difference | Points (95% CI) | Verdict |", "|---|---|---|"]
    for arm, values in means.items():
        lines.append(
            f"| {arm} | {format_estimate(estimate_over_groups_and_seeds(values, group_count), '.1f', 100)} | |"
        )
    for arm, reference_arm in CONTRASTS:
        if arm in means and reference_arm in means:
            gain = estimate_over_groups_and_seeds(means[arm] - means[reference_arm], group_count, (-1, 1))
            verdict = decide_verdict(gain, MARGIN, group_count, len(means[arm]))
            removed_error = gain.value / max(1e-9, 1 - means[reference_arm][:, 0].mean())
            cell = f"{format_estimate(gain, '+.1f', 100)}, {removed_error:.0%} of the error"
            lines.append(f"| {arm} − {reference_arm} | {cell} | {verdict} |")
    return "\n".join([*lines, "", ""])


def summarize_condition(condition, studies, output_directory):
    scores = pd.concat([read_frame_scores(study, output_directory) for study in studies])
    metric = "balanced accuracy" if condition == "cp-child-b" else "Dice"
    summary = summarize_scores(f"{condition}: {metric}", scores)
    if condition == "pranet":
        for name in UNSEEN_SETS:
            summary += summarize_scores(f"{condition}, {name}: Dice", scores[scores["stratum"] == name])
    for study in studies:
        results = json.loads((output_directory / study.name / "run" / "results.json").read_bytes())
        parent = results["plan"]["generator"]["start_from"] or "scratch"
        summary += (
            f"- {study.name}: {results['verdict']}, from {parent}, {results['image_counts']}, {results['device']}\n"
        )
    return summary + "\n"


def list_studies(sources, protocols, *, is_phantom):
    studies = [
        *list_clinicdb_studies(sources.clinicdb, (10,) if is_phantom else (25, 100), fold_count=2),
        Study("pranet", "pranet", 0, sources.pranet),
        *list_child_studies(sources.child, *((12, 1) if is_phantom else (25, 3))),
    ]
    return [study for study in studies if study.protocol in protocols]


def run_benchmark(arguments):
    output_directory = arguments.out
    is_phantom = arguments.data == "phantom"
    sources = render_phantom_sources(output_directory) if is_phantom else read_public_sources(Path(arguments.data))
    studies = list_studies(sources, arguments.protocol, is_phantom=is_phantom)
    if "clinicdb" in arguments.protocol:
        write_input(sources.kvasir, output_directory / "kvasir-input")
        endosynth.prepare(output_directory / "kvasir-input", output_directory / "kvasir", split=False, size=256)

    def get_plan(study):
        return PLANS_DIRECTORY / f"gain-{'phantom' if is_phantom else study.protocol}.toml"

    failed_names = run_studies(studies, get_plan, output_directory, arguments.jobs)
    summary = ""
    for condition, members in groupby(studies, lambda study: study.condition):
        condition_studies = list(members)
        if not any(study.name in failed_names for study in condition_studies):
            summary += summarize_condition(condition, condition_studies, output_directory)
    (output_directory / "summary.md").write_text(summary, encoding="utf-8")
    print(summary)
    if failed_names:
        raise SystemExit(f"These studies failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--protocol", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--jobs", type=int, default=1, help="The number of studies that run at once.")
    run_benchmark(parser.parse_args())
