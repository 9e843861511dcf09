"""Prompt alignment: whether images match the prompts that they were generated from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import normalize

from endosynth.auditing.encoders import Encoder
from endosynth.auditing.realism.metrics import MIN_IMAGE_COUNT, FeatureSet, estimate_fraction
from endosynth.schema import FrozenModel
from endosynth.stats.estimate import Estimate

_MAX_DISTRACTORS = 500


class PromptAlignment(FrozenModel):
    """How often an image matches its prompt better than another training prompt. Chance level is 0.5."""

    evaluator: str
    images: int
    score: Estimate
    reference_images: int
    floor: Estimate  # the baseline: the score of the test frames with their true prompts


class PromptedFeatures(NamedTuple):
    feature_set: FeatureSet
    prompts: list[list[str]]  # each image has zero or more

    def drop_unprompted(self) -> "PromptedFeatures":
        """Return the images that have at least one prompt."""
        has_prompt = np.array([bool(prompts) for prompts in self.prompts], bool)
        return PromptedFeatures(self.feature_set.select(has_prompt), [prompts for prompts in self.prompts if prompts])


class JointEmbedding(NamedTuple):
    """Projections into a space where an image and a matching prompt have a high cosine similarity."""

    name: str
    project_features: Callable[[np.ndarray], np.ndarray]
    encode_texts: Callable[[list[str]], np.ndarray]


def get_encoder_embedding(encoder: Encoder) -> JointEmbedding | None:
    """Return the embedding of an image-text encoder, or None if `encoder` cannot encode text."""
    encode_texts = encoder.encode_texts
    if encode_texts is None:
        return None
    return JointEmbedding(
        name=f"{encoder.name} ({encoder.weights})",
        project_features=np.asarray,
        encode_texts=lambda texts: encode_texts(texts).numpy(),
    )


def fit_joint_embedding(train: PromptedFeatures) -> JointEmbedding | None:
    """Fit a ridge regression from features to TF-IDF vectors, which shares no text encoder with the generator.

    Return None if too few frames have a prompt, or if the prompts contain no words.
    """
    feature_set, prompts_by_image = train.drop_unprompted()
    vectorizer = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), max_features=1000)
    unique_prompts = sorted({prompt for prompts in prompts_by_image for prompt in prompts})
    has_words = any(map(vectorizer.build_analyzer(), unique_prompts))
    if len(feature_set) < MIN_IMAGE_COUNT or not has_words:
        return None

    vectors = dict(zip(unique_prompts, vectorizer.fit_transform(unique_prompts).toarray(), strict=True))
    targets = np.array([np.mean([vectors[prompt] for prompt in prompts], axis=0) for prompts in prompts_by_image])
    target_mean = targets.mean(0)
    # On video, near-duplicate frames make leave-one-out validation prefer a weak penalty, so the grid excludes it.
    penalties = len(feature_set) * np.geomspace(1, 100, 5)
    regression = RidgeCV(penalties).fit(feature_set.features, targets - target_mean)
    return JointEmbedding(
        name="a ridge regression from DINOv2 features to words, fitted on the training frames",
        project_features=lambda features: regression.predict(features).reshape(len(features), -1),
        encode_texts=lambda texts: vectorizer.transform(texts).toarray() - target_mean,
    )


def measure_prompt_alignment(
    embedding: JointEmbedding,
    generated: PromptedFeatures,
    train: PromptedFeatures,
    test: PromptedFeatures,
    rng: np.random.Generator,
) -> PromptAlignment | None:
    """Rank each image's prompt against distractors from `train`. Return None if there are too few of either."""
    training_prompts = [prompt for prompts in train.prompts for prompt in prompts]
    distractors = [training_prompts[index] for index in rng.permutation(len(training_prompts))[:_MAX_DISTRACTORS]]
    generated = generated.drop_unprompted()
    test = test.drop_unprompted()
    if len(set(distractors)) < 2 or min(len(generated.feature_set), len(test.feature_set)) < MIN_IMAGE_COUNT:
        return None
    return PromptAlignment(
        evaluator=embedding.name,
        images=len(generated.feature_set),
        score=_estimate_win_rate(embedding, generated, distractors, rng),
        reference_images=len(test.feature_set),
        floor=_estimate_win_rate(embedding, test, distractors, rng),
    )


def _estimate_win_rate(
    embedding: JointEmbedding, images: PromptedFeatures, distractors: Sequence[str], rng: np.random.Generator
) -> Estimate:
    """Estimate how often an image is more similar to its prompt than to a different distractor prompt."""
    # One prompt per image, so that real frames with many prompts are comparable to generated images with one.
    true_prompts = [prompts[rng.integers(len(prompts))] for prompts in images.prompts]
    texts, text_ids = np.unique([*true_prompts, *distractors], return_inverse=True)
    true_ids, distractor_ids = np.split(text_ids, [len(true_prompts)])

    feature_set = images.feature_set
    image_vectors = normalize(embedding.project_features(feature_set.features))
    similarities = image_vectors @ normalize(embedding.encode_texts(texts.tolist())).T
    true_similarities = similarities[np.arange(len(true_ids)), true_ids]
    wins = np.heaviside(true_similarities[:, None] - similarities[:, distractor_ids], 0.5)  # a tie counts half
    win_rates = np.average(wins, axis=1, weights=true_ids[:, None] != distractor_ids)
    replicates = [feature_set.compute_jackknife_means(win_rates)]
    return estimate_fraction(float(win_rates.mean()), replicates, feature_set.group_count)
