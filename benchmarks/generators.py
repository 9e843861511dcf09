"""Train the papers' generators on public data for the same time, and score them like the audit.

python benchmarks/generators.py PREPARED OUT [GENERATOR ...] [--budget SECONDS]

PREPARED contains the `endosynth prepare` outputs cholect50, cp-child-b and kvasir-seg. The settings are the defaults
for the device. The budget is wall time on a GPU, and CPU time on a CPU. Running the same command again resumes.
The results are OUT/table.md and OUT/sheet.jpg.
"""

import argparse
import json
import shutil
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from endosynth.auditing.encoders import DINOV2_INPUT_SIZE, create_dinov2_encoder
from endosynth.auditing.privacy.copy_check import check_copies
from endosynth.auditing.realism.metrics import FeatureSet, score_with_baseline
from endosynth.data.dataset import Dataset
from endosynth.generators.conditioning.bank import SampleSpec
from endosynth.generators.generation.generate import generate
from endosynth.generators.saved_model import Model
from endosynth.imaging.resize import get_letterbox_window, letterbox_image, resize_long_side
from endosynth.io.atomic import write_file
from endosynth.pretrained.dinov2 import embed_images
from endosynth.report.charts.generators import render_image_grid
from endosynth.report.text.formatting import format_estimate
from endosynth.study.train import train
from endosynth.training.device import get_device
from endosynth.training.rng import create_rng


class Trial(NamedTuple):
    dataset_name: str
    settings: dict


class ContrastPrompt(NamedTuple):
    prompt: str
    keyword: str  # occurs in the prompts of the real frames with the same content


SIZE = 128
IMAGE_COUNT = 128
REFERENCE_COUNT = 120
PAIR_COUNT = 24
# Class conditioning is disabled, so that only the prompt determines the content.
TEXT_TO_IMAGE = {"classes": False, "base_size": 64}
TRIALS = {
    "imagen": Trial("cholect50", TEXT_TO_IMAGE),
    "elucidated-imagen": Trial("cholect50", TEXT_TO_IMAGE),
    "dalle2": Trial("cholect50", TEXT_TO_IMAGE),
    "clip-guided": Trial("cholect50", TEXT_TO_IMAGE),
    "polyp-ddpm": Trial("kvasir-seg", {}),
    "pggan": Trial("cp-child-b", {}),
    "dcgan": Trial("cp-child-b", {}),
}
CONTRAST_PROMPTS = (
    ContrastPrompt("bipolar coagulate cystic artery in gallbladder dissection", "bipolar"),
    ContrastPrompt("clipper clip cystic artery in clipping and cutting", "clipper"),
)


def train_and_generate(dataset_path, name, budget_seconds, directory):
    """Return the steps of each stage. An interrupted trial restarts, so that it gets the whole budget at once."""
    steps_path = directory / "steps.json"
    if not steps_path.exists():
        shutil.rmtree(directory, ignore_errors=True)
        config = {"generator": {"size": SIZE, **TRIALS[name].settings}}
        result = train(dataset_path, directory / "model", generator=name, budget=budget_seconds, config=config)
        generate(directory / "model", IMAGE_COUNT, directory / "images", mix="real")
        write_file(steps_path, json.dumps({stage: history.steps for stage, history in result.history.items()}))
    return json.loads(steps_path.read_text())


def read_images(dataset):
    return [dataset.read_image(index) for index in range(len(dataset))]


def select_random(dataset, count):
    return dataset.select(np.sort(np.random.default_rng(0).permutation(len(dataset))[:count]))


def extract_features(images, letterbox_size, input_size, cache_directory):
    letterboxed = np.stack([letterbox_image(image, letterbox_size) for image in images])
    batch = torch.from_numpy(letterboxed).permute(0, 3, 1, 2)
    return embed_images(batch, input_size, cache_directory=cache_directory).numpy()


def score_realism(generated, real, cache_directory):
    """Score against full-size test frames. The baseline is training frames resized to `SIZE`."""

    def create_feature_set(dataset, images):
        features = extract_features(images, 256, DINOV2_INPUT_SIZE, cache_directory)  # the audit letterboxes to 256 px
        return FeatureSet(features, dataset.table["group"].to_numpy())

    baseline = select_random(real.split("train"), IMAGE_COUNT)
    reference = select_random(real.split("test"), REFERENCE_COUNT)
    return score_with_baseline(
        create_feature_set(generated, read_images(generated)),
        create_feature_set(baseline, [resize_long_side(image, SIZE) for image in read_images(baseline)]),
        create_feature_set(reference, read_images(reference)),
        create_dinov2_encoder(),
        np.random.default_rng(0),
    ).model_dump()


def extract_center_features(images, cache_directory):
    """Embed center crops, because the border can reveal the class."""
    crops = []
    for image in images:
        height, width = image.shape[:2]
        crop_size = round(0.75 * min(height, width))
        top = (height - crop_size) // 2
        left = (width - crop_size) // 2
        crops.append(image[top : top + crop_size, left : left + crop_size])
    return extract_features(crops, 112, 112, cache_directory)


@cache
def fit_content_classifier(dataset_path, cache_directory):
    """Fit a classifier of the two prompts' contents on real training frames. Return it with its real test AUC."""

    def load_examples(split, max_per_class):
        dataset = Dataset.open(dataset_path).split(split)
        texts = dataset.table["text"]
        has_first, has_second = (texts.str.contains(keyword) for _, keyword in CONTRAST_PROMPTS)
        subsets = [
            select_random(dataset.select(is_member), max_per_class)
            for is_member in (has_first & ~has_second, has_second & ~has_first)
        ]
        images = [resize_long_side(image, SIZE) for subset in subsets for image in read_images(subset)]
        labels = np.repeat([0, 1], [len(subset) for subset in subsets])
        return extract_center_features(images, cache_directory), labels

    classifier = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=1000))
    classifier.fit(*load_examples("train", 250))
    test_features, test_labels = load_examples("test", 100)
    return classifier, roc_auc_score(test_labels, classifier.decision_function(test_features))


