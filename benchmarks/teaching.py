"""Measure which generated images, and which fraction of them per batch, help a segmenter with 25 real frames.

    python benchmarks/teaching.py DATA IMAGES MODEL --out DIR

IMAGES are the synthetic candidates, and MODEL inpaints the real frames. Each repeat samples other real frames and has
its own seed. The label consistency check is fitted on those frames, with its threshold from 25 validation frames. Every
arm is a probe, scored on the whole validation split after its last step. The test split is not read. Repeating the
command resumes it.
"""

import argparse
import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

import endosynth
from endosynth.auditing.encoders import create_dinov2_encoder
from endosynth.auditing.features import extract_features
from endosynth.auditing.label_consistency import EmbeddedDataset, check_label_consistency
from endosynth.data.dataset import Dataset
from endosynth.downstream.comparison.splits import concatenate_datasets, subsample_train_split
from endosynth.downstream.metrics import compute_mask_metrics
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.tasks import probabilities_to_mask
from endosynth.downstream.training.hard_examples import (
    add_agreement_column,
    compute_difficulty_weights,
    get_selected_count,
    measure_lesions,
    sample_indices,
    select_hard_examples,
)
from endosynth.downstream.training.trainer import DownstreamTrainer
from endosynth.imaging.resize import resize_image
from endosynth.io.atomic import write_file
from endosynth.stats.jackknife import estimate_over_groups_and_seeds, make_jackknife_masks
from endosynth.training.augmentation import STRONG
from endosynth.training.loop import fit

REAL_FRAME_COUNT = 25
CANDIDATE_COUNT = 400
EDITED_COUNT = 64
SELECTED_PERCENT = 25
REAL_VIEW_COUNT = 12
GENERATED_VIEW_COUNT = 2
SCORING_SHAPE = (128, 128)
SETTINGS = CompareSettings(model="probe", size=112, steps=250, batch=16)
SINGLE_POOL_ARM = "real and synthetic in one pool"
RANDOM_QUARTER_ARM = "50%, a random quarter"


