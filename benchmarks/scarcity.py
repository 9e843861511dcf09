"""Measure whether generated images help when labeled frames are scarce. The parameters are in plans/scarcity.toml.

    python benchmarks/scarcity.py DATA --sequences CSV --out DIR [--only NAME ...] [--starter MODEL] [--tiny]

DATA contains kvasir-seg, cvc-clinicdb, cp-child-b and glenda, as downloaded or prepared. CSV gives the `sequence` of
each CVC-ClinicDB `frame`. Repeating the command resumes it.

Experiments
    cvc-25, cvc-100  Segmentation with that many frames, cross-validated over the 29 sequences.
    cp-child-b       Classification with 25 polyp and 75 other frames, on the official test split.
    glenda           Segmentation of four classes with 100 frames, on the test cases that `prepare` selected.
These counts include every labeled frame that any stage sees. A fifth are validation frames, from separate groups.

Arms, with the same model, steps, seeds and tuning
    real_light, real_strong  The real frames with flips, or with strong augmentation, which all other arms use too.
    real_strong_short        A third of the steps, in case the full schedule overfits so few frames.
    copy-paste               Only for datasets with masks.
    scratch, starter         `cascade` trained from random weights, or fine-tuned from the starter model.
    ready-made               The starter model without fine-tuning.
    both                     The images of starter and ready-made together.
    kvasir                   The real Kvasir-SEG training frames instead of generated images. They show only polyps, so
                             glenda has no such arm.
In each fold, every generator and the audit's filters are trained again on that fold's frames. If the audit rejects all
images, the arm equals real_strong. Added images are half of the training samples; in the `kvasir` arm of cp-child-b
they are a third, because they have one class and classes are balanced. The last checkpoint is tested. Scores pool the
test frames of all folds, and gains are paired by frame and seed. Intervals cover groups and seeds, are conditional on
the sampled training frames, and are not corrected for multiple comparisons.

The hypothesis: on CVC-ClinicDB, `both` gains 5 Dice points over real_light and 2 over real_strong, and beats
copy-paste.
"""

import argparse
import json
import time
import tomllib
from dataclasses import replace
from pathlib import Path

import pandas as pd
import tomli_w

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.data.leakage import check_declared_leakage
from endosynth.downstream.comparison.experiment import FoldExperiment
from endosynth.downstream.comparison.splits import concatenate_datasets, make_folds, subsample_train_split
from endosynth.downstream.comparison.statistics import CrossValidationResult
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import BASELINE_ARM, TREATMENT_ARM, CompareSettings
from endosynth.downstream.training.hard_examples import select_hard_examples
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.io.atomic import write_file
from endosynth.io.output_directory import lock_output_directory
from endosynth.preparation.opening import open_real_dataset
from endosynth.report.text.formatting import format_estimate
from endosynth.schema import deep_merge
from endosynth.study.comparison_stage import select_audited_images

PLAN_PATH = Path(__file__).parent / "plans" / "scarcity.toml"
SHORT_ARM = "real_strong_short"
REFERENCE_ARMS = ("real_light", BASELINE_ARM, SHORT_ARM, "copy-paste")


def assign_columns(dataset, **columns):
    return replace(dataset, table=dataset.table.assign(**columns))


def merge_datasets(*datasets):
    """Concatenate datasets with different roots, by making their file names absolute."""
    absolute_datasets = []
    for dataset in datasets:
        prefix = f"{dataset.root.resolve()}/"
        columns = {column: prefix + dataset.table[column] for column in ("file_name", "mask_file_name")}
        absolute_datasets.append(assign_columns(dataset, **columns))
    return concatenate_datasets(absolute_datasets)


def subsample_split(split, count, seed):
    """Return a stratified random subset of one split. For one seed, smaller subsets are nested in larger ones."""
    if count >= len(split):
        return split
    subset = subsample_train_split(assign_columns(split, split="train"), count, seed)
    return assign_columns(subset, split=split.table["split"][0])


