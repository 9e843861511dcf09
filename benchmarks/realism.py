"""Compute the audit's realism metrics of any datasets against the held-out frames of one dataset.

python benchmarks/realism.py PREPARED SET... --cache DIR [--split test] [--count 256] [--encoder timm/MODEL]

A SET is generated images, or another hospital's prepared frames. The training frames of PREPARED give the baseline.
"""

import argparse
from pathlib import Path

import numpy as np

from endosynth.auditing.encoders import create_dinov2_encoder, create_encoder
from endosynth.auditing.features import extract_features
from endosynth.auditing.realism.metrics import FeatureSet, score_feature_sets
from endosynth.data.dataset import Dataset
from endosynth.report.text.formatting import format_estimate

METRIC_FORMATS = {"kid": "z.3g", "precision": ".2f", "recall": ".2f"}


def format_scores(images, reference, count, cache_directory, encoder=None):
    """Score `count` random images against `reference`, and return one line of text."""
    encoder = encoder or create_dinov2_encoder()
    rng = np.random.default_rng(0)

    def encode_dataset(dataset):
        vectors = extract_features(dataset, encoder, cache_directory).vectors
        return FeatureSet(vectors.astype(float), dataset.table["group"].to_numpy())

    subset = images.select(np.sort(rng.permutation(len(images))[:count]))
    scores = score_feature_sets(encode_dataset(subset), encode_dataset(reference), encoder, rng).scores
    return ", ".join(f"{name} {format_estimate(scores[name], spec)}" for name, spec in METRIC_FORMATS.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--count", type=int, default=256)
    parser.add_argument("--encoder", type=create_encoder)
    options = parser.parse_args()
    real = Dataset.open(options.prepared)
    datasets = {"training frames": real.split("train")} | {str(path): Dataset.open(path) for path in options.sets}
    for name, images in datasets.items():
        scores = format_scores(images, real.split(options.split), options.count, options.cache, options.encoder)
        print(f"{name}: {scores}", flush=True)


if __name__ == "__main__":
    main()
