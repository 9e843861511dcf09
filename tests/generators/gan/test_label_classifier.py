import pytest
import torch

from endosynth.data.loading import load_frames
from endosynth.generators.gan.label_classifier import LabelTransferClassifier
from endosynth.training.rng import create_rng

pytestmark = pytest.mark.slow

ALTERNATING_LABELS = (torch.arange(24) % 2 == 1)[:, None]
DISTINCT_GROUPS = [str(index) for index in range(24)]


def test_classifier_is_unreliable_if_each_class_is_one_patient(phantom):
    images = load_frames(phantom.select([0, 4] * 12), 64).images
    classifier = LabelTransferClassifier(1)
    classifier.fit(images, ALTERNATING_LABELS, ["a", "b"] * 12)
    assert not classifier.is_reliable.any()
    classifier.fit(images, ALTERNATING_LABELS, DISTINCT_GROUPS)
    assert classifier.is_reliable.all()


def test_unreliable_classifier_never_confirms_class_change():
    images = torch.randint(256, (24, 3, 32, 32), generator=create_rng(0), dtype=torch.uint8)
    classifier = LabelTransferClassifier(1)
    classifier.fit(images, ALTERNATING_LABELS, DISTINCT_GROUPS)
    assert classifier.classify_translation(images[0], images[0], ALTERNATING_LABELS[0]).unchanged
    assert not any(classifier.classify_translation(images[0], images[1], ALTERNATING_LABELS[0]))