class Experiment:
    def __init__(self, arguments):
        self.model_directory = arguments.model
        self.output_directory = arguments.out
        self.cache_directory = arguments.out / "cache"
        self.real = Dataset.open(arguments.data)
        self.validation = self.real.split("val")
        self.candidates = Dataset.open(arguments.images).select(range(CANDIDATE_COUNT))
        architecture = Architecture.from_model_name("probe", self.real, SETTINGS)
        self.trainer = DownstreamTrainer(architecture, SETTINGS, self.cache_directory)
        self.validation_source = self.trainer.create_source(self.validation)
        self.candidate_source = self.create_source(self.candidates, GENERATED_VIEW_COUNT)
        self.validation_masks = [
            resize_image(self.validation.read_mask(index), SCORING_SHAPE) for index in range(len(self.validation))
        ]
        self.lesion_area, self.lesion_contrast = measure_lesions(self.candidates).T

    def create_source(self, dataset, view_count):
        trainer = replace(self.trainer, settings=SETTINGS.model_copy(update={"views": view_count}))
        return trainer.create_source(dataset, STRONG)

    def embed_dataset(self, dataset):
        encoder = create_dinov2_encoder(patches=True)
        return EmbeddedDataset(dataset, extract_features(dataset, encoder, self.cache_directory))

    def create_arms(self, repeat):
        """Map each arm's name to a function that returns its data sources."""
        subsampled = subsample_train_split(self.real, REAL_FRAME_COUNT, repeat)
        train = subsampled.split("train")
        real = self.create_source(train, REAL_VIEW_COUNT)
        labeled_frames = concatenate_datasets([train, self.validation.select(range(REAL_FRAME_COUNT))])
        checks = check_label_consistency(
            self.embed_dataset(self.candidates), self.embed_dataset(labeled_frames), np.random.default_rng(repeat)
        )
        agreement, summary = checks["mask"]
        passed_indices = np.flatnonzero(agreement >= summary.threshold)
        passed_images = add_agreement_column(self.candidates, agreement).select(passed_indices)
        hard_examples = select_hard_examples(passed_images, train, SELECTED_PERCENT, repeat)
        is_hard = self.candidates.table["file_name"].isin(hard_examples.table["file_name"]).tolist()

        @cache
        def create_edited_source():
            splits = subsampled.table["split"]
            edit_targets = subsampled.select((splits == "train") | ~splits.duplicated())
            edit_directory = edit_targets.copy_to(self.output_directory / f"edit-targets-{repeat}").root
            output_directory = self.output_directory / f"edited-{repeat}"
            endosynth.generate(self.model_directory, EDITED_COUNT, output_directory, edit=edit_directory, seed=repeat)
            return self.create_source(Dataset.open(output_directory), GENERATED_VIEW_COUNT)

        def select_candidates(selection):
            return replace(self.candidate_source, indices=self.candidate_source.indices[selection])

        def sample_by_difficulty(*measures):
            weights = compute_difficulty_weights(*(measure[passed_indices] for measure in measures))
            count = get_selected_count(SELECTED_PERCENT, len(passed_indices))
            return select_candidates(passed_indices[sample_indices(weights, count, repeat)])

        def mix_with_real(generated_fraction, *sources):
            generated = [replace(source, mix_weight=generated_fraction / len(sources)) for source in sources]
            return [replace(real, mix_weight=1 - generated_fraction), *generated]

        passed = select_candidates(passed_indices)
        return {
            "real": lambda: [real],
            "real, two views": lambda: [replace(real, batches=replace(real.batches, views=real.batches.views[:2]))],
            SINGLE_POOL_ARM: lambda: [real, passed],
            "25% synthetic": lambda: mix_with_real(0.25, passed),
            "50% synthetic": lambda: mix_with_real(0.5, passed),
            "50%, no label check": lambda: mix_with_real(0.5, self.candidate_source),
            RANDOM_QUARTER_ARM: lambda: mix_with_real(0.5, sample_by_difficulty(np.zeros(CANDIDATE_COUNT))),
            "50%, the hardest quarter": lambda: mix_with_real(0.5, select_candidates(is_hard)),
            "50%, a quarter by error": lambda: mix_with_real(0.5, sample_by_difficulty(agreement)),
            "50%, a quarter by size and contrast": lambda: mix_with_real(
                0.5, sample_by_difficulty(self.lesion_area, self.lesion_contrast)
            ),
            "50% edited": lambda: mix_with_real(0.5, create_edited_source()),
            "25% edited, 25% synthetic": lambda: mix_with_real(0.5, create_edited_source(), passed),
        }

    def train_and_score(self, sources, seed):
        """Return the Dice score of each validation frame."""
        training_task = self.trainer.create_training_task(sources, SETTINGS.steps, SETTINGS.batch, seed)
        fit(training_task, SETTINGS.steps, seed)
        predicted_masks = [
            probabilities_to_mask(probabilities, SCORING_SHAPE)
            for _, logits, _ in self.trainer.iterate_logits(training_task.network, self.validation_source)
            for probabilities in self.trainer.task.compute_probabilities(logits)
        ]
        return [
            compute_mask_metrics(predicted, ground_truth, 2)[0]
            for predicted, ground_truth in zip(predicted_masks, self.validation_masks, strict=True)
        ]


def print_results(scores, groups):
    """`scores` holds Dice scores by arm, then by repeat, then by frame."""
    subsets = np.vstack([np.ones(len(groups)), make_jackknife_masks(groups, 100)])

    def format_gain(arm, reference_arm):
        repeat_count = min(len(scores[arm]), len(scores[reference_arm]))
        differences = np.subtract(scores[arm][:repeat_count], scores[reference_arm][:repeat_count])
        gain = estimate_over_groups_and_seeds(differences @ subsets.T / subsets.sum(1), groups.nunique(), (-1, 1))
        return f"{gain.value * 100:+.1f} ({gain.low * 100:+.1f} to {gain.high * 100:+.1f})"

    for arm, arm_scores in scores.items():
        line = f"{arm}: Dice {np.mean(arm_scores) * 100:.1f} {(np.mean(arm_scores, 1) * 100).round(1)}"
        for reference_arm in ("real", RANDOM_QUARTER_ARM if "quarter" in arm else SINGLE_POOL_ARM):
            if reference_arm != arm:
                line += f"; over {reference_arm} {format_gain(arm, reference_arm)}"
        print(line)


def run_benchmark(arguments):
    experiment = Experiment(arguments)
    scores_path = arguments.out / "dice.json"
    scores = json.loads(scores_path.read_text()) if scores_path.exists() else {}
    for repeat in range(arguments.repeats):
        for arm, get_sources in experiment.create_arms(repeat).items():
            arm_scores = scores.setdefault(arm, [])
            if len(arm_scores) == repeat:
                arm_scores.append(experiment.train_and_score(get_sources(), repeat))
                write_file(scores_path, json.dumps(scores))
                print(f"{time.process_time():.0f} CPU-s, {arm}: {np.mean(arm_scores[-1]):.3f}", flush=True)
    print_results(scores, experiment.validation.table["group"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "images", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=4)
    run_benchmark(parser.parse_args())
