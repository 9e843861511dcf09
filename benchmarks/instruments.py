"""Check that a generator draws the requested instruments, with a classifier that was fitted to real frames only.

    python benchmarks/instruments.py MODEL CHOLECT50 [PREPARED...]

The classifier is a logistic regression on the DINOv2 features of a square crop around each box of CHOLECT50, which is
the output of `endosynth prepare`. Its score on that dataset is cross-validated by operation. It is also scored on the
images of MODEL, and on the real frames of each further PREPARED.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from starter import print_recalls

import endosynth
from endosynth.data.boxes import read_boxes
from endosynth.data.dataset import Dataset
from endosynth.pretrained.dinov2 import embed_images

CROP_SIZE = 112
CROP_SCALE = 1.2  # the side of a crop, relative to the long side of its box
FITTED_BOXES_PER_CLASS = 120
SCORED_BOXES_PER_CLASS = 50


def crop_box(image, box):
    height, width, _ = image.shape
    start, end = np.reshape(box[1:], (2, 2)) * (width, height)
    center = (start + end) / 2
    radius = CROP_SCALE * max(end - start) / 2
    window = np.rint([*(center - radius), *(center + radius)]).astype(int).tolist()
    return np.array(Image.fromarray(image).crop(window).resize((CROP_SIZE, CROP_SIZE)))


def sample_boxes(boxes_by_image, classes, count):
    """Return a table of up to `count` random boxes of each class."""
    rows = [(index, box, box.label) for index, boxes in enumerate(boxes_by_image) for box in boxes]
    table = pd.DataFrame(rows, columns=["image_index", "box", "label"])
    return table[table["label"].isin(classes)].sample(frac=1, random_state=0).groupby("label").head(count)


def embed_boxes(table, read_image):
    crops = [crop_box(read_image(row.image_index), row.box) for row in table.itertuples()]
    return embed_images(torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2), CROP_SIZE).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("prepared", type=Path, nargs="+", metavar="PREPARED")
    options = parser.parse_args()
    reference, *others = map(Dataset.open, options.prepared)
    classes = reference.info.box_classes

    fitted = sample_boxes(read_boxes(reference), classes, FITTED_BOXES_PER_CLASS)
    features = embed_boxes(fitted, reference.read_image)
    labels = fitted["label"].tolist()
    operations = reference.get_groups()[fitted["image_index"]]
    classifier = LogisticRegression(alpha=100, class_weight="balanced", max_iter=1000)
    predictions = cross_val_predict(classifier, features, labels, groups=operations, cv=LeaveOneGroupOut())
    print_recalls(reference.root.name, labels, predictions)
    classifier.fit(features, labels)

    generator = endosynth.load_generator(options.model)
    samples = generator.sample(SCORED_BOXES_PER_CLASS * len(generator.classes))
    images = samples.images.permute(0, 2, 3, 1).numpy()
    scored_sets = {dataset.root.name: (read_boxes(dataset), dataset.read_image) for dataset in others}
    scored_sets["generated"] = (samples.boxes, images.__getitem__)
    for name, (boxes_by_image, read_image) in scored_sets.items():
        scored = sample_boxes(boxes_by_image, classes, SCORED_BOXES_PER_CLASS)
        print_recalls(name, scored["label"].tolist(), classifier.predict(embed_boxes(scored, read_image)))


if __name__ == "__main__":
    main()