def limit_labeled_frames(dataset, frame_counts, seed):
    """Keep the test split and `frame_counts` other frames. It is one number, or a mapping from labels to numbers."""
    if isinstance(frame_counts, dict):
        strata = [(dataset.select(dataset.table["label"] == label), count) for label, count in frame_counts.items()]
    else:
        strata = [(dataset, frame_counts)]
    subsets = [dataset.split("test")]
    for stratum, count in strata:
        validation_count = count // 5
        subsets.append(subsample_split(stratum.split("train"), count - validation_count, seed))
        subsets.append(subsample_split(stratum.split("val"), validation_count, seed))
    return concatenate_datasets(subsets)


def group_by_sequence(real, sequences_path):
    sequences = pd.read_csv(sequences_path, dtype=str).set_index("frame")["sequence"]
    return assign_columns(real, group=[sequences[Path(source).stem] for source in real.table["source"]])


def copy_without_test_frames(dataset, directory):
    """Write the input of generators and audits. One test frame remains, because a dataset must have a test split."""
    splits = dataset.table["split"]
    return dataset.select((splits != "test") | ~splits.duplicated()).copy_to(directory)


class Benchmark:
    def __init__(self, plan, arguments):
        self.plan = plan
        self.arguments = arguments
        self.output_directory = arguments.out
        self.cache_directory = arguments.out / "cache"
        self.seed = plan["seed"]
        self.settings = CompareSettings(**plan["compare"])
        self.kvasir = self.open_dataset("kvasir-seg")
        self.starter = arguments.starter
        if arguments.tiny:
            starter_directory = self.output_directory / "starter"
            subset = limit_labeled_frames(self.kvasir, 10, self.seed)
            self.kvasir = copy_without_test_frames(subset, starter_directory / "data")
            self.starter = self.train_generator("scratch", self.kvasir, starter_directory)

    def open_dataset(self, name):
        return open_real_dataset(self.arguments.data / name, self.output_directory / "data" / name, self.seed)

    def train_generator(self, arm, dataset, directory):
        config_path = directory / "plan.toml"
        write_file(config_path, tomli_w.dumps(self.plan["generators"][arm]))
        parent = self.starter if arm == "starter" else None
        result = endosynth.train(
            dataset.root, directory / "model", start_from=parent, config=config_path, seed=self.seed
        )
        return result.path

    def generate_audited_images(self, arm, fold, fold_directory):
        real = copy_without_test_frames(fold, fold_directory / "data")
        arm_directory = fold_directory / arm
        count = self.plan["count"]
        if arm == "ready-made":
            result = endosynth.generate(self.starter, count, self.output_directory / arm, seed=self.seed + 1)
        else:
            model = self.train_generator(arm, real, arm_directory)
            result = endosynth.generate(model, count, arm_directory / "images", seed=self.seed)
        images = Dataset.open(result.path)
        check_declared_leakage(images, fold)
        endosynth.audit(images.root, real.root, arm_directory / "audit", cache=self.cache_directory, seed=self.seed)
        audited_images = select_audited_images(images, real, arm_directory / "audit")
        return select_hard_examples(audited_images, real.split("train"), self.settings.hardest, self.seed)

    def run_fold(self, experiment, fold, architecture, directory):
        """Return one FoldResult with the per-image results of every arm, and the number of images each arm added."""

        def train_arm(arm, images, **overrides):
            settings = self.settings.model_copy(update=overrides)
            jobs_directory = directory / arm / "jobs"
            return FoldExperiment(
                trainer=DownstreamTrainer(architecture, settings, self.cache_directory),
                real=fold,
                synthetic=images,
                seed=self.seed,
                jobs_directory=jobs_directory,
                temporary_directory=jobs_directory,
                save_best=False,
                shared_directory=directory / "real",
            ).run()

        no_images = fold.select([])
        real_result = train_arm("real", no_images)
        short_result = train_arm(SHORT_ARM, no_images, arms=(BASELINE_ARM,), steps=self.settings.steps // 3)
        results = real_result.per_image_results | {SHORT_ARM: short_result.per_image_results[BASELINE_ARM]}
        images = {}
        added_counts = {}
        for arm in experiment["arms"]:
            if arm == "kvasir":
                images[arm] = assign_columns(self.kvasir.split("train"), label=experiment.get("polyp", ""))
            elif arm == "both":
                images[arm] = merge_datasets(images["starter"], images["ready-made"])
            else:
                images[arm] = self.generate_audited_images(arm, fold, directory)
            arm_result = train_arm(arm, images[arm])
            results[arm] = arm_result.per_image_results.get(TREATMENT_ARM, results[BASELINE_ARM])
            added_counts[arm] = arm_result.image_counts["synthetic"]
        return replace(real_result, per_image_results=results), added_counts

    def create_folds(self, experiment):
        real = self.open_dataset(experiment["data"])
        if experiment["data"] == "cvc-clinicdb":
            real = group_by_sequence(real, self.arguments.sequences)
        folds = []
        for full_fold in make_folds(real, CompareSettings(folds=experiment.get("folds", 1)), self.seed):
            fold = limit_labeled_frames(full_fold, experiment["frames"], self.seed)
            if self.arguments.tiny:
                test = subsample_split(fold.split("test"), 6, self.seed)
                fold = concatenate_datasets([fold.split("train", "val"), test])
            folds.append(fold)
        return folds

    def run_experiment(self, name):
        experiment = self.plan["experiments"][name]
        folds = self.create_folds(experiment)
        architecture = Architecture.from_model_name(self.settings.models[0], folds[0], self.settings)
        fold_results = []
        image_counts = []
        for number, fold in enumerate(folds, 1):
            directory = self.output_directory / name / f"fold-{number}"
            result, added_counts = self.run_fold(experiment, fold, architecture, directory)
            fold_results.append(result)
            image_counts.append({split: result.image_counts[split] for split in ("train", "val")} | added_counts)
        scores = CrossValidationResult(architecture, fold_results).compute_scores()
        arms = list(scores.values)
        gains = {}
        for reference_arm in REFERENCE_ARMS:
            if reference_arm in arms:
                gains[reference_arm] = {
                    arm: scores.estimate_gain(arm, scores.primary_metric, reference_arm=reference_arm).model_dump()
                    for arm in arms[arms.index(reference_arm) + 1 :]
                }
        return {
            "metric": scores.primary_metric,
            "test_frames": scores.frame_count,
            "test_groups": scores.group_count,
            "folds": image_counts,
            "arms": {
                arm: {metric: scores.estimate_score(arm, metric).model_dump() for metric in scores.values[arm]}
                for arm in arms
            },
            "gains": gains,
        }


def print_result(name, result):
    metric = result["metric"]
    columns = {metric: {arm: format_estimate(scores[metric], ".1f", 100) for arm, scores in result["arms"].items()}}
    for reference_arm, gains in result["gains"].items():
        columns[f"over {reference_arm}"] = {arm: format_estimate(gain, "+z.1f", 100) for arm, gain in gains.items()}
    print(f"\n{name}: {result['test_frames']} test frames in {result['test_groups']} groups; images {result['folds']}")
    print(pd.DataFrame(columns).fillna("").to_string())
    print(f"{time.process_time() / 60:.1f} CPU-min so far", flush=True)


def run_benchmark():
    plan = tomllib.loads(PLAN_PATH.read_text())
    tiny_overrides = plan.pop("tiny")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sequences", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=list(plan["experiments"]))
    parser.add_argument(
        "--starter", default="starter:0.1", help="A model directory to use instead of the bundled model."
    )
    parser.add_argument("--tiny", action="store_true", help="Run a smoke test, which trains a tiny starter model.")
    arguments = parser.parse_args()
    if arguments.tiny:
        plan = deep_merge(plan, tiny_overrides)
    with lock_output_directory(arguments.out, "scarcity", plan | {"starter": arguments.starter}):
        benchmark = Benchmark(plan, arguments)
        for name in arguments.only or plan["experiments"]:
            result = benchmark.run_experiment(name)
            write_file(arguments.out / name / "results.json", json.dumps(result, indent=2))
            print_result(name, result)


if __name__ == "__main__":
    run_benchmark()
