"""The class IDs of a YOLO dataset, from `prepare` through `annotate` to the YOLO export."""

import pytest
import yaml
from PIL import Image

import endosynth
from endosynth.data.dataset import Dataset
from endosynth.sharing.formats import ExportContent, YoloFormat

CLASS_NAMES = ["snare", "lesion", "bag", "clip"]  # not sorted, and `bag` is unused
CLASS_IDS = [3, 0, 1, 3]


@pytest.fixture
def prepared(tmp_path, polyps):
    for name in ("images", "labels"):
        (tmp_path / "in" / name).mkdir(parents=True)
    (tmp_path / "in/data.yaml").write_text(yaml.safe_dump({"names": CLASS_NAMES}))
    for index, class_id in enumerate(CLASS_IDS):
        Image.fromarray(polyps.read_image(index)).save(tmp_path / f"in/images/{index}.png")
        (tmp_path / f"in/labels/{index}.txt").write_text(f"{class_id} .5 .5 .4 .4")
    result = endosynth.prepare(tmp_path / "in", tmp_path / "prepared", split=False, clean=False, filter=False)
    return Dataset.open(result.path)


def export_yolo_classes(dataset, output_directory):
    """Return the class names of the export, and the class ID of the first object of each image."""
    shapes = [dataset.read_image(index).shape[:2] for index in range(len(dataset))]
    content = ExportContent(table=dataset.table, info=dataset.info, originals=dataset, image_shapes=shapes)
    YoloFormat(dataset).write_annotations(content, output_directory)
    names = yaml.safe_load((output_directory / "data.yaml").read_text())["names"]
    label_files = sorted(output_directory.glob("labels/train/*.txt"))
    return list(names.values()), [int(path.read_text().split()[0]) for path in label_files]


@pytest.mark.slow
def test_yolo_export_keeps_box_class_ids(prepared, tmp_path):
    assert export_yolo_classes(prepared, tmp_path / "export") == (CLASS_NAMES, CLASS_IDS)


@pytest.mark.slow
def test_yolo_export_keeps_class_ids_after_annotate(prepared, sam_prompts, tmp_path):
    endosynth.annotate(prepared.root, tmp_path / "annotated")
    annotated = Dataset.open(tmp_path / "annotated")
    assert annotated.info.mask_classes == ("background", *CLASS_NAMES)
    assert export_yolo_classes(annotated, tmp_path / "export") == (CLASS_NAMES, CLASS_IDS)
