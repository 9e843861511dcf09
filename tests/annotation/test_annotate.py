import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from endosynth import InputError, annotate
from endosynth.annotation.annotator import Annotator
from endosynth.annotation.pseudo_labels import fit_segmenter
from endosynth.cli import build_app
from endosynth.data.dataset import IGNORE_INDEX, Dataset, read_dataset_image
from endosynth.preparation.opening import open_synthetic_dataset


def compute_dice(mask, ground_truth):
    return 2 * ((mask == 1) & (ground_truth == 1)).sum() / ((mask == 1).sum() + (ground_truth == 1).sum())


def get_bounding_box(mask):
    y, x = np.nonzero(mask)
    return [int(edge) for edge in (x.min(), y.min(), x.max() + 1, y.max() + 1)]


def create_box_row(dataset, index):
    """Return a table row whose `boxes` cell holds the bounding box of a square frame's mask."""
    mask = dataset.read_mask(index)
    return {"boxes": json.dumps([["polyp", *(edge / len(mask) for edge in get_bounding_box(mask))]])}


@pytest.mark.slow
def test_annotate_segments_polyps_from_boxes_and_points(polyps, write_unmasked, tmp_path):
    dataset = write_unmasked(create_box_row(polyps, 0), create_box_row(polyps, 1), {})
    y, x = np.argwhere(polyps.read_mask(2)).mean(0)
    (tmp_path / "points.csv").write_text(f"file,x,y\n0002.png,{x},{y}\n")
    result = annotate(dataset.root, tmp_path / "out", prompts=tmp_path / "points.csv", size=224)
    annotated = Dataset.open(result.path)
    assert result.by_method == {"boxes": 2, "points": 1}
    assert annotated.info.mask_classes == ("background", "polyp")
    dice_scores = [compute_dice(annotated.read_mask(index), polyps.read_mask(index)) for index in range(3)]
    assert min(dice_scores[:2]) > 0.9
    assert dice_scores[2] > 0.7
    assert annotated.table["mask_confidence"].astype(float).between(0.5, 1).all()
    assert set(annotated.table["mask_origin"]) == {"model-labelled"}


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [None, "all"])
def test_annotate_falls_back_to_shapes(polyps, write_unmasked, tmp_path, shapes):
    dataset = write_unmasked({"label": "polyp"}, {"label": "healthy"})
    annotated = Dataset.open(annotate(dataset.root, tmp_path / "out", shapes=shapes).path)
    assert list(annotated.table["mask_origin"]) == ["model-labelled", "from-label"]
    assert list(annotated.table["mask_method"]) == ["shapes", ""]
    assert annotated.read_mask(0)[polyps.read_mask(0) == 1].mean() > 0.8
    if shapes is None:
        assert compute_dice(annotated.read_mask(0), polyps.read_mask(0)) > 0.8
    assert not annotated.read_mask(1).any()


@pytest.mark.slow
def test_annotate_reuses_output_directory_after_sam_fails_to_load(write_unmasked, tmp_path, request):
    dataset = write_unmasked({})
    (tmp_path / "broken").mkdir()
    with pytest.raises(InputError, match="broken cannot be loaded"):
        annotate(dataset.root, tmp_path / "out", sam=str(tmp_path / "broken"))
    request.getfixturevalue("sam_prompts")
    assert annotate(dataset.root, tmp_path / "out").images == 1


@pytest.fixture
def partly_masked(polyps, write_dataset, tmp_path):
    """Three frames: one with a mask, a test frame with a box, and one with neither."""
    box_row = create_box_row(polyps, 1)
    unknown_mask = np.full_like(polyps.read_mask(0), IGNORE_INDEX)
    samples = [
        (polyps.read_image(0), polyps.read_mask(0), box_row | {"note": "=1+1"}),
        (polyps.read_image(1), unknown_mask, box_row | {"split": "test"}),
        (polyps.read_image(2), unknown_mask, {"origin": "edited", "source": "a.png"}),
    ]
    template = replace(polyps, info=polyps.info.model_copy(update={"trained_on": ("abc",)}))
    return write_dataset(tmp_path / "in", template, samples)


@pytest.mark.usefixtures("sam_prompts")
def test_annotate_keeps_given_masks(polyps, partly_masked, tmp_path):
    result = annotate(partly_masked.root, tmp_path / "out")
    annotated = Dataset.open(result.path)
    assert (result.given, result.model_labelled, result.model_labelled_in_test, result.missing) == (1, 1, 1, 1)
    assert list(annotated.table["mask_origin"]) == ["given", "model-labelled", ""]
    assert np.array_equal(annotated.read_mask(0), polyps.read_mask(0))
    assert list(annotated.has_mask()) == [True, True, False]


