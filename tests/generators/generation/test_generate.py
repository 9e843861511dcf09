import numpy as np
import pytest
import torch
from PIL import Image

import endosynth
from endosynth.data.dataset import Dataset, write_png
from endosynth.generators.cascade.generator import Cascade
from endosynth.generators.registry import parse_generator_settings
from endosynth.generators.saved_model import Model
from endosynth.imaging.resize import letterbox_image
from endosynth.study.train import train_generator
from endosynth.training.rng import create_rng

pytestmark = pytest.mark.slow


def generate_images(model, out, n, **options):
    return Dataset.open(endosynth.generate(model, n, out, **options).path)


def compute_pixel_difference(first, second, index):
    return np.abs(first.read_image(index).astype(int) - second.read_image(index))


def test_generate_depends_on_seed_but_not_on_count(finished_run, tmp_path):
    many = Dataset.open(finished_run / "synthetic")
    few = generate_images(finished_run, tmp_path / "few", 3)
    other_seed = generate_images(finished_run, tmp_path / "other", 3, seed=1)
    for index in range(3):
        assert compute_pixel_difference(many, few, index).mean() < 1
        assert compute_pixel_difference(many, other_seed, index).mean() > 5
        assert np.array_equal(many.read_mask(index), few.read_mask(index))


def test_generate_balances_classes_with_matching_masks(finished_run):
    images = Dataset.open(finished_run / "synthetic")
    assert images.table["label"].value_counts().to_dict() == {"healthy": 18, "polyp": 18}
    assert [bool(images.read_mask(index).any()) for index in range(36)] == (images.table["label"] == "polyp").tolist()


def test_generate_records_origin_and_training_images(finished_run):
    images = Dataset.open(finished_run / "synthetic")
    assert set(images.table["origin"]) == {"synthetic"}
    assert set(images.info.trained_on) == set(Dataset.open(finished_run / "data").split("train").get_fingerprints())


def test_generate_puts_lesion_inside_given_mask(finished_run, tmp_path):
    """Phantom polyps are bright, so with the same noise, mirroring the mask moves the bright region."""
    left_mask = np.hypot(*(np.indices((200, 200)) - np.array([100, 55])[:, None, None])) < 32
    mean_images = {}
    lesion_masks = {}
    for name, mask in (("left", left_mask), ("right", left_mask[:, ::-1])):
        Image.fromarray(mask.astype(np.uint8) * 255).save(tmp_path / f"{name}.png")
        images = generate_images(finished_run, tmp_path / name, 16, mask=tmp_path / f"{name}.png")
        assert set(images.table["label"]) == {"polyp"}
        assert images.read_mask(0).mean() == pytest.approx(left_mask.mean(), abs=0.01)
        mean_images[name] = np.mean([images.read_image(index) for index in range(16)], (0, 3))
        lesion_masks[name] = images.read_mask(0) > 0
    for name, opposite in (("left", "right"), ("right", "left")):
        lesion = lesion_masks[name]
        assert mean_images[name][lesion].mean() > mean_images[opposite][lesion].mean() + 15


def test_generate_matches_label_ignoring_case(finished_run, tmp_path):
    assert set(generate_images(finished_run, tmp_path, 4, label="Healthy").table["label"]) == {"healthy"}


def test_generate_chooses_masks_that_match_prompt(finished_run, tmp_path):
    images = generate_images(finished_run, tmp_path, 4, prompt="a colon with one big polyp")
    assert set(images.table["text"]) == {"a colon with one big polyp"}
    assert all(images.read_mask(index).any() for index in range(4))


def test_text_embedding_affects_image(finished_run):
    model = Model.load(finished_run / "model")
    spec = model.condition_bank.sample_spec([0], create_rng(0), None, None)
    conditions = model.condition_bank.create_conditions([spec], 64)
    original = model.generator.sample(conditions, [create_rng(1)])
    conditions.condition_vectors[:, 3:] *= -1
    assert not torch.equal(original, model.generator.sample(conditions, [create_rng(1)]))


def test_edit_adds_lesion_to_training_image_and_keeps_the_rest(finished_run, tmp_path):
    edited = generate_images(finished_run, tmp_path, 6, edit=finished_run / "data")
    train_split = Dataset.open(finished_run / "data").split("train")
    assert set(edited.table["origin"]) == {"edited"}
    assert set(edited.table["label"]) == {"polyp"}
    for index, source in enumerate(edited.table["source"]):
        source_index = train_split.table["source"].tolist().index(source)
        old_mask = letterbox_image(train_split.read_mask(source_index), 64) > 0
        new_mask = edited.read_mask(index) > 0
        is_changed = (letterbox_image(train_split.read_image(source_index), 64) != edited.read_image(index)).any(2)
        assert new_mask[old_mask].all()
        assert is_changed[new_mask & ~old_mask].mean() > 0.9
        assert not is_changed.all()


