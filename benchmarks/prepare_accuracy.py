"""Accuracy of `prepare` at grouping frames, finding duplicates and removing text, on the public datasets.

    python benchmarks/prepare_accuracy.py DATA sequences|shared|overlaps|text|hard-text|highlights|instruments

The ground truth is in DATA/answers. `text` and `hard-text` need Tesseract and the DejaVu, Liberation and
FreeFont fonts.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from prepare_accuracy_text import (
    measure_hard_text_removal,
    measure_instrument_false_positives,
    measure_text_false_positives,
    measure_text_removal,
)

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.preparation.splitting import assign_splits

SEED_COUNT = 50


def measure_sequence_grouping(data_directory, work_directory):
    """Compare the groups of randomly renamed CVC-ClinicDB frames with their true video sequences."""
    ground_truth = pd.read_csv(data_directory / "answers/cvc-clinicdb-sequences.csv")
    rng = np.random.default_rng(0)
    input_directory = work_directory / "in"
    input_directory.mkdir()
    sequence_by_file = {}
    for frame, sequence in zip(ground_truth["frame"], ground_truth["sequence"], strict=True):
        file_name = f"{rng.bytes(6).hex()}.jpg"
        shutil.copyfile(data_directory / f"cvc-clinicdb/Original/{frame}.jpg", input_directory / file_name)
        sequence_by_file[file_name] = sequence
    result = endosynth.prepare(input_directory, work_directory / "out", filter=False)  # so that all frames count
    table = Dataset.open(result.path).table
    sequences = table["source"].map(sequence_by_file)
    contingency = pd.crosstab(table["group"], sequences).to_numpy()
    sequence_sizes = contingency.sum(axis=0)
    pair_recall = (contingency * (contingency - 1)).sum() / (sequence_sizes * (sequence_sizes - 1)).sum()
    largest_fraction = contingency.sum(axis=1).max() / len(table)
    print(f"{len(contingency)} groups, the largest {largest_fraction:.1%}; pairs in one group {pair_recall:.1%}")

    def compute_leak_rate(splits):
        return sequences[splits == "test"].isin(sequences[splits == "train"]).mean()

    def sample_splits(seed):
        return assign_splits(
            group_ids=pd.factorize(table["group"])[0],
            strata=np.ones((len(table), 1), bool),
            predefined_splits=np.full(len(table), ""),
            is_train_only=np.zeros(len(table), bool),
            seed=seed,
        )

    splits = table["split"].to_numpy()
    group_rates = [compute_leak_rate(sample_splits(seed)) for seed in range(SEED_COUNT)]
    frame_rates = [compute_leak_rate(rng.permutation(splits)) for _ in range(SEED_COUNT)]
    print(f"test frames whose sequence is in training: {compute_leak_rate(splits):.0%} with seed 0")
    print(f"over {SEED_COUNT} seeds {np.mean(group_rates):.0%} ({min(group_rates):.0%} to {max(group_rates):.0%})")
    print(f"split by frame {np.mean(frame_rates):.0%}")


def measure_cross_source_duplicates(data_directory, work_directory):
    """Count the MEDVQA-GI frames that are detected in Kvasir-SEG."""
    result = endosynth.prepare([data_directory / "kvasir-seg", data_directory / "medvqa-gi"], work_directory / "out")
    pairs = pd.read_csv(result.path / "duplicates.csv")
    cross_source_pairs = pairs[pairs["centre"] != pairs["duplicate_of_centre"]]
    detected = {Path(source).name for source in cross_source_pairs["source"]}
    ground_truth = pd.read_csv(data_directory / "answers/medvqa-gi-labels.csv")
    expected = set(ground_truth["filename"][ground_truth["in_kvasir_seg"] == 1])
    print(
        f"{len(detected & expected)} of {len(expected)} shared frames detected, and {len(detected - expected)} others"
    )
    print(result.model_dump_json(include={"images", "groups", "largest_group_size", "left_out", "text_frame_count"}))


def compute_max_cross_correlations(queries, references, size=48):
    """Return each query's highest correlation of detail with any reference, over all shifts with 15% overlap.

    The search is exhaustive and uses no keypoints, so it is independent of the search that created the groups.
    """

    def compute_spectra(dataset):
        signs = []
        for index in range(len(dataset)):
            gray = cv2.cvtColor(dataset.read_image(index), cv2.COLOR_RGB2GRAY).astype(np.float32)
            gray = cv2.resize(gray, (size, size), interpolation=cv2.INTER_AREA)
            signs.append(np.sign(cv2.GaussianBlur(gray, (0, 0), 0.7) - cv2.GaussianBlur(gray, (0, 0), 1.3)))
        return torch.fft.rfft2(torch.from_numpy(np.stack(signs)), (2 * size, 2 * size))

    overlap_lengths = size - torch.fft.fftfreq(2 * size).abs() * 2 * size
    overlap_areas = overlap_lengths.outer(overlap_lengths)
    weights = torch.where(overlap_areas >= 0.15 * size**2, 1 / overlap_areas, 0)
    reference_batches = compute_spectra(references).conj_physical().split(16)
    correlations = [
        max((torch.fft.irfft2(spectrum * batch) * weights).max() for batch in reference_batches)
        for spectrum in compute_spectra(queries)
    ]
    return np.array(correlations)


def measure_remaining_overlaps(data_directory, work_directory):
    """Count the val and test frames of CP-CHILD-B that overlap a training frame."""
    dataset = Dataset.open(endosynth.prepare(data_directory / "cp-child-b", work_directory / "out").path)
    for split in ("val", "test"):
        correlations = compute_max_cross_correlations(dataset.split(split), dataset.split("train"))
        print(
            f"{split}: {(correlations > 0.55).sum()} of {len(correlations)} overlap a training frame; "
            f"max correlation {correlations.max():.2f}"
        )


CHECKS = {
    "sequences": measure_sequence_grouping,
    "shared": measure_cross_source_duplicates,
    "overlaps": measure_remaining_overlaps,
    "text": measure_text_removal,
    "hard-text": measure_hard_text_removal,
    "highlights": measure_text_false_positives,
    "instruments": measure_instrument_false_positives,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the frames")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = arguments.keep or Path(temporary_directory)
        work_directory.mkdir(exist_ok=True)
        CHECKS[arguments.check](arguments.data, work_directory)


if __name__ == "__main__":
    main()
