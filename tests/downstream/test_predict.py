import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import endosynth
from endosynth.data.leakage import hash_frames
from endosynth.downstream.inference.predictor import Predictor
from endosynth.downstream.metrics import compute_mask_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("comparison") / "out"


@pytest.fixture(scope="module", autouse=True)
def comparison(phantom, comparison_directory):
    return endosynth.compare(
        phantom.root,
        None,
        comparison_directory,
        model=["probe", "resnet18"],
        arms=["real_strong"],
        size=70,
        steps=40,
        batch=8,
        reviews=1,
        seeds=1,
        views=1,
    )


@pytest.fixture(scope="module")
def segmenter(comparison, comparison_directory):
    return Predictor.load(comparison_directory / "best" / "segmentation")


def test_comparison_exports_best_model_of_each_task(comparison):
    best_models = {task: best.model for task, best in comparison.best.items()}
    assert best_models == {"segmentation": "probe", "classification": "resnet18"}


def test_exported_segmenter_reproduces_reported_dice(comparison, segmenter, phantom):
    test = phantom.split("test")
    probability_maps = segmenter.predict_probability_maps([test.read_image(index) for index in range(len(test))])
    dice_scores = [
        compute_mask_metrics(probabilities.argmax(0), test.read_mask(index), 2)[0]
        for index, probabilities in enumerate(probability_maps)
    ]
    assert np.mean(dice_scores) == pytest.approx(comparison.arms["real_strong"]["dice"].value, abs=0.01)


def test_exported_segmenter_records_perceptual_hashes(segmenter, phantom):
    assert segmenter.card.get_frame_hashes() == hash_frames(phantom.split("train", "val"))


def test_private_page_shows_error_overlays(comparison_directory):
    assert "True positives are green" in (comparison_directory / "private.html").read_text()


def test_confusion_matrix_counts_every_test_frame(comparison, phantom):
    assert np.sum(comparison.other_models["resnet18"].confusion_matrices["real_strong"]) == len(phantom.split("test"))


def test_predict_writes_masks_in_input_coordinates(segmenter, phantom, tmp_path):
    Predictor(segmenter.card.model_copy(update={"cleaned": True}), segmenter.network).save(tmp_path / "model")
    lesion_areas = [(phantom.read_mask(index) == 1).sum() for index in range(len(phantom))]
    image = phantom.read_image(np.argmax(lesion_areas))
    padding = ((8, 24), (64, 0))
    (tmp_path / "in").mkdir()
    Image.fromarray(image).save(tmp_path / "in" / "=original.png")
    Image.fromarray(np.pad(image, (*padding, (0, 0)))).save(tmp_path / "in" / "padded.png")

    endosynth.predict(tmp_path / "model", tmp_path / "in", tmp_path / "out")

    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    assert table["file_name"].tolist() == ["'=original.png", "padded.png"]
    original_mask, padded_mask = (np.array(Image.open(tmp_path / "out" / name)) for name in table["mask_file_name"])
    assert original_mask.any()
    assert compute_mask_metrics(padded_mask, np.pad(original_mask, padding), 2)[0] > 0.9


def test_predict_writes_row_and_mask_per_sampled_video_frame(comparison_directory, phantom, tmp_path):
    with av.open(tmp_path / "clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=2, width=96, height=96)
        for index in range(0, 24, 4):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(phantom.read_image(index))))
        video.mux(stream.encode())
    assert endosynth.predict(comparison_directory, tmp_path / "clip.mp4", tmp_path / "out").frames == 3
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    assert table["file_name"].tolist() == ["clip.mp4#0", "clip.mp4#2", "clip.mp4#4"]
    assert (table["label"] == np.where(table["probability of polyp"] > 0.5, "polyp", "healthy")).all()
    assert len(list((tmp_path / "out" / "masks").iterdir())) == 3


def test_predict_rejects_directory_without_predictor(phantom, tmp_path):
    with pytest.raises(endosynth.InputError, match="no classifier or segmenter"):
        endosynth.predict(phantom.root, phantom.root, tmp_path / "out")


def test_predict_reports_unreadable_file_and_succeeds_after_its_removal(comparison_directory, phantom, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(8):
        Image.fromarray(phantom.read_image(index)).save(tmp_path / "in" / f"{index}.png")
    (tmp_path / "in" / "truncated.png").write_bytes(b"\x89PNG")
    with pytest.raises(endosynth.InputError, match=r"truncated\.png cannot be read"):
        endosynth.predict(comparison_directory, tmp_path / "in", tmp_path / "out")
    (tmp_path / "in" / "truncated.png").unlink()
    assert endosynth.predict(comparison_directory, tmp_path / "in", tmp_path / "out").frames == 8
