"""Measure the CPU time from two image directories to scores, against torch-fidelity and clean-fid on equal weights.

python benchmarks/scores.py FRAMES --sizes 200 2500 [--peers clean-fid] [--weights FILE]

FRAMES is a directory of real images, from which both sets are cropped at 256 px (torch-fidelity needs one size).
Without `--weights`, timm's ImageNet weights are loaded into FID's graph: the time is the same, but scores are not FID.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch_fidelity
from cleanfid import fid as clean_fid
from PIL import Image
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from endosynth.auditing.encoders import create_encoder
from endosynth.auditing.features import extract_image_features
from endosynth.auditing.realism.metrics import FeatureSet, score_feature_sets
from endosynth.io.atomic import hash_bytes
from endosynth.io.images import read_image

TORCH_FIDELITY_SEED = 2020


def write_image_sets(source_directory, count, output_directory):
    """Write two directories of `count` random crops each, so that a small source can fill large sets."""
    rng = np.random.default_rng(0)
    paths = sorted(source_directory.iterdir())
    source_paths = {output_directory / "a": paths[::2], output_directory / "b": paths[1::2]}
    for directory, sources in source_paths.items():
        directory.mkdir()
        for index in range(count):
            with Image.open(sources[index % len(sources)]) as image:
                box = (rng.uniform(0, 0.1, 4) + np.array([0, 0, 0.9, 0.9])) * np.tile(image.size, 2)
                image.convert("RGB").resize((256, 256), box=tuple(box)).save(directory / f"{index:05d}.png")
    return list(source_paths)


def write_weights(path):
    """Save timm's Inception weights, with the classifier padded to the 1,008 outputs of FID's network."""
    state_dict = timm.create_model("inception_v3.tv_in1k", pretrained=True).state_dict()
    state_dict["fc.weight"] = torch.cat([state_dict["fc.weight"], torch.zeros(8, 2048)])
    state_dict["fc.bias"] = torch.zeros(1008)
    torch.save(state_dict, path)
    return path


def score_with_endosynth(directories, weights, encoder_name):
    """Compute all seven metrics with their intervals, and return the three that torch-fidelity has."""
    encoder = create_encoder(f"{encoder_name}={weights}")

    def encode_directory(directory):
        paths = sorted(directory.iterdir())
        keys = [hash_bytes(path.read_bytes()) for path in paths]
        cache_directory = directory.parent / "cache"
        features = extract_image_features(keys, lambda index: read_image(paths[index], ""), encoder, cache_directory)
        return FeatureSet(features.vectors.astype(float), np.arange(len(paths)))

    rng = np.random.RandomState(TORCH_FIDELITY_SEED)
    scores = score_feature_sets(*map(encode_directory, directories), encoder, rng).scores
    return [scores[name].value for name in ("frechet", "kid", "inception_score")]


def score_with_torch_fidelity(directories, weights):
    metrics = torch_fidelity.calculate_metrics(
        input1=str(directories[0]),
        input2=str(directories[1]),
        feature_extractor_weights_path=str(weights),
        fid=True,
        kid=True,
        isc=True,
        save_cpu_ram=True,  # no worker processes, whose CPU time would not be counted
        cuda=False,
        cache=False,
        verbose=False,
        samples_shuffle=False,
        kid_subsets=10,
        kid_subset_size=min(1000, len(list(directories[0].iterdir()))),
    )
    return [
        metrics[key] for key in ("frechet_inception_distance", "kernel_inception_distance_mean", "inception_score_mean")
    ]


def score_with_clean_fid(directories, weights):
    """Use torch-fidelity's layers, because the network of clean-fid cannot load other weights."""
    layers = torch.nn.Sequential(*list(FeatureExtractorInceptionV3("", ["2048"], str(weights)).children())[:-1])
    fid = clean_fid.compute_fid(
        *map(str, directories),
        custom_feat_extractor=lambda images: layers((images - 128) / 128).flatten(1),
        device=torch.device("cpu"),
        num_workers=0,
        verbose=False,
    )
    return [fid]


PEER_SCORERS = {"torch-fidelity": score_with_torch_fidelity, "clean-fid": score_with_clean_fid}
PEER_ENCODERS = {"torch-fidelity": "inception", "clean-fid": "clean-inception"}


def compare_with_peer(peer, directories, weights, count):
    score_images = partial(score_with_endosynth, encoder_name=PEER_ENCODERS[peer])
    scorers = {
        f"endosynth, {PEER_ENCODERS[peer]}": score_images,
        "endosynth, cached": score_images,
        peer: PEER_SCORERS[peer],
    }
    for name, scorer in scorers.items():
        start_time = time.process_time()
        scores = " ".join(f"{value:.7g}" for value in scorer(directories, weights))
        print(f"{count} images per set, {name}: {time.process_time() - start_time:.1f} s; {scores}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("frames", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[200], help="images in each set")
    parser.add_argument("--peers", nargs="+", choices=PEER_SCORERS, default=list(PEER_SCORERS))
    parser.add_argument("--weights", type=Path)
    options = parser.parse_args()
    for count in options.sizes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directories = write_image_sets(options.frames, count, Path(temporary_directory))
            weights = options.weights or write_weights(Path(temporary_directory, "weights.pth"))
            for peer in options.peers:
                compare_with_peer(peer, directories, weights, count)


if __name__ == "__main__":
    main()
