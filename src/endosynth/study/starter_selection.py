"""`run --from auto`: fine-tuning a bundled model if it fits the training and validation frames."""

import logging

from endosynth.data.dataset import Dataset
from endosynth.data.leakage import find_known_frames, get_seen_frames
from endosynth.errors import InputError
from endosynth.generators.saved_model import log_credits, read_model_card
from endosynth.generators.starters import AUTOMATIC_STARTERS
from endosynth.study.planning.overrides import PlanOverrides
from endosynth.study.planning.training import PlanDraft
from endosynth.study.starter_fit import measure_starter_fit

logger = logging.getLogger(__name__)


def apply_automatic_starter(real: Dataset, overrides: PlanOverrides) -> PlanOverrides:
    """Return `overrides` with `start_from` set to the bundled model that fits `real` best, if any fits.

    Nothing changes if the user chose `start_from`, or several generators, which are ranked on equal terms.
    """
    is_chosen = "start_from" in overrides.values[0].get("generator", {})
    if is_chosen or len(overrides.values) > 1 or real.info.phantom:
        return overrides
    candidates = {name: _set_parent(overrides, name) for name in _list_starters(overrides.plans[0].generator.name)}
    frames = real.split("train", "val")
    fits = {name: measure_starter_fit(name, frames) for name in candidates if _can_train(name, candidates[name], real)}
    # The search for seen frames comes last, because its time grows with the dataset.
    for name in sorted(fits, key=lambda name: fits[name].similarity, reverse=True):
        if fits[name].is_sufficient and _is_unseen(name, real):
            logger.info(
                f"Fine-tuning the bundled model `{name}` ({fits[name]}). The terms of its training data apply to "
                "the new model and its images. To avoid that, use --from scratch."
            )
            log_credits(read_model_card(name))
            return candidates[name]
    if misfits := [f"`{name}`: {fit}" for name, fit in fits.items() if not fit.is_sufficient]:
        logger.info(f"Training from scratch: no usable bundled model fits the data ({'; '.join(misfits)}).")
    return overrides


def _list_starters(generator_name: str) -> list[str]:
    return [name for name in AUTOMATIC_STARTERS if read_model_card(name).settings.name == generator_name]


def _set_parent(overrides: PlanOverrides, starter: str) -> PlanOverrides:
    return overrides.with_defaults({"generator": {"name": overrides.plans[0].generator.name, "start_from": starter}})


def _can_train(starter: str, overrides: PlanOverrides, real: Dataset) -> bool:
    try:
        PlanDraft.from_overrides(real, overrides.values[0])
    except InputError as error:
        logger.info(f"Skipping the bundled model `{starter}`. {error}")
        return False
    return True


def _is_unseen(starter: str, real: Dataset) -> bool:
    """Any seen frame disqualifies the starter, since folds may hold out the frames of every split."""
    seen_count = find_known_frames(real, get_seen_frames(read_model_card(starter).lineage), real).sum()
    if seen_count:
        logger.info(f"Skipping the bundled model `{starter}`, which has seen {seen_count:,} of these frames.")
    return not seen_count
