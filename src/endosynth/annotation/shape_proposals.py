"""SAM prompts from round shapes in an image: the fallback when there is no box, point or segmenter."""

import math

import cv2
import numpy as np

from endosynth.annotation.prompts import Point, Prompt
from endosynth.annotation.sam import MaskPrediction, SamImageEmbedding

_DETECTION_SIZE = 256
_MAX_CIRCLES = 8
_MAX_CONTOURS = 4
_POINTS_PER_CIRCLE = 8
_MIN_RELATIVE_SCORE = 0.9  # of a mask that is kept, relative to the best mask


def segment_all_shapes(embedding: SamImageEmbedding) -> list[MaskPrediction]:
    """Prompt SAM with the boundary points of each shape, and keep every mask.

    This is the method of "Text-Guided Synthesis in Medical Multimedia Retrieval".
    """
    predictions = []
    for boundary in _detect_round_shapes(embedding.image):
        points = tuple(Point(x, y) for x, y in boundary.tolist())
        predictions.append(embedding.predict_mask(Prompt(points=points)))
    return predictions


def segment_likeliest_shapes(embedding: SamImageEmbedding) -> list[MaskPrediction]:
    """Prompt SAM with the bounding box of each shape, and keep the masks that most resemble a polyp."""
    brightness = embedding.image.mean(2)
    candidates = []
    for boundary in _detect_round_shapes(embedding.image):
        left, top = boundary.min(0).tolist()
        right, bottom = boundary.max(0).tolist()
        prediction = embedding.predict_mask(Prompt(box=(left, top, right, bottom), is_approximate=True))
        if prediction.region.any():
            score = prediction.confidence * _compute_polyp_score(prediction.region, brightness)
            candidates.append(MaskPrediction(prediction.region, score))
    best_score = max((candidate.confidence for candidate in candidates), default=0.0)
    return [candidate for candidate in candidates if candidate.confidence >= _MIN_RELATIVE_SCORE * best_score]


def _detect_round_shapes(image: np.ndarray) -> list[np.ndarray]:
    """Return the boundary of each shape as points (n, 2), in fractions of the image's width and height."""
    resized = cv2.resize(image, (_DETECTION_SIZE, _DETECTION_SIZE), interpolation=cv2.INTER_AREA)
    gray = cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY)
    gray = cv2.medianBlur(gray, 7)  # removes specular highlights
    gray = cv2.GaussianBlur(gray, (0, 0), 1.5)
    boundaries = _detect_circles(gray) + _detect_round_contours(gray)
    return [(boundary / _DETECTION_SIZE).clip(0, 1) for boundary in boundaries]


def _detect_circles(gray: np.ndarray) -> list[np.ndarray]:
    # `param1` is Canny's upper threshold and `param2` the accumulator threshold. Radii are in pixels of `gray`.
    circles = cv2.HoughCircles(gray, cv2.HOUGH_GRADIENT, 1.5, 32, param1=40, param2=22, minRadius=14, maxRadius=90)
    if circles is None:
        return []
    angles = np.linspace(0, 2 * np.pi, _POINTS_PER_CIRCLE, endpoint=False)
    unit_circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    return [np.array([x, y]) + radius * unit_circle for x, y, radius in circles.reshape(-1, 3)[:_MAX_CIRCLES]]


def _detect_round_contours(gray: np.ndarray) -> list[np.ndarray]:
    edges = cv2.morphologyEx(cv2.Canny(gray, 20, 45), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    contours, _ = cv2.findContours(edges, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    hulls = []
    for hull in map(cv2.convexHull, contours):
        area_fraction = cv2.contourArea(hull) / _DETECTION_SIZE**2
        if 0.01 < area_fraction < 0.5 and _compute_circularity(hull) > 0.6:
            hulls.append(hull)
    roundest_hulls = sorted(hulls, key=_compute_circularity, reverse=True)[:_MAX_CONTOURS]
    return [cv2.approxPolyDP(hull, 0.02 * cv2.arcLength(hull, True), True).reshape(-1, 2) for hull in roundest_hulls]


def _compute_polyp_score(region: np.ndarray, brightness: np.ndarray) -> float:
    """Return a score in 0..1 that is low for regions that are irregular, dark (the lumen) or tiny (a bubble)."""
    contours, _ = cv2.findContours(region.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    circularity = _compute_circularity(max(contours, key=cv2.contourArea))
    brightness_score = min(1.0, brightness[region].mean() / np.median(brightness[brightness > 0]))
    area_score = math.sqrt(min(1.0, region.mean() / 0.1))  # saturates at 10% of the frame
    return float(circularity * brightness_score * area_score)


def _compute_circularity(contour: np.ndarray) -> float:
    """Return 4π × area / perimeter², which is 1 for a circle and 0 for a line."""
    return 4 * math.pi * cv2.contourArea(contour) / max(1.0, cv2.arcLength(contour, True)) ** 2
