"""Score the audit's box check on a prepared dataset with boxes.

    python benchmarks/detection.py PREPARED --out DIR

It checks test frames with their true boxes, with wrong classes, and with the boxes of other frames.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from endosynth.auditing.encoders import create_dinov2_encoder
from endosynth.auditing.features import extract_features
from endosynth.auditing.label_consistency import EmbeddedDataset, check_label_consistency
from endosynth.data.boxes import format_boxes, list_box_classes, read_boxes
from endosynth.data.dataset import Dataset

FRAME_COUNTS = {"train": 240, "val": 80, "test": 80}


def score_box_check(real, output_directory):
    rng = np.random.default_rng(0)
    samples = {
        split: rng.permutation(np.flatnonzero(real.table["split"] == split))[:count]
        for split, count in FRAME_COUNTS.items()
    }
    reference = real.select(np.concatenate([samples["train"], samples["val"]]))
    test = real.select(samples["test"])
    encoder = create_dinov2_encoder(patches=True)
    embedded_reference = EmbeddedDataset(reference, extract_features(reference, encoder, output_directory))
    features = extract_features(test, encoder, output_directory)
    classes = list_box_classes(real)

    def change_class(box):
        return box._replace(label=str(rng.choice([name for name in classes if name != box.label])))

    true_boxes = read_boxes(test)
    variants = {
        "true": true_boxes,
        "wrong classes": [list(map(change_class, boxes)) for boxes in true_boxes],
        "other frames": true_boxes[1:] + true_boxes[:1],
    }
    for name, boxes_by_image in variants.items():
        images = replace(test, table=test.table.assign(boxes=list(map(format_boxes, boxes_by_image)), label=""))
        checks = check_label_consistency(
            EmbeddedDataset(images, features), embedded_reference, np.random.default_rng(0)
        )
        print(f"{name}: {checks['box'].summary}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    score_box_check(Dataset.open(arguments.prepared), arguments.out)
    print(f"CPU time: {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
