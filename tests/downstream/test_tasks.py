from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from endosynth.data.dataset import IGNORE_INDEX, Dataset, DatasetInfo
from endosynth.downstream.tasks import TargetSpec, TripletTask, create_task, infer_target


def score_triplets(classes, probabilities, labels, videos):
    table = pd.DataFrame({"label": ["|".join(np.compress(row, classes)) for row in labels], "group": videos})
    task = TripletTask(TargetSpec(task="triplets", classes=classes))
    scorer = task.create_scorer(probabilities, Dataset(Path(), DatasetInfo(), table))
    return scorer(np.ones(len(labels), bool))


@pytest.mark.slow
def test_triplet_scores_match_ivtmetrics_when_every_video_has_every_class():
    import ivtmetrics

    rng = np.random.default_rng(0)
    reference = ivtmetrics.Recognition(100)
    classes = tuple(f"{instrument},{verb},{target}" for _, instrument, verb, target, *_ in reference.bank)
    labels = np.vstack([block for _ in range(2) for block in (np.eye(100, dtype=bool), rng.random((30, 100)) < 0.02)])
    probabilities = rng.random(labels.shape) + 0.5 * labels
    videos = np.repeat(["a", "b"], 130)
    for video in "ab":
        reference.update(labels[videos == video].astype(float), probabilities[videos == video])
        reference.video_end()
    scores = score_triplets(classes, probabilities, labels, videos)
    expected = {name: reference.compute_video_AP(name.removeprefix("ap_"))["mAP"] for name in scores}
    assert scores == pytest.approx(expected)
    assert list(scores) == ["ap_ivt", "ap_i", "ap_v", "ap_t", "ap_iv", "ap_it"]


def test_triplet_scores_ignore_classes_absent_from_a_video():
    labels = np.array([[1, 0], [0, 0], [1, 0], [0, 1]], bool)
    assert score_triplets(("a,b,c", "a,d,e"), labels.astype(float), labels, ["x", "x", "y", "y"])["ap_ivt"] == 1


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        ("Polyp", "Non-Polyp"),
        ("abnormal", "normal"),
        ("pathology", "no_pathology"),
        ("1", "0"),
        ("unhealthy", "Healthy"),
        ("nodule", "none"),
    ],
)
def test_infer_target_selects_positive_class_by_name_not_frequency(relabel_phantom, positive, negative):
    for labels in ((positive, negative), (negative, positive)):
        target = infer_target(relabel_phantom(*labels), "classification")
        assert target.classes[target.positive_class] == positive


def test_segmentation_task_skips_unannotated_frames(phantom, read_samples, write_dataset, tmp_path):
    samples = read_samples(phantom, range(3))
    _, second_mask, _ = samples[1]
    second_mask[:] = IGNORE_INDEX
    task = create_task(infer_target(phantom, "segmentation"))
    usable = task.select_usable(write_dataset(tmp_path, phantom, samples))
    assert usable.table["source"].tolist() == ["phantom_000_0.png", "phantom_000_2.png"]
