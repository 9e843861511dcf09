"""Computes the metrics of a generated set as a whole, from each encoder's features of it and of the real frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from endosynth.auditing.encoders import Encoder
from endosynth.auditing.features import extract_features
from endosynth.auditing.label_consistency import can_check_masks
from endosynth.auditing.privacy.memorization import run_memorization_test
from endosynth.auditing.realism.lesion_crops import create_lesion_encoder, extract_lesion_features
from endosynth.auditing.realism.metrics import FeatureSet, RealismScores, score_realism
from endosynth.auditing.realism.prompt_alignment import (
    JointEmbedding,
    PromptAlignment,
    PromptedFeatures,
    fit_joint_embedding,
    get_encoder_embedding,
    measure_prompt_alignment,
)
from endosynth.auditing.realism.two_sample_test import run_two_sample_test
from endosynth.auditing.results import SetMetrics
from endosynth.data.dataset import DERIVED_ORIGINS, Dataset
from endosynth.training.rng import derive_seed


@dataclass(frozen=True)
class EncodedSet:
    """A dataset with one encoder's feature vector of each image."""

    dataset: Dataset
    feature_set: FeatureSet

    @classmethod
    def from_vectors(cls, dataset: Dataset, vectors: np.ndarray, real: Dataset) -> Self:
        """Pair `dataset` with its feature `vectors` (n, width). `real` defines the classes."""
        centers = dataset.table["centre"].to_numpy() if "centre" in dataset.table else ()
        feature_set = FeatureSet(
            features=vectors,
            groups=dataset.get_groups(),
            classes=_find_class_members(dataset, real),
            centers={name: np.equal(centers, name) for name in sorted(set(centers) - {""})},
        )
        return cls(dataset, feature_set)

    @property
    def splits(self) -> np.ndarray:
        return self.dataset.table["split"].to_numpy()

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(self.dataset.select(indices), self.feature_set.select(indices))

    def select_splits(self, *names: str) -> Self:
        return self.select(np.isin(self.splits, names))

    def replace_features(self, vectors: np.ndarray) -> Self:
        return type(self)(self.dataset, replace(self.feature_set, features=vectors))

    def get_prompted_features(self) -> PromptedFeatures:
        return PromptedFeatures(self.feature_set, self.dataset.get_values("text"))


def create_audit_rng(seed: int, label: str) -> np.random.Generator:
    """Create an independent RNG for each `label`, so that computing one more metric changes no other."""
    return np.random.default_rng(derive_seed(seed, "audit", label))


def compute_set_metrics(
    generated: EncodedSet,
    real: EncodedSet,
    default_encoder: Encoder,
    other_encoders: Sequence[Encoder],
    cache_directory: Path,
    seed: int,
) -> SetMetrics:
    """Compute every set-level metric. `generated` and `real` have the features of `default_encoder`."""
    train = real.select_splits("train")
    realism = _score_realism(generated, real, default_encoder, seed)
    alignments = []
    if any(generated.dataset.table["text"]):
        embedding = fit_joint_embedding(train.get_prompted_features())
        alignments.append(_measure_alignment(embedding, generated, real, seed))

    other_scores = []
    lesion_scores = None
    if realism is not None:
        for encoder in other_encoders:
            reencoded = _reencode_images(generated, encoder, cache_directory)
            reencoded_real = _reencode_images(real, encoder, cache_directory)
            other_scores.append(_score_realism(reencoded, reencoded_real, encoder, seed))
            alignments.append(_measure_alignment(get_encoder_embedding(encoder), reencoded, reencoded_real, seed))
        lesion_scores = _score_lesion_crops(generated, real, cache_directory, seed)

    is_derived = generated.dataset.table["origin"].isin(DERIVED_ORIGINS).to_numpy()
    train_and_validation = real.select_splits("train", "val")
    memorization_test = run_memorization_test(
        generated.feature_set.select(~is_derived),
        train_and_validation.feature_set,
        train_and_validation.splits == "train",
        create_audit_rng(seed, "closeness"),
    )
    two_sample_test = run_two_sample_test(
        generated.feature_set,
        train.feature_set,
        real.select_splits("test").feature_set,
        create_audit_rng(seed, "detector"),
    )
    return SetMetrics(
        realism=realism,
        lesions=lesion_scores,
        other_encoders=tuple(scores for scores in other_scores if scores is not None),
        adherence=tuple(alignment for alignment in alignments if alignment is not None),
        closeness=memorization_test,
        detector=two_sample_test,
    )


def _reencode_images(images: EncodedSet, encoder: Encoder, cache_directory: Path) -> EncodedSet:
    return images.replace_features(extract_features(images.dataset, encoder, cache_directory).vectors)


def _score_realism(generated: EncodedSet, real: EncodedSet, encoder: Encoder, seed: int) -> RealismScores | None:
    rng = create_audit_rng(seed, "realism")
    return score_realism(generated.feature_set, real.feature_set, real.splits, encoder, rng)


def _measure_alignment(
    embedding: JointEmbedding | None, generated: EncodedSet, real: EncodedSet, seed: int
) -> PromptAlignment | None:
    if embedding is None:
        return None
    return measure_prompt_alignment(
        embedding,
        generated.get_prompted_features(),
        real.select_splits("train").get_prompted_features(),
        real.select_splits("test").get_prompted_features(),
        create_audit_rng(seed, "adherence"),
    )


def _score_lesion_crops(
    generated: EncodedSet, real: EncodedSet, cache_directory: Path, seed: int
) -> RealismScores | None:
    """Score crops around the lesions. Return None if either set has too few lesions."""
    if not can_check_masks(generated.dataset, real.dataset):
        return None
    crop_sets = []
    for images in (generated, real):
        indices, features = extract_lesion_features(images.dataset, cache_directory, create_audit_rng(seed, "lesions"))
        if not len(indices):
            return None
        crop_sets.append(images.select(indices).replace_features(features.vectors))
    generated_crops, real_crops = crop_sets
    return _score_realism(generated_crops, real_crops, create_lesion_encoder(), seed)


def _find_class_members(dataset: Dataset, real: Dataset) -> dict[str, np.ndarray]:
    """Return a boolean mask (n) for each label of `real`, or else for each of its two or more foreground classes."""
    if len(real.info.classes) > 1:
        return dict(zip(real.info.classes, dataset.get_label_matrix(real.info.classes).T, strict=True))
    foreground_classes = real.info.mask_classes[1:]
    if len(foreground_classes) < 2 or not dataset.info.mask_classes:
        return {}
    areas = np.array([np.bincount(dataset.read_mask(index).ravel(), minlength=256) for index in range(len(dataset))])
    return {name: areas[:, class_id] > 0 for class_id, name in enumerate(foreground_classes, 1)}
