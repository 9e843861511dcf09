"""`load_generator`, `SyntheticDataset` and `load_dataset`."""

import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import endosynth
from endosynth.data.boxes import format_boxes, read_boxes
from endosynth.data.dataset import Dataset
from endosynth.data.torch_dataset import NO_CLASS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def generator(mask_model):
    return endosynth.load_generator(mask_model)


def test_sample_equals_generate(tmp_path):
    samples = endosynth.load_generator("starter").sample(2, seed=3)
    images = Dataset.open(endosynth.generate("starter", 2, tmp_path, seed=3).path)
    for index in range(2):
        height, width = images.read_mask(index).shape
        window = np.s_[(256 - height) // 2 : (256 + height) // 2, (256 - width) // 2 : (256 + width) // 2]
        assert np.array_equal(samples.images[index].permute(1, 2, 0)[window], images.read_image(index))
        assert np.array_equal(samples.masks[index][window], images.read_mask(index))


def test_sample_of_box_model_has_the_boxes_of_generate_and_no_masks(box_model, tmp_path):
    samples = endosynth.load_generator(box_model).sample(4)
    images = Dataset.open(endosynth.generate(box_model, 4, tmp_path, size=64).path)
    assert samples.masks is None
    assert samples.labels == images.get_values("label")
    assert list(map(format_boxes, samples.boxes)) == images.table["boxes"].tolist()


def test_sample_uses_mask_tensors_in_rotation(generator):
    masks = torch.zeros(2, 64, 64, dtype=torch.int64)
    masks[1, 20:40, 25:45] = 1
    samples = generator.sample(3, masks=masks)
    assert torch.equal(samples.masks, masks[[0, 1, 0]].byte())
    assert samples.labels == [["healthy"], ["polyp"], ["healthy"]]


def test_load_generator_reads_hub_repository(mask_model, generator, tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--polyps"
    shutil.copytree(mask_model, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(endosynth.load_generator("owner/polyps@v1").sample(2).images, generator.sample(2).images)
    with pytest.raises(endosynth.InputError, match="owner/missing cannot be loaded"):
        endosynth.load_generator("owner/missing")


def test_load_generator_does_not_send_mistyped_path_to_hub(tmp_path, monkeypatch, no_network):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(endosynth.InputError, match=r"model\.json is missing"):
        endosynth.load_generator("runs/typo")
    assert no_network == []


@pytest.mark.parametrize("device", ["abacus", "cuda:99", 3])
def test_load_generator_rejects_invalid_device(mask_model, device):
    with pytest.raises(endosynth.InputError, match="device"):
        endosynth.load_generator(mask_model, device=device)


def test_synthetic_dataset_equals_sample_after_pickling(generator):
    dataset = pickle.loads(pickle.dumps(endosynth.SyntheticDataset(generator, 4, seed=2)))
    [batch] = DataLoader(dataset, batch_size=4)
    expected = generator.sample(4, seed=2)
    assert torch.equal(batch["image"], expected.images)
    assert torch.equal(batch["mask"], expected.masks.long())
    assert torch.equal(dataset[np.int64(-1)]["mask"], batch["mask"][3])


def test_synthetic_dataset_changes_seed_with_epoch(generator):
    dataset = endosynth.SyntheticDataset(generator, 1, label="polyp", seed=2)
    dataset.set_epoch(3)
    assert torch.equal(dataset[0]["image"], generator.sample(label="polyp", seed=5).images[0])


def test_synthetic_dataset_uses_class_indices_of_real_dataset(generator, phantom, tmp_path):
    frames = phantom.split("val").copy_to(tmp_path)
    Dataset.create(tmp_path, frames.info.model_copy(update={"classes": ("ulcer", "polyp", "healthy")}), frames.table)
    real = endosynth.load_dataset(tmp_path, "val", size=32, target="label")
    item = endosynth.SyntheticDataset(generator, 1, like=real, label="healthy")[0]
    assert item["label"] == 2
    assert item["image"].shape == (3, 32, 32)


def test_synthetic_dataset_rejects_target_that_model_lacks(box_model, phantom):
    with pytest.raises(endosynth.InputError, match=r"no target 'mask'\. It has: boxes, label"):
        endosynth.SyntheticDataset(box_model, 1, like=endosynth.load_dataset(phantom.root))


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_load_dataset_returns_only_the_split(phantom, split):
    frames = phantom.split(split)
    [batch] = DataLoader(endosynth.load_dataset(phantom.root, split, size=96), batch_size=len(phantom))
    assert np.array_equal(batch["image"].permute(0, 2, 3, 1), [frames.read_image(i) for i in range(len(frames))])
    assert np.array_equal(batch["mask"], [frames.read_mask(i) for i in range(len(frames))])


def test_load_dataset_transform_moves_mask_with_image(phantom):
    index = phantom.split("train").table["label"].tolist().index("polyp")
    original = endosynth.load_dataset(phantom.root)[index]
    flipped = endosynth.load_dataset(phantom.root, transform=v2.RandomHorizontalFlip(1))[index]
    assert isinstance(flipped["mask"], tv_tensors.Mask)
    assert all(torch.equal(flipped[key], original[key].flip(-1)) for key in ("image", "mask"))


def test_load_dataset_pads_boxes_and_omits_unannotated_images(box_dataset):
    [batch] = DataLoader(endosynth.load_dataset(box_dataset.root, size=96), batch_size=len(box_dataset))
    boxes = [box[1:] for image_boxes in read_boxes(box_dataset.split("train")) for box in image_boxes]
    assert len(batch["image"]) == len(box_dataset.split("train")) - 1
    expected = np.array(boxes) * [96, 64, 96, 64] + [0, 16, 0, 16]
    np.testing.assert_allclose(batch["boxes"][batch["labels"] != NO_CLASS], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "validation"}, "It has: train, val, test"),
        ({"size": 0}, "size"),
        ({"target": "boxes"}, "mask, label"),
    ],
)
def test_load_dataset_rejects_invalid_option(phantom, options, message):
    with pytest.raises(endosynth.InputError, match=message):
        endosynth.load_dataset(phantom.root, **options)


def test_manual_training_example_runs_with_two_workers(phantom, mask_model, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(example.splitlines()) <= 20
    assert "num_workers=2" in example
    shutil.copytree(phantom.root, tmp_path / "data")
    # A tiny model in place of the starter keeps the test short.
    (tmp_path / "example.py").write_text(example.replace('"starter"', repr(str(mask_model))))
    process = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    losses = [float(line.split()[-1]) for line in process.stdout.splitlines()]
    assert losses[-1] < losses[0]
