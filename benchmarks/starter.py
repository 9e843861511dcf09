"""Check that a generator draws what it is asked for, with models that were fitted to real frames only.

    python benchmarks/starter.py classes MODEL PREPARED --out DIR
    python benchmarks/starter.py lesions MODEL PREPARED... --out DIR
    python benchmarks/starter.py sheet MODEL --out FILE

classes  The recall of each class by a logistic regression on DINOv2 features, in real and generated images.
lesions  The fraction of lesions under 2% of the view that a segmenter finds. It is trained on the first PREPARED, and
         tested on that dataset's other splits, on all frames of any further PREPARED, and on generated images.
sheet    The first images of each class, one class per row, without selection.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

import endosynth
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.data.loading import load_frames
from endosynth.downstream.lesion_metrics import compute_lesion_results
from endosynth.pretrained.dinov2 import embed_images

IMAGE_SIZE = 256
FITTED_FRAMES_PER_CLASS = 100
SCORED_IMAGES_PER_CLASS = 40
SMALL_LESION_AREA = (0.003, 0.02)
SMALL_LESION_IMAGE_COUNT = 100
SEGMENTER = {"model": "multilayer", "steps": 400, "batch": 8, "views": 1, "least_views": 1, "seeds": 1}
SHEET_COLUMNS = 6


def select_per_class(frames, count):
    rows = frames.table.drop_duplicates("source").sample(frac=1, random_state=0).groupby("label").head(count)
    return frames.select(rows.index)


def print_recalls(name, labels, predictions):
    classes = sorted(set(labels))
    recalls = recall_score(labels, predictions, labels=classes, average=None)
    by_class = ", ".join(f"{label} {recall:.0%}" for label, recall in zip(classes, recalls, strict=True))
    print(f"{name}: {recalls.mean():.1%} ({by_class})")


def score_classes(generator, datasets, output_directory):
    def embed_frames(frames):
        return embed_images(load_frames(frames, IMAGE_SIZE).images, cache_directory=output_directory).numpy()

    train = select_per_class(datasets[0].split("train"), FITTED_FRAMES_PER_CLASS)
    classifier = LogisticRegression(alpha=100, max_iter=1000).fit(embed_frames(train), train.table["label"].tolist())
    validation = select_per_class(datasets[0].split("val"), SCORED_IMAGES_PER_CLASS)
    samples = generator.sample(SCORED_IMAGES_PER_CLASS * len(generator.classes))
    scored_sets = {
        "real": (embed_frames(validation), validation.table["label"].tolist()),
        "generated": (embed_images(samples.images).numpy(), [label for (label,) in samples.labels]),
    }
    for name, (features, labels) in scored_sets.items():
        print_recalls(name, labels, classifier.predict(features))


def score_small_lesions(generator, datasets, output_directory):
    endosynth.compare(datasets[0].root, None, output_directory, arms=["real_strong"], **SEGMENTER)
    segmenter = endosynth.load_predictor(output_directory)
    samples = generator.sample(SMALL_LESION_IMAGE_COUNT, lesion_area=SMALL_LESION_AREA)
    scored_sets = {"generated": (samples.images, samples.masks)}
    for dataset in [datasets[0].split("val", "test"), *datasets[1:]]:
        frames = load_frames(dataset, IMAGE_SIZE)
        scored_sets[dataset.root.name] = (frames.images, frames.masks)
    for name, (images, masks) in scored_sets.items():
        is_lesion = (masks > 0) & (masks != IGNORE_INDEX)
        areas = is_lesion.sum((1, 2)) / images.any(1).sum((1, 2))
        is_small = (areas > 0) & (areas < SMALL_LESION_AREA[1])
        counts = np.zeros(2, int)
        for image, mask in zip(images[is_small], is_lesion[is_small].byte().numpy(), strict=True):
            with torch.no_grad():
                predicted = segmenter(image[None])[0].argmax(0).cpu().numpy()
            counts += compute_lesion_results(predicted, mask, class_count=2)[1:]
        print(f"{name}: {counts[0]} of {counts[1]} lesions, with a median area of {areas[is_small].median():.1%}")


def write_sheet(generator, path):
    rows = []
    for seed, label in enumerate(generator.classes):
        samples = generator.sample(SHEET_COLUMNS, label=label, seed=seed)
        images = np.ascontiguousarray(samples.images.permute(0, 2, 3, 1).numpy())
        for image, boxes in zip(images, samples.boxes, strict=True):
            for box in boxes:
                left, top, right, bottom = (round(edge * generator.size) for edge in box[1:])
                cv2.rectangle(image, (left, top), (right, bottom), (0, 255, 160))
        rows.append(np.hstack(images))
    Image.fromarray(np.vstack(rows)).save(path, quality=85)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["classes", "lesions", "sheet"])
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("prepared", type=Path, nargs="*", metavar="PREPARED")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    generator = endosynth.load_generator(options.model)
    if options.benchmark == "sheet":
        write_sheet(generator, options.out)
    else:
        score = score_classes if options.benchmark == "classes" else score_small_lesions
        score(generator, [Dataset.open(path) for path in options.prepared], options.out)


if __name__ == "__main__":
    main()
