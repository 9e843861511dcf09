"""Score `annotate` against the ground-truth masks on the test split of a prepared dataset with masks and boxes.

python benchmarks/annotate.py DATA OUT [METHOD ...]
"""

import json
import shutil
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from scipy import ndimage, stats
from transformers import SamModel, SamProcessor

from endosynth import annotate
from endosynth.annotation.pseudo_labels import fit_segmenter
from endosynth.annotation.settings import DEFAULT_SAM_MODEL, DEFAULT_SEGMENTER_STEPS
from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.stats.jackknife import compute_t_interval, estimate_jackknife_variance, make_jackknife_masks

# "ellipse" uses no model, and "plain" is SAM at its native size through transformers.
METHODS = ("ellipse", "boxes", "points", "segmenter", "refined", "shapes", "all-shapes", "plain")
MIN_LESION_PIXELS = 100  # the ground-truth JPEG masks have stray pixels


def compute_dice(mask, ground_truth):
    """A frame whose mask is unknown scores 0."""
    is_predicted = (mask > 0) & (mask != IGNORE_INDEX) & (ground_truth != IGNORE_INDEX)
    is_lesion = (ground_truth > 0) & (ground_truth != IGNORE_INDEX)
    return 2 * (is_predicted & is_lesion).sum() / (is_predicted.sum() + is_lesion.sum())


def report_dice(method, test, masks, note=""):
    """Print the mean Dice score with its 95% interval, and return the score of each frame."""
    scores = np.array([compute_dice(mask, test.read_mask(index)) for index, mask in enumerate(masks)])
    keep_masks = make_jackknife_masks(test.table["group"], len(test))
    replicates = np.array([scores[keep_mask].mean() for keep_mask in keep_masks])
    dice = compute_t_interval(scores.mean(), [estimate_jackknife_variance(replicates)], (0, 1))
    summary = f"Dice {dice.value:.3f} ({dice.low:.3f} to {dice.high:.3f}) on {len(test)} frames"
    print(f"{method}: {summary}. {note}", flush=True)
    return scores


def get_pixel_boxes(test, index):
    height, width = test.read_mask(index).shape
    boxes = json.loads(test.table["boxes"][index])
    return [np.multiply(edges, [width, height, width, height]).tolist() for _, *edges in boxes]


def create_ellipse_mask(test, index):
    mask = np.zeros_like(test.read_mask(index))
    for left, top, right, bottom in get_pixel_boxes(test, index):
        center = ((left + right) / 2, (top + bottom) / 2)
        cv2.ellipse(mask, (center, (right - left, bottom - top), 0), 1, -1)
    return mask


def write_point_prompts(test, path):
    """Write one point per lesion, as far from its boundary as possible."""
    rows = []
    for index, name in enumerate(test.table["file_name"]):
        component_ids, component_count = ndimage.label(test.read_mask(index) > 0)
        for component_id in range(1, component_count + 1):
            lesion = component_ids == component_id
            if lesion.sum() > MIN_LESION_PIXELS:
                distances = ndimage.distance_transform_edt(np.pad(lesion, 1))[1:-1, 1:-1]
                rows.append((name, *np.unravel_index(distances.argmax(), distances.shape)))
    pd.DataFrame(rows, columns=["file", "y", "x"]).to_csv(path, index=False)
    return path


def copy_without_masks(test, directory, *, keep_boxes):
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for name in test.table["file_name"]:
        shutil.copyfile(test.root / name, directory / name)
    table = test.table.assign(mask_file_name="")
    if not keep_boxes:
        table = table.drop(columns="boxes")
    return Dataset.create(directory, test.info.model_copy(update={"mask_classes": ()}), table).root


@torch.no_grad()
def benchmark_native_sam(test):
    """Run SAM at 1024 px, as in the transformers documentation."""
    model = SamModel.from_pretrained(DEFAULT_SAM_MODEL).eval()
    processor = SamProcessor.from_pretrained(DEFAULT_SAM_MODEL)
    for index in range(len(test)):
        start = time.process_time()
        inputs = processor(test.read_image(index), input_boxes=[get_pixel_boxes(test, index)], return_tensors="pt")
        output = model(**inputs)
        (masks,) = processor.post_process_masks(
            output.pred_masks, inputs["original_sizes"], inputs["reshaped_input_sizes"]
        )
        mask = masks[range(len(masks)), output.iou_scores[0].argmax(1)].any(0).numpy()
        seconds = time.process_time() - start
        print(f"plain, frame {index}: {seconds:.1f} CPU-s, Dice {compute_dice(mask, test.read_mask(index)):.3f}")


def benchmark_annotate(method, test, input_directory, output_directory, options):
    start = time.process_time()
    annotated = Dataset.open(annotate(input_directory, output_directory, **options).path)
    seconds_per_image = (time.process_time() - start) / len(test)
    note = f"{seconds_per_image:.2f} CPU-s per image, {sum(~annotated.has_mask())} without a mask"
    scores = report_dice(method, test, map(annotated.read_mask, range(len(annotated))), note)
    confidence = pd.to_numeric(annotated.table["mask_confidence"]).fillna(0)
    correlation = stats.spearmanr(confidence, scores)[0]
    print(f"  Spearman correlation with confidence {correlation:.2f}; first two frames {scores[:2].round(3)}")


def run_benchmark(data_directory, output_directory, methods):
    real = Dataset.open(data_directory)
    test = real.split("test")
    boxed_directory = copy_without_masks(test, output_directory / "with-boxes", keep_boxes=True)
    unannotated_directory = copy_without_masks(test, output_directory / "unannotated", keep_boxes=False)
    model_directory = output_directory / "model"
    options_by_method = {
        "points": {"prompts": write_point_prompts(test, output_directory / "points.csv")},
        "segmenter": {"segmenter": model_directory, "refine": False},
        "refined": {"segmenter": model_directory},
        "all-shapes": {"shapes": "all"},
    }
    for method in methods:
        options = options_by_method.get(method, {})
        if "segmenter" in options and not model_directory.exists():  # the segmenter that `like=DATA` would train
            start = time.process_time()
            fit_segmenter(real.split("train"), DEFAULT_SEGMENTER_STEPS, 0, model_directory)
            print(f"Training the segmenter took {time.process_time() - start:.0f} CPU-s")
        if method == "ellipse":
            report_dice(method, test, [create_ellipse_mask(test, index) for index in range(len(test))])
        elif method == "plain":
            benchmark_native_sam(test.select(range(2)))
        else:
            input_directory = boxed_directory if method == "boxes" else unannotated_directory
            benchmark_annotate(method, test, input_directory, output_directory / method, options)


if __name__ == "__main__":
    run_benchmark(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or METHODS)