@pytest.mark.usefixtures("sam_prompts")
def test_annotate_preserves_input_and_its_metadata(partly_masked, tmp_path):
    input_digest = partly_masked.compute_digest()
    annotated = Dataset.open(annotate(partly_masked.root, tmp_path / "out").path)
    assert annotated.table[partly_masked.table.columns].equals(partly_masked.table)
    assert annotated.get_fingerprints() == partly_masked.get_fingerprints()
    assert annotated.info.made_by.annotate.masks.model_labelled == 1
    original_provenance = annotated.info.made_by.model_copy(update={"annotate": None})
    assert annotated.info.model_copy(update={"made_by": original_provenance}) == partly_masked.info
    assert partly_masked.compute_digest() == input_digest


def test_annotate_is_idempotent(partly_masked, sam_prompts, tmp_path):
    first = Dataset.open(annotate(partly_masked.root, tmp_path / "first").path)
    second = Dataset.open(annotate(first.root, tmp_path / "second").path)
    assert second.table.equals(first.table)
    assert len(sam_prompts) == 1


@pytest.mark.usefixtures("sam_prompts")
def test_annotate_marks_only_the_empty_box_as_unknown(write_unmasked, tmp_path):
    boxes = [["polyp", 0, 0, 0.25, 0.25], ["polyp", 0.501, 0.501, 0.502, 0.502]]
    dataset = write_unmasked({"boxes": json.dumps(boxes)})
    mask = Dataset.open(annotate(dataset.root, tmp_path / "out").path).read_mask(0)
    assert list(mask.diagonal()[[5, 48, 60]]) == [1, IGNORE_INDEX, 0]


@pytest.fixture
def interrupted_input(polyps, write_unmasked, sam_prompts, tmp_path, monkeypatch):
    """A dataset of four frames, whose annotation into `tmp_path / "out"` was interrupted after two."""
    dataset = write_unmasked(*(create_box_row(polyps, index) for index in range(4)))
    original_predict_mask = Annotator.predict_mask

    def predict_until_interrupt(annotator, index):
        if index == 2:
            raise KeyboardInterrupt
        return original_predict_mask(annotator, index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Annotator, "predict_mask", predict_until_interrupt)
        annotate(dataset.root, tmp_path / "out")
    return dataset


def test_annotate_resumes_to_identical_dataset(interrupted_input, sam_prompts, tmp_path):
    expected_digest = Dataset.open(annotate(interrupted_input.root, tmp_path / "uninterrupted").path).compute_digest()
    sam_prompts.clear()
    for _ in range(2):
        assert Dataset.open(annotate(interrupted_input.root, tmp_path / "out").path).compute_digest() == expected_digest
    assert len(sam_prompts) == 2


def test_annotate_rejects_resuming_with_other_settings(interrupted_input, tmp_path):
    with pytest.raises(InputError, match="differences: size"):
        annotate(interrupted_input.root, tmp_path / "out", size=64)


@pytest.mark.parametrize(
    ("name", "message"), [("../elsewhere.png", "outside its directory"), ("images/0001.png", "more than once")]
)
def test_annotate_rejects_file_name_that_would_overwrite(write_unmasked, tmp_path, name, message):
    dataset = write_unmasked({}, {})
    Dataset.create(dataset.root, dataset.info, dataset.table.assign(file_name=[name, "images/0001.png"]))
    with pytest.raises(InputError, match=message):
        annotate(dataset.root, tmp_path / "out")


@pytest.mark.usefixtures("sam_prompts")
def test_annotate_gives_empty_mask_to_detection_frame_without_boxes(polyps, write_unmasked, tmp_path):
    dataset = write_unmasked({"label": "polyp"} | create_box_row(polyps, 0), {})
    assert annotate(dataset.root, tmp_path / "out").from_label == 1


@pytest.mark.usefixtures("sam_prompts")
def test_annotate_gives_empty_mask_to_healthy_labels(write_unmasked, tmp_path):
    dataset = write_unmasked(
        {"text": "An image with no polyps."}, {"label": "polyp|healthy"}, {"text": "A polyp with no text."}
    )
    assert annotate(dataset.root, tmp_path / "out", healthy=["Polyp"]).from_label == 2


def test_annotate_rejects_unknown_healthy_label(write_unmasked, tmp_path):
    with pytest.raises(InputError, match="No frame has the label 'typo'"):
        annotate(write_unmasked({}).root, tmp_path / "out", healthy=["typo"])