def sample_prompt_pairs(model):
    """Return `PAIR_COUNT` images for each contrast prompt. The images of a pair share their noise and label map."""
    bank = model.condition_bank
    prompts = [contrast.prompt for contrast in CONTRAST_PROMPTS]
    bank.embed_prompts(prompts)
    label_maps = [bank.get_label_map(index) for index in np.linspace(0, len(bank.labels) - 1, PAIR_COUNT).astype(int)]
    images = []
    for prompt in prompts:
        labels = bank.labels[bank.find_candidates(None, prompt, None)[0]]
        conditions = bank.create_conditions([SampleSpec(label_map, labels, prompt) for label_map in label_maps], SIZE)
        samples = model.generator.sample(conditions, [create_rng("pair", index) for index in range(PAIR_COUNT)])
        images += [
            sample[get_letterbox_window(*label_map.shape, SIZE)]
            for sample, label_map in zip(samples.permute(0, 2, 3, 1).numpy(), label_maps, strict=True)
        ]
    return images


def measure_prompt_auc(images, dataset_path, cache_directory):
    """Return the AUC with which the classifier separates the two halves of `images`, from `sample_prompt_pairs`."""
    classifier, real_auc = fit_content_classifier(dataset_path, cache_directory)
    scores = classifier.decision_function(extract_center_features(images, cache_directory)).reshape(2, PAIR_COUNT)
    targets = np.repeat([0, 1], PAIR_COUNT)
    resamples = np.random.default_rng(0).integers(PAIR_COUNT, size=(1000, PAIR_COUNT))
    low, high = np.percentile([roc_auc_score(targets, scores[:, pairs].ravel()) for pairs in resamples], [2.5, 97.5])
    return {"value": roc_auc_score(targets, scores.ravel()), "low": low, "high": high, "real": real_auc}


def score_images(generated, pair_images, dataset_path, cache_directory):
    """`pair_images` is empty if the generator takes no prompts."""
    real = Dataset.open(dataset_path)
    return {
        "realism": score_realism(generated, real, cache_directory),
        "copy_count": int(check_copies(generated, real, []).is_copy.sum()),
        "prompts": measure_prompt_auc(pair_images, dataset_path, cache_directory) if pair_images else None,
    }


def run_trial(dataset_path, name, budget_seconds, output_directory):
    directory = output_directory / name
    if (directory / "result.json").exists():
        return
    steps = train_and_generate(dataset_path, name, budget_seconds, directory)
    model = Model.load(directory / "model")
    pair_images = sample_prompt_pairs(model) if model.card.conditioning.text_conditioned else []
    scores = score_images(Dataset.open(directory / "images"), pair_images, dataset_path, output_directory / "features")
    write_file(directory / "result.json", json.dumps({"steps": steps, **scores}))


def format_score_cells(scores):
    kid = format_estimate(scores["kid"], "z.0f")
    return f"{kid} | {scores['precision']['value']:.2f} | {scores['recall']['value']:.2f}"


def read_thumbnails(directory, height):
    """Return the first eight images at a width of `SIZE`, cropped to `height`."""
    dataset = Dataset.open(directory)
    top = (SIZE - height) // 2
    return [letterbox_image(dataset.read_image(index), SIZE)[top : top + height] for index in range(8)]


def write_summary(output_directory):
    lines = ["| Data | Generator | Steps | KID | Precision | Recall | Prompt AUC | Copies |", "|---" * 8 + "|"]
    thumbnails = {}
    listed_datasets = set()
    for name, (dataset_name, _) in TRIALS.items():
        path = output_directory / name / "result.json"
        if not path.exists():
            continue
        result = json.loads(path.read_text())
        prompt_auc = result["prompts"]
        if dataset_name not in listed_datasets:
            listed_datasets.add(dataset_name)
            baseline_cells = format_score_cells(result["realism"]["floor"])
            real_auc = f"{prompt_auc['real']:.2f}" if prompt_auc else ""
            lines.append(f"| {dataset_name} | real frames | | {baseline_cells} | {real_auc} | |")
        steps = " + ".join(f"{count:,}" for count in result["steps"].values())
        score_cells = format_score_cells(result["realism"]["scores"])
        auc = format_estimate(prompt_auc, ".2f") if prompt_auc else ""
        lines.append(f"| | `{name}` | {steps} | {score_cells} | {auc} | {result['copy_count']} |")
        height = 72 if dataset_name == "cholect50" else SIZE
        thumbnails[f"{name}\n{dataset_name}"] = read_thumbnails(path.parent / "images", height)
    write_file(output_directory / "table.md", "\n".join(lines) + "\n")
    write_file(output_directory / "sheet.jpg", render_image_grid(thumbnails, "jpg"))
    print("\n".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("generators", nargs="*", choices=TRIALS)
    parser.add_argument("--budget", type=float, default=300, help="seconds of training for each generator")
    options = parser.parse_args()
    if not get_device().is_accelerator:
        time.perf_counter = time.process_time  # other load on the machine then does not reduce the step counts
    for name in options.generators or TRIALS:
        run_trial(options.prepared / TRIALS[name].dataset_name, name, options.budget, options.out)
    write_summary(options.out)


if __name__ == "__main__":
    main()
