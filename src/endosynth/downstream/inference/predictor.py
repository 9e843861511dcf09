"""A trained classifier, segmenter or detector, stored as `predictor.json` and `weights.safetensors`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import torch
from pydantic import Field
from torch import nn

from endosynth.data.dataset import Dataset
from endosynth.data.provenance import PrepareProvenance
from endosynth.downstream.models.architecture import Architecture
from endosynth.downstream.models.probes import create_guide_images
from endosynth.downstream.settings import BASELINE_ARM, CompareSettings
from endosynth.downstream.tasks import TargetSpec, create_task
from endosynth.downstream.training.trainer import DownstreamTrainer, get_validation_score
from endosynth.errors import InputError
from endosynth.imaging.resize import resize_image
from endosynth.io.records import FORMAT_VERSION, read_record, write_record
from endosynth.io.run_directory import RunDirectory
from endosynth.io.tensors import load_tensors, save_tensors
from endosynth.migration.downstream import migrate_predictor_card
from endosynth.schema import FrozenModel
from endosynth.training.augmentation import STRONG
from endosynth.training.checkpoints import History
from endosynth.training.device import get_device

CARD_FILE = "predictor.json"
WEIGHTS_FILE = "weights.safetensors"
BEST_DIRECTORY = "best"  # in a comparison's directory; it has one predictor directory per task
FINAL_DIRECTORY = "final"  # likewise, for the predictors that were trained on the validation split too


class PredictorCard(FrozenModel):
    """The contents of `predictor.json`."""

    format_version: int = FORMAT_VERSION
    architecture: Architecture
    arm: str
    validation_score: float
    cleaned: bool  # whether `prepare` cleaned the training frames; `predict` treats new frames the same way
    trained_on: tuple[str, ...]  # the fingerprints of the real training and validation frames
    # By fingerprint, to recognize those frames after re-encoding. Only a comparison's best predictors have them.
    perceptual_hashes: dict[str, str] = Field(default_factory=dict)
    is_final: bool = False  # it was trained on the validation split too; `validation_score` is then that of its arm

    @classmethod
    def from_training(cls, architecture: Architecture, arm: str, history: History, real: Dataset) -> Self:
        return cls.from_score(architecture, arm, get_validation_score(history), real)

    @classmethod
    def from_score(cls, architecture: Architecture, arm: str, validation_score: float, real: Dataset) -> Self:
        provenance = real.info.made_by
        return cls(
            architecture=architecture,
            arm=arm,
            validation_score=validation_score,
            cleaned=isinstance(provenance, PrepareProvenance) and provenance.clean,
            trained_on=tuple(real.split("train", "val").get_fingerprints()),
        )

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_predictor_card(content)

    def get_frame_hashes(self) -> dict[str, str]:
        """Map each fingerprint in `trained_on` to its perceptual hash, or to "" if that is not recorded."""
        return dict.fromkeys(self.trained_on, "") | self.perceptual_hashes


@dataclass(frozen=True)
class Predictor:
    card: PredictorCard
    network: nn.Module

    @classmethod
    def fit(cls, real: Dataset, settings: CompareSettings, seed: int) -> Self:
        """Train the first of `settings.models` on the train split of `real`, with strong augmentation."""
        architecture = Architecture.from_model_name(settings.models[0], real, settings)
        trainer = DownstreamTrainer(architecture, settings)
        train = trainer.create_source(trainer.task.select_usable(real.split("train")), STRONG)
        validation = trainer.create_source(trainer.task.select_usable(real.split("val")))
        network, history = trainer.fit([train], validation, settings.steps, settings.batch, seed)
        return cls(PredictorCard.from_training(architecture, BASELINE_ARM, history, real), network)

    @classmethod
    def load(cls, directory: Path) -> Self:
        card = read_record(directory / CARD_FILE, PredictorCard)
        with torch.random.fork_rng(devices=[]):
            network = card.architecture.build_network(pretrained=False)
        try:
            network.load_state_dict(load_tensors(directory / WEIGHTS_FILE))
        except RuntimeError:
            raise InputError(
                f"{directory / WEIGHTS_FILE} does not match the architecture in {CARD_FILE}. Restore both files."
            ) from None
        return cls(card, get_device().move_module(network).eval())

    @property
    def target(self) -> TargetSpec:
        return self.card.architecture.target

    def save(self, directory: Path) -> None:
        save_tensors(directory / WEIGHTS_FILE, self.network.state_dict())
        write_record(directory / CARD_FILE, self.card)

    @torch.no_grad()
    def predict_probabilities(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Predict one batch of uint8 RGB images of any sizes.

        The result is (n, classes) for a classifier, and (n, classes, h, w) at the output resolution for a segmenter.
        For a detector it is (n, detections, 6), as `decode_detections` describes.
        """
        architecture = self.card.architecture
        device = get_device()
        resized = np.stack([resize_image(image, architecture.shape) for image in images])
        batch = device.to_float_images(torch.from_numpy(resized).permute(0, 3, 1, 2))
        inputs = [batch]
        if architecture.uses_frozen_features:
            inputs = [create_guide_images(batch), architecture.extract_tokens(batch)]
        with device.autocast():
            return create_task(self.target).compute_probabilities(self.network(*inputs).float().cpu())

    def predict_probability_maps(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return a segmenter's probabilities (classes, height, width) at the size of each image."""
        maps = []
        for image, probabilities in zip(images, self.predict_probabilities(images), strict=True):
            height, width = image.shape[:2]
            maps.append(np.stack([cv2.resize(class_map, (width, height)) for class_map in probabilities]))
        return maps


def find_predictor_directories(directory: Path) -> list[Path]:
    """Return the predictors in `directory`: that of a predictor, `best`, a comparison or a run.

    A comparison's final predictors take precedence over its best ones.
    """
    run = RunDirectory(directory)
    run.check_single_generator()
    if (directory / CARD_FILE).exists():
        return [directory]
    parents = [root / name for root in (directory, run.comparison) for name in (FINAL_DIRECTORY, BEST_DIRECTORY)]
    for parent in (directory, *parents):
        card_paths = sorted(parent.glob(f"*/{CARD_FILE}"))
        if card_paths:
            return [path.parent for path in card_paths]
    raise InputError(
        f"{directory} contains no classifier or segmenter. Give the output directory of a finished `compare` or `run`."
    )
