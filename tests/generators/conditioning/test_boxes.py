import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from endosynth.generators.conditioning.boxes import draw_boxes, perturb_boxes
from endosynth.generators.conditioning.masks import OUTSIDE_FOV, touches_fov_edge
from endosynth.io.annotations import LabeledBox
from endosynth.training.rng import create_rng

CLASSES = ("background", "grasper", "hook")
FULL_VIEW = np.zeros((60, 100), bool)
ROUND_VIEW = cv2.circle(np.zeros((60, 100), np.uint8), (50, 30), 36, 1, -1) == 0
BOXES = [LabeledBox("grasper", 0.1, 0.4, 0.4, 0.6), LabeledBox("hook", 0.45, 0.0, 0.7, 0.5)]
seeds = st.integers(0, 10**6)


def test_draw_boxes_puts_smaller_box_on_top():
    boxes = [LabeledBox("hook", 0.4, 0.4, 0.5, 0.5), LabeledBox("grasper", 0, 0, 1, 1)]
    label_map = draw_boxes(ROUND_VIEW, boxes, CLASSES)
    assert (label_map[24:30, 40:50] == 2).all()
    assert (label_map == 2).sum() == 60
    assert np.array_equal(label_map == OUTSIDE_FOV, ROUND_VIEW)


@given(seeds)
def test_perturb_boxes_returns_new_boxes_of_the_same_classes_inside_the_image(seed):
    for source, box in zip(BOXES, perturb_boxes(BOXES, FULL_VIEW, create_rng(seed)), strict=True):
        assert box != source
        assert box.label == source.label
        assert 0 <= box.left < box.right <= 1
        assert 0 <= box.top < box.bottom <= 1


@given(seeds)
def test_perturb_boxes_keeps_contact_with_image_border_and_round_view(seed):
    grasper, hook = perturb_boxes(BOXES, ROUND_VIEW, create_rng(seed))
    assert hook.top == 0
    assert touches_fov_edge(draw_boxes(ROUND_VIEW, [grasper], CLASSES))


@given(seeds)
def test_perturb_boxes_keeps_separate_boxes_apart(seed):
    boxes = perturb_boxes(BOXES, FULL_VIEW, create_rng(seed))
    first, second = (draw_boxes(FULL_VIEW, [box], CLASSES) > 0 for box in boxes)
    assert (first & second).sum() < 0.15 * min(first.sum(), second.sum())
