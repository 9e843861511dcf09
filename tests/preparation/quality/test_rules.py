import cv2
import numpy as np
import pytest

from endosynth.preparation.quality.rules import BLURRED, DARK, OUTSIDE_BODY, WASHED_OUT, detect_quality_issue


@pytest.mark.parametrize(
    ("degrade", "expected_issue"),
    [
        (lambda image: image, ""),
        (lambda image: image // 10, DARK),
        (lambda image: cv2.add(image, (190, 190, 190, 0)), WASHED_OUT),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 9), BLURRED),
        (lambda image: image[..., ::-1].copy(), OUTSIDE_BODY),
    ],
)
def test_detect_quality_issue_identifies_degradation(factory, degrade, expected_issue):
    image = degrade(factory.make_tissue(3, 128, 96))
    assert detect_quality_issue(image, np.ones((96, 128), bool)) == expected_issue
