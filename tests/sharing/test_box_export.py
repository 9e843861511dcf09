import json

import pytest
import yaml

import endosynth
from endosynth.data.boxes import compute_mask_boxes, format_boxes, read_boxes
from endosynth.data.dataset import Dataset
from endosynth.data.phantom import write_phantom

pytestmark = pytest.mark.slow

PRIVATE_CLASS = "Jane-Roe"


def write_box_phantom(directory, patients, seed, **columns):
    """Write frames with boxes and no masks. The only class in use is the second, and has a patient's name."""
    phantom = write_phantom(directory, patients=patients, frames=1, size=160, seed=seed)
    masks = map(phantom.read_mask, range(len(phantom)))
    cells = [format_boxes(compute_mask_boxes(mask, ("background", PRIVATE_CLASS))) for mask in masks]
    cells[next(index for index, cell in enumerate(cells) if cell != "[]")] = ""
    info = phantom.info.model_copy(update={"mask_classes": (), "box_classes": ("snare", PRIVATE_CLASS)})
    return Dataset.create(directory, info, phantom.table.assign(boxes=cells, mask_file_name="", **columns))


@pytest.fixture(scope="module")
def export_boxes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("boxes")
    real = write_box_phantom(directory / "real", 24, 2)
    images = write_box_phantom(directory / "images", 8, 3, origin="synthetic", split="train", source="")
    assert "box" in endosynth.audit(images.root, real.root, directory / "audit").consistency

    def export_format(name):
        result = endosynth.export(images.root, directory / name, format=name, audit=directory / "audit")
        assert not any(PRIVATE_CLASS.encode() in path.read_bytes() for path in result.path.rglob("*.*"))
        return result

    return export_format


def test_export_imagefolder_keeps_boxes_under_allowed_names(export_boxes):
    exported = Dataset.open(export_boxes("imagefolder").path)
    assert exported.info.box_classes == ("snare", "class 2")
    assert {box.label for boxes in read_boxes(exported) for box in boxes} == {"class 2"}


def test_export_coco_keeps_class_ids_and_excludes_unannotated_images(export_boxes):
    result = export_boxes("coco")
    document = json.loads((result.path / "annotations.json").read_text())
    assert {annotation["category_id"] for annotation in document["annotations"]} == {2}
    assert result.left_out["no boxes"] == 1


def test_export_yolo_keeps_class_ids(export_boxes):
    directory = export_boxes("yolo").path
    assert yaml.safe_load((directory / "data.yaml").read_text())["names"] == {0: "snare", 1: "class 2"}
    lines = [line for path in (directory / "labels" / "train").iterdir() for line in path.read_text().splitlines()]
    assert {line.split()[0] for line in lines} == {"1"}
