"""Overlays that show a segmenter's errors on test frames."""

import numpy as np

from endosynth.data.dataset import IGNORE_INDEX, Dataset
from endosynth.downstream.inference.predictor import Predictor
from endosynth.downstream.metrics import compute_mask_metrics
from endosynth.downstream.tasks import probabilities_to_mask
from endosynth.imaging.resize import letterbox_image
from endosynth.report.thumbnails import Gallery, create_thumbnail

TRUE_POSITIVE_COLOR = (0, 220, 60)
FALSE_NEGATIVE_COLOR = (255, 20, 20)
FALSE_POSITIVE_COLOR = (255, 235, 0)
_THUMBNAIL_COUNT = 12
THUMBNAIL_SIZE = 256


def render_error_overlay(image: np.ndarray, predicted: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Tint each pixel by its error type. A lesion pixel with the wrong class counts as a false negative."""
    is_lesion = (ground_truth > 0) & (ground_truth != IGNORE_INDEX)
    regions = {
        TRUE_POSITIVE_COLOR: is_lesion & (predicted == ground_truth),
        FALSE_NEGATIVE_COLOR: is_lesion & (predicted != ground_truth),
        FALSE_POSITIVE_COLOR: (ground_truth == 0) & (predicted > 0),
    }
    overlay = image.copy()
    for color, region in regions.items():
        overlay[region] = 0.45 * image[region] + 0.55 * np.array(color)
    return overlay


def select_gallery_frames(test: Dataset) -> Dataset:
    """Return evenly spaced test frames, so that the selection does not depend on their scores."""
    return test.select_evenly(_THUMBNAIL_COUNT)


def create_overlay_thumbnails(segmenter: Predictor, test: Dataset) -> Gallery:
    sample = select_gallery_frames(test)
    images = [sample.read_image(index) for index in range(len(sample))]
    thumbnails = []
    for index, probabilities in enumerate(segmenter.predict_probabilities(images)):
        ground_truth = sample.read_mask(index)
        predicted = probabilities_to_mask(probabilities, ground_truth.shape)
        dice = compute_mask_metrics(predicted, ground_truth, len(probabilities))[0]
        overlay = render_error_overlay(images[index], predicted, ground_truth)
        panels = [letterbox_image(panel, THUMBNAIL_SIZE) for panel in (images[index], overlay)]
        thumbnails.append(create_thumbnail(panels, f"{sample.table['source'].iat[index]}: Dice {dice:.2f}"))
    return thumbnails
