import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from endosynth.downstream.detection.metrics import DetectionMatches

IMAGE_COUNT = 30
CLASS_COUNT = 4  # the last class has detections, but no objects


def create_random_problem(seed):
    """Return detections and ground truth with duplicates, wrong classes, tied scores, padding and empty images."""
    rng = np.random.default_rng(seed)
    ground_truth = []
    detections = np.zeros((IMAGE_COUNT, 12, 6))
    for index in range(IMAGE_COUNT):
        count = rng.integers(5)
        top_left = rng.uniform(0.2, 0.4, (count, 2))
        class_ids = rng.integers(CLASS_COUNT - 1, size=count)
        boxes = np.column_stack([top_left, top_left + rng.uniform(0.2, 0.4, (count, 2)), class_ids])
        ground_truth.append(boxes)
        rows = np.vstack([boxes, boxes, [0.1, 0.1, 0.4, 0.4, CLASS_COUNT - 1]])
        rows[:, :4] += rng.normal(0, 0.02, (len(rows), 4))
        rows[rng.random(len(rows)) < 0.2, 4] = 0
        scores = np.sort(rng.integers(1, 20, len(rows)))[::-1] / 20
        detections[index, : len(rows)] = np.column_stack([rng.permutation(rows), scores])
    return detections, ground_truth


def evaluate_with_pycocotools(detections, ground_truth, image_ids):
    def create_annotation(image_id, left, top, right, bottom, class_id, score=None):
        box = [left, top, right - left, bottom - top]
        return {
            "image_id": image_id,
            "category_id": int(class_id),
            "bbox": box,
            "area": 1,
            "iscrowd": 0,
            "score": score,
        }

    annotations = [create_annotation(index, *box) for index, boxes in enumerate(ground_truth) for box in boxes]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(IMAGE_COUNT)],
        "categories": [{"id": class_id} for class_id in range(CLASS_COUNT)],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    results = [create_annotation(index, *row) for index, rows in enumerate(detections) for row in rows if row[5]]
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.params.imgIds = image_ids.tolist()
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


@pytest.mark.parametrize(("seed", "selected_fraction"), [(0, 1), (1, 1), (2, 0.5), (3, 0.5)])
def test_detection_matches_agree_with_pycocotools(seed, selected_fraction):
    detections, ground_truth = create_random_problem(seed)
    is_selected = np.random.default_rng(seed).random(IMAGE_COUNT) < selected_fraction
    expected = evaluate_with_pycocotools(detections, ground_truth, np.flatnonzero(is_selected))

    matches = DetectionMatches.from_detections(detections, ground_truth, CLASS_COUNT)
    metrics = matches.compute_metrics(is_selected, np.zeros(IMAGE_COUNT))

    assert 0.1 < metrics["map50"] < 0.9
    assert [metrics["map50_95"], metrics["map50"]] == pytest.approx(expected.stats[:2], abs=1e-9)
    expected_by_class = expected.eval["precision"][..., 0, -1].mean(1).T
    assert np.nan_to_num(matches.compute_average_precisions(is_selected), nan=-1) == pytest.approx(expected_by_class)


@pytest.fixture
def two_image_matches():
    box = [0.1, 0.1, 0.5, 0.5]
    detections = np.array(
        [
            [[*box, 0, 0.9], [*box, 0, 0.3]],  # a true positive and its duplicate
            [[*box, 1, 0.8], [*box, 0, 0.7]],  # a wrong class and a true positive
        ]
    )
    return DetectionMatches.from_detections(detections, [np.array([[*box, 0]])] * 2, 2)


@pytest.mark.parametrize(
    ("thresholds", "sensitivity", "false_alarms"), [((0, 0), 1, 1), ((0.5, 0.75), 0.5, 0.5), ((1, 1), 0, 0)]
)
def test_compute_metrics_applies_each_images_threshold(two_image_matches, thresholds, sensitivity, false_alarms):
    metrics = two_image_matches.compute_metrics(np.ones(2, bool), np.array(thresholds))
    assert (metrics["sensitivity"], metrics["false_alarms_per_frame"]) == (sensitivity, false_alarms)


def test_select_score_threshold_maximizes_f1(two_image_matches):
    assert two_image_matches.select_score_threshold() == pytest.approx(0.5)


def test_compute_metrics_is_finite_without_objects_or_detections():
    matches = DetectionMatches.from_detections(np.zeros((1, 3, 6)), [np.zeros((0, 5))], 2)
    assert set(matches.compute_metrics(np.ones(1, bool), np.zeros(1)).values()) == {0}
