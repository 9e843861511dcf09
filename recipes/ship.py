"""Make a redistributable copy of a model trained on public data.

The copy has float16 weights and no file names or paths, and each stored mask is a rotated, shifted and smoothed version
of the real one; boxes are shifted and resized. Its training data is marked as public, so `export` does not
require a copy check against it. Never use this script on a model trained on private patient data.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from whole_views import complete_views

from endosynth.generators.conditioning.bank import ConditionBank, compress_label_map
from endosynth.generators.conditioning.boxes import perturb_boxes
from endosynth.generators.conditioning.masks import (
    OUTSIDE_FOV,
    compute_centroid,
    fill_from_nearest,
    get_class_ids,
    get_foreground,
)
from endosynth.generators.saved_model import Model, resolve_model_directory
from endosynth.training.rng import create_rng

MAX_ATTEMPTS = 20


def perturb_label_map(label_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a slightly different label map with the same field of view and classes.

    There is no elastic deformation: generation applies one, and two in a row give unrealistic shapes.
    """
    if not get_foreground(label_map).any():
        return label_map
    outside = label_map == OUTSIDE_FOV
    class_ids = fill_from_nearest(label_map, outside)
    height, width = label_map.shape
    center = (compute_centroid(label_map) * (width, height)).tolist()
    blur_size = max(height, width) // 64 * 2 + 1
    for _ in range(MAX_ATTEMPTS):
        degrees = rng.uniform(5, 15) * rng.choice([-1, 1])
        matrix = cv2.getRotationMatrix2D(center, degrees, 1.05 ** rng.uniform(-1, 1))
        matrix[:, 2] += rng.uniform(-0.02, 0.02, 2) * (width, height)
        warped = cv2.warpAffine(
            class_ids, matrix, (width, height), flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE
        )
        perturbed = np.where(outside, label_map, cv2.medianBlur(warped, blur_size))
        if get_class_ids(perturbed) == get_class_ids(label_map) and (perturbed != label_map).any():
            return perturbed
    raise SystemExit("A mask is too small to be perturbed without losing a class. Train without the smallest lesions.")


def perturb_annotations(bank: ConditionBank) -> ConditionBank:
    """Return a bank that contains none of the real masks or boxes."""
    label_maps = map(bank.get_label_map, range(len(bank.labels)))
    if bank.conditioning.box_classes:  # only the field of view is needed, since sampling draws the boxes
        label_maps = [np.where(label_map == OUTSIDE_FOV, label_map, 0) for label_map in label_maps]
        boxes = [
            perturb_boxes(image_boxes, label_map == OUTSIDE_FOV, create_rng("public boxes", index))
            for index, (image_boxes, label_map) in enumerate(zip(bank.boxes, label_maps, strict=True))
        ]
        bank = replace(bank, boxes=boxes)
    rng = np.random.default_rng(0)
    encoded = [compress_label_map(perturb_label_map(label_map, rng), compression_level=9) for label_map in label_maps]
    return replace(bank, encoded_label_maps=encoded)


def remove_repeats(bank: ConditionBank) -> ConditionBank:
    """Keep one entry for each image that the training set repeats."""
    keys = [
        repr((encoded.tobytes(), labels, prompts, bank.boxes[index] if bank.boxes else None))
        for index, (encoded, labels, prompts) in enumerate(
            zip(bank.encoded_label_maps, bank.labels, bank.prompts, strict=True)
        )
    ]
    return bank.select(sorted({key: index for index, key in enumerate(keys)}.values()))


def replace_cut_views(bank: ConditionBank) -> ConditionBank:
    label_maps = complete_views([bank.get_label_map(index) for index in range(len(bank.labels))])
    return replace(bank, encoded_label_maps=[compress_label_map(label_map) for label_map in label_maps])


def write_public_copy(model_path: Path, output_directory: Path, *, whole_views: bool = False) -> None:
    model = Model.load(resolve_model_directory(model_path))
    card = model.card
    if not card.lineage or not all(record.credit for record in card.lineage):
        raise SystemExit(f"{model_path} does not credit its training data. Train it with --credit and --terms.")
    bank = remove_repeats(model.condition_bank)
    if whole_views:
        bank = replace_cut_views(bank)
    # A model that continued its parent's training lists the same data twice.
    lineage = [record for index, record in enumerate(card.lineage) if record not in card.lineage[:index]]
    public_fields = {
        "labels": bank.labels,
        "prompts": bank.prompts,
        "cutout_indices": tuple(sorted(bank.cutout_indices)),
        "settings": card.settings.model_copy(update={"start_from": ""}),
        "data_directory": "",
        "file_names": (),
        "trained_on": (),
        "lineage": tuple(record.model_copy(update={"public": True}) for record in lineage),
    }
    public_model = Model(
        card=card.model_copy(update=public_fields),
        generator=model.generator,
        condition_bank=perturb_annotations(bank),
        directory=output_directory,
    )
    public_model.save(float16=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--whole-views", action="store_true", help="Remove the corner boxes from the fields of view.")
    options = parser.parse_args()
    write_public_copy(options.model, options.out, whole_views=options.whole_views)