def test_generate_resumes_with_other_batch_size_without_repeating_images(finished_run, tmp_path, monkeypatch):
    expected = generate_images(finished_run, tmp_path / "expected", 10)
    sample = Cascade.sample
    batch_sizes = []

    def sample_until_out_of_memory(self, conditions, rngs):
        if batch_sizes and len(rngs) == 4:
            raise MemoryError
        batch_sizes.append(len(rngs))
        return sample(self, conditions, rngs)

    monkeypatch.setattr(Cascade, "sample", sample_until_out_of_memory)
    with pytest.raises(MemoryError):
        generate_images(finished_run, tmp_path / "out", 10, batch=4)
    resumed = generate_images(finished_run, tmp_path / "out", 10, batch=3)
    assert batch_sizes == [4, 3, 3]
    assert resumed.table.equals(expected.table)
    assert all(compute_pixel_difference(resumed, expected, index).max() <= 2 for index in range(10))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generate_cycles_through_prompts_file(finished_run, tmp_path, encoding):
    prompts_file = tmp_path / "prompts.txt"
    prompts_file.write_text("a polyp, café au lait \n\nhealthy mucosa\n", encoding, newline="\r\n")
    table = generate_images(finished_run, tmp_path / "out", 3, prompts=prompts_file).table
    assert table["text"].tolist() == ["a polyp, café au lait", "healthy mucosa", "a polyp, café au lait"]
    assert table["label"].tolist() == ["polyp", "healthy", "polyp"]


@pytest.fixture
def masks(tmp_path):
    """An empty mask and one with a lesion, written to `tmp_path / "masks"`."""
    masks = np.zeros((2, 64, 64), np.uint8)
    masks[1, 20:40, 25:45] = 1
    for name, mask in zip(("a.PNG", "b.png"), masks, strict=True):
        write_png(tmp_path / "masks" / name, mask * 255)
    (tmp_path / "masks" / "._a.PNG").write_bytes(b"macOS metadata")
    return masks


def test_generate_cycles_through_mask_directory(finished_run, masks, tmp_path):
    images = generate_images(finished_run, tmp_path / "out", 3, mask=tmp_path / "masks")
    assert all(np.array_equal(images.read_mask(index), masks[index % 2]) for index in range(3))
    assert images.table["label"].tolist() == ["healthy", "polyp", "healthy"]


def test_generate_rejects_corrupt_mask_before_writing(finished_run, masks, tmp_path):
    (tmp_path / "masks" / "c.png").write_bytes(b"truncated")
    with pytest.raises(endosynth.InputError, match=r"c\.png"):
        generate_images(finished_run, tmp_path / "out", 2, mask=tmp_path / "masks")
    assert not (tmp_path / "out").exists()


def test_generate_follows_class_weights_exactly(finished_run, tmp_path):
    labels = generate_images(finished_run, tmp_path, 8, mix="Polyp=3, healthy=1").table["label"]
    assert labels.value_counts().to_dict() == {"polyp": 6, "healthy": 2}


def patch_blank_samples(monkeypatch, fraction, gray_level):
    sample = Cascade.sample

    def sample_with_blanks(self, conditions, rngs):
        images = sample(self, conditions, rngs)
        images[: int(len(images) * fraction)] = gray_level
        return images

    monkeypatch.setattr(Cascade, "sample", sample_with_blanks)


@pytest.mark.parametrize("gray_level", [0, 128])
def test_generate_retries_blank_images(finished_run, tmp_path, monkeypatch, gray_level):
    patch_blank_samples(monkeypatch, 0.5, gray_level)
    images = generate_images(finished_run, tmp_path, 4)
    assert all(images.read_image(index)[20:40, 20:40].std((0, 1)).min() > 1 for index in range(4))


@pytest.mark.parametrize("gray_level", [0, 128])
def test_generate_fails_without_writing_if_images_stay_blank(finished_run, tmp_path, monkeypatch, gray_level):
    patch_blank_samples(monkeypatch, 1, gray_level)
    with pytest.raises(endosynth.InputError, match="blank image"):
        generate_images(finished_run, tmp_path, 2)
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "count"),
        ({"n": 10**9}, "1000000"),
        ({"label": "ulcer"}, "healthy, polyp"),
        ({"mix": "polyp=1,ulcer=1"}, "healthy, polyp"),
        ({"mix": "polyp=-1"}, "weight per class"),
        ({"mix": "polyp=1,polyp=2"}, "weight per class"),
        ({"mix": "polyp"}, "weight per class"),
        ({"mix": "real", "label": "polyp"}, "Remove --mix"),
        ({"prompt": " "}, "empty"),
        ({"prompts": "missing.txt"}, "missing.txt"),
        ({"guidance": float("nan")}, "guidance"),
        ({"steps": 0}, "steps"),
        ({"batch": 0}, "batch"),
    ],
)
def test_generate_rejects_invalid_request_before_writing(finished_run, tmp_path, options, message):
    with pytest.raises(endosynth.InputError, match=message):
        generate_images(finished_run, tmp_path / "out", **{"n": 1} | options)
    assert not (tmp_path / "out").exists()


def test_generate_outputs_grayscale_for_grayscale_training_data(phantom, write_dataset, get_tiny_settings, tmp_path):
    subset = phantom.select(phantom.table.groupby("split").cumcount() < 4)
    samples = [
        (subset.read_image(index)[..., [0, 0, 0]], None, {"split": split})
        for index, split in enumerate(subset.table["split"])
    ]
    dataset = write_dataset(tmp_path / "data", subset, samples, masks=False)
    train_generator(dataset, parse_generator_settings(get_tiny_settings("cascade")), 0, tmp_path / "model")
    image = generate_images(tmp_path, tmp_path / "out", 1).read_image(0)
    assert image.std() > 5
    assert (image == image[..., :1]).all()
