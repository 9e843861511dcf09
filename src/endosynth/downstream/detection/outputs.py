"""A trained detector's boxes: as rows of `boxes.csv`, and drawn on images."""

from collections.abc import Sequence

import cv2
import numpy as np

from endosynth.data.dataset import Dataset
from endosynth.downstream.detection.ground_truth import read_ground_truth
from endosynth.downstream.detection.metrics import DetectionMatches
from endosynth.downstream.detection.task import get_score_threshold
from endosynth.downstream.inference.overlays import (
    FALSE_POSITIVE_COLOR,
    THUMBNAIL_SIZE,
    TRUE_POSITIVE_COLOR,
    select_gallery_frames,
)
from endosynth.downstream.inference.predictor import Predictor
from endosynth.imaging.resize import letterbox_image, resize_long_side
from endosynth.io.spreadsheets import escape_formula
from endosynth.report.thumbnails import Gallery, create_thumbnail

BOXES_FILE = "boxes.csv"
BOX_COLUMNS = ("file_name", "label", "score", "left", "top", "right", "bottom")

_GROUND_TRUTH_COLOR = (255, 255, 255)
_FONT_SCALE = 0.4
_TEXT_HEIGHT = 12  # pixels


def detect_objects(detector: Predictor, images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the detections (boxes, 6) of each image that reach the detector's score threshold.

    The columns are left, top, right and bottom in 0..1, the class ID and the score.
    """
    threshold = get_score_threshold(detector.network)
    return [rows[(rows[:, 5] >= threshold) & (rows[:, 5] > 0)] for rows in detector.predict_probabilities(images)]


def format_box_rows(
    detections: np.ndarray, classes: Sequence[str], file_name: str, window: Sequence[float]
) -> list[dict[str, object]]:
    """Return rows of `boxes.csv`. `window` (left, top, right, bottom) is the pixel region that the detector saw."""
    origin = np.tile(window[:2], 2)
    size = np.tile(window[2:], 2) - origin
    rows = []
    for *edges, class_id, score in detections.tolist():
        pixel_edges = np.round(origin + size * edges).astype(int).tolist()
        values = (escape_formula(file_name), escape_formula(classes[int(class_id)]), score, *pixel_edges)
        rows.append(dict(zip(BOX_COLUMNS, values, strict=True)))
    return rows


def draw_labeled_boxes(
    image: np.ndarray, boxes: np.ndarray, classes: Sequence[str], color: tuple[int, int, int] = TRUE_POSITIVE_COLOR
) -> np.ndarray:
    """Return a copy of `image` with `boxes`, whose first columns are the edges in 0..1 and the class ID."""
    overlay = image.copy()
    height, width = image.shape[:2]
    for box in boxes:
        left, top, right, bottom = np.round(box[:4] * np.tile([width - 1, height - 1], 2)).astype(int).tolist()
        cv2.rectangle(overlay, (left, top), (right, bottom), color, 2)
        text_origin = (left + 3, top + _TEXT_HEIGHT)
        name = classes[int(box[4])]
        cv2.putText(overlay, name, text_origin, cv2.FONT_HERSHEY_SIMPLEX, _FONT_SCALE, color, 1, cv2.LINE_AA)
    return overlay


def create_detection_thumbnails(detector: Predictor, test: Dataset) -> Gallery:
    """Show the ground truth of evenly spaced test frames beside their true and false detections."""
    classes = detector.target.classes
    sample = select_gallery_frames(test)
    images = [sample.read_image(index) for index in range(len(sample))]
    frames = zip(images, read_ground_truth(sample, classes), detect_objects(detector, images), strict=True)
    thumbnails = []
    for source, (image, boxes, detections) in zip(sample.table["source"], frames, strict=True):
        is_true = DetectionMatches.from_detections(detections[None], [boxes], len(classes)).is_true_positive[0]
        resized = resize_long_side(image, THUMBNAIL_SIZE)
        annotated = draw_labeled_boxes(resized, boxes, classes, _GROUND_TRUTH_COLOR)
        predicted = draw_labeled_boxes(resized, detections[is_true], classes)
        predicted = draw_labeled_boxes(predicted, detections[~is_true], classes, FALSE_POSITIVE_COLOR)
        panels = [letterbox_image(panel, THUMBNAIL_SIZE) for panel in (annotated, predicted)]
        thumbnails.append(create_thumbnail(panels, f"{source}: {is_true.sum()} of {len(boxes)} found"))
    return thumbnails
