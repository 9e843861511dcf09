import numpy as np

from endosynth.data.dataset import DatasetInfo
from endosynth.preparation.opening import open_images


def test_open_images_cleans_external_images_and_uses_reference_classes(tmp_path, factory):
    for index in range(2):
        image = np.pad(factory.make_tissue(0), ((8, 8), (8, 8), (0, 0)))
        factory.save_file(tmp_path / f"in/POLYP/images/{index}.png", image)
        factory.save_file(tmp_path / f"in/POLYP/masks/{index}.png", np.pad(factory.make_disc(), 8))
    reference_info = DatasetInfo(classes=("healthy", "polyp"), mask_classes=("background", "adenoma"))
    dataset = open_images(tmp_path / "in", tmp_path / "converted", reference_info)
    assert dataset.info.classes == reference_info.classes
    assert dataset.info.mask_classes == reference_info.mask_classes
    row = dataset.table.iloc[1][["label", "origin", "split", "source", "input_name"]]
    assert list(row) == ["polyp", "synthetic", "train", "", "POLYP/images/1.png"]
    assert (dataset.read_image(1) == factory.make_tissue(0)).all()
    assert (dataset.read_mask(1) == factory.make_disc(value=1)).all()


def test_open_images_does_not_copy_unmarked_dataset(tmp_path, phantom):
    assert open_images(phantom.root, tmp_path / "unused").root == phantom.root
