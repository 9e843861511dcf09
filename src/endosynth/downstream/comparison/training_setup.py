"""The optimizer settings and augmentation ranges of a comparison, recorded for the methods section of its report."""

from collections.abc import Iterable
from importlib.metadata import version

from endosynth.downstream.comparison.arms import ARMS
from endosynth.downstream.comparison.results import TrainingSetup
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.settings import CompareSettings
from endosynth.downstream.training.trainer import WEIGHT_DECAY, DownstreamTrainer
from endosynth.training.augmentation import CLASSIC, LIGHT, STRONG
from endosynth.training.rng import seed_global_rng

_NAMED_AUGMENTATIONS = {"light": LIGHT, "classic": CLASSIC, "strong": STRONG}
_RECORDED_LIBRARIES = ("torch", "timm")


def describe_training_setup(
    architecture: Architecture, settings: CompareSettings, arms: Iterable[str]
) -> TrainingSetup:
    with seed_global_rng("training setup"):
        network = architecture.build_network(pretrained=False)
    trainer = DownstreamTrainer(architecture, settings)
    used_augmentations = [ARMS[arm].augmentation for arm in arms if arm in ARMS]
    return TrainingSetup(
        learning_rates=[group["lr"] for group in trainer.create_parameter_groups(network)],
        weight_decay=WEIGHT_DECAY,
        augmentations={name: value for name, value in _NAMED_AUGMENTATIONS.items() if value in used_augmentations},
        library_versions={name: version(name) for name in _RECORDED_LIBRARIES},
    )
