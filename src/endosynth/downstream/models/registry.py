"""The registry of downstream architectures, which `compare` selects by name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import timm
from torch import nn

from endosynth.downstream.detection.networks import DetectionProbe, Dinov2Detector
from endosynth.downstream.models.middle_blocks import CACHED_BLOCK_COUNT, MiddleBlocksSegmenter
from endosynth.downstream.models.multilayer import (
    TOKEN_LAYERS,
    MultilayerBlockClassifier,
    MultilayerDetector,
    MultilayerNetwork,
)
from endosynth.downstream.models.networks import Dinov2Segmenter, SmpSegmenter, TimmClassifier
from endosynth.downstream.models.probes import ClassificationProbe, SegmentationProbe
from endosynth.downstream.models.rendezvous import Rendezvous
from endosynth.downstream.models.starter_weights import load_starter_weights
from endosynth.downstream.settings import MIDDLE_BLOCKS_MODEL, MULTILAYER_MODEL, PROBE_MODEL, HeadName, TaskName
from endosynth.downstream.tasks import TargetSpec, TripletTask
from endosynth.errors import InputError
from endosynth.pretrained.dinov2 import DINOV2_MODEL, DINOV2_PATCH_SIZE
from endosynth.pretrained.hub import RESNET18

SMP_DECODERS = (
    "unet",
    "unetplusplus",
    "fpn",
    "pspnet",
    "linknet",
    "manet",
    "deeplabv3",
    "deeplabv3plus",
    "pan",
    "upernet",
    "segformer",
    "dpt",
)
TIMM_ALIASES = {
    "dinov2": DINOV2_MODEL,
    "resnet18": RESNET18,
    "vit": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "deit": "deit_small_patch16_224.fb_in1k",
    "bit": "resnetv2_50x1_bit.goog_in21k_ft_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "fixres-resnext": "resnext50_32x4d.a1h_in1k",
    "vgg19": "vgg19.tv_in1k",
    "inceptionv3": "inception_v3.tv_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
}
_ALL_TASKS: tuple[TaskName, ...] = ("segmentation", "triplets", "classification", "detection")


@dataclass(frozen=True)
class NetworkConfig:
    """The argument of a network factory."""

    target: TargetSpec  # the task and the class names
    output_count: int  # the size of the second dimension of the logits
    shape: tuple[int, int]  # the height and width of the input
    encoder: str  # a timm model name; empty if the architecture has no encoder
    head: HeadName
    pretrained: bool  # False when saved weights will be loaded, so nothing needs to be downloaded
    starter_weights: bool = False  # only for `STARTER_WEIGHT_MODELS`


type NetworkFactory = Callable[[NetworkConfig], nn.Module]


@dataclass(frozen=True)
class ArchitectureSpec:
    """An entry of the registry. `register_architecture` documents the first fields."""

    factory: NetworkFactory
    tasks: tuple[TaskName, ...] = ("triplets", "classification")
    default_size: int = 224
    size_multiple: int = 32
    min_size: int = 64
    encoder: str = ""
    square_input: bool = False
    accepts_encoder: bool = False  # `name:encoder` replaces `encoder`
    uses_frozen_features: bool = False  # the network takes guide images and cached DINOv2 tokens
    token_layers: tuple[int, ...] = ()  # the blocks that those tokens come from; empty for the final output
    body_learning_rate: float | None = None  # the default for the pretrained layers, if it is not the trainer's
    # FixRes (Touvron et al., 2019): for these tasks, this fraction of the steps runs at two thirds of the input size.
    low_resolution_fraction: float = 0.0
    low_resolution_tasks: tuple[TaskName, ...] = _ALL_TASKS


class ModelName(NamedTuple):
    name: str
    encoder: str  # a timm model name; empty if the architecture has no encoder


def _build_timm_classifier(config: NetworkConfig) -> nn.Module:
    return TimmClassifier(
        config.encoder,
        config.output_count,
        config.shape,
        two_layer_head=config.head == "two-layer",
        pretrained=config.pretrained,
    )


def _build_probe(config: NetworkConfig) -> nn.Module:
    if config.target.task == "detection":
        return DetectionProbe(config.output_count)
    if config.target.task == "segmentation":
        return SegmentationProbe(config.output_count)
    return ClassificationProbe(config.output_count)


def _build_multilayer(config: NetworkConfig) -> nn.Module:
    if config.target.task == "detection":
        return MultilayerDetector(config.output_count)
    if config.starter_weights:
        return MultilayerBlockClassifier(config.output_count, _build_middle_blocks(config).body)
    return MultilayerNetwork(config.output_count, predicts_masks=config.target.task == "segmentation")


def _build_middle_blocks(config: NetworkConfig) -> MiddleBlocksSegmenter:
    network = MiddleBlocksSegmenter(config.output_count, pretrained=config.pretrained)
    if config.starter_weights and config.pretrained:
        load_starter_weights(network)
    return network


def _build_dinov2(config: NetworkConfig) -> nn.Module:
    if config.target.task == "detection":
        return Dinov2Detector(config.output_count, config.shape, pretrained=config.pretrained)
    if config.target.task == "segmentation":
        return Dinov2Segmenter(config.output_count, config.shape, pretrained=config.pretrained)
    return _build_timm_classifier(config)


def _build_smp_segmenter(decoder: str, config: NetworkConfig) -> nn.Module:
    return SmpSegmenter(decoder, config.encoder, config.output_count, pretrained=config.pretrained)


def _build_rendezvous(config: NetworkConfig) -> nn.Module:
    return Rendezvous(config.encoder, TripletTask(config.target).head_sizes, pretrained=config.pretrained)


def _create_built_in_specs() -> dict[str, ArchitectureSpec]:
    dinov2 = ArchitectureSpec(
        _build_dinov2, tasks=_ALL_TASKS, size_multiple=DINOV2_PATCH_SIZE, min_size=56, encoder=DINOV2_MODEL
    )
    specs = {
        PROBE_MODEL: replace(
            dinov2, factory=_build_probe, default_size=168, square_input=True, uses_frozen_features=True
        )
    }
    specs[MULTILAYER_MODEL] = replace(specs[PROBE_MODEL], factory=_build_multilayer, token_layers=TOKEN_LAYERS)
    specs[MIDDLE_BLOCKS_MODEL] = replace(
        specs[PROBE_MODEL],
        factory=_build_middle_blocks,
        tasks=("segmentation",),
        token_layers=(CACHED_BLOCK_COUNT,),
        body_learning_rate=5e-5,
    )
    for name, encoder in TIMM_ALIASES.items():
        specs[name] = ArchitectureSpec(_build_timm_classifier, encoder=encoder)
    specs["dinov2"] = replace(dinov2, low_resolution_fraction=0.7, low_resolution_tasks=("segmentation",))
    specs["fixres-resnext"] = replace(specs["fixres-resnext"], default_size=320, low_resolution_fraction=0.8)
    specs["inceptionv3"] = replace(specs["inceptionv3"], default_size=288, min_size=96)
    for decoder in SMP_DECODERS:
        specs[decoder] = ArchitectureSpec(
            partial(_build_smp_segmenter, decoder),
            tasks=("segmentation",),
            default_size=256,
            encoder=RESNET18,
            accepts_encoder=True,
        )
    specs["pan"] = replace(specs["pan"], min_size=128)  # it pools the encoder's last feature map three times
    specs["dpt"] = replace(specs["dpt"], encoder=TIMM_ALIASES["deit"])  # it needs a vision transformer
    specs["rendezvous"] = ArchitectureSpec(
        _build_rendezvous, tasks=("triplets",), default_size=448, encoder=RESNET18, accepts_encoder=True
    )
    return specs


_BUILT_IN_SPECS = _create_built_in_specs()
_UNLISTED_TIMM_SPEC = ArchitectureSpec(_build_timm_classifier, square_input=True)
_specs = dict(_BUILT_IN_SPECS)


def register_architecture[Factory: NetworkFactory](
    name: str,
    *,
    tasks: Sequence[TaskName],
    default_size: int = 224,
    size_multiple: int = 32,
    min_size: int = 64,
    encoder: str = "",
    square_input: bool = False,
) -> Callable[[Factory], Factory]:
    """Return a decorator that makes a network factory available as `compare(..., model=name)`.

    The factory takes a `NetworkConfig` and returns an `nn.Module` that maps images (n, 3, h, w) in 0..1 to logits:
    (n, output_count) for labels, or (n, output_count, h', w') at any resolution for masks, and for boxes in the
    layout of `detection.dense_maps`. Parameters in the module's `body` attribute, if it has one, are trained at the
    lower learning rate for pretrained layers.

    Registering a name again replaces its factory. The name must also be registered in every process that loads a
    predictor of this architecture.

    Args:
        name: Lowercase letters, digits, `-` and `_`. It cannot be the name of a built-in architecture.
        tasks: The supported tasks, among "segmentation", "classification", "triplets" and "detection".
        default_size: The input's long side in pixels, unless the `size` setting is given.
        size_multiple: The input's height and width are rounded to multiples of this value.
        min_size: The lower limit of the input's height and width.
        encoder: A timm model name that the factory receives as `config.encoder`, and that `name:other` replaces.
        square_input: Resize frames to a square, instead of keeping the dataset's typical aspect ratio.
    """
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise InputError(f"The architecture name {name!r} is invalid. Use lowercase letters, digits, `-` and `_`.")
    if name in _BUILT_IN_SPECS:
        raise InputError(f"{name} is a built-in architecture. Register yours under another name.")
    if not tasks or not set(tasks) <= set(_ALL_TASKS):
        raise InputError(f"`tasks` of {name} is {tasks!r}. Give a list of one or more of: {', '.join(_ALL_TASKS)}.")
    if min(default_size, size_multiple, min_size) < 1:
        raise InputError(f"`default_size`, `size_multiple` and `min_size` of {name} must be at least 1.")

    def register_factory(factory: Factory) -> Factory:
        _specs[name] = ArchitectureSpec(
            factory,
            tasks=tuple(tasks),
            default_size=default_size,
            size_multiple=size_multiple,
            min_size=min_size,
            encoder=encoder,
            square_input=square_input,
            accepts_encoder=bool(encoder),
        )
        return factory

    return register_factory


def is_factory_reference(model: str) -> bool:
    """Return whether `model` is MODULE:FUNCTION, as opposed to a name with an encoder, such as `unet:resnet34`."""
    module_name, _, function_name = model.partition(":")
    is_well_formed = all(part.isidentifier() for part in (*module_name.split("."), function_name))
    return is_well_formed and module_name.lower() not in _specs and not timm.is_model(module_name.lower())


def register_factory_reference(reference: str, factory: NetworkFactory) -> None:
    """Register `factory` for all tasks, under a name of the form MODULE:FUNCTION."""
    _specs[reference] = ArchitectureSpec(factory, tasks=_ALL_TASKS)


def list_architectures() -> list[str]:
    """Return the registered names. Any timm model name is accepted too, as a classifier."""
    return list(_specs)


def get_architecture_spec(name: str) -> ArchitectureSpec:
    if name in _specs:
        return _specs[name]
    if is_factory_reference(name):
        raise InputError(
            f"The model {name} is Python code, which is not imported just because a file names it. If you trust it, "
            f"pass --model {name} to `compare`, or --factory {name} to `predict` and `export-model`."
        )
    if timm.is_model(name.removeprefix("timm/")):
        return _UNLISTED_TIMM_SPEC
    raise InputError(f"The architecture {name!r} is not registered. Call `endosynth.register_architecture` first.")


def parse_model_name(model: str) -> ModelName:
    """Parse a registered name, a timm model name, or a name with an encoder, such as `unet:resnet34`."""
    if is_factory_reference(model):
        return ModelName(model, "")
    name, _, encoder = (part.strip().lower() for part in model.partition(":"))
    if encoder and not _specs.get(name, _UNLISTED_TIMM_SPEC).accepts_encoder:
        configurable_names = [other_name for other_name, spec in _specs.items() if spec.accepts_encoder]
        raise InputError(f"{name} takes no encoder. Only these models do: {', '.join(configurable_names)}.")
    if name not in _specs:
        return ModelName(name, _resolve_timm_name(name))
    encoder = encoder or _specs[name].encoder
    return ModelName(name, _resolve_timm_name(encoder) if encoder else "")


def _resolve_timm_name(name: str) -> str:
    name = TIMM_ALIASES.get(name, name).removeprefix("timm/")
    has_weights_tag = "." in name
    if not timm.is_model(name) or (has_weights_tag and name not in timm.list_pretrained(name)):
        raise InputError(f"There is no model called {name!r}. Give a timm model name, or one of: {', '.join(_specs)}.")
    return name
