import numpy as np
import pytest
import torch

from endosynth.auditing.label_consistency import EmbeddedDataset, check_label_consistency
from endosynth.data.boxes import format_boxes
from endosynth.data.dataset import Dataset, DatasetInfo, write_png
from endosynth.io.annotations import LabeledBox
from endosynth.io.tensors import save_tensors
from endosynth.pretrained.feature_cache import CachedFeatures

CLASSES = ("hook", "unused", "grasper")
GRID_SIZE = 16


def sample_objects(rng, count):
    """Return the (class, column, row) of one object per image. It covers 3 × 3 patches of a letterboxed 2:1 image."""
    return [(CLASSES[2 * rng.integers(2)], rng.integers(14), rng.integers(4, 10)) for _ in range(count)]


def create_embedded(directory, rng, shown_objects, annotated_objects, splits):
    """Write tokens that encode `shown_objects`, with boxes at `annotated_objects`. None is an image without a box."""
    write_png(directory / "frame.png", np.zeros((8, 16, 3), np.uint8))
    tensors = {}
    rows = []
    for index, (shown, annotated, split) in enumerate(zip(shown_objects, annotated_objects, splits, strict=True)):
        name, column, row = shown
        tokens = rng.normal(size=(GRID_SIZE, GRID_SIZE, len(CLASSES)))
        tokens[row : row + 3, column : column + 3, CLASSES.index(name)] += 20
        tensors[str(index)] = torch.tensor(np.pad(tokens.reshape(GRID_SIZE**2, -1), ((1, 0), (0, 0)))).half()
        boxes = []
        if annotated:
            name, column, row = annotated
            boxes = [LabeledBox(name, column / 16, (row - 4) / 8, (column + 3) / 16, (row - 1) / 8)]
        rows.append({"file_name": "frame.png", "split": split, "boxes": format_boxes(boxes)})
    path = directory / "tokens.safetensors"
    save_tensors(path, tensors)
    dataset = Dataset.create(directory, DatasetInfo(box_classes=CLASSES), rows)
    return EmbeddedDataset(dataset, CachedFeatures([(path, key) for key in tensors]))


@pytest.fixture
def check_boxes(rng, tmp_path):
    objects = sample_objects(rng, 60)
    real = create_embedded(tmp_path / "real", rng, objects, objects, ["train"] * 40 + ["val"] * 20)

    def check_generated(shown_objects, annotated_objects):
        splits = ["train"] * len(shown_objects)
        generated = create_embedded(tmp_path / "generated", rng, shown_objects, annotated_objects, splits)
        return check_label_consistency(generated, real, rng)["box"]

    return check_generated


def test_box_check_flags_wrong_classes_and_positions(check_boxes):
    hook = ("hook", 2, 4)
    annotated = [hook, ("grasper", 2, 4), ("hook", 10, 9), ("unused", 2, 4), ("unknown", 2, 4), None]
    agreement, summary = check_boxes([hook] * len(annotated), annotated)
    assert (agreement < summary.threshold).tolist() == [False, True, True, True, True, False]
    assert np.isnan(agreement[-1])


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_box_check_detects_shuffled_boxes(check_boxes, rng, is_shuffled):
    objects = sample_objects(rng, 40)
    assert check_boxes(objects, objects[::-1] if is_shuffled else objects).summary.shuffled == is_shuffled
