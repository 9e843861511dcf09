import numpy as np
import pytest

from endosynth.auditing.realism.prompt_alignment import (
    PromptedFeatures,
    fit_joint_embedding,
    measure_prompt_alignment,
)

NOUNS = ("polyp", "clip", "fold", "ulcer")


@pytest.fixture
def measure_alignment(make_features, rng):
    """A function that measures images whose features depend on their prompts with the given strength."""

    def sample_prompted(count, strength):
        noun_ids = rng.integers(len(NOUNS), size=count)
        prompts = [[f"a {NOUNS[noun_id]} in view"] for noun_id in noun_ids]
        return PromptedFeatures(make_features(count, strength * np.eye(16)[noun_ids]), prompts)

    train = sample_prompted(200, 4)
    test = sample_prompted(60, 4)
    embedding = fit_joint_embedding(train)
    return lambda strength: measure_prompt_alignment(embedding, sample_prompted(90, strength), train, test, rng)


def test_prompt_alignment_is_high_for_images_that_follow_prompts(measure_alignment):
    alignment = measure_alignment(strength=4)
    assert alignment.score.low > 0.9
    assert alignment.floor.value > 0.9


def test_prompt_alignment_is_at_chance_for_images_that_ignore_prompts(measure_alignment):
    score = measure_alignment(strength=0).score
    assert score.low < 0.5 < score.high