@pytest.mark.slow
@pytest.mark.usefixtures("sam_prompts")
@pytest.mark.parametrize(("flag", "origin"), [("--no-split", "real"), ("--synthetic", "synthetic")])
def test_annotate_converts_boxes_on_originals_to_cropped_frames(polyps, tmp_path, flag, origin):
    (tmp_path / "frames").mkdir()
    Image.fromarray(np.pad(polyps.read_image(0), ((10, 30), (70, 6), (0, 0)))).save(tmp_path / "frames" / "a b.png")
    expected_box = get_bounding_box(polyps.read_mask(0))
    padded_box = np.add(expected_box, [70, 10, 70, 10])
    table_path = tmp_path / "boxes.csv"
    table_path.write_text(f"file,xmin,ymin,xmax,ymax\na b.png,{','.join(map(str, padded_box))}")
    arguments = ["annotate", tmp_path / "frames", "--out", tmp_path / "out", "--prompts", table_path, flag, "--json"]
    cli_result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    assert json.loads(cli_result.stdout)["by_method"] == {"boxes": 1}
    annotated = Dataset.open(tmp_path / "out")
    assert get_bounding_box(annotated.read_mask(0)) == pytest.approx(expected_box, abs=1)
    assert list(annotated.table["origin"]) == [origin]
    if origin == "real":
        with pytest.raises(InputError, match="before `prepare` cropped it"):
            annotate(annotated.root, tmp_path / "again", prompts=table_path)


@pytest.fixture(scope="module")
def small_phantom(phantom, tmp_path_factory):
    """One frame of each of the first 20 phantom patients."""
    return phantom.select(range(0, 80, 4)).copy_to(tmp_path_factory.mktemp("small") / "data")


@pytest.mark.slow
def test_annotate_like_trains_segmenter_only_on_train_split(
    small_phantom, polyps, write_unmasked, tmp_path, monkeypatch
):
    train = small_phantom.split("train")
    train_paths = {train.root / name for name in train.table[["file_name", "mask_file_name"]].to_numpy().flat}

    def read_unless_held_out(path, *mode):
        assert path in train_paths or not path.is_relative_to(small_phantom.root)
        return read_dataset_image(path, *mode)

    monkeypatch.setattr("endosynth.data.dataset.read_dataset_image", read_unless_held_out)
    dataset = write_unmasked({"label": "polyp"}, {}, {}, {"label": "healthy"})
    result = annotate(dataset.root, tmp_path / "out", like=small_phantom.root, steps=60, refine=False)
    annotated = open_synthetic_dataset(result.path, tmp_path / "opened", small_phantom)
    assert result.by_method == {"segmenter": 3}
    assert result.from_label == 1
    assert annotated.info.mask_classes == small_phantom.info.mask_classes
    assert np.mean([compute_dice(annotated.read_mask(index), polyps.read_mask(index)) for index in range(3)]) > 0.7
    assert list(annotated.info.made_by.annotate.trained_on) == sorted(train.get_fingerprints())


def test_annotate_like_rejects_resized_training_frame_in_test_split(small_phantom, write_dataset, tmp_path):
    resized_image = cv2.resize(small_phantom.split("train").read_image(0), (128, 128))
    dataset = write_dataset(tmp_path / "in", small_phantom, [(resized_image, None, {"split": "test"})], masks=False)
    with pytest.raises(InputError, match="segmenter has seen 1 of the test frames"):
        annotate(dataset.root, tmp_path / "out", like=small_phantom.root)


def test_annotate_like_requires_masks(write_unmasked, tmp_path):
    dataset = write_unmasked({})
    with pytest.raises(InputError, match="no masks to learn from"):
        annotate(dataset.root, tmp_path / "out", like=dataset.root)


@pytest.fixture(scope="module")
def segmenter_directory(polyps, tmp_path_factory):
    directory = tmp_path_factory.mktemp("segmenter")
    fit_segmenter(polyps.select([0, 1]), 30, 0, directory)
    return directory


@pytest.mark.slow
def test_annotate_prompts_sam_with_saved_segmenter(polyps, segmenter_directory, write_unmasked, sam_prompts, tmp_path):
    result = annotate(write_unmasked({}, {}).root, tmp_path / "out", segmenter=segmenter_directory)
    assert result.by_method == {"segmenter": 2}
    expected_box = get_bounding_box(polyps.read_mask(0))
    assert any(np.allclose(np.multiply(prompt.box, 96), expected_box, atol=8) for prompt in sam_prompts)


@pytest.mark.slow
def test_annotate_rejects_segmenter_trained_on_test_frames(segmenter_directory, write_unmasked, tmp_path):
    dataset = write_unmasked({}, {"split": "test"})
    with pytest.raises(InputError, match="segmenter has seen 1 of the test frames"):
        annotate(dataset.root, tmp_path / "out", segmenter=segmenter_directory)


@pytest.mark.slow
def test_annotate_trains_segmenter_on_masks_of_the_input(small_phantom, write_dataset, tmp_path):
    lesion_frames = small_phantom.select(small_phantom.table["label"] == "polyp")
    samples = [(lesion_frames.read_image(index), lesion_frames.read_mask(index), {}) for index in range(10)]
    samples.append((lesion_frames.read_image(10), np.full((96, 96), IGNORE_INDEX, np.uint8), {"split": "test"}))
    dataset = write_dataset(tmp_path / "in", small_phantom, samples)
    result = annotate(dataset.root, tmp_path / "out", steps=20, refine=False)
    assert result.given == 10
    assert result.by_method == {"segmenter": 1}
    assert result.model_labelled_in_test == 1
