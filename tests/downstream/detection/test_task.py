from dataclasses import replace

import numpy as np
import pytest
import torch

from endosynth.data.dataset import write_png
from endosynth.data.loading import Frames
from endosynth.downstream.detection.class_scores import compute_class_scores
from endosynth.downstream.detection.ground_truth import read_ground_truth
from endosynth.downstream.detection.transforms import flip_boxes
from endosynth.downstream.tasks import create_task, infer_target
from endosynth.downstream.training.batch_sources import AugmentedBatchSource
from endosynth.errors import InputError
from endosynth.io.atomic import write_file
from endosynth.preparation.opening import open_synthetic_dataset
from endosynth.training.augmentation import CLASSIC, LIGHT, STRONG
from endosynth.training.rng import create_rng


def measure_box(mask):
    rows, columns = mask.nonzero().T
    height, width = mask.shape
    return torch.stack(
        [columns.min() / width, rows.min() / height, (columns.max() + 1) / width, (rows.max() + 1) / height]
    )


@pytest.mark.parametrize("augmentation", [LIGHT, CLASSIC, STRONG], ids=["light", "classic", "strong"])
def test_get_batch_moves_boxes_with_their_objects(augmentation):
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(96), indexing="ij")
    ellipse = ((columns - 42) / 12) ** 2 + ((rows - 29) / 5) ** 2 <= 1
    frames = Frames((ellipse * 255).byte().expand(1, 3, -1, -1), None, [(64, 96)])
    boxes = torch.zeros(1, 2, 5)
    boxes[0, 0] = torch.tensor([*measure_box(ellipse), 3])
    source = AugmentedBatchSource(frames, torch.zeros(1, 1), augmentation.model_copy(update={"color": 0}), boxes)

    batch = source.get_batch(torch.zeros(16, dtype=torch.long), create_rng(0))

    expected = torch.stack([measure_box(image[0] > 0.5) for image in batch.images])
    assert torch.allclose(batch.targets[:, 0, :4], expected, atol=0.03)
    assert expected.std(0).min() > 0.03
    assert (batch.targets[:, 0, 4] == 3).all()
    assert not batch.targets[:, 1].any()


@pytest.mark.parametrize("axes", [[-1], [-2], [-2, -1]])
def test_flip_boxes_matches_flipped_images(axes):
    mask = torch.zeros(10, 20, dtype=torch.bool)
    mask[1:4, 5:7] = True
    flipped = flip_boxes(torch.tensor([*measure_box(mask), 0]), axes)
    assert torch.allclose(flipped[:4], measure_box(mask.flip(axes)))


def test_list_tasks_prefers_detection_for_boxes_without_masks(box_phantom):
    assert box_phantom.list_tasks() == ["detection", "classification"]


def test_list_tasks_prefers_classification_if_few_frames_have_boxes(box_phantom):
    cells = box_phantom.table["boxes"].where(box_phantom.table.index < 10, "")
    assert replace(box_phantom, table=box_phantom.table.assign(boxes=cells)).task == "classification"


def test_infer_target_keeps_box_class_ids(box_phantom):
    assert infer_target(box_phantom, "detection").classes == ("snare", "polyp")


def test_read_ground_truth_derives_boxes_from_masks(phantom, box_phantom):
    from_masks = np.concatenate(read_ground_truth(phantom, ["polyp"]))
    assert len(from_masks) > 10
    assert from_masks == pytest.approx(np.concatenate(read_ground_truth(box_phantom, ["polyp"])), abs=1e-4)


def test_select_usable_skips_unannotated_frames_and_keeps_negatives(box_phantom):
    table = box_phantom.table.copy()
    unannotated = table.index[table["boxes"] != "[]"][0]
    table.loc[unannotated, "boxes"] = ""
    usable = create_task(infer_target(box_phantom, "detection")).select_usable(replace(box_phantom, table=table))
    assert usable.table["file_name"].tolist() == table["file_name"].drop(unannotated).tolist()


@pytest.mark.parametrize(("cell", "message"), [("", "needs boxes"), ('[["clip", 0, 0, 1, 1]]', "lacks: clip")])
def test_select_usable_rejects_images_without_known_boxes(box_phantom, cell, message):
    images = replace(box_phantom, table=box_phantom.table.assign(boxes=cell))
    with pytest.raises(InputError, match=message):
        create_task(infer_target(box_phantom, "detection")).select_usable(images)


def test_compute_class_scores_gives_a_class_of_one_group_the_widest_interval(box_phantom):
    test = box_phantom.select([0, 40, 80])
    cells = ['[["snare", 0, 0, 0.5, 0.5]]', '[["polyp", 0, 0, 0.5, 0.5]]', '[["polyp", 0, 0, 0.5, 0.5]]']
    test = replace(test, table=test.table.assign(boxes=cells))
    results = np.array([[[0, 0, 0.5, 0.5, class_id, 0.9, 0]] for class_id in (0, 1, 0)])
    results[2, 0, 5] = 0.1

    snare, polyp = compute_class_scores(infer_target(box_phantom, "detection"), {"real_strong": [results]}, test)

    assert (snare.box_count, snare.group_count, polyp.box_count, polyp.group_count) == (1, 1, 2, 2)
    assert dict(snare.arms["real_strong"]) == {"value": 1, "low": 0, "high": 1}
    assert polyp.arms["real_strong"].value == pytest.approx(51 / 101)


def test_open_synthetic_dataset_keeps_the_real_box_class_ids(box_phantom, tmp_path):
    write_png(tmp_path / "yolo" / "images" / "a.png", box_phantom.read_image(0))
    write_file(tmp_path / "yolo" / "labels" / "a.txt", "0 0.5 0.5 0.2 0.2\n")
    write_file(tmp_path / "yolo" / "data.yaml", "names: [polyp]\n")
    images = open_synthetic_dataset(tmp_path / "yolo", tmp_path / "imported", box_phantom)
    assert images.info.box_classes == ("snare", "polyp")
