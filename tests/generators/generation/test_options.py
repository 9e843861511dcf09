"""Lesion areas, image sizes, prompts and boxes in generated datasets."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import endosynth
from endosynth.data.boxes import compute_mask_boxes, read_boxes
from endosynth.data.dataset import Dataset
from endosynth.generators.conditioning.boxes import draw_boxes
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, get_foreground
from endosynth.generators.registry import parse_generator_settings
from endosynth.generators.saved_model import Model
from endosynth.io.output_directory import INPUTS_FILE, JOB_FILE
from endosynth.study import train
from endosynth.training.rng import create_rng

pytestmark = pytest.mark.slow


def generate_images(model, out, n, **options):
    return Dataset.open(endosynth.generate(model, n, out, **options).path)


def assert_boxes_close(actual, expected):
    assert [box.label for box in actual] == [box.label for box in expected]
    np.testing.assert_allclose([box[1:] for box in actual], [box[1:] for box in expected], atol=1e-4)


@pytest.mark.parametrize("lesion_area", ["0.005,0.01", (0.3, 0.35)])
def test_lesion_area_bounds_every_lesion_and_keeps_healthy_images(mask_model, tmp_path, lesion_area):
    images = generate_images(mask_model, tmp_path, 8, lesion_area=lesion_area)
    min_area, max_area = images.info.made_by.lesion_area
    for index, label in enumerate(images.table["label"]):
        area = np.count_nonzero(images.read_mask(index)) / images.read_image(index).any(2).sum()
        assert min_area <= area <= max_area if label == "polyp" else area == 0
    assert set(images.table["label"]) == {"polyp", "healthy"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lesion_area": "0.2"}, "MIN,MAX"),
        ({"lesion_area": "2,5"}, "MIN,MAX"),
        ({"lesion_area": (0.2, 0.1)}, "MIN,MAX"),
        ({"lesion_area": "0,0.00001"}, "too few pixels"),
        ({"lesion_area": "0.1,0.2", "label": "healthy"}, "no lesion"),
        ({"lesion_area": "0.1,0.2", "mask": np.ones((64, 64), bool)}, "already determines"),
        ({"mask": np.ones((64, 64, 3), bool)}, r"shape \(64, 64, 3\)"),
        ({"size": 10**9}, "size"),
        ({"steps": 10**9}, "steps"),
        ({"batch": 10**9}, "batch"),
        ({"seed": "3"}, "`seed` must be an integer"),
        ({"prompt": "a photo of a cat"}, "nearest known prompts are: 'rendered colon"),
        ({"prompt": "a large pink dog"}, "unrelated"),
    ],
)
def test_generate_rejects_invalid_option_before_writing(mask_model, tmp_path, options, message):
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.generate(mask_model, 1, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_generate_accepts_paraphrased_prompt(mask_model, tmp_path):
    assert generate_images(mask_model, tmp_path, 1, prompt="a photo of a big polyp").table["label"][0] == "polyp"


def test_generated_boxes_enclose_resized_masks(mask_model, tmp_path):
    images = generate_images(mask_model, tmp_path, 4, size=100)
    assert images.info.box_classes == ("polyp",)
    assert (images.table["boxes"] == "[]").tolist() == (images.table["label"] == "healthy").tolist()
    for index, boxes in enumerate(read_boxes(images)):
        assert images.read_image(index).shape == (100, 100, 3)
        assert_boxes_close(boxes, compute_mask_boxes(images.read_mask(index), images.info.mask_classes))


def test_interrupted_version_1_job_resumes_and_gains_boxes(mask_model, tmp_path):
    expected = generate_images(mask_model, tmp_path, 2, label="polyp")
    job = json.loads((tmp_path / JOB_FILE).read_text())
    del job["format_version"], job["lesion_area"], job["size"]
    (tmp_path / JOB_FILE).write_text(json.dumps(job))
    (tmp_path / "dataset.json").unlink()
    (tmp_path / ".rows").mkdir()
    (tmp_path / ".rows" / "0.json").write_text(expected.table.drop(columns="boxes")[:1].to_json(orient="index"))
    assert generate_images(mask_model, tmp_path, 2, label="polyp").table.equals(expected.table)


def test_box_model_trains_on_filled_boxes_of_annotated_images(box_model, box_dataset):
    model = Model.load(box_model.path)
    bank = model.condition_bank
    assert len(bank.boxes) == len(box_dataset.split("train")) - 1
    assert bank.boxes == read_boxes(model.card.select_training_images(box_dataset))
    for index, boxes in enumerate(bank.boxes):
        label_map = bank.get_label_map(index)
        assert np.array_equal(label_map, draw_boxes(label_map == OUTSIDE_FOV, boxes, ("background", "polyp")))


def test_box_model_is_conditioned_on_the_boxes_that_it_reports(box_model):
    bank = Model.load(box_model.path).condition_bank
    spec = bank.sample_spec(bank.find_candidates("polyp", None, None), create_rng(0), None, None)
    assert get_foreground(spec.label_map).any()
    assert np.array_equal(
        spec.label_map, draw_boxes(spec.label_map == OUTSIDE_FOV, spec.boxes, ("background", "polyp"))
    )


def test_box_model_generates_new_boxes_and_no_masks(box_model, box_dataset, tmp_path):
    images = generate_images(box_model, tmp_path, 6)
    boxes_by_image = read_boxes(images)
    assert not images.info.mask_classes
    assert not (tmp_path / "masks").exists()
    assert [bool(boxes) for boxes in boxes_by_image] == (images.table["label"] == "polyp").tolist()
    assert set(images.table["boxes"]).isdisjoint(box_dataset.table["boxes"])


def test_size_moves_boxes_with_the_padded_image(box_model, tmp_path):
    [[box]] = read_boxes(generate_images(box_model, tmp_path / "wide", 1, label="polyp"))
    [square_boxes] = read_boxes(generate_images(box_model, tmp_path / "square", 1, label="polyp", size=64))
    expected = box._replace(top=(10 + 43 * box.top) / 64, bottom=(10 + 43 * box.bottom) / 64)  # 43 rows from row 10
    assert_boxes_close(square_boxes, [expected])


def test_public_copy_has_perturbed_boxes(box_model):
    perturb_annotations = runpy.run_path(str(Path(__file__).parents[3] / "recipes" / "ship.py"))["perturb_annotations"]
    bank = Model.load(box_model.path).condition_bank
    public_bank = perturb_annotations(bank)
    assert {box for boxes in bank.boxes for box in boxes}.isdisjoint(
        box for boxes in public_bank.boxes for box in boxes
    )
    assert not any(public_bank.masks.class_ids)


def test_version_1_training_job_resumes_without_boxes(box_dataset, get_tiny_settings, tmp_path, monkeypatch):

    (tmp_path / INPUTS_FILE).write_text("{}")
    monkeypatch.setattr(train, "record_inputs", lambda *_, **__: None)
    card = train.train_generator(box_dataset, parse_generator_settings(get_tiny_settings("cascade")), 0, tmp_path).card
    assert (card.conditioning.box_classes, card.conditioning.mask_sampling) == ((), "move")
    assert len(card.labels) == len(box_dataset.split("train"))
