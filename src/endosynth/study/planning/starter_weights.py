"""Deciding whether a study's arms with generated images can start from the bundled segmenter."""

from collections.abc import Sequence

from endosynth.data.dataset import Dataset
from endosynth.generators.starters import DEFAULT_STARTER, GI_STARTER
from endosynth.study.planning.plan import Plan

_MAX_TRAINING_FRAMES = 200  # with many frames, more steps on them are worth more than the pretraining


def allows_starter_weights(real: Dataset, plans: Sequence[Plan]) -> bool:
    """The kind of lesion is not checked: the weights are only an initialization, and validation selects the arm."""
    plan = plans[0]
    is_from_starter = len(plans) == 1 and plan.generator.start_from in (DEFAULT_STARTER, GI_STARTER)
    return is_from_starter and not plan.compare.shares and len(real.split("train")) <= _MAX_TRAINING_FRAMES
