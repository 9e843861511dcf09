"""Choosing the percentage of a study's images that its generator's bundled parent generates."""

import logging
from collections.abc import Sequence

from endosynth.data.dataset import Dataset
from endosynth.errors import InputError
from endosynth.generators.conditioning.spec import ConditioningSpec
from endosynth.generators.generation.parent_sampler import describe_parent_mismatch
from endosynth.generators.registry import get_capabilities
from endosynth.io.annotations import UNNAMED_CLASS
from endosynth.study.compatibility import select_usable_frames
from endosynth.study.planning.plan import Plan
from endosynth.study.polyp_check import MIN_POLYP_AUC, measure_polyp_auc

logger = logging.getLogger(__name__)

_DEFAULT_PARENT_PERCENT = 50


def choose_parent_percent(real: Dataset, plans: Sequence[Plan]) -> int:
    """Check and return the user's `parent_percent`, or else the default if the parent has the data's classes."""
    plan = plans[0]
    if "parent_percent" in plan.images.model_fields_set:
        mismatches = (_describe_mismatch(real, other_plan) for other_plan in plans)
        if plan.images.parent_percent and (mismatch := next(filter(None, mismatches), "")):
            raise InputError(f"The parent model cannot generate these images. {mismatch} Remove `parent_percent`.")
        return plan.images.parent_percent
    if len(plans) > 1 or plan.images.mode == "edited" or real.info.phantom or _describe_mismatch(real, plan):
        return 0
    if UNNAMED_CLASS in (*real.info.classes, *real.info.mask_classes):  # it could be an instrument or an ulcer
        polyp_auc = measure_polyp_auc(real.split("train", "val"))
        if (polyp_auc or 0) < MIN_POLYP_AUC:
            logger.info("Generating only with the fine-tuned model, because the lesions do not resemble polyps.")
            return 0
    return _DEFAULT_PARENT_PERCENT


def _describe_mismatch(real: Dataset, plan: Plan) -> str:
    train_split = select_usable_frames(plan.generator, real, "train")
    conditioning = ConditioningSpec.from_dataset(train_split, get_capabilities(plan.generator))
    return describe_parent_mismatch(plan.generator, conditioning)
