"""The `download` command: fetch pretrained weights for offline use.

The generator, architecture and encoder registries say which weights are needed. Each model is loaded in the same way
as by the command that uses it, so that none of its files is missed.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from endosynth.annotation.sam import Sam
from endosynth.auditing.encoders import create_encoder
from endosynth.downstream.models.registry import parse_model_name
from endosynth.generators.registry import list_pretrained_weights
from endosynth.generators.saved_model import read_model_card
from endosynth.generators.spec import PretrainedWeights
from endosynth.pretrained.dinov2 import DINOV2_WEIGHTS, load_frozen_dinov2
from endosynth.pretrained.hub import RESNET18
from endosynth.pretrained.inception import download_standard_weights
from endosynth.pretrained.text_encoders import SENTENCE_ENCODER, load_sentence_encoder
from endosynth.report.result import Result, command
from endosynth.study.planning.overrides import load_overrides
from endosynth.study.planning.plan import Plan

logger = logging.getLogger(__name__)

# Every study uses these, whatever its settings.
_ALWAYS_REQUIRED_WEIGHTS = (
    PretrainedWeights(DINOV2_WEIGHTS, load_frozen_dinov2),
    PretrainedWeights(SENTENCE_ENCODER, load_sentence_encoder),
    PretrainedWeights.from_timm(RESNET18),
)
_INCEPTION_ENCODERS = {"inception", "clean-inception"}  # their weights are not in the Hugging Face cache
_SAM_INPUT_SIZE = 224  # any size needs the same files


class DownloadResult(Result):
    weights: tuple[str, ...]  # the names of the pretrained models
    folders: tuple[Path, ...]  # the cache directories that contain them

    def __str__(self) -> str:
        return f"{len(self.weights)} models are ready."


@command
def download(
    *,
    generator: str | Sequence[str] = (),
    model: str | Path | Sequence[str | Path] = (),
    encoder: str | Sequence[str] = (),
    config: str | Path | Mapping[str, Any] | None = None,
) -> DownloadResult:
    """Download the pretrained weights that the default settings need, and those that the arguments need.

    Args:
        generator: Generators, as in `run`: "name" or "name:preset".
        model: Architectures, as in `compare`, or the directories of trained generators or runs.
        encoder: Feature extractors, as in `audit`.
        config: A complete or partial plan: a TOML file or a dictionary, as in `run`.
    """
    encoder_specs = _split_names(encoder)
    overrides = load_overrides(config, generator=_split_names(generator), allow_several=True)
    required = list(_ALWAYS_REQUIRED_WEIGHTS)
    for plan in (Plan(), *overrides.plans):
        required += _list_plan_weights(plan)
    for model_name in _split_names(model):
        required += _list_model_weights(model_name)
    required += [PretrainedWeights(spec, create_encoder, (spec,)) for spec in encoder_specs]

    weights_by_name = {weights.name: weights for weights in required}
    for name, weights in weights_by_name.items():
        logger.info(f"Downloading {name}")
        weights.load()

    directories = [Path(constants.HF_HUB_CACHE)]
    if _INCEPTION_ENCODERS.intersection(encoder_specs):
        directories.append(download_standard_weights().parent)
    return DownloadResult(weights=tuple(weights_by_name), folders=tuple(directories))


def _split_names(values: str | Path | Sequence[str | Path]) -> list[str]:
    """Flatten one value or several, splitting each at commas unless it is an existing path."""
    if isinstance(values, str | Path):
        values = [values]
    names = []
    for value in map(str, values):
        parts = [value] if Path(value).exists() else value.split(",")
        names += [part.strip() for part in parts]
    return names


def _list_plan_weights(plan: Plan) -> list[PretrainedWeights]:
    sam_weights = PretrainedWeights(plan.masks.sam, partial(Sam, plan.masks.sam, size=_SAM_INPUT_SIZE))
    weights = [*list_pretrained_weights(plan.generator), sam_weights]
    for model_name in plan.compare.models:
        weights += _list_architecture_weights(model_name)
    return weights


def _list_model_weights(model: str) -> list[PretrainedWeights]:
    if Path(model).is_dir():
        return list_pretrained_weights(read_model_card(Path(model)).settings)
    return _list_architecture_weights(model)


def _list_architecture_weights(model_name: str) -> list[PretrainedWeights]:
    timm_name = parse_model_name(model_name).encoder
    return [PretrainedWeights.from_timm(timm_name)] if timm_name else []
