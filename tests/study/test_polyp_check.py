from dataclasses import replace

import numpy as np
import pytest

from endosynth.study.polyp_check import MIN_POLYP_AUC, measure_polyp_auc

pytestmark = pytest.mark.slow


@pytest.fixture
def labeled_frames(phantom):
    """The phantom with its two classes, and without masks."""
    return replace(phantom, info=phantom.info.model_copy(update={"mask_classes": ()}))


def test_auc_is_high_only_if_masks_mark_polyps(phantom):
    mask_names = np.random.default_rng(0).permutation(phantom.table["mask_file_name"])
    shuffled = replace(phantom, table=phantom.table.assign(mask_file_name=mask_names))
    assert measure_polyp_auc(phantom) > MIN_POLYP_AUC > measure_polyp_auc(shuffled)


def test_auc_is_high_only_if_one_class_shows_polyps(labeled_frames):
    labels = np.random.default_rng(0).permutation(labeled_frames.table["label"])
    shuffled = replace(labeled_frames, table=labeled_frames.table.assign(label=labels))
    assert measure_polyp_auc(labeled_frames) > MIN_POLYP_AUC > measure_polyp_auc(shuffled)


def test_auc_is_undefined_for_too_few_frames(phantom, labeled_frames):
    assert measure_polyp_auc(phantom.select(np.zeros(len(phantom), bool))) is None
    assert measure_polyp_auc(labeled_frames.select(range(8))) is None
